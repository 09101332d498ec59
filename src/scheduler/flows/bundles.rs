//! A group's bundles are requested from the cluster's pool, reserved, lost and freed.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::{
    model::{ActorId, GroupId, GroupState, LeaseId, NodeId, Reservation, history::EventKind, records::GroupRecord},
    scheduler::{
        Commit, Scheduler,
        capacity::{
            Booking, Capacity, Demand, Holding, Host, Occupant, Precedence, Purpose, Share, Slot, Tenant, Use, Waiter,
        },
        groups::{NodeNeeds, demand_of},
        ids::PoolId,
    },
};

const NODES_NAMED: usize = 10;

/// The work that was in bundles which have been freed.
#[derive(Default)]
pub struct Displaced {
    pub leases: Vec<LeaseId>,
    pub members: Vec<(ActorId, u32)>,
}

impl Scheduler {
    /// Queues the group for its lost bundles, or else for its new ones.
    pub(super) fn request_bundles(&mut self, id: GroupId) {
        let has_lost_any = self.groups.update_wanted(id);
        let group = &self.groups[id];
        if !group.wanted.is_empty() {
            let purpose = if has_lost_any { Purpose::Repair } else { Purpose::Ordinary };
            let precedence = Precedence::new(purpose, group.record.spec.priority, 0);
            let demand = Arc::new(self.demand_of_group(&group.record, &group.wanted, &group.node_needs));
            self.pools.change_cluster().request(Waiter::Group(id), Tenant::of_group(&group.record), demand, precedence);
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
        let record = &self.groups[id].record;
        if record.state() == GroupState::Repairing {
            let names = nodes.iter().unique().take(NODES_NAMED).map(|node| &self.nodes[*node].spec.name).join(", ");
            let message = format!("{} has its lost bundles again, on {names}", record.title());
            self.record_event(EventKind::GroupRepaired, None, [id.to_string()], &message);
        }
        let indexes = self.groups.reserve(id, places.collect(), self.now, &mut self.effects);
        for ((index, node), (_, share)) in indexes.into_iter().zip(nodes).zip(booking) {
            self.add_bundle_to_pool(id, index as Slot, node, &share);
            self.occupy_with_bundle(id, index as u32, node, share);
        }
        self.request_bundles(id);
    }

    pub(super) fn occupy_with_bundle(&mut self, id: GroupId, index: u32, node: NodeId, share: Share) {
        let holding = Holding { tenant: Tenant::of_group(&self.groups[id].record), slot: self.nodes[node].slot, share };
        self.pools.occupy(PoolId::Cluster, Occupant::Bundle(id, index), holding);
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
                self.pools.vacate(PoolId::Cluster, Occupant::Bundle(id, index));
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
        self.give_up_bundles(id);
        self.end_actors_in(id);
    }

    /// Has the group wait for all of its bundles again.
    pub(super) fn give_up_bundles(&mut self, id: GroupId) {
        let record = self.groups[id].record.clone();
        let commit = self.groups.unplace(id, &mut self.effects);
        self.free_bundles(&record, record.shares().collect(), commit);
        self.request_bundles(id);
    }

    /// Frees bundles that `commit` takes from their group. The work in them stays booked on the nodes, at the group's
    /// expense, until its processes are gone. The caller must end that work.
    pub(super) fn free_bundles(
        &mut self,
        record: &GroupRecord,
        bundles: Vec<(u32, NodeId, Share)>,
        commit: Commit,
    ) -> Displaced {
        let pool = PoolId::Group(record.id);
        for (index, node, share) in &bundles {
            self.nodes.note_freed_bundle(*node, commit);
            self.pools.vacate(PoolId::Cluster, Occupant::Bundle(record.id, *index));
            self.pools.change_cluster().release(self.nodes[*node].slot, share, Use::Bundle);
        }
        let mut displaced = Displaced::default();
        if self.pools.get(pool).is_none() {
            return displaced;
        }
        let indexes: FxHashSet<_> = bundles.iter().map(|(index, ..)| *index).collect();
        let is_gone = |host: (PoolId, Slot)| host.0 == pool && indexes.contains(&host.1);
        let tenant = Tenant::of_group(record);
        for node in bundles.iter().map(|(_, node, _)| *node).unique() {
            let slot = self.nodes[node].slot;
            let mut rebook = |occupant, share: Share, usage| {
                self.pools.vacate(pool, occupant);
                let cluster = self.pools.change_cluster();
                cluster.book(slot, &share, usage);
                cluster.occupy(occupant, Holding { tenant: tenant.clone(), slot, share });
                cluster.mark_leaving(occupant);
            };
            for id in self.leases.move_to_node(node, slot, |place| is_gone((place.pool, place.slot))) {
                let lease = self.leases.lease(id).expect("the lease has just been moved");
                rebook(Occupant::Lease(id), lease.place.share.clone(), Use::Lease);
                displaced.leases.push(id);
            }
            for (id, index) in self.actors.move_to_node(node, slot, is_gone) {
                let actor = &self.actors[id];
                rebook(actor.occupant(index), actor.share_of(&actor.members[&index]), Use::Bundle);
                displaced.members.push((id, index));
            }
        }
        for (index, ..) in bundles {
            self.remove_bundle_from_pool(record.id, index);
        }
        displaced
    }
}
