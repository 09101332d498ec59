//! Groups' bundles on nodes: asking for them, reserving them, repairing them and letting them go.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;

use super::{
    Commit, Scheduler,
    group_table::NodeNeeds,
    placement::{Capacity, Demand, Share, Slot},
    pool::{Booking, Host, Standing, Use, Waiter},
};
use crate::model::{GroupId, NodeId, Reservation, Strategy, records::GroupRecord};

impl GroupRecord {
    /// Each reserved bundle's index, node and share.
    pub(super) fn shares(&self) -> impl Iterator<Item = (u32, NodeId, Share)> {
        (0..).zip(&self.reservations).zip(&self.spec.bundles).filter_map(|((index, reservation), bundle)| {
            let Reservation { node, devices } = reservation.clone()?;
            Some((index, node, Share { resources: bundle.resources.clone(), devices }))
        })
    }
}

impl Scheduler {
    /// Puts the group in line for its lost bundles, or if there are none for its new ones.
    pub(super) fn request_bundles(&mut self, id: GroupId) {
        let record = &self.groups.live[&id].record;
        let lost = record.reservations.iter().positions(Option::is_none).collect_vec();
        let standing = Standing { is_new: lost.is_empty(), priority: Reverse(record.spec.priority), leases: 0 };
        let wanted =
            if lost.is_empty() { (record.reservations.len()..record.spec.bundles.len()).collect() } else { lost };
        if !wanted.is_empty() {
            let demand = Arc::new(self.demand_of(record, &wanted, &self.groups.live[&id].node_needs));
            self.pools.change_cluster().request(Waiter::Group(id), demand, standing);
        }
        if let Some(group) = self.groups.live.get_mut(&id) {
            group.wanted = wanted;
        }
    }

    /// The demand for these of a group's bundles, under the group's rules and beside those that are in place.
    pub(super) fn demand_of(&self, record: &GroupRecord, wanted: &[usize], needs: &NodeNeeds) -> Demand {
        let (spec, anchor) = (&record.spec, record.reservations.iter().flatten().next());
        let mut demand = Demand::new(wanted.iter().map(|index| &spec.bundles[*index]), spec.strategy);
        demand.same_label = spec.same_label.clone();
        demand.handler = needs.handler.clone();
        demand.avoided = needs.avoided.clone();
        let Some(anchor) = anchor.map(|reservation| &self.nodes[&reservation.node]) else { return demand };

        if let Some((key, value)) = demand.same_label.take().and_then(|key| anchor.spec.labels.get_key_value(&key)) {
            for shape in &mut demand.shapes {
                shape.bundle.selector = std::mem::take(&mut shape.bundle.selector).and(key, value);
            }
        }
        for (_, node, share) in record.shares() {
            demand.beside.entry(self.nodes[&node].slot).or_default().push(share);
        }
        let mut narrower = demand.clone();
        match spec.strategy {
            Strategy::Pack | Strategy::StrictPack => {
                (narrower.strategy, narrower.only_host) = (Strategy::StrictPack, Some(anchor.slot));
            }
            Strategy::Spread | Strategy::StrictSpread => {
                narrower.strategy = Strategy::StrictSpread;
                narrower.avoided.extend(record.reservations.iter().flatten().map(|reservation| reservation.node));
            }
        }
        if narrower.strategy == spec.strategy {
            narrower
        } else {
            Demand { first_choice: Some(narrower.into()), ..demand }
        }
    }

    /// Takes the booking that the cluster's pool has made for the group's wanted bundles.
    pub(super) fn reserve(&mut self, id: GroupId, booking: Booking) {
        let group = self.groups.live.get_mut(&id).expect("a removed group leaves the line");
        let (record, wanted) = (Arc::make_mut(&mut group.record), std::mem::take(&mut group.wanted));
        group.used_at = self.now;
        record.reservations.resize(record.reservations.len().max(wanted[wanted.len() - 1] + 1), None);
        for (index, (slot, share)) in wanted.iter().zip(&booking) {
            let node = self.pools.cluster().hosts().get(*slot).expect("it has just been booked").node;
            record.reservations[*index] = Some(Reservation { node, devices: share.devices.clone() });
        }
        self.store_group(id);
        let record = self.groups.live[&id].record.clone();
        for (index, (_, share)) in wanted.into_iter().zip(booking) {
            let node = record.reservation(index).expect("it has just been set").node;
            self.add_bundle_to_node(id, index as Slot, node, &share);
        }
        self.request_bundles(id);
    }

    pub(super) fn add_bundle_to_node(&mut self, group: GroupId, index: Slot, id: NodeId, share: &Share) {
        let node = self.nodes.get_mut(&id).expect("bundles are only on live nodes");
        node.bundles.insert((group, index));
        if let Some(pool) = self.pools.change(Some(group)) {
            pool.add_host(
                index,
                Host::new(id, node.spec.clone(), Capacity::of_bundle(&node.spec, share), node.presence()),
            );
        }
    }

    /// Makes the pool of a live group, unless it has one.
    pub(super) fn open_pool(&mut self, id: GroupId) {
        let Some(group) = self.groups.live.get(&id).filter(|_| self.pools.get(Some(id)).is_none()) else { return };
        let record = group.record.clone();
        self.pools.create(id);
        record.shares().for_each(|(index, node, share)| self.add_bundle_to_node(id, index, node, &share));
    }

    /// Takes many nodes at once, so that a large group is stored and put in line once and not for each of them.
    pub(super) fn lose_bundles_on(&mut self, nodes: &[NodeId]) {
        let bundles =
            nodes.iter().filter_map(|id| self.nodes.get_mut(id).map(|node| std::mem::take(&mut node.bundles)));
        for (id, lost) in &bundles.flatten().sorted().chunk_by(|(group, _)| *group) {
            let group = self.groups.live.get_mut(&id).expect("a removed group has no bundles");
            for (_, index) in lost {
                Arc::make_mut(&mut group.record).reservations[index as usize] = None;
                if let Some(pool) = self.pools.change(Some(id)) {
                    pool.remove_host(index);
                }
            }
            self.store_group(id);
            self.request_bundles(id);
        }
    }

    /// Has a gang's own group placed afresh if its ranks cannot run where it is. No lease may be in the group.
    ///
    /// It gives up all of its bundles, since two gangs that each kept some could wait for each other for ever.
    pub(super) fn require_of_nodes(&mut self, id: GroupId, needs: NodeNeeds) {
        let Some(group) = self.groups.live.get_mut(&id) else { return };
        let placed = group.record.shares().collect_vec();
        let fit = placed.iter().filter(|(_, node, _)| needs.are_met_by(*node, &self.nodes[node].spec)).count();
        let has_changed = std::mem::replace(&mut group.node_needs, needs) != group.node_needs;
        if fit == group.record.spec.bundles.len() || (placed.is_empty() && !has_changed) {
            return;
        }
        Arc::make_mut(&mut group.record).reservations.fill(None);
        let commit = self.store_group(id);
        for (index, node, share) in placed {
            if let Some(pool) = self.pools.change(Some(id)) {
                pool.remove_host(index);
            }
            self.free_bundle(id, index, node, &share, commit);
        }
        self.request_bundles(id);
    }

    fn free_bundle(&mut self, group: GroupId, index: Slot, node: NodeId, share: &Share, commit: Commit) {
        let node = self.nodes.get_mut(&node).expect("bundles are only on live nodes");
        node.bundles.remove(&(group, index));
        node.freed_in = commit;
        self.pools.change_cluster().release(node.slot, share, Use::Bundle);
    }

    /// Frees a removed group's bundles, except for what its leases hold until their processes are gone.
    pub(super) fn release_bundles(&mut self, record: &GroupRecord, commit: Commit) {
        let had_tasks = self.pools.remove(record.id);
        for (index, node, share) in record.shares() {
            self.free_bundle(record.id, index, node, &share, commit);
        }
        let cluster = self.pools.change_cluster();
        for node in
            record.reservations.iter().flatten().filter(|_| had_tasks).map(|reservation| reservation.node).unique()
        {
            let node = &self.nodes[&node];
            for id in &node.leases {
                if let Some(lease) = self.leases.lease_mut(*id).filter(|lease| lease.pool == Some(record.id)) {
                    (lease.pool, lease.slot, lease.is_retiring) = (None, node.slot, true);
                    cluster.book(node.slot, &lease.share, Use::Lease);
                }
            }
        }
    }
}
