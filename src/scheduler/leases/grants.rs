//! The start and the end of a lease.

use std::time::Duration;

use super::{
    Action, LeaseManager,
    lease::{Lease, Loan, Place, Status},
};
use crate::{
    model::{Eviction, JobId, LeaseId, NodeId, Task, Time, messages::Grant},
    scheduler::{
        capacity::{Share, Slot},
        ids::{KeyId, PoolId},
    },
};

impl LeaseManager {
    /// The place must be booked already.
    pub fn start_lease(&mut self, key: KeyId, id: LeaseId, place: Place, loan: Option<Loan>, now: Time) {
        let grant = Grant {
            lease: id,
            bundle_index: (place.pool != PoolId::Cluster).then_some(place.slot),
            devices: place.share.devices.clone(),
            lender: loan.map(|loan| loan.lender),
            memory_bytes: place.share.resources.memory_bytes(),
        };
        self.actions.push_back(Action::Grant { node: place.node, pool: place.pool, grant });
        self.insert_lease(key, id, Lease::new(place, loan, now));
    }

    /// Takes over a lease that an earlier server granted, with the tasks that its node says it has.
    pub fn adopt_lease(
        &mut self,
        key: KeyId,
        id: LeaseId,
        place: Place,
        loan: Option<Loan>,
        tasks: Vec<(JobId, Task)>,
        now: Time,
    ) {
        let mut lease = Lease::new(place, loan, now);
        // The lease takes no more tasks, since its jobs may no longer share a key.
        lease.status = Status::Retiring;
        self.insert_lease(key, id, lease);
        for (job, task) in tasks {
            self.add_to_pipeline(id, job, &[task]);
        }
    }

    fn insert_lease(&mut self, key: KeyId, id: LeaseId, lease: Lease) {
        if let Some(loan) = lease.borrowed {
            self.lend(loan);
        }
        self.node_mut(lease.place.node).leases.insert(id);
        self.entry_mut(key).leases.insert(id, lease);
        self.key_of_lease.insert(id, key);
        self.mark_cap_changed(key);
        self.mark_changed(id);
    }

    /// The pipeline must be empty.
    pub fn end_lease(&mut self, id: LeaseId) {
        let Some(key) = self.key_of_lease.remove(&id) else { return };
        let entry = self.entry_mut(key);
        entry.set_has_room(id, false);
        entry.ranks.forget(id);
        let Lease { place, borrowed, .. } = entry.leases.remove(&id).expect("the lease is in its key's entry");
        self.due.insert(key);
        self.mark_cap_changed(key);
        self.node_mut(place.node).leases.remove(&id);
        self.end_loans_of(id, borrowed);
        self.actions.push_back(Action::Return { lease: id, place });
    }

    /// Lengthens the lease's term to match what its worker cost to start.
    pub fn set_start_up(&mut self, node: NodeId, id: LeaseId, cost: Duration) {
        if let Some(lease) = self.lease_mut(id).filter(|lease| lease.place.node == node) {
            lease.set_start_up(cost);
        }
    }

    /// Gives the lease no more tasks, and keeps the order that its node must be sent.
    pub fn evict(&mut self, id: LeaseId, eviction: Eviction) {
        if let Some(lease) = self.lease_mut(id) {
            lease.status = Status::Retiring;
            lease.eviction = Some(eviction.into());
            self.mark_changed(id);
        }
    }

    /// Retires the node's leases whose place is gone, and returns them. The caller books them on the node itself.
    pub fn move_to_node(&mut self, node: NodeId, slot: Slot, is_gone: impl Fn(&Place) -> bool) -> Vec<LeaseId> {
        let moved: Vec<_> =
            self.on_node(node).filter(|id| self.lease(*id).is_some_and(|it| is_gone(&it.place))).collect();
        for id in &moved {
            let lease = self.lease_mut(*id).expect("the lease has just been listed");
            (lease.place.pool, lease.place.slot) = (PoolId::Cluster, slot);
            lease.status = Status::Retiring;
            self.mark_changed(*id);
        }
        moved
    }

    /// Retires the lease on a member that takes no more calls. It books nothing from now on.
    pub fn move_off_member(&mut self, member: (PoolId, Slot), node: NodeId, slot: Slot) -> Vec<LeaseId> {
        let moved = self.move_to_node(node, slot, |place| (place.pool, place.slot) == member);
        for id in &moved {
            self.lease_mut(*id).expect("the lease has just been moved").place.share = Share::default();
        }
        moved
    }
}
