//! Detached jobs as the store has them: payloads and results, kept within a budget and for a limited time.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::{Commit, Effects};
use crate::model::messages::batches;
use crate::model::{
    DirectoryId, ErrorKind, Failure, JobId, NodeId, Result, Task, TaskResult, Time, limits,
    records::{JobRecord, Key, Record},
    views::{ItemFilter, Page, ResultsPage},
};

/// What a task counts for beside its payload: its place in memory, and its result without output.
const TASK_BYTES: usize = 3 * limits::TASK_OVERHEAD_BYTES;
const JOB_BYTES: usize = 1024;

pub struct StoredJob {
    pub record: JobRecord,
    /// By the index of the first.
    payloads: BTreeMap<u64, Arc<Vec<Bytes>>>,
    /// By the count of those before them.
    results: BTreeMap<u64, Arc<Vec<TaskResult>>>,
    pub ended: u64,
    pub failures: u64,
    has_ended: FixedBitSet,
    has_failed: FixedBitSet,
    was_interrupted: FixedBitSet,
    /// The tasks whose output a node keeps, with the position of their result.
    kept: FxHashMap<u64, u64>,
    pub keepers: BTreeSet<DirectoryId>,
    bytes: usize,
}

#[derive(Default)]
pub struct Archive {
    pub jobs: BTreeMap<JobId, StoredJob>,
    requests: FxHashMap<String, JobId>,
    /// Finished jobs, by when they are deleted.
    expiries: BTreeSet<(Time, JobId)>,
    bytes: usize,
    /// Nodes' reports that are acknowledged once their commit is durable.
    pub unacknowledged: VecDeque<(Commit, NodeId, u64)>,
}

impl JobRecord {
    fn expiry(&self) -> Option<(Time, JobId)> {
        let unread = self.finished? + limits::UNREAD_JOB_RETENTION;
        Some((self.read.map_or(unread, |read| read + limits::READ_JOB_RETENTION), self.id))
    }

    fn bytes(&self) -> usize {
        let env: usize = self.spec.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        JOB_BYTES
            + self.spec.context.len()
            + self.spec.program.to_string().len()
            + env
            + self.tasks as usize * TASK_BYTES
    }
}

impl StoredJob {
    fn tasks_from(&self, index: u64) -> impl Iterator<Item = (u64, &Bytes)> {
        from_position(&self.payloads, index)
    }

    pub fn unfinished(&self) -> Vec<Task> {
        let unfinished = self.tasks_from(0).filter(|(index, _)| !self.has_ended.contains(*index as usize));
        unfinished.map(|(index, payload)| Task::new(index, payload.clone())).collect()
    }

    pub fn results_from(&self, cursor: u64) -> ResultsPage {
        let (mut results, mut bytes) = (Vec::new(), 0);
        for (_, result) in from_position(&self.results, cursor) {
            let payload = self.tasks_from(result.index).next().map(|(_, payload)| payload.clone()).unwrap_or_default();
            bytes += payload.len() + result.weight();
            results.push((payload, result.clone()));
            if bytes >= limits::BATCH_BYTES {
                break;
            }
        }
        let cursor = cursor.saturating_add(results.len() as u64);
        ResultsPage { results, cursor, finished: cursor >= self.record.tasks }
    }

    pub fn items_from(&self, first: u64, filter: ItemFilter) -> Page<(u64, Bytes)> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (index, payload) in self.tasks_from(first) {
            if bytes >= limits::FRAME_BYTES {
                return Page { items, next: Some(index) };
            }
            let at = index as usize;
            let is_wanted = match filter {
                ItemFilter::All => true,
                ItemFilter::Failed => self.has_failed[at],
                ItemFilter::Unfinished => !self.has_ended[at] || self.was_interrupted[at],
            };
            // Those passed over count too, which bounds the time that a page takes.
            bytes += if is_wanted { payload.len() + 16 } else { 1 };
            items.extend(is_wanted.then(|| (index, payload.clone())));
        }
        Page { items, next: None }
    }

    /// The result of a task whose output a node keeps.
    pub fn kept_result(&self, index: u64) -> Option<&TaskResult> {
        from_position(&self.results, *self.kept.get(&index)?).next().map(|(_, result)| result)
    }

    /// Returns how many bytes the results add.
    fn add_results(&mut self, results: Arc<Vec<TaskResult>>) -> usize {
        let mut bytes = 0;
        for (position, result) in (self.ended..).zip(results.iter()) {
            let at = result.index as usize;
            self.has_ended.insert(at);
            bytes += result.value.len();
            let Some(detail) = &result.detail else { continue };
            bytes += detail.stdout.len() + detail.stderr.len();
            if let Some(failure) = &detail.failure {
                self.failures += 1;
                self.has_failed.insert(at);
                self.was_interrupted.set(at, failure.kind.is_interruption());
                bytes += if failure.kind.is_interruption() { 0 } else { failure.message.len() };
            }
            if let Some(directory) = detail.kept_in {
                self.kept.insert(result.index, position);
                self.keepers.insert(directory);
            }
        }
        self.bytes += bytes;
        self.results.insert(self.ended, results.clone());
        self.ended += results.len() as u64;
        bytes
    }
}

/// The items of consecutive chunks with their positions, from `position` on.
fn from_position<T>(chunks: &BTreeMap<u64, Arc<Vec<T>>>, position: u64) -> impl Iterator<Item = (u64, &T)> {
    let start = chunks.range(..=position).next_back().map_or(0, |(first, _)| *first);
    chunks.range(start..).flat_map(move |(first, chunk)| {
        let skipped = (position.saturating_sub(*first) as usize).min(chunk.len());
        (first + skipped as u64..).zip(&chunk[skipped..])
    })
}

impl Archive {
    pub fn contains(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub fn get(&self, id: JobId) -> Result<&StoredJob> {
        self.jobs.get(&id).ok_or_else(|| ErrorKind::NotFound.because(format!("there is no detached job {id}")))
    }

    pub fn submitted_by(&self, request_id: &str) -> Option<JobId> {
        self.requests.get(request_id).copied()
    }

    /// Output stops going to the store well before submissions do.
    pub fn is_short_of_room(&self) -> bool {
        self.bytes > limits::STORED_BYTES / 4 * 3
    }

    /// Adds a record to what is in memory.
    pub fn restore(&mut self, record: Record, effects: &mut Effects) {
        let key = record.key();
        match record {
            Record::Job(record) => {
                let (tasks, bytes) = (record.tasks as usize, record.bytes());
                self.requests.extend(record.request_id.clone().map(|request| (request, record.id)));
                self.expiries.extend(record.expiry());
                self.bytes += bytes;
                let job = StoredJob {
                    record,
                    payloads: BTreeMap::new(),
                    results: BTreeMap::new(),
                    ended: 0,
                    failures: 0,
                    has_ended: FixedBitSet::with_capacity(tasks),
                    has_failed: FixedBitSet::with_capacity(tasks),
                    was_interrupted: FixedBitSet::with_capacity(tasks),
                    kept: FxHashMap::default(),
                    keepers: BTreeSet::new(),
                    bytes,
                };
                self.jobs.insert(job.record.id, job);
            }
            Record::Payloads { job, first_index, payloads } if let Some(job) = self.jobs.get_mut(&job) => {
                let bytes: usize = payloads.iter().map(Bytes::len).sum();
                (job.bytes, self.bytes) = (job.bytes + bytes, self.bytes + bytes);
                job.payloads.insert(first_index, payloads);
            }
            Record::Results { job, results, .. } if let Some(job) = self.jobs.get_mut(&job) => {
                self.bytes += job.add_results(results)
            }
            // Left by a submission or a deletion that a crash cut short.
            _ => _ = effects.delete(key),
        }
    }

    /// The finished jobs that must go for a submission to fit, oldest first. Only those that were read may go.
    pub fn room_for(&self, record: &JobRecord, payloads: &[Bytes]) -> Result<Vec<JobId>> {
        let needed = record.bytes() + payloads.iter().map(Bytes::len).sum::<usize>();
        let mut read = self.expiries.iter().map(|(_, id)| &self.jobs[id]).filter(|job| job.record.read.is_some());
        let (mut bytes, mut dropped) = (self.bytes, Vec::new());
        while bytes + needed > limits::STORED_BYTES {
            let job = read.next().ok_or_else(|| {
                let size = |bytes: usize| bytesize::ByteSize(bytes as u64);
                ErrorKind::Exhausted.because(format!(
                    "the job needs {} of the store's {}, and unfinished or unread jobs hold {}; read their results \
                     (`billet job output`), or submit fewer items",
                    size(needed),
                    size(limits::STORED_BYTES),
                    size(bytes)
                ))
            })?;
            bytes -= job.bytes;
            dropped.push(job.record.id);
        }
        Ok(dropped)
    }

    pub fn add(&mut self, record: JobRecord, payloads: Vec<Bytes>, effects: &mut Effects) -> Commit {
        let (job, mut first_index) = (record.id, 0);
        self.restore(Record::Job(record.clone()), effects);
        for chunk in batches(payloads, |payload| payload.len() + 8) {
            let count = chunk.len() as u64;
            self.store(Record::Payloads { job, first_index, payloads: Arc::new(chunk) }, effects);
            first_index += count;
        }
        effects.put(Record::Job(record))
    }

    /// Stores those of the results that are the first for their task. Returns whether the job is finished.
    pub fn add_results(&mut self, id: JobId, results: &[TaskResult], now: Time, effects: &mut Effects) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return true };
        let is_first =
            |result: &&TaskResult| result.index < job.record.tasks && !job.has_ended.put(result.index as usize);
        let results: Vec<_> = results.iter().filter(is_first).cloned().collect();
        let (cursor, is_finished) = (job.ended, job.ended + results.len() as u64 == job.record.tasks);
        if !results.is_empty() {
            self.store(Record::Results { job: id, cursor, results: Arc::new(results) }, effects);
            effects.changed_jobs.push(id);
        }
        if is_finished {
            self.update(id, effects, |record| _ = record.finished.get_or_insert(now));
        }
        is_finished
    }

    fn store(&mut self, record: Record, effects: &mut Effects) {
        effects.put(record.clone());
        self.restore(record, effects);
    }

    pub fn mark_stopped(&mut self, id: JobId, failure: Failure, effects: &mut Effects) {
        self.update(id, effects, |record| record.stopped = record.finished.is_none().then_some(failure));
    }

    pub fn update(&mut self, id: JobId, effects: &mut Effects, change: impl FnOnce(&mut JobRecord)) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let before = job.record.clone();
        change(&mut job.record);
        if job.record != before {
            if let Some(expiry) = before.expiry() {
                self.expiries.remove(&expiry);
            }
            self.expiries.extend(job.record.expiry());
            effects.put(Record::Job(job.record.clone()));
        }
    }

    pub fn next_expired(&self, now: Time) -> Option<JobId> {
        self.expiries.first().filter(|(time, _)| *time <= now).map(|(_, id)| *id)
    }

    pub fn remove(&mut self, id: JobId, effects: &mut Effects) -> Option<StoredJob> {
        let job = self.jobs.remove(&id)?;
        if let Some(request) = job.record.request_id.as_ref() {
            self.requests.remove(request);
        }
        if let Some(expiry) = job.record.expiry() {
            self.expiries.remove(&expiry);
        }
        self.bytes -= job.bytes;
        effects.delete(Key::Job(id));
        job.payloads.keys().for_each(|first| _ = effects.delete(Key::Payloads(id, *first)));
        job.results.keys().for_each(|cursor| _ = effects.delete(Key::Results(id, *cursor)));
        Some(job)
    }
}
