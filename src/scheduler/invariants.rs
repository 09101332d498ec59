//! What must hold of the whole state after every pass. Tests check it.
#![cfg(test)]

use std::fmt::Debug;

use itertools::Itertools;

use super::{Scheduler, placement::Capacity, tasks::weight_of};
use crate::model::{Amount, Resource};

fn assert_same(found: &Capacity, expected: &Capacity, what: &str) {
    assert_eq!((found.amounts.trimmed(), &found.devices), (expected.amounts.trimmed(), &expected.devices), "{what}");
}

impl Scheduler {
    pub fn check(&self) {
        self.check_ledgers();
        self.check_entries();
        self.check_jobs();
        self.check_indexes();
    }

    fn check_jobs(&self) {
        for (id, job) in &self.jobs {
            let leases = job.in_flight.keys().map(|lease| self.leases.lease(*lease).unwrap());
            assert!(leases.clone().map(|lease| lease.tasks_of(*id).count()).eq(job.in_flight.values().copied()));
            assert_eq!(job.unsettled.is_some(), self.unsettled.contains(id));
            let queued = self.leases.entry(job.entry).into_iter().flat_map(|entry| entry.queue.tasks_of(*id));
            let held = queued.chain(leases.flat_map(|lease| lease.tasks_of(*id)));
            match &job.unsettled {
                _ if job.is_closed => assert_eq!(job.weight, 0),
                Some(unsettled) => assert_eq!(job.weight as isize, weight_of(&unsettled.tasks), "the credit of {id}"),
                None => assert_eq!(job.weight as isize, weight_of(held), "the credit of {id}"),
            }
        }
        for (id, owner) in &self.owners {
            let jobs = || owner.jobs.iter().map(|job| &self.jobs[job]);
            assert_eq!(owner.weight, jobs().map(|job| job.weight).sum::<usize>(), "the credit of {id}");
            assert_eq!(owner.context_bytes, jobs().map(|job| job.spec.context.len()).sum::<usize>());
        }
    }

    /// Each task has been counted as ended, or is held, and not both. Only honest peers make this hold.
    pub fn check_counts(&self) {
        for (id, job) in self.jobs.iter().filter(|(_, job)| job.unsettled.is_none() && !job.is_closed) {
            let queued = self.leases.entry(job.entry).map_or(0, |entry| entry.queue.len_of(*id));
            let held = queued + job.in_flight.values().sum::<usize>();
            assert_eq!(job.ended.total() + held as u64, job.tasks, "the tasks of {id}");
        }
    }

    /// What is kept in two places, for quick look-ups, is the same in both.
    fn check_indexes(&self) {
        fn assert_same_pairs<A: Ord + Debug, B: Ord + Debug>(
            one: impl Iterator<Item = (A, B)>,
            other: impl Iterator<Item = (A, B)>,
        ) {
            assert_eq!(one.sorted().collect_vec(), other.sorted().collect_vec());
        }
        let (jobs, groups) = (|| self.jobs.iter(), || self.groups.live.iter());
        assert_same_pairs(
            jobs().flat_map(|(id, job)| job.defined_on.iter().map(|node| (*id, *node))),
            self.nodes.iter().flat_map(|(id, node)| node.jobs.iter().map(move |job| (*job, id))),
        );
        assert_same_pairs(
            jobs().filter_map(|(id, job)| Some((job.owner.filter(|owner| self.owners.contains_key(owner))?, *id))),
            self.owners.iter().flat_map(|(id, owner)| owner.jobs.iter().map(|job| (*id, *job))),
        );
        assert_same_pairs(
            jobs().filter_map(|(id, job)| Some((job.spec.group.filter(|it| self.groups.live.contains_key(it))?, *id))),
            groups().flat_map(|(id, group)| group.jobs.iter().map(|job| (*id, *job))),
        );
        assert_same_pairs(
            groups().filter_map(|(id, group)| Some((group.record.owner?, *id))),
            self.owners.iter().flat_map(|(id, owner)| owner.groups.iter().map(|group| (*id, *group))),
        );
        assert_same_pairs(
            self.owners.iter().flat_map(|(id, owner)| owner.senders().map(|node| (*id, node))),
            self.nodes.iter().flat_map(|(id, node)| node.owners.iter().map(move |owner| (*owner, id))),
        );
        let keys = self.leases.entries().filter_map(|entry| entry.key.group).counts();
        assert!(groups().all(|(id, group)| group.keys == keys.get(id).copied().unwrap_or(0)));
        assert!(jobs().all(|(id, job)| job.key.avoided.is_empty() != self.avoiding.contains(id)));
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
