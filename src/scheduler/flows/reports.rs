//! Tasks leave their pipelines: they finish, their node gives them back, or their node is lost.

use std::time::Duration;

use itertools::Itertools;

use super::{Cleanup, nodes::Departure};
use crate::{
    model::{
        Blame, Failure, FailureKind, JobId, LeaseId, NodeId, Recipient, Task, TaskResult,
        messages::{Cause, Report},
    },
    scheduler::{Scheduler, jobs::weight_of, leases::Progress, nodes::NodeEvent},
};

impl Scheduler {
    pub(super) fn take_report(
        &mut self,
        node: NodeId,
        recipient: Recipient,
        lease: LeaseId,
        report: Report,
        busy: Duration,
    ) {
        let job = report.job;
        let results = report.body.results();
        let finished = self.take_in_flight(node, lease, job, results.iter().map(|result| result.index));
        let succeeded = results.iter().filter(|result| result.failure().is_none()).count();
        self.leases.note_progress(node, lease, Progress { finished: finished.len(), succeeded, busy }, self.now);
        if !finished.is_empty() {
            if succeeded < results.len() {
                for result in results {
                    if let Some(failure) = result.failure().filter(|it| it.kind == FailureKind::OutOfMemory) {
                        self.record_kill_for_memory(node, job, result.index, failure);
                    }
                }
            }
            // While a job recovers, only the tasks that its owner sends again take credit, not those in pipelines.
            if !self.jobs[job].is_recovering() {
                self.jobs.release_credit(job, weight_of(&finished));
            }
            self.record_outcomes(job, node, results.iter().map(TaskResult::failure_kind));
        }
        self.deliver_once(node, recipient, report);
        self.forget_job_when_done(job);
    }

    pub(super) fn take_back(&mut self, node: NodeId, lease: LeaseId, job: JobId, indexes: &[u64], cause: Cause) {
        let mut tasks = self.take_in_flight(node, lease, job, indexes.iter().copied());
        if tasks.is_empty() {
            return;
        }
        for task in &tasks {
            self.at_most_once.forget(job, task.index, &mut self.effects);
        }
        match cause {
            Cause::Requeue => {}
            Cause::Recalled => {
                self.counters.counts.recalled += tasks.len() as u64;
                self.leases.reset_estimate(node, lease);
            }
            Cause::Retry => {
                for task in &mut tasks {
                    task.attempt = task.attempt.saturating_add(1);
                }
                self.count_retries(job, tasks.len());
                self.record_outcomes(job, node, [Some(FailureKind::Failed)].into_iter());
            }
            Cause::CannotStart(failure) => {
                if !self.try_avoid_nodes(job, &[node]) {
                    self.fail_tasks(job, std::mem::take(&mut tasks), failure);
                }
            }
            Cause::OutOfMemory(failure, need) => {
                self.record_kill_for_memory(node, job, tasks[0].index, &failure);
                let booked = self.leases.lease(lease).map_or(0, |lease| lease.place.share.resources.memory_bytes());
                self.retry_with_more_memory(job, &mut tasks, booked, failure, need);
            }
            Cause::Shortage(lacking) => {
                self.nodes.note_shortage(node, lacking, self.now);
                self.change_node(node, NodeEvent::Paused);
            }
        }
        self.enqueue(job, tasks);
        self.forget_job_when_done(job);
    }

    pub(super) fn count_retries(&mut self, job: JobId, count: usize) {
        self.counters.counts.retried += count as u64;
        self.jobs.count_retries(job, count as u64);
    }

    /// Ends a lease whose node is gone, and queues its tasks again.
    ///
    /// Any task of a pipeline may have been running, since an agent holds results back for a moment. So if the pipeline
    /// had several tasks, none spends a retry yet, and each runs alone from now on. If such a task loses its node
    /// again, it spends two retries.
    pub(super) fn lose_lease(&mut self, node: NodeId, id: LeaseId, failure: &Failure, departure: Departure) {
        let pipeline = &self.leases.lease(id).expect("a node's leases exist").pipeline;
        let held = pipeline.iter().map(|(job, task)| (*job, task.index)).collect_vec();
        let was_alone = held.len() == 1;
        for (job, indexes) in &held.into_iter().chunk_by(|(job, _)| *job) {
            let mut tasks = self.take_in_flight(node, id, job, indexes.map(|(_, index)| index));
            let spec = &self.jobs[job].spec;
            if was_alone && (departure == Departure::Lost || spec.is_at_most_once()) {
                let task = &mut tasks[0];
                let last_attempt = task.attempt.saturating_add(u32::from(task.blame == Blame::Suspected));
                if spec.retries_after(failure.kind, last_attempt) {
                    self.count_retries(job, 1);
                    task.attempt = last_attempt.saturating_add(1);
                    task.blame = Blame::Charged;
                } else {
                    self.fail_tasks(job, std::mem::take(&mut tasks), failure.clone());
                }
            } else if departure == Departure::Lost {
                for task in &mut tasks {
                    task.blame = Blame::Suspected;
                }
            }
            self.enqueue(job, tasks);
            self.forget_job_when_done(job);
        }
        self.leases.end_lease(id);
        self.apply_lease_actions();
    }

    /// Returns those of the tasks that were in the pipeline. The owners that ran inside them will be ended.
    fn take_in_flight(
        &mut self,
        node: NodeId,
        lease: LeaseId,
        job: JobId,
        indexes: impl Iterator<Item = u64>,
    ) -> Vec<Task> {
        let (tasks, orphans) = self.leases.take_in_flight(node, lease, job, indexes);
        self.cleanups.extend(orphans.into_iter().map(|owner| Cleanup::EndOwner(owner, "its parent task ended")));
        tasks
    }
}
