//! What must hold of the whole state after every pass. Each table checks itself, and this checks what they share.
#![cfg(test)]

use super::{
    Scheduler,
    capacity::{Capacity, Presence},
    ids::PoolId,
    jobs::weight_of,
};

fn assert_same(found: &Capacity, expected: &Capacity, what: &str) {
    assert_eq!((found.amounts.trimmed(), &found.devices), (expected.amounts.trimmed(), &expected.devices), "{what}");
}

impl Scheduler {
    pub fn check(&self) {
        assert!(self.cleanups.is_empty(), "an event has ended without its cleanups");
        self.nodes.check();
        self.owners.check(|node| self.nodes.contains(node));
        self.groups.check();
        self.actors.check();
        self.handles.check(|owner| self.owners.contains(owner));
        self.jobs.check();
        self.detached.check();
        self.uploads.check();
        self.pools.check();
        self.leases.check();
        self.values.check(&(&self.nodes, &self.owners));
        assert!(self.leases.known_jobs().all(|job| self.jobs.get(job).is_some()));
        assert!(self.groups.iter().filter_map(|group| group.record.owner).all(|owner| self.owners.contains(owner)));
        self.check_bookings();
        self.check_credit();
    }

    /// Checks that each task is either counted as ended or still held. This is true only if peers follow the protocol.
    pub fn check_counts(&self) {
        for (id, job) in self.jobs.iter().filter(|(_, job)| !job.is_recovering() && !job.is_closed()) {
            assert_eq!(job.ended.total() + self.leases.tasks_of(id).count() as u64, job.tasks, "the tasks of {id}");
        }
    }

    /// A job's credit is the weight of the tasks that the server holds for it.
    fn check_credit(&self) {
        for (id, job) in self.jobs.iter() {
            let held = match &job.recovery {
                _ if job.is_closed() => 0,
                Some(recovery) => weight_of(recovery.tasks()),
                None => weight_of(self.leases.tasks_of(id)),
            };
            assert_eq!(job.task_bytes, held, "the credit of {id}");
        }
    }

    /// What is free on a host is what it has, less its bundles, its members and its leases.
    fn check_bookings(&self) {
        for (id, pool) in self.pools.iter() {
            for (slot, host) in pool.hosts().iter() {
                assert_eq!(host.presence, self.nodes[host.node].presence());
                assert_eq!(host.presence == Presence::Open, self.leases.takes_tasks(host.node));
                let mut left = host.total.clone();
                for (group, index) in self.groups.bundles_on(host.node).filter(|_| id == PoolId::Cluster) {
                    let (.., share) = self.groups[group].record.shares().find(|(at, ..)| *at == index).unwrap();
                    left.add(&share, -1);
                }
                for (actor, index) in self.actors.members_on(host.node) {
                    let (actor, member) = (&self.actors[actor], &self.actors[actor].members[&index]);
                    if member.booked_on == Some((id, slot)) {
                        left.add(&actor.share_of(member), -1);
                    }
                }
                assert_same(&host.unreserved, &left, "unreserved");
                let places = self.leases.on_node(host.node).map(|lease| &self.leases.lease(lease).unwrap().place);
                for place in places.filter(|place| (place.pool, place.slot) == (id, slot)) {
                    left.add(&place.share, -1);
                }
                assert_same(&host.free, &left, "free");
            }
        }
    }
}
