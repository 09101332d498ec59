//! Jobs and owners end.
//!
//! A step that would end one in the middle of other work is queued instead, and the queue is emptied at the end of the
//! event. So a job that a function has looked up is still there after any call that it makes.

use crate::{
    model::{
        Failure, JobId, Location, OwnerId, Recipient, Selection,
        messages::{ToNode, Urgency},
        records::Key,
    },
    scheduler::{Scheduler, jobs::Stop, outbox::NO_WRITE},
};

pub enum Cleanup {
    StopJob(JobId, Failure),
    CloseJob(JobId),
    /// Forget the job if nothing needs it any more.
    ForgetJob(JobId),
    EndOwner(OwnerId, &'static str),
}

impl Scheduler {
    /// Runs the queued cleanups. Every event ends with this, so that its reply also waits for their writes.
    pub(super) fn clean_up(&mut self) {
        while let Some(cleanup) = self.cleanups.pop_front() {
            match cleanup {
                Cleanup::StopJob(job, failure) => self.stop_job(job, failure, NO_WRITE),
                Cleanup::CloseJob(job) => self.close_job(job),
                Cleanup::ForgetJob(job) => self.forget_job_if_done(job),
                Cleanup::EndOwner(owner, why) => self.end_owner(owner, why),
            }
        }
    }

    pub(super) fn end_owner(&mut self, id: OwnerId, why: &str) {
        if !self.owners.contains(id) {
            return;
        }
        let acknowledgements = self.owners.remove(id);
        self.leases.forget_owner(id);
        self.values.doubt_needs(id);
        self.values.release_unconfirmed(id);
        self.values.remove_store(Location::Owner(id), "its owner has ended");
        // The groups' records are written first, since none may name an owner that is not stored.
        for group in self.groups.owned_by(id) {
            self.end_group(group);
        }
        self.at_most_once.forget_owner(id, &mut self.effects);
        let commit = self.effects.delete(Key::Owner(id));
        for job in self.jobs.of_owner(id).ids.clone() {
            self.close_job(job);
        }
        for handle in self.handles.of_owner(id) {
            self.close_handle(handle);
        }
        for actor in self.actors.owned_by(id) {
            self.end_with_owner(actor);
        }
        // The acknowledgements wait until the owner's removal is durable. A crash before then would restore the owner,
        // which would need the reports.
        self.acknowledge(commit, Recipient::Owner(id), acknowledgements);
        let is_connected = |node| self.nodes.get(node).is_some_and(|node| node.is_reconciled);
        self.programs.end(id, why, is_connected, &mut self.effects);
    }

    /// Stops a job whose results nobody wants any more.
    pub(super) fn close_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        // If the job is closed because its owner has ended, the owner's removal must be durable before the tasks stop.
        let has_owner = job.owner().is_some_and(|owner| self.owners.contains(owner));
        let stored_by_commit = if has_owner { NO_WRITE } else { self.effects.latest_commit() };
        self.record_end_of_job(id);
        let was_open = self.jobs.close(id, Stop { failure: Failure::cancelled(), stored_by_commit });
        // The job's leases are reviewed, since the ranks of a gang that was recovering still wait for their verdict.
        self.leases.review_holding(id);
        if was_open {
            self.end_tasks(id, Selection::All, Failure::cancelled());
        }
        self.forget_job_when_done(id);
    }

    pub(super) fn forget_job_when_done(&mut self, id: JobId) {
        self.cleanups.push_back(Cleanup::ForgetJob(id));
    }

    /// Removes the group that was made for a finished gang, and forgets a closed job with no task in flight.
    fn forget_job_if_done(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        let group = job.spec.group;
        if self.is_finished_gang(id) {
            self.remove_groups_of_ended_gangs(group);
        }
        let job = &self.jobs[id];
        // A node that is not yet reconciled may have named the job and not yet its tasks.
        let are_all_reconciled = || job.defined_on.iter().all(|node| self.nodes[*node].is_reconciled);
        if !(job.is_closed() && !self.leases.has_in_flight(id) && are_all_reconciled()) {
            return;
        }
        let job = self.jobs.remove(id);
        self.leases.forget_job(id);
        for node in job.defined_on {
            self.effects.send_with(Urgency::Later, node, ToNode::ForgetJob(id));
        }
        self.at_most_once.forget_job(job.recipient, id, &mut self.effects);
        self.remove_groups_of_ended_gangs(group);
    }
}
