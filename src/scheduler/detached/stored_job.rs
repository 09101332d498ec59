//! One detached job as the store has it: its payloads, its results, and what they weigh.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use crate::model::{
    DirectoryId, JobId, OutcomeCounts, Task, TaskResult, Time, limits,
    records::{JobRecord, Key},
    views::{ItemFilter, Page, ResultsPage},
};

/// What a task counts for beside its payload: its place in memory, and its result without output.
const TASK_BYTES: usize = 3 * limits::TASK_OVERHEAD_BYTES;

const JOB_BYTES: usize = 1024;

pub struct StoredJob {
    pub record: JobRecord,
    /// Each chunk is keyed by the index of its first task.
    payloads: BTreeMap<u64, Arc<Vec<Bytes>>>,
    /// Each chunk is keyed by the number of results before it.
    results: BTreeMap<u64, Arc<Vec<TaskResult>>>,
    pub ended: OutcomeCounts,
    has_ended: FixedBitSet,
    has_failed: FixedBitSet,
    was_interrupted: FixedBitSet,
    /// The tasks whose output a node keeps, with the position of their result.
    kept: FxHashMap<u64, u64>,
    pub output_directories: BTreeSet<DirectoryId>,
    pub bytes: usize,
}

impl JobRecord {
    pub(super) fn expiry(&self) -> Option<(Time, JobId)> {
        let unread = self.finished? + limits::UNREAD_JOB_RETENTION;
        Some((self.read.map_or(unread, |read| read + limits::READ_JOB_RETENTION), self.id))
    }

    pub(super) fn bytes(&self) -> usize {
        let env: usize = self.spec.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        JOB_BYTES
            + self.spec.context.len()
            + self.spec.program.to_string().len()
            + env
            + self.tasks as usize * TASK_BYTES
    }
}

impl StoredJob {
    pub fn new(record: JobRecord) -> Self {
        let flags = FixedBitSet::with_capacity(record.tasks as usize);
        Self {
            bytes: record.bytes(),
            record,
            payloads: BTreeMap::new(),
            results: BTreeMap::new(),
            ended: OutcomeCounts::default(),
            has_ended: flags.clone(),
            has_failed: flags.clone(),
            was_interrupted: flags,
            kept: FxHashMap::default(),
            output_directories: BTreeSet::new(),
        }
    }

    /// Lists the keys of its records. The job's own comes first, so that a deletion that is cut short leaves no job
    /// with parts missing.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let id = self.record.id;
        let payloads = self.payloads.keys().map(move |first| Key::Payloads(id, *first));
        [Key::Job(id)]
            .into_iter()
            .chain(payloads)
            .chain(self.results.keys().map(move |cursor| Key::Results(id, *cursor)))
    }

    /// Notes that the task has ended. Returns false if it had before, or is not of this job.
    pub fn mark_ended(&mut self, index: u64) -> bool {
        index < self.record.tasks && !self.has_ended.put(index as usize)
    }

    /// Returns how many bytes the payloads add.
    pub fn add_payloads(&mut self, first_index: u64, payloads: Arc<Vec<Bytes>>) -> usize {
        let bytes = payloads.iter().map(Bytes::len).sum();
        self.bytes += bytes;
        self.payloads.insert(first_index, payloads);
        bytes
    }

    fn tasks_from(&self, index: u64) -> impl Iterator<Item = (u64, &Bytes)> {
        from_position(&self.payloads, index)
    }

    pub fn unfinished(&self) -> Vec<Task> {
        let unfinished = self.tasks_from(0).filter(|(index, _)| !self.has_ended.contains(*index as usize));
        unfinished.map(|(index, payload)| Task::new(index, payload.clone())).collect()
    }

    pub fn results_from(&self, cursor: u64) -> ResultsPage {
        let mut results = Vec::new();
        let mut bytes = 0;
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
        let mut items = Vec::new();
        let mut bytes = 0;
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
            // Skipped items count too, which limits the time that a page takes.
            bytes += if is_wanted { payload.len() + 16 } else { 1 };
            if is_wanted {
                items.push((index, payload.clone()));
            }
        }
        Page { items, next: None }
    }

    /// The result of a task whose output a node keeps.
    pub fn kept_result(&self, index: u64) -> Option<&TaskResult> {
        from_position(&self.results, *self.kept.get(&index)?).next().map(|(_, result)| result)
    }

    /// Returns how many bytes the results add.
    pub fn add_results(&mut self, results: Arc<Vec<TaskResult>>) -> usize {
        let cursor = self.ended.total();
        let mut bytes = 0;
        for (position, result) in (cursor..).zip(results.iter()) {
            let at = result.index as usize;
            self.has_ended.insert(at);
            bytes += result.value.len();
            let Some(detail) = &result.detail else { continue };
            bytes += detail.stdout.len() + detail.stderr.len();
            if let Some(failure) = &detail.failure {
                self.has_failed.insert(at);
                self.was_interrupted.set(at, failure.kind.is_interruption());
                bytes += if failure.kind.is_interruption() { 0 } else { failure.message.len() };
            }
            if let Some(directory) = detail.kept_in {
                self.kept.insert(result.index, position);
                self.output_directories.insert(directory);
            }
        }
        self.bytes += bytes;
        self.ended.count(results.iter().map(TaskResult::failure_kind));
        self.results.insert(cursor, results);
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
