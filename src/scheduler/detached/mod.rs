//! The detached jobs with their payloads and results. They are kept within a budget and for a limited time.

mod stored_job;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use itertools::Itertools;
use rustc_hash::FxHashMap;
pub use stored_job::StoredJob;

use super::{effects::Effects, outbox::Commit};
use crate::model::{
    DirectoryId, ErrorKind, Failure, JobId, JobSpec, NodeId, Result, TaskResult, Time, limits,
    messages::batches,
    records::{JobRecord, Record},
};

#[derive(Default)]
pub struct DetachedJobs {
    jobs: BTreeMap<JobId, StoredJob>,
    requests: FxHashMap<String, JobId>,
    /// Finished jobs, by when they are deleted.
    expiries: BTreeSet<(Time, JobId)>,
    /// A job, and one that waits for it.
    dependents: BTreeSet<(JobId, JobId)>,
    bytes: usize,
    /// Nodes' reports that are acknowledged once their commit is durable.
    unacknowledged: VecDeque<(Commit, NodeId, u64)>,
}

impl DetachedJobs {
    pub fn find(&self, id: JobId) -> Option<&StoredJob> {
        self.jobs.get(&id)
    }

    pub fn get(&self, id: JobId) -> Result<&StoredJob> {
        self.jobs.get(&id).ok_or_else(|| ErrorKind::NotFound.because(format!("there is no detached job {id}")))
    }

    /// Lists the jobs in the order of their ids, from `first` on.
    pub fn starting_at(&self, first: JobId) -> impl Iterator<Item = &StoredJob> {
        self.jobs.range(first..).map(|(_, job)| job)
    }

    pub fn submitted_by(&self, request_id: &str) -> Option<JobId> {
        self.requests.get(request_id).copied()
    }

    /// The jobs that others wait for.
    pub fn awaited(&self) -> impl Iterator<Item = JobId> {
        self.dependents.iter().map(|(awaited, _)| *awaited).dedup()
    }

    /// The jobs that wait for others.
    pub fn waiting(&self) -> impl Iterator<Item = &JobRecord> {
        self.dependents.iter().map(|(_, dependent)| dependent).unique().map(|id| &self.jobs[id].record)
    }

    pub fn dependents_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.dependents.range((id, JobId(0))..=(id, JobId(u64::MAX))).map(|(_, dependent)| *dependent)
    }

    /// Changes a job that has not started. It is stopped in the same write if there is a failure.
    pub fn replace_spec(&mut self, id: JobId, spec: Arc<JobSpec>, stopped: Option<Failure>, effects: &mut Effects) {
        for awaited in &self.jobs[&id].record.spec.after {
            self.dependents.remove(&(*awaited, id));
        }
        self.dependents.extend(spec.after.iter().map(|awaited| (*awaited, id)));
        self.update(id, effects, |record| (record.spec, record.stopped) = (spec, stopped));
    }

    /// Once this is true, nodes keep all output themselves, which leaves the rest of the budget for submissions.
    pub fn is_short_of_room(&self) -> bool {
        self.bytes > limits::STORED_BYTES / 4 * 3
    }

    /// Adds a record to what is in memory.
    pub fn restore(&mut self, record: Record, effects: &mut Effects) {
        let key = record.key();
        match record {
            Record::Job(record) => {
                self.requests.extend(record.request_id.clone().map(|request| (request, record.id)));
                self.expiries.extend(record.expiry());
                self.dependents.extend(record.spec.after.iter().map(|awaited| (*awaited, record.id)));
                let job = StoredJob::new(record);
                self.bytes += job.bytes;
                self.jobs.insert(job.record.id, job);
            }
            Record::Payloads { job, first_index, payloads } if let Some(job) = self.jobs.get_mut(&job) => {
                self.bytes += job.add_payloads(first_index, payloads)
            }
            Record::Results { job, results, .. } if let Some(job) = self.jobs.get_mut(&job) => {
                self.bytes += job.add_results(results)
            }
            // The record's job is missing, because a crash cut its submission or deletion short.
            _ => _ = effects.delete(key),
        }
    }

    /// Lists the finished jobs that must go for a submission to fit. Only jobs that were read may go, the earliest read
    /// first.
    pub fn room_for(&self, record: &JobRecord, payloads: &[Bytes]) -> Result<Vec<JobId>> {
        let needed = record.bytes() + payloads.iter().map(Bytes::len).sum::<usize>();
        let mut read = self.expiries.iter().map(|(_, id)| &self.jobs[id]).filter(|job| job.record.read.is_some());
        let mut bytes = self.bytes;
        let mut dropped = Vec::new();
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
        let job = record.id;
        let mut first_index = 0;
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
        let results: Vec<_> = results.iter().filter(|result| job.mark_ended(result.index)).cloned().collect();
        let cursor = job.ended.total();
        let is_finished = cursor + results.len() as u64 == job.record.tasks;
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

    /// A finished job whose results have all been read need not be kept as long.
    pub fn mark_read(&mut self, id: JobId, now: Time, effects: &mut Effects) {
        self.update(id, effects, |record| record.read = record.read.or(record.finished.and(Some(now))));
    }

    /// Takes note that the directory has some of the job's output. Returns false if there is no such job.
    pub fn add_output_directory(&mut self, id: JobId, directory: DirectoryId) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        job.output_directories.insert(directory);
        true
    }

    pub fn acknowledge_after(&mut self, commit: Commit, node: NodeId, sequence: u64) {
        self.unacknowledged.push_back((commit, node, sequence));
    }

    /// Returns each node's latest report whose results are now durable.
    pub fn take_acknowledged(&mut self, durable: Commit) -> BTreeMap<NodeId, u64> {
        let mut latest = BTreeMap::new();
        while let Some((_, node, sequence)) = self.unacknowledged.pop_front_if(|(commit, ..)| *commit <= durable) {
            latest.entry(node).and_modify(|latest: &mut u64| *latest = sequence.max(*latest)).or_insert(sequence);
        }
        latest
    }

    #[cfg(test)]
    pub fn check(&self) {
        let pairs = self.jobs.iter().flat_map(|(id, job)| job.record.spec.after.iter().map(|awaited| (*awaited, *id)));
        assert_eq!(self.dependents, pairs.collect());
        assert_eq!(self.bytes, self.jobs.values().map(|job| job.bytes).sum::<usize>());
        assert_eq!(self.expiries, self.jobs.values().filter_map(|job| job.record.expiry()).collect());
    }

    fn update(&mut self, id: JobId, effects: &mut Effects, change: impl FnOnce(&mut JobRecord)) {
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
        job.keys().for_each(|key| _ = effects.delete(key));
        Some(job)
    }
}
