//! Detached jobs are submitted, resumed and deleted. The store takes the place of their owner.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;

use crate::{
    model::{
        ErrorKind, Failure, JobId, JobSpec, Recipient, Result, messages::ToNode, records::JobRecord, views::JobView,
    },
    scheduler::{Commit, Scheduler, jobs::NewJob, outbox::NO_WRITE},
};

impl Scheduler {
    pub fn submit(&mut self, spec: Arc<JobSpec>, payloads: Vec<Bytes>, request_id: Option<String>) -> Result<JobView> {
        if let Some(first) = request_id.as_ref().and_then(|request| self.detached.submitted_by(request)) {
            return self.job(first);
        }
        let mut id = JobId(self.ids.next());
        // Owners choose the ids of their jobs, so this id may be in use already.
        while self.jobs.get(id).is_some() {
            id = JobId(self.ids.next());
        }
        let tasks = payloads.len() as u64;
        let mut record =
            JobRecord { id, spec, tasks, request_id, submitted: self.now, stopped: None, finished: None, read: None };
        // Older jobs are deleted only once it is certain that this one is accepted.
        let to_delete = self.detached.room_for(&record, &payloads)?;
        if record.waits_for_others() {
            self.check_dependent(&record.spec)?;
            self.detached.add(record, payloads, &mut self.effects);
        } else {
            record.spec = self.admit(id, None, record.spec, false)?;
            let stored_by_commit = self.detached.add(record, payloads, &mut self.effects);
            self.start_detached(id, stored_by_commit, false);
        }
        for job in to_delete {
            self.remove_stored_job(job);
        }
        self.clean_up();
        self.job(id)
    }

    pub(super) fn start_detached(&mut self, id: JobId, stored_by_commit: Commit, is_recovering: bool) {
        let stored = self.detached.find(id).expect("the job is stored");
        let job = NewJob {
            spec: stored.record.spec.clone(),
            recipient: Recipient::Store,
            state: self.first_state(&stored.record.spec, stored.record.stopped.clone()),
            is_recovering,
            submitted: stored.record.submitted,
            stored_by_commit,
            ended: stored.ended,
        };
        self.jobs.insert(id, job);
        self.submit_tasks(id, stored.unfinished());
    }

    pub(super) fn resume_detached_jobs(&mut self) {
        let unfinished = self
            .detached
            .starting_at(JobId(0))
            .filter(|job| job.record.finished.is_none() && !job.record.waits_for_others());
        for id in unfinished.map(|job| job.record.id).collect_vec() {
            // A crash may have come after the job's last result was stored and before the job was marked as finished.
            let is_finished = self.detached.add_results(id, &[], self.now, &mut self.effects);
            if !is_finished {
                self.start_detached(id, NO_WRITE, true);
                self.stop_if_past_failure_limit(id);
                self.try_finish_recovery(id);
            }
        }
    }

    pub fn cancel_job(&mut self, id: JobId) -> Result<JobView> {
        self.fail_if_waiting(id, Failure::cancelled());
        self.stop_job(id, Failure::cancelled(), NO_WRITE);
        self.clean_up();
        self.job(id)
    }

    /// Tells the scheduler that somebody has read the last of a finished job's results.
    pub fn mark_read(&mut self, id: JobId) {
        self.detached.mark_read(id, self.now, &mut self.effects);
    }

    pub(super) fn expire_jobs(&mut self) {
        while let Some(id) = self.detached.next_expired(self.now) {
            self.remove_stored_job(id);
        }
    }

    pub fn delete_job(&mut self, id: JobId) -> Result<JobView> {
        if self.detached.get(id)?.record.finished.is_none() {
            return Err(
                ErrorKind::Invalid.because(format!("{id} has unfinished tasks; cancel it, and wait for it to end"))
            );
        }
        let view = self.job(id);
        self.remove_stored_job(id);
        self.history.remove_job(id);
        self.store_history();
        view
    }

    /// Deletes the job once its dependents have seen how it ended, and tells nodes to delete its output.
    /// A node that is away is told when it reconnects.
    fn remove_stored_job(&mut self, id: JobId) {
        self.review_dependents_of(id);
        self.clean_up();
        let directories =
            self.detached.remove(id, &mut self.effects).into_iter().flat_map(|job| job.output_directories);
        for node in directories.filter_map(|directory| self.nodes.on_directory(directory)) {
            self.effects.send(node, ToNode::DeleteOutput(id));
        }
    }
}
