//! An actor's members are placed, started and released. A pool's ready members are the hosts of its calls.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::Cleanup;
use crate::{
    model::{
        ActorId, ActorSpec, FailureKind, Form, JobId, LeaseId, NodeId, OwnerId, Strategy,
        actor_messages::{HeldActors, MemberReport, MemberState, ToActor},
        messages::{Grant, ToNode},
        records::{ActorRecord, MemberPlace},
    },
    scheduler::{
        Scheduler,
        actors::{Member, Status},
        capacity::{Booking, Capacity, Demand, Holding, Host, Occupant, Share, Slot, Use},
        ids::PoolId,
        key::{SchedulingKey, one_member},
    },
};

impl Scheduler {
    /// The demand for one member, or for all of a gang's.
    pub(super) fn demand_of_actor(&self, spec: &ActorSpec, owner: Option<OwnerId>) -> Demand {
        let mut demand = self.demand_for(&SchedulingKey::new(JobId(0), &spec.job, owner));
        // Members go to different bundles, so that two actors which each take half of every bundle can share a group.
        let is_in_group = spec.job.group.is_some();
        match spec.form() {
            Form::Gang(gang) => demand.strategy = if is_in_group { Strategy::Spread } else { gang.strategy },
            Form::One | Form::Pool(_) => demand.takes_turns |= is_in_group,
        }
        demand
    }

    /// Takes the booking that a pool has made for the actor.
    pub(super) fn place_members(&mut self, id: ActorId, pool: PoolId, mut booking: Booking) {
        // Neighbouring ranks share a host, and in a group rank 0 has the first bundle.
        booking.sort_by_key(|(slot, _)| *slot);
        for (slot, share) in booking {
            let node = self.pools.node_of(pool, slot);
            self.pools.note_cold_gpus(node, &share.devices);
            let grant = Grant {
                lease: LeaseId(self.ids.next()),
                bundle_index: pool.group().map(|_| slot),
                devices: share.devices.clone(),
                lender: None,
                memory_bytes: share.resources.memory_bytes(),
            };
            let index = self.actors.add_member(id, node, grant, (pool, slot));
            let actor = &self.actors[id];
            self.pools.occupy(pool, actor.occupant(index), Holding { tenant: actor.tenant(), slot, share });
        }
        self.request_members(id);
    }

    pub(super) fn restore_member(&mut self, record: &ActorRecord, place: MemberPlace) {
        if !self.nodes.contains(place.node) {
            let failure = FailureKind::NodeLost.because("its node was lost");
            return self.actors.restore_member(record.id, place, None, Status::Lost(failure));
        }
        let (pool, slot) = self.host_of(record.spec.job.group, place.grant.bundle_index, place.node);
        let share = Share { resources: record.spec.job.resources.trimmed(), devices: place.grant.devices.clone() };
        if let Some(pool) = self.pools.change(pool) {
            let actor = &self.actors[record.id];
            pool.book(slot, &share, Use::Bundle);
            pool.occupy(actor.occupant(place.index), Holding { tenant: actor.tenant(), slot, share });
        }
        self.actors.restore_member(record.id, place, Some((pool, slot)), Status::Started(MemberState::Starting));
    }

    /// Frees what a dropped member had, and ends the owners that ran inside it.
    pub(super) fn release_member(&mut self, id: ActorId, member: Member) {
        let MemberPlace { index, node, ref grant } = member.place;
        self.record_end_of_member(id, &member);
        self.remove_host_of_pool(id, index, node);
        if let Some((pool, slot)) = member.booked_on {
            self.nodes.note_freed_bundle(node, self.effects.latest_commit());
            if let Some(pool) = self.pools.change(pool) {
                pool.vacate(self.actors[id].occupant(index));
                pool.release(slot, &self.actors[id].share_of(&member), Use::Bundle);
            }
            self.effects.send(node, ToNode::Actor(id, ToActor::Forget(grant.lease)));
        }
        self.cleanups.extend(member.children.into_iter().map(|child| Cleanup::EndOwner(child, "its actor ended")));
    }

    pub(super) fn send_orders(&mut self, id: ActorId) {
        let is_draining = |node| self.nodes[node].is_draining;
        for (node, order) in self.actors.take_orders(id, is_draining, |node| self.nodes[node].spec.advertise.clone()) {
            if self.nodes[node].is_reconciled {
                self.effects.send(node, order);
            }
        }
    }

    pub(super) fn take_member_report(&mut self, node: NodeId, report: MemberReport) {
        let MemberReport { actor, lease, .. } = report;
        if !self.actors.note_report(node, report, self.now) {
            self.effects.send(node, ToNode::Actor(actor, ToActor::Forget(lease)));
        }
    }

    /// Makes the server's picture of a node's members and handles agree with what the node has.
    pub(super) fn reconcile_actors(&mut self, node: NodeId, HeldActors { members, handles }: HeldActors) {
        let listed: FxHashSet<_> = members.iter().map(|member| member.lease).collect();
        self.actors.forget_orders_to(node, |lease| listed.contains(&lease));
        for report in members {
            self.take_member_report(node, report);
        }
        for (handle, actor, owner) in handles {
            self.adopt_handle(node, handle, actor, owner);
        }
    }

    pub(super) fn update_hosts_of_pool(&mut self, id: ActorId) {
        let Some(pool) = self.pools.get(PoolId::Actor(id)) else { return };
        let members = self.actors[id].members.values();
        let changed = members.filter(|member| member.takes_calls() != pool.hosts().get(member.place.index).is_some());
        for (index, node, takes_calls) in
            changed.map(|it| (it.place.index, it.place.node, it.takes_calls())).collect_vec()
        {
            if !takes_calls {
                self.remove_host_of_pool(id, index, node);
            } else if let Some(pool) = self.pools.change(PoolId::Actor(id)) {
                let on = &self.nodes[node];
                pool.add_host(
                    index,
                    Host::new(node, on.spec.clone(), Capacity::of_amounts(one_member()), on.presence()),
                );
            }
        }
    }

    fn remove_host_of_pool(&mut self, id: ActorId, index: Slot, node: NodeId) {
        let Some(pool) = self.pools.change(PoolId::Actor(id)) else { return };
        pool.remove_host(index);
        if let Some(on) = self.nodes.get(node) {
            for lease in self.leases.move_off_member((PoolId::Actor(id), index), node, on.slot) {
                pool.vacate(Occupant::Lease(lease));
            }
        }
    }
}
