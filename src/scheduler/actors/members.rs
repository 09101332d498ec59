//! What happens to members: they are placed, get orders, report, and are lost with their node.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    ActorTable,
    actor::{Actor, Member, Status},
};
use crate::{
    model::{
        ActorId, Eviction, Failure, FailureKind, LeaseId, NodeId, OwnerId, Time,
        actor_messages::{MemberReport, MemberState, NewMember, ToActor},
        messages::{Grant, Rank, ToNode},
        records::{MemberPlace, StopMode},
    },
    scheduler::{capacity::Slot, ids::PoolId},
};

impl ActorTable {
    /// Lists the members on the node, as actors and indexes.
    pub fn members_on(&self, node: NodeId) -> impl Iterator<Item = (ActorId, u32)> {
        self.members_by_node.get(&node).into_iter().flatten().copied()
    }

    /// Finds a member that a node has named. A node can speak only of its own members.
    fn member_on(&self, node: NodeId, lease: LeaseId) -> Option<(ActorId, u32)> {
        self.members_by_lease.get(&lease).copied().filter(|(id, index)| self[*id].members[index].place.node == node)
    }

    fn change_member(&mut self, (id, index): (ActorId, u32)) -> &mut Member {
        self.change(id).members.get_mut(&index).expect("the member is listed")
    }

    /// Gives the actor's lowest vacant index a member, whose share is booked already. Returns that index.
    pub fn add_member(&mut self, id: ActorId, node: NodeId, grant: Grant, host: (PoolId, Slot)) -> u32 {
        let actor = self.change(id);
        actor.record_mut();
        let index = *actor.vacant.first().expect("only vacant places are booked");
        self.restore_member(id, MemberPlace { index, node, grant }, Some(host), Status::Placed);
        index
    }

    pub fn restore_member(
        &mut self,
        id: ActorId,
        place: MemberPlace,
        booked_on: Option<(PoolId, Slot)>,
        status: Status,
    ) {
        let index = place.index;
        self.members_by_lease.insert(place.grant.lease, (id, index));
        if booked_on.is_some() {
            self.members_by_node.entry(place.node).or_default().insert((id, index));
        }
        let actor = self.change(id);
        actor.vacant.remove(&index);
        actor.members.insert(
            index,
            Member { place, booked_on, status, pid: 0, children: Vec::new(), eviction: None, told_to_stop: None },
        );
    }

    pub(super) fn unlist_member(&mut self, id: ActorId, place: &MemberPlace) {
        self.members_by_lease.remove(&place.grant.lease);
        if let Some(members) = self.members_by_node.get_mut(&place.node) {
            members.remove(&(id, place.index));
        }
    }

    /// Returns false if the node has no such member.
    pub fn note_report(
        &mut self,
        node: NodeId,
        MemberReport { lease, pid, state, .. }: MemberReport,
        now: Time,
    ) -> bool {
        let Some((id, index)) = self.member_on(node, lease) else { return false };
        let member = self.change_member((id, index));
        if member.has_ended() {
            return true;
        }
        let was_constructing = member.status == Status::Started(MemberState::Constructing);
        member.pid = pid;
        member.status = Status::Started(state);
        let actor = self.change(id);
        match &actor.members[&index].status {
            Status::Started(MemberState::Ready) => actor.failed_starts = 0,
            // The server sees nothing else of direct calls.
            Status::Started(MemberState::Busy) => actor.last_used = now,
            Status::Started(MemberState::Ended(end)) if was_constructing => {
                let kind = end.failure.as_ref().map(|failure| failure.kind);
                actor.failed_starts += u32::from(matches!(kind, Some(FailureKind::Crashed | FailureKind::OutOfMemory)));
            }
            _ => {}
        }
        true
    }

    /// Prepares for a node's list of its members. The orders that it was sent before may have been lost.
    pub fn forget_orders_to(&mut self, node: NodeId, is_listed: impl Fn(LeaseId) -> bool) {
        for at in self.members_on(node).collect_vec() {
            let member = self.change_member(at);
            member.told_to_stop = None;
            // A node lists an ended member until the server has dropped it, so an unlisted one has never started.
            if !is_listed(member.place.grant.lease) && !member.has_ended() {
                member.status = Status::Placed;
            }
        }
    }

    /// Has the next pass review the actors with members on the node.
    pub fn review_on(&mut self, node: NodeId) {
        self.due.extend(self.members_by_node.get(&node).into_iter().flatten().map(|(id, _)| *id));
    }

    pub fn lose_members_on(&mut self, node: NodeId, failure: &Failure) {
        for at in self.members_by_node.remove(&node).unwrap_or_default() {
            let member = self.change_member(at);
            member.booked_on = None;
            if !member.has_ended() {
                member.status = Status::Lost(failure.clone());
            }
        }
    }

    /// Moves the node's members whose bundle is gone, and returns them. The caller books them on the node itself.
    pub fn move_to_node(
        &mut self,
        node: NodeId,
        slot: Slot,
        is_gone: impl Fn((PoolId, Slot)) -> bool,
    ) -> Vec<(ActorId, u32)> {
        let moved =
            self.members_on(node).filter(|(id, index)| self[*id].members[index].booked_on.is_some_and(&is_gone));
        let moved = moved.collect_vec();
        for member in &moved {
            self.change_member(*member).booked_on = Some((PoolId::Cluster, slot));
        }
        moved
    }

    /// Returns the indexes of the members that must end.
    pub fn evict(&mut self, id: ActorId, index: u32, eviction: &Eviction) -> Vec<u32> {
        self.change(id).evict(index, eviction)
    }

    /// Finds the actor and the index of the member with this lease.
    pub fn member_with(&self, lease: LeaseId) -> Option<(&Actor, u32)> {
        self.members_by_lease.get(&lease).map(|(id, index)| (&self[*id], *index))
    }

    /// Ties an owner's life to that of the member with this lease. Returns false if there is no such member.
    pub fn attach_child(&mut self, owner: OwnerId, lease: LeaseId, is_alive: impl Fn(OwnerId) -> bool) -> bool {
        let Some(at) = self.members_by_lease.get(&lease).copied() else { return false };
        let children = &mut self.change_member(at).children;
        children.retain(|child| is_alive(*child));
        children.push(owner);
        true
    }

    pub fn set_port(&mut self, node: NodeId, lease: LeaseId, port: u32) {
        if let Some((id, _)) = self.member_on(node, lease).filter(|(id, _)| self[*id].record.master_port.is_none()) {
            self.change(id).record_mut().master_port = Some(port);
        }
    }

    /// Returns the orders that the actor's nodes have not had yet. A node that is away misses them, and gets them again
    /// once it is back. `address_of` gives the host at which others reach a node.
    pub fn take_orders(
        &mut self,
        id: ActorId,
        is_draining: impl Fn(NodeId) -> bool,
        address_of: impl Fn(NodeId) -> String,
    ) -> Vec<(NodeId, ToNode)> {
        let actor = self.actor_mut(id);
        let mut orders = if actor.record.stop_mode().is_none() { actor.start_members(address_of) } else { Vec::new() };
        for member in actor.members.values_mut().filter(|member| !member.is_unstarted() && !member.has_ended()) {
            let MemberPlace { node, grant: Grant { lease, .. }, .. } = member.place;
            let usual_mode = actor.record.stop_mode().or(is_draining(node).then_some(StopMode::Close));
            let mode = if member.eviction.is_some() { Some(StopMode::Kill) } else { usual_mode };
            if mode > member.told_to_stop {
                member.told_to_stop = mode;
                let stop = match &member.eviction {
                    Some(eviction) => ToActor::Evict(lease, Eviction::clone(eviction)),
                    None if mode == Some(StopMode::Kill) => ToActor::Kill(lease),
                    None => ToActor::Close(lease),
                };
                orders.push((node, ToNode::Actor(id, stop)));
            }
        }
        orders
    }
}

impl Actor {
    fn start_members(&mut self, address_of: impl Fn(NodeId) -> String) -> Vec<(NodeId, ToNode)> {
        if !self.members.values().any(Member::is_unstarted) {
            return Vec::new();
        }
        let ranks = match (self.record.spec.job.gang, self.record.master_port) {
            (None, _) => Vec::new(),
            (Some(_), None) => return self.ask_for_port().into_iter().collect(),
            (Some(_), Some(port)) => {
                let places = self.members.values().map(|it| (it.place.node, it.place.grant.devices.clone()));
                let places = places.collect_vec();
                Rank::of_gang(&places, &address_of(places[0].0), port)
            }
        };
        // The members on one node share a message, so that the context travels there once.
        let mut by_node = BTreeMap::<NodeId, Vec<NewMember>>::new();
        for member in self.members.values_mut().filter(|member| member.is_unstarted()) {
            member.status = Status::Started(MemberState::Starting);
            let MemberPlace { index, node, grant } = member.place.clone();
            let rank = ranks.get(index as usize).cloned().map(Box::new);
            by_node.entry(node).or_default().push(NewMember { index, grant, rank });
        }
        let record = &self.record;
        let start =
            |members| ToActor::Start { spec: record.spec.clone(), attempt: record.restarts.saturating_add(1), members };
        by_node.into_iter().map(|(node, members)| (node, ToNode::Actor(record.id, start(members)))).collect()
    }

    fn ask_for_port(&mut self) -> Option<(NodeId, ToNode)> {
        let first = self.members.get_mut(&0).filter(|first| first.status != Status::FindingPort)?;
        first.status = Status::FindingPort;
        Some((first.place.node, ToNode::FindPort(first.place.grant.lease)))
    }
}
