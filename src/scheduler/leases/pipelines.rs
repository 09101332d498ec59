//! The tasks in flight: where each job's are, and how they leave their pipelines.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::{
    LeaseManager,
    lease::{Lease, Status},
    window::TaskLengthEstimate,
};
use crate::model::{JobId, LeaseId, NodeId, OwnerId, Task, Time, messages::HeldPipeline};

/// What a report says about the speed of a lease's tasks.
pub struct Progress {
    pub finished: usize,
    pub succeeded: usize,
    /// How long the tasks ran, together.
    pub busy: Duration,
}

impl LeaseManager {
    pub fn in_flight_count(&self, job: JobId) -> usize {
        self.jobs.get(&job).map_or(0, |tasks| tasks.in_flight.values().sum())
    }

    pub fn has_in_flight(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|tasks| !tasks.in_flight.is_empty())
    }

    pub fn holds(&self, lease: LeaseId, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|tasks| tasks.in_flight.contains_key(&lease))
    }

    /// Lists the leases that hold any of the job's tasks.
    pub fn holding(&self, job: JobId) -> impl Iterator<Item = (LeaseId, &Lease)> {
        let ids = self.jobs.get(&job).into_iter().flat_map(|tasks| tasks.in_flight.keys());
        ids.map(|id| (*id, self.lease(*id).expect("a lease with tasks is live")))
    }

    /// Has the next pass review the leases that hold any of the job's tasks.
    pub fn review_holding(&mut self, job: JobId) {
        for id in self.holding(job).map(|(id, _)| id).collect_vec() {
            self.mark_changed(id);
        }
    }

    pub fn change_in_flight(&mut self, job: JobId, mut change: impl FnMut(&mut Task)) {
        for id in self.holding(job).map(|(id, _)| id).collect_vec() {
            self.mark_changed(id);
            self.lease_mut(id).expect("a lease with tasks is live").change_tasks_of(job, &mut change);
        }
    }

    pub(super) fn add_to_pipeline(&mut self, id: LeaseId, job: JobId, tasks: &[Task]) {
        let entry = self.entry_mut(self.key_of_lease[&id]);
        entry.leases.get_mut(&id).expect("the lease is in its key's entry").push(job, tasks);
        entry.tasks_in_flight += tasks.len();
        *self.jobs.entry(job).or_default().in_flight.entry(id).or_default() += tasks.len();
    }

    /// Returns those of the tasks that were in the pipeline, and the owners that ran inside them.
    pub fn take_in_flight(
        &mut self,
        node: NodeId,
        id: LeaseId,
        job: JobId,
        indexes: impl Iterator<Item = u64>,
    ) -> (Vec<Task>, Vec<OwnerId>) {
        let Some(entry) = self.entry_on(node, id) else { return Default::default() };
        let lease = entry.leases.get_mut(&id).expect("the lease is in its key's entry");
        let tasks = lease.take(job, indexes);
        let orphans = lease.take_orphans();
        entry.tasks_in_flight -= tasks.len();
        if !tasks.is_empty() {
            self.mark_changed(id);
            let in_flight = &mut self.jobs.get_mut(&job).expect("the tasks were counted").in_flight;
            match in_flight[&id] - tasks.len() {
                0 => in_flight.remove(&id),
                left => in_flight.insert(id, left),
            };
        }
        (tasks, orphans)
    }

    /// Updates the estimates that windows follow: the length of the key's tasks, and the round trip to the node.
    pub fn note_progress(&mut self, node: NodeId, id: LeaseId, progress: Progress, now: Time) {
        let Progress { finished, succeeded, busy } = progress;
        let Some(entry) = self.entry_on(node, id) else { return };
        // A report with a failure is not measured, since a failed task does not show how long the work takes.
        if succeeded == finished {
            entry.estimate.measure(finished, busy);
        }
        let lease = entry.leases.get_mut(&id).expect("the lease is in its key's entry");
        if finished > 0 {
            if lease.status == Status::Slow {
                lease.status = Status::Open;
            }
            if let Some(sent) = lease.sent_when_idle.take() {
                self.node_mut(node).round_trip.measure(now.saturating_sub(sent).saturating_sub(busy));
            }
        }
        self.loans.unblock(id);
    }

    /// The node has recalled tasks from behind one that ran far longer than expected, so the whole key's estimate
    /// starts afresh.
    pub fn reset_estimate(&mut self, node: NodeId, id: LeaseId) {
        let Some(entry) = self.entry_on(node, id) else { return };
        entry.estimate = TaskLengthEstimate::default();
        if let Some(lease) = entry.leases.get_mut(&id).filter(|lease| lease.status == Status::Open) {
            lease.status = Status::Slow;
        }
    }

    /// Compares a pipeline with what its node reports after a broken stream. Returns the tasks that the node lacks.
    pub fn reconcile(&mut self, id: LeaseId, held: Option<&HeldPipeline>) -> BTreeMap<JobId, Vec<u64>> {
        let entry = self.entry_mut(self.key_of_lease[&id]);
        entry.ranks.forget_stop(id);
        let lease = entry.leases.get_mut(&id).expect("the lease is in its key's entry");
        // The agent drops the leases whose pipelines are empty.
        if held.is_none() {
            lease.status = Status::Retiring;
        }
        let held: FxHashSet<_> =
            held.iter().flat_map(|held| &held.tasks).map(|(job, task)| (*job, task.index)).collect();
        let sent = lease.pipeline.iter().map(|(job, task)| (*job, task.index));
        let missing = sent.filter(|task| !held.contains(task)).into_group_map().into_iter().collect();
        self.mark_changed(id);
        missing
    }
}
