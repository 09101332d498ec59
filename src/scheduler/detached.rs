//! Running detached jobs, for which the store takes the owner's part.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;

use super::{Commit, Scheduler};
use crate::model::{
    DirectoryId, ErrorKind, Failure, JobId, JobSpec, NodeId, Result,
    messages::{Report, ToNode, Urgency},
    records::JobRecord,
    views::{ItemFilter, JobView, Page, ResultsPage},
};

impl Scheduler {
    pub fn submit(&mut self, spec: Arc<JobSpec>, payloads: Vec<Bytes>, request_id: Option<String>) -> Result<JobView> {
        if let Some(first) = request_id.as_ref().and_then(|request| self.archive.submitted_by(request)) {
            return self.job(first);
        }
        let (id, tasks) = (JobId(self.next_id()), payloads.len() as u64);
        let mut record =
            JobRecord { id, spec, tasks, request_id, submitted: self.now, stopped: None, finished: None, read: None };
        let dropped = self.archive.room_for(&record, &payloads)?;
        record.spec = self.admit(id, None, record.spec, false)?;
        for job in dropped {
            self.remove_stored_job(job);
        }
        let stored_in = self.archive.add(record, payloads, &mut self.effects);
        self.start_detached(id, stored_in, false);
        self.clean_up();
        self.job(id)
    }

    fn start_detached(&mut self, id: JobId, stored_in: Commit, is_unsettled: bool) {
        let stored = &self.archive.jobs[&id];
        let (record, tasks, ended) = (stored.record.clone(), stored.unfinished(), stored.ended);
        let job = self.insert_job(id, None, record.spec, is_unsettled);
        (job.stored_in, job.submitted, job.stopped) =
            (stored_in, record.submitted, record.stopped.or(job.stopped.take()));
        (job.tasks, job.ended) = (ended.total(), ended);
        self.submit_tasks(id, tasks);
    }

    pub(super) fn resume_detached_jobs(&mut self) {
        let unfinished = self.archive.jobs.values().filter(|job| job.record.finished.is_none());
        for id in unfinished.map(|job| job.record.id).collect_vec() {
            // A crash may have come between its last result and the note that it has finished.
            if !self.archive.add_results(id, &[], self.now, &mut self.effects) {
                self.start_detached(id, 0, true);
                self.stop_if_failing(id);
                self.settle_if_possible(id);
            }
        }
    }

    pub(super) fn store_results(&mut self, report: Report) {
        let is_finished = self.archive.add_results(report.job, report.body.results(), self.now, &mut self.effects);
        // Only the archive knows which results it has had before.
        if let (Some(job), Some(stored)) = (self.jobs.get_mut(&report.job), self.archive.jobs.get(&report.job)) {
            job.ended = stored.ended;
        }
        self.dispatches.forget_finished(&report, &mut self.effects);
        if let Some(node) = report.node {
            if report.body.results().iter().any(|result| result.detail.as_ref().is_some_and(|it| it.kept_in.is_some()))
            {
                self.note_kept_output(report.job, node);
            }
            self.archive.unacknowledged.push_back((self.effects.latest_commit(), node, report.sequence));
            self.acknowledge_stored_reports(self.effects.durable_commit());
        }
        if let Some(job) = self.jobs.get_mut(&report.job).filter(|job| is_finished && job.owner.is_none()) {
            job.stopped.get_or_insert_with(Failure::cancelled);
            self.cleanups.push_back(super::cleanup::Cleanup::CloseJob(report.job));
        }
    }

    /// A node may keep output that no stored result names, from a run that did not count. That goes with the job too.
    pub(super) fn note_kept_output(&mut self, id: JobId, node: NodeId) {
        match self.archive.jobs.get_mut(&id) {
            Some(job) => _ = job.keepers.insert(self.nodes[&node].spec.directory),
            None => self.effects.nodes.send_after(self.effects.latest_commit(), node, ToNode::DeleteOutput(id)),
        }
    }

    pub(super) fn acknowledge_stored_reports(&mut self, durable: Commit) {
        let mut latest = std::collections::BTreeMap::new();
        while let Some((_, node, sequence)) =
            self.archive.unacknowledged.pop_front_if(|(commit, ..)| *commit <= durable)
        {
            latest.entry(node).and_modify(|latest: &mut u64| *latest = sequence.max(*latest)).or_insert(sequence);
        }
        for (node, sequence) in latest {
            self.acknowledge(0, node, None, sequence, Urgency::Now);
        }
    }

    pub fn cancel_job(&mut self, id: JobId) -> Result<JobView> {
        self.stop_job(id, Failure::cancelled(), 0);
        self.clean_up();
        self.job(id)
    }

    pub fn results(&self, id: JobId, cursor: u64) -> Result<ResultsPage> {
        Ok(self.archive.get(id)?.results_from(cursor))
    }

    /// Notes that someone has had the last of a finished job's results, so that it need not be kept as long.
    pub fn mark_read(&mut self, id: JobId) {
        let now = self.now;
        self.archive
            .update(id, &mut self.effects, |record| record.read = record.read.or(record.finished.and(Some(now))));
    }

    pub fn items(&self, id: JobId, first: u64, filter: ItemFilter) -> Result<Page<(u64, Bytes)>> {
        Ok(self.archive.get(id)?.items_from(first, filter))
    }

    /// The data directory that keeps a task's output, the run that wrote it, and the name of its node.
    pub fn keeper(&self, id: JobId, index: u64) -> Result<(DirectoryId, u64, String)> {
        let detail = self.archive.get(id)?.kept_result(index).and_then(|result| result.detail.as_ref());
        let keeper = detail.and_then(|detail| Some((detail.kept_in?, detail.run, detail.node_name.clone())));
        keeper.ok_or_else(|| ErrorKind::NotFound.because(format!("no node keeps output for task {index} of {id}")))
    }

    pub(super) fn expire_jobs(&mut self) {
        while let Some(id) = self.archive.next_expired(self.now) {
            self.remove_stored_job(id);
        }
    }

    pub fn delete_job(&mut self, id: JobId) -> Result<JobView> {
        if self.archive.get(id)?.record.finished.is_none() {
            return Err(
                ErrorKind::Invalid.because(format!("{id} has unfinished tasks; cancel it, and wait for it to end"))
            );
        }
        let view = self.job(id);
        self.remove_stored_job(id);
        view
    }

    /// A keeper that is away is told when it reports.
    fn remove_stored_job(&mut self, id: JobId) {
        let keepers = self.archive.remove(id, &mut self.effects).into_iter().flat_map(|job| job.keepers);
        for node in keepers.filter_map(|directory| self.directories.get(&directory)) {
            self.effects.nodes.send_after(self.effects.latest_commit(), *node, ToNode::DeleteOutput(id));
        }
    }
}
