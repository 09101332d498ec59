//! What must hold of the lease manager after every pass. Tests check it.
#![cfg(test)]

use itertools::Itertools;

use super::LeaseManager;
use crate::{
    model::{JobId, NodeId, Task},
    scheduler::key::Reuse,
};

impl LeaseManager {
    pub fn check(&self) {
        assert!(self.actions.is_empty(), "an action was not carried out");
        for (key, entry) in &self.entries {
            assert!(!entry.can_delete(), "an empty entry is left");
            assert!(entry.queue.is_empty() || entry.all_pipelines_full(), "a task waits while a pipeline has room");
            assert!(entry.leases_wanted == 0 || !entry.queue.is_empty(), "a request outlives its queue");
            assert_eq!(entry.tasks_in_flight, entry.leases.values().map(|lease| lease.pipeline.len()).sum::<usize>());
            for (id, lease) in &entry.leases {
                assert!(self.key_of_lease[id] == *key && self.nodes[&lease.place.node].leases.contains(id));
                assert!(!lease.is_idle() || entry.key.reuse != Reuse::Shared, "an idle lease is left");
                let loans = self.on_node(lease.place.node).filter_map(|other| self.lease(other)?.borrowed);
                assert_eq!(lease.lent.0, loans.filter(|loan| loan.lender == *id).map(|loan| loan.cpu.0).sum::<i64>());
                assert!(lease.lent <= entry.key.cpu(), "a loan is counted twice");
            }
        }
        assert_eq!(self.key_of_lease.len(), self.nodes.values().map(|node| node.leases.len()).sum::<usize>());
        for (job, tasks) in &self.jobs {
            assert!(self.holding(*job).all(|(id, lease)| lease.tasks_of(*job).count() == tasks.in_flight[&id]));
        }
        let in_flight: usize = self.entries().map(|entry| entry.tasks_in_flight).sum();
        assert_eq!(in_flight, self.jobs.keys().map(|job| self.in_flight_count(*job)).sum::<usize>());
        let keys_in_group = self.entries().filter_map(|entry| entry.key.pool.group()).counts();
        assert_eq!(self.keys_in_group, keys_in_group.into_iter().collect());
    }

    /// Lists the job's tasks that are queued or in flight.
    pub fn tasks_of(&self, job: JobId) -> impl Iterator<Item = &Task> {
        let queued = self.key_of(job).into_iter().flat_map(move |key| self.entries[&key].queue.tasks_of(job));
        queued.chain(self.holding(job).flat_map(move |(_, lease)| lease.tasks_of(job)))
    }

    pub fn takes_tasks(&self, node: NodeId) -> bool {
        self.nodes[&node].takes_tasks
    }

    pub fn known_jobs(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }
}
