//! What comes back from a pipeline: results, output, and tasks that were given back or lost.

use std::time::Duration;

use itertools::Itertools;

use super::{Scheduler, tasks::weight_of};
use crate::model::{
    Blame, Failure, JobId, LeaseId, NodeId, OwnerId, Task, TaskResult,
    messages::{Cause, Report},
};

impl Scheduler {
    pub(super) fn take_report(
        &mut self,
        node: NodeId,
        owner: Option<OwnerId>,
        lease: LeaseId,
        report: Report,
        busy: Duration,
    ) {
        let (job, results) = (report.job, report.body.results());
        let finished = self.leave_pipeline(node, lease, job, results.iter().map(|result| result.index));
        // Failures say nothing of how long the work takes.
        let successes = results.iter().filter(|result| result.failure().is_none()).count();
        let measured = if successes == finished.len() { successes } else { 0 };
        if let Some(round_trip) = self.leases.note_progress(node, lease, finished.len(), measured, busy, self.now)
            && let Some(node) = self.nodes.get_mut(&node)
        {
            node.measure_round_trip(round_trip);
        }
        if self.jobs.get(&job).is_some_and(|job| job.unsettled.is_none()) {
            self.change_credit(job, -weight_of(&finished));
        }
        if !finished.is_empty() {
            self.judge_node(job, node, results.iter().map(|result| result.failure()));
        }
        if owner.is_none_or(|owner| self.is_news_to(owner, node, report.sequence)) {
            let acknowledge_now = report.acknowledge_now || self.nodes[&node].is_draining;
            self.deliver(owner, Report { node: Some(node), acknowledge_now, ..report });
        }
        self.tidy_up_job(job);
    }

    /// Passes a report on to the job's owner, or to the store.
    pub(super) fn deliver(&mut self, owner: Option<OwnerId>, report: Report) {
        let (id, results) = (report.job, report.body.results());
        let failures = || results.iter().map(TaskResult::failure_kind);
        let has_failures = failures().any(|failure| failure.is_some());
        self.counters.counts.ended.count(failures());
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.owner == owner) {
            for marked in [&mut job.cancelled, &mut job.not_to_start].into_iter().filter(|marked| !marked.is_empty()) {
                results.iter().for_each(|result| _ = marked.remove(&result.index));
            }
            match &mut job.unsettled {
                // The owner may have had these from an earlier server, so they are counted when the job settles.
                Some(unsettled) => {
                    unsettled.finished.extend(results.iter().map(|result| (result.index, result.failure_kind())))
                }
                None if owner.is_some() => job.ended.count(failures()),
                None => {}
            }
        }
        match owner {
            Some(owner) => {
                let after = self.jobs.get(&id).filter(|_| has_failures).map_or(0, |job| job.stopped_in);
                self.deliver_to_owner(owner, report, after);
            }
            None => self.store_results(report),
        }
        if has_failures {
            self.stop_if_failing(id);
        }
    }

    pub(super) fn take_back(&mut self, node: NodeId, lease: LeaseId, job: JobId, indexes: &[u64], cause: Cause) {
        let mut tasks = self.leave_pipeline(node, lease, job, indexes.iter().copied());
        if tasks.is_empty() {
            return;
        }
        tasks.iter().for_each(|task| self.dispatches.forget(job, task.index, &mut self.effects));
        match cause {
            Cause::Blameless => {}
            Cause::Recalled => {
                self.counters.counts.recalled += tasks.len() as u64;
                self.leases.fall_back(lease);
            }
            Cause::Retry => {
                tasks.iter_mut().for_each(|task| task.attempt = task.attempt.saturating_add(1));
                self.counters.counts.retried += tasks.len() as u64;
                self.judge_retried(job, node);
            }
            Cause::CannotStart(failure) if !self.avoid_node(job, node) => {
                self.fail_tasks(job, std::mem::take(&mut tasks), failure);
            }
            Cause::CannotStart(_) => {}
            Cause::Shortage(lacking) => {
                self.shortages.note(node, lacking, self.now);
                self.change_node(node, |node| node.is_paused = true);
            }
        }
        self.enqueue(job, tasks);
        self.tidy_up_job(job);
    }

    /// Ends a lease whose node is gone.
    ///
    /// Any task of a pipeline may have been running, since an agent holds results back for a moment. So none is charged
    /// yet, and each runs alone from now on. One that then loses its node again is charged for both.
    pub(super) fn lose_lease(&mut self, id: LeaseId, failure: &Failure, is_charged: bool) {
        let lease = self.leases.lease(id).expect("a node's leases exist");
        let (node, held) = (lease.node, lease.pipeline.iter().map(|(job, task)| (*job, task.index)).collect_vec());
        let was_alone = held.len() == 1;
        for (job, indexes) in &held.into_iter().chunk_by(|(job, _)| *job) {
            let mut tasks = self.leave_pipeline(node, id, job, indexes.map(|(_, index)| index));
            let Some(spec) = self.jobs.get(&job).map(|job| job.spec.clone()) else { continue };
            if was_alone && (is_charged || spec.is_at_most_once()) {
                let task = &mut tasks[0];
                let last_attempt = task.attempt.saturating_add(u32::from(task.blame == Blame::Suspected));
                if spec.has_retry_after(last_attempt) {
                    self.counters.counts.retried += 1;
                    task.attempt = last_attempt.saturating_add(1);
                    task.blame = Blame::Charged;
                } else {
                    self.fail_tasks(job, std::mem::take(&mut tasks), failure.clone());
                }
            } else if is_charged {
                tasks.iter_mut().for_each(|task| task.blame = Blame::Suspected);
            }
            self.enqueue(job, tasks);
            self.tidy_up_job(job);
        }
        self.end_lease(id);
    }

    /// Takes those of the tasks that are in the pipeline out of it, and ends their children.
    pub(super) fn leave_pipeline(
        &mut self,
        node: NodeId,
        lease: LeaseId,
        id: JobId,
        indexes: impl Iterator<Item = u64>,
    ) -> Vec<Task> {
        let (tasks, orphans) = self.leases.take_in_flight(node, lease, id, indexes);
        if let Some(job) = self.jobs.get_mut(&id).filter(|_| !tasks.is_empty()) {
            match job.in_flight[&lease] - tasks.len() {
                0 => job.in_flight.remove(&lease),
                left => job.in_flight.insert(lease, left),
            };
        }
        for owner in orphans {
            self.cleanups.push_back(super::cleanup::Cleanup::EndOwner(owner, "its parent task ended"));
        }
        tasks
    }
}
