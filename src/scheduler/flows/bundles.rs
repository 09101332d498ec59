//! A group's bundles are requested from the cluster's pool, reserved, lost and freed.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;

use crate::{
    model::{GroupId, NodeId, Reservation, records::GroupRecord},
    scheduler::{
        Commit, Scheduler,
        capacity::{Booking, Capacity, Demand, Host, Precedence, Purpose, Share, Slot, Use, Waiter},
        groups::{NodeNeeds, demand_of},
        ids::PoolId,
    },
};

impl Scheduler {
    /// Queues the group for its lost bundles, or else for its new ones.
    pub(super) fn request_bundles(&mut self, id: GroupId) {
        let has_lost_any = self.groups.update_wanted(id);
        let group = &self.groups[id];
        if !group.wanted.is_empty() {
            let purpose = if has_lost_any { Purpose::Repair } else { Purpose::Ordinary };
            let precedence = Precedence { purpose, priority: Reverse(group.record.spec.priority), leases: 0 };
            let demand = Arc::new(self.demand_of_group(&group.record, &group.wanted, &group.node_needs));
            self.pools.change_cluster().request(Waiter::Group(id), demand, precedence);
        }
    }

    pub(super) fn demand_of_group(&self, record: &GroupRecord, wanted: &[usize], needs: &NodeNeeds) -> Demand {
        demand_of(record, wanted, needs, |node| (self.nodes[node].slot, &*self.nodes[node].spec))
    }

    /// Takes the booking that the cluster's pool has made for the group's wanted bundles.
    pub(super) fn reserve_bundles(&mut self, id: GroupId, booking: Booking) {
        let nodes = booking.iter().map(|(slot, _)| self.pools.node_of(PoolId::Cluster, *slot)).collect_vec();
        let places = nodes
            .iter()
            .zip(&booking)
            .map(|(node, (_, share))| Reservation { node: *node, devices: share.devices.clone() });
        let indexes = self.groups.reserve(id, places.collect(), self.now, &mut self.effects);
        for ((index, node), (_, share)) in indexes.into_iter().zip(nodes).zip(booking) {
            self.add_bundle_to_pool(id, index as Slot, node, &share);
        }
        self.request_bundles(id);
    }

    /// Makes the pool of a live group, unless it has one. Many groups never run a task, and so need none.
    pub(super) fn open_pool(&mut self, id: GroupId) {
        if let Some(group) = self.groups.live(id)
            && self.pools.get(PoolId::Group(id)).is_none()
        {
            let record = group.record.clone();
            self.pools.create(PoolId::Group(id));
            for (index, node, share) in record.shares() {
                self.add_bundle_to_pool(id, index, node, &share);
            }
        }
    }

    fn add_bundle_to_pool(&mut self, group: GroupId, index: Slot, id: NodeId, share: &Share) {
        if let Some(pool) = self.pools.change(PoolId::Group(group)) {
            let node = &self.nodes[id];
            pool.add_host(
                index,
                Host::new(id, node.spec.clone(), Capacity::of_bundle(&node.spec, share), node.presence()),
            );
        }
    }

    fn remove_bundle_from_pool(&mut self, group: GroupId, index: Slot) {
        if let Some(pool) = self.pools.change(PoolId::Group(group)) {
            pool.remove_host(index);
        }
    }

    pub(super) fn lose_bundles_on(&mut self, nodes: &[NodeId]) {
        for (id, lost) in self.groups.lose_bundles_on(nodes, &mut self.effects) {
            for index in lost {
                self.remove_bundle_from_pool(id, index);
            }
            self.request_bundles(id);
        }
    }

    /// Has a gang's own group placed afresh if its ranks cannot run where it is. No lease may be in the group.
    ///
    /// The group gives up all of its bundles, since two gangs that each kept some could wait for each other for ever.
    pub(super) fn set_node_needs(&mut self, id: GroupId, needs: NodeNeeds) {
        let record = &self.groups[id].record;
        let placed = record.shares().collect_vec();
        let usable = placed.iter().filter(|(_, node, _)| needs.are_met_by(*node, &self.nodes[*node].spec)).count();
        let is_well_placed = usable == record.spec.bundles.len();
        let have_changed = self.groups.set_node_needs(id, needs);
        if is_well_placed || (placed.is_empty() && !have_changed) {
            return;
        }
        let commit = self.groups.unplace(id, &mut self.effects);
        for (index, node, share) in placed {
            self.remove_bundle_from_pool(id, index);
            self.free_bundle(node, &share, commit);
        }
        self.end_actors_in(id);
        self.request_bundles(id);
    }

    fn free_bundle(&mut self, node: NodeId, share: &Share, commit: Commit) {
        self.nodes.note_freed_bundle(node, commit);
        self.pools.change_cluster().release(self.nodes[node].slot, share, Use::Bundle);
    }

    /// Frees a removed group's bundles, except for what its leases hold until their processes are gone.
    pub(super) fn release_bundles(&mut self, record: &GroupRecord, commit: Commit) {
        let had_tasks = self.pools.remove(PoolId::Group(record.id));
        for (_, node, share) in record.shares() {
            self.free_bundle(node, &share, commit);
        }
        if !had_tasks {
            return;
        }
        for node in record.reservations.iter().flatten().map(|reservation| reservation.node).unique() {
            let slot = self.nodes[node].slot;
            for share in self.leases.move_out_of_group(record.id, node, slot) {
                self.pools.change_cluster().book(slot, &share, Use::Lease);
            }
        }
    }
}
