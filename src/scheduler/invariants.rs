//! What must hold of the whole state after every pass. Tests check it.
#![cfg(test)]

use super::{Scheduler, placement::Capacity};
use crate::model::{Amount, Resource};

fn assert_same(found: &Capacity, expected: &Capacity, what: &str) {
    assert_eq!((found.amounts.trimmed(), &found.devices), (expected.amounts.trimmed(), &expected.devices), "{what}");
}

impl Scheduler {
    pub fn check(&self) {
        self.check_ledgers();
        self.check_entries();
        for (id, job) in &self.jobs {
            for (lease, count) in &job.in_flight {
                assert_eq!(self.leases.lease(*lease).map(|lease| lease.tasks_of(*id).count()), Some(*count));
            }
            assert_eq!(job.unsettled.is_some(), self.unsettled.contains(id));
        }
    }

    /// What is free is what there is, less the bundles and the leases, and never less than nothing.
    fn check_ledgers(&self) {
        for (pool, slot, host) in
            self.pools.iter().flat_map(|(id, pool)| pool.hosts().iter().map(move |(slot, host)| (id, slot, host)))
        {
            let (node, mut left) = (&self.nodes[&host.node], host.total.clone());
            for (group, index) in node.bundles.iter().filter(|_| pool.is_none()) {
                let (.., share) = self.groups.live[group].record.shares().find(|(at, ..)| at == index).unwrap();
                left.add(&share, -1);
            }
            assert_same(&host.unreserved, &left, "unreserved");
            let leases = node.leases.iter().map(|id| self.leases.lease(*id).unwrap());
            leases
                .filter(|lease| (lease.pool, lease.slot) == (pool, slot))
                .for_each(|lease| left.add(&lease.share, -1));
            assert_same(&host.free, &left, "free");
            assert!(left.amounts.named().all(|(_, amount)| amount >= Amount::ZERO), "overcommitted: {left:?}");
            assert!(left.devices.iter().all(|left| *left >= 0), "a GPU is overcommitted: {left:?}");
        }
    }

    fn check_entries(&self) {
        for entry in self.leases.entries() {
            assert!(!entry.can_delete(), "an empty entry is left");
            assert!(entry.queue.is_empty() || entry.all_pipelines_full(), "a task waits while a pipeline has room");
            assert!(entry.leases_wanted == 0 || !entry.queue.is_empty(), "a request outlives its queue");
            assert_eq!(entry.tasks_in_flight, entry.leases.values().map(|lease| lease.pipeline.len()).sum::<usize>());
            for (id, lease) in &entry.leases {
                assert!(!lease.is_idle() || entry.key.gang.is_some(), "an idle lease is left");
                let loans =
                    self.nodes[&lease.node].leases.iter().filter_map(|other| self.leases.lease(*other)?.borrowed);
                assert_eq!(
                    lease.lent.0,
                    loans.filter(|(lender, _)| lender == id).map(|(_, amount)| amount.0).sum::<i64>()
                );
                assert!(lease.lent <= entry.key.need.resources.get(&Resource::Cpu), "a loan is counted twice");
            }
        }
    }
}
