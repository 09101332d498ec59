//! Nodes join, send messages, drain and are lost.

use std::sync::Arc;

use super::peers::silent_for;
use crate::{
    model::{
        FailureKind, Location, NodeId, NodeSpec, Result,
        messages::{FromNode, NodeHello, ToNode},
        records::{Key, Record},
        views::NodeView,
    },
    scheduler::{
        Scheduler,
        capacity::{Capacity, Host, Presence},
        ids::PoolId,
        nodes::NodeEvent,
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// The agent said goodbye, so none of its tasks is to blame.
    Left,
    /// The node went away without a goodbye. One of its tasks may have caused the loss.
    Lost,
}

impl Scheduler {
    /// Starts a node's stream, in place of any other. An error fails the stream, and the agent tries again.
    pub fn node_hello(&mut self, NodeHello { node: id, epoch, spec }: NodeHello) -> Result<()> {
        let rejection = self.rejection_reason(epoch, self.nodes.contains(id))?;
        self.effects.nodes.discard(id);
        if let Some(reason) = rejection {
            self.effects.send(id, ToNode::Dismissed(reason));
            return Ok(());
        }
        if !self.nodes.contains(id) {
            if let Some(predecessor) = self.nodes.on_directory(spec.directory) {
                self.lose_nodes(&[predecessor], "another agent started on its data directory");
            }
            self.effects.put(Record::Node(id, spec.clone()));
            self.add_node(id, spec);
        }
        self.mark_disconnected(id);
        self.nodes.heard_from(id);
        self.effects.send(id, ToNode::Welcome(self.welcome(self.config.node_timeout)));
        self.clean_up();
        Ok(())
    }

    pub fn heard_from_node(&mut self, id: NodeId) {
        self.nodes.heard_from(id);
    }

    /// Takes a message from the node's present stream.
    pub fn node_message(&mut self, node: NodeId, message: FromNode) {
        if !self.nodes.contains(node) {
            return;
        }
        match message {
            FromNode::Knows(definition) => self.adopt_job(node, definition),
            FromNode::Holdings { pipelines, kept_jobs, actors } => self.reconcile(node, pipelines, kept_jobs, actors),
            FromNode::Member(report) => self.take_member_report(node, report),
            FromNode::Busy(handle, reason) => self.tell_busy(handle, reason),
            FromNode::Reported { recipient, lease, report, busy } => {
                self.take_report(node, recipient, lease, report, busy)
            }
            FromNode::GaveBack { lease, job, indexes, cause } => self.take_back(node, lease, job, &indexes, cause),
            FromNode::Blocked(lease) => self.leases.mark_blocked(node, lease),
            FromNode::RankEnded { lease, failure, has_started } => {
                self.leases.rank_ended(node, lease, failure.map(|it| it.kind), has_started)
            }
            FromNode::Port { lease, port } => {
                self.launch_gang(node, lease, port);
                self.actors.set_port(node, lease, port);
            }
            FromNode::HasWorkers(owner) if self.owners.contains(owner) => self.programs.add_node(owner, node),
            FromNode::HasWorkers(owner) => self.effects.send(node, ToNode::EndWorkers(owner)),
            FromNode::WorkersEnded(owner) => self.programs.workers_ended(owner, node, &mut self.effects),
            FromNode::StartUp { lease, cost } => self.leases.set_start_up(node, lease, cost),
            FromNode::Values(message) => self.value_message(Location::Node(node), message),
            FromNode::PeakMemory(job, bytes) => self.jobs.note_memory(job, bytes),
            FromNode::Preparing(job, activity) => self.nodes.note_preparation(node, job, activity),
            FromNode::Draining => self.start_drain(node),
            FromNode::Goodbye => {
                self.remove_node(node, "its agent left", Departure::Left);
                self.reset_avoided_nodes();
            }
            FromNode::Hello(_) | FromNode::Data { .. } => {}
        }
        self.clean_up();
    }

    /// The node keeps what it has and gets nothing more, until it is reconciled again or is lost.
    pub fn node_disconnected(&mut self, id: NodeId) {
        if self.nodes.contains(id) {
            self.mark_disconnected(id);
            self.clean_up();
        }
    }

    fn mark_disconnected(&mut self, id: NodeId) {
        self.change_node(id, NodeEvent::Disconnected);
        self.actors.close_routes_to(id);
        self.programs.node_disconnected(id, &mut self.effects);
        self.end_transfers_from(id);
        self.values.disconnect(Location::Node(id));
        // The node may have missed definitions, and will say which it has.
        self.forget_definitions_on(id);
    }

    fn forget_definitions_on(&mut self, node: NodeId) {
        for job in self.jobs.forget_definitions_on(node) {
            self.forget_job_when_done(job);
        }
    }

    pub fn drain_node(&mut self, name_or_id: &str) -> Result<NodeView> {
        let id = self.nodes.find(name_or_id)?;
        self.start_drain(id);
        self.allocate();
        Ok(self.node_view(id))
    }

    pub(super) fn start_drain(&mut self, id: NodeId) {
        self.change_node(id, NodeEvent::Draining);
        self.effects.send(id, ToNode::Drain);
        self.actors.review_on(id);
        self.values.start_drain(Location::Node(id));
        // The agent leaves once its reports are acknowledged.
        for owner in self.owners.served_by(id) {
            self.request_acknowledgement(owner);
        }
    }

    pub(super) fn add_node(&mut self, id: NodeId, spec: Arc<NodeSpec>) {
        let pool = self.pools.change_cluster();
        let slot = pool.hosts().vacant_slot();
        pool.add_host(slot, Host::new(id, spec.clone(), Capacity::of_node(&spec), Presence::Away));
        self.nodes.insert(id, spec, slot);
        self.leases.add_node(id);
    }

    /// Tells the pools and the lease manager if the event changes whether the node can be given work.
    pub(super) fn change_node(&mut self, id: NodeId, event: NodeEvent) {
        let Some(presence) = self.nodes.apply(id, event) else { return };
        for (group, index) in self.groups.bundles_on(id) {
            if let Some(pool) = self.pools.change(PoolId::Group(group)) {
                pool.set_presence(index, presence);
            }
        }
        for (actor, index) in self.actors.members_on(id) {
            if let Some(pool) = self.pools.change(PoolId::Actor(actor)) {
                pool.set_presence(index, presence);
            }
        }
        self.pools.change_cluster().set_presence(self.nodes[id].slot, presence);
        self.leases.set_takes_tasks(id, presence == Presence::Open);
    }

    pub(super) fn lose_silent_nodes(&mut self) {
        let silent = self.nodes.count_silence(self.config.tick(), self.config.node_timeout);
        if !silent.is_empty() {
            self.lose_nodes(&silent, &silent_for(self.config.node_timeout));
        }
    }

    fn lose_nodes(&mut self, ids: &[NodeId], why: &str) {
        for &id in ids {
            self.record_loss(id, why);
        }
        self.lose_bundles_on(ids);
        for &id in ids {
            self.remove_node(id, why, Departure::Lost);
        }
        self.reset_avoided_nodes();
    }

    fn remove_node(&mut self, id: NodeId, why: &str, departure: Departure) {
        self.change_node(id, NodeEvent::Draining);
        // The groups' records are written first, since none may name a node that is not stored.
        self.lose_bundles_on(&[id]);
        self.effects.delete(Key::Node(id));
        self.effects.send(id, ToNode::Dismissed(why.into()));

        let failure = FailureKind::NodeLost.because(format!("node {} was lost: {why}", self.nodes[id].spec.name));
        // The newest go first, so that borrowers end before their lenders.
        for lease in self.leases.on_node(id).rev().collect::<Vec<_>>() {
            self.lose_lease(id, lease, &failure, departure);
        }
        self.actors.close_routes_to(id);
        for (actor, index) in self.actors.members_on(id) {
            let actor = &self.actors[actor];
            if let Some((pool, _)) = actor.members[&index].booked_on {
                self.pools.vacate(pool, actor.occupant(index));
            }
        }
        self.actors.lose_members_on(id, &failure);
        self.values.remove_store(Location::Node(id), &failure.message);
        self.forget_definitions_on(id);
        let orphans = self.nodes.take_unconfirmed_children(id);
        self.pools.remove_node(id, self.nodes[id].slot);
        self.leases.remove_node(id);
        self.nodes.remove(id);
        self.end_transfers_from(id);
        self.owners.forget_node(id);
        self.programs.node_disconnected(id, &mut self.effects);
        for owner in orphans {
            self.end_owner(owner, "its parent task was lost");
        }
        self.stop_awaiting(id);
    }
}
