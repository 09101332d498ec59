//! Nodes: joining, reconnecting, draining and being lost.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use itertools::Itertools;

use super::{
    Commit, Scheduler,
    placement::{Capacity, Slot},
    pool::{Host, Presence},
    programs::Programs,
};
use crate::model::{
    DirectoryId, ErrorKind, FailureKind, GroupId, JobId, LeaseId, NodeId, NodeSpec, OwnerId, Result,
    messages::{FromNode, NodeHello, Report, ReportBody, ToNode},
    records::{Key, Record},
    views::{Loss, NodeView},
};

const FIRST_ROUND_TRIP: Duration = Duration::from_micros(500);
/// A longer sample says more about a slow start than about the network.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(200);

pub struct Node {
    pub spec: Arc<NodeSpec>,
    pub slot: Slot,
    /// Whether it has told what it holds, on its present stream.
    pub has_reported: bool,
    pub is_draining: bool,
    /// It gets no tasks for a moment, because of a shortage.
    pub is_paused: bool,
    silence: Duration,
    pub round_trip: Duration,
    pub leases: BTreeSet<LeaseId>,
    pub bundles: BTreeSet<(GroupId, u32)>,
    /// The jobs that its agent has the definition of.
    pub jobs: BTreeSet<JobId>,
    /// Owners whose parent task should be here, until the node has reported.
    pub unconfirmed_children: Vec<OwnerId>,
    /// The owners that it has sent reports for.
    pub owners: BTreeSet<OwnerId>,
    /// The commit that last freed one of its bundles. No lease starts here before that is durable.
    pub freed_in: Commit,
}

impl Node {
    pub fn presence(&self) -> Presence {
        match (self.is_draining, self.has_reported && !self.is_paused) {
            (true, _) => Presence::Draining,
            (false, true) => Presence::Open,
            (false, false) => Presence::Away,
        }
    }

    /// Falls at once and rises slowly, since a sample can only be too long.
    pub fn measure_round_trip(&mut self, sample: Duration) {
        let sample = sample.min(LONGEST_ROUND_TRIP);
        self.round_trip = sample.min((self.round_trip * 3 + sample) / 4);
    }
}

impl Scheduler {
    /// Starts a node's stream, in place of any other. An error fails the stream, and the agent tries again.
    pub fn node_hello(&mut self, NodeHello { node: id, membership, spec }: NodeHello) -> Result<()> {
        let objection = self.objection(membership, self.nodes.contains(id))?;
        self.effects.nodes.discard(id);
        let greeting = match objection {
            Some(reason) => ToNode::Dismissed(reason),
            None => {
                if !self.nodes.contains(id) {
                    if let Some(&predecessor) = self.directories.get(&spec.directory) {
                        self.lose_nodes(&[predecessor], "another agent started on its data directory");
                    }
                    self.effects.put(Record::Node(id, spec.clone()));
                    self.add_node(id, spec);
                }
                self.mark_away(id);
                self.heard_from_node(id);
                ToNode::Welcome(self.welcome(self.config.node_timeout))
            }
        };
        self.effects.nodes.send_after(self.effects.latest_commit(), id, greeting);
        self.clean_up();
        Ok(())
    }

    pub fn heard_from_node(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.silence = Duration::ZERO;
        }
    }

    /// Takes a message from the node's present stream.
    pub fn node_said(&mut self, node: NodeId, message: FromNode) {
        if !self.nodes.contains(node) {
            return;
        }
        match message {
            FromNode::Knows(definition) => self.adopt_job(node, definition),
            FromNode::Holdings { pipelines, kept_jobs } => self.reconcile(node, pipelines, kept_jobs),
            FromNode::Reported { owner, lease, report, busy } => self.take_report(node, owner, lease, report, busy),
            FromNode::GaveBack { lease, job, indexes, cause } => self.take_back(node, lease, job, &indexes, cause),
            FromNode::Blocked(lease) => self.leases.mark_blocked(node, lease),
            FromNode::RankEnded { lease, failure } => self.rank_ended(node, lease, failure),
            FromNode::Port { lease, port } => self.launch_gang(node, lease, port),
            FromNode::HasWorkers(owner) if self.owners.contains_key(&owner) => self.programs.add_node(owner, node),
            FromNode::HasWorkers(owner) => Programs::end_workers(owner, node, &mut self.effects),
            FromNode::WorkersEnded(owner) => self.programs.workers_ended(owner, node, &mut self.effects),
            FromNode::StartUp { lease, cost } => self.leases.set_start_up(node, lease, cost),
            FromNode::Draining => self.start_drain(node),
            FromNode::Goodbye => {
                self.remove_node(node, "its agent left", false);
                self.pardon_nodes();
            }
            FromNode::Hello(_) | FromNode::Data { .. } => {}
        }
        self.clean_up();
    }

    /// The node keeps what it has and gets nothing more, until it reports again or is lost.
    pub fn node_disconnected(&mut self, id: NodeId) {
        self.mark_away(id);
        self.clean_up();
    }

    fn mark_away(&mut self, id: NodeId) {
        self.change_node(id, |node| node.has_reported = false);
        self.programs.node_disconnected(id, &mut self.effects);
        for owner in self.nodes.get(&id).map(|node| node.owners.clone()).unwrap_or_default() {
            self.end_transfer(owner, id);
        }
        self.forget_definitions_on(id);
    }

    pub fn drain_node(&mut self, name_or_id: &str) -> Result<NodeView> {
        let wanted = name_or_id.parse().ok();
        let found = self.nodes.iter().filter(|(id, node)| wanted == Some(*id) || node.spec.name == name_or_id);
        let id = match found.map(|(id, _)| id).collect_vec()[..] {
            [id] => id,
            [_, _, ..] => {
                Err(ErrorKind::Invalid.because(format!("several nodes are named {name_or_id:?}; give an id")))?
            }
            [] => Err(ErrorKind::NotFound.because(format!("there is no node {name_or_id:?}")))?,
        };
        self.start_drain(id);
        Ok(self.node_view(id, &self.nodes[&id]))
    }

    /// The agent leaves once its reports are acknowledged, so its owners are asked to do that now.
    pub(super) fn start_drain(&mut self, id: NodeId) {
        self.change_node(id, |node| node.is_draining = true);
        self.effects.nodes.send(id, ToNode::Drain);
        for owner in self.nodes[&id].owners.clone() {
            let body = ReportBody::Results(Arc::default());
            self.deliver_to_owner(
                owner,
                Report { job: JobId(0), node: None, sequence: 0, acknowledge_now: true, body },
                0,
            );
        }
    }

    /// Asks a node for something that is none of the scheduler's business. Returns false if no node has the directory.
    pub fn ask_keeper(&mut self, directory: DirectoryId, message: ToNode) -> Result<bool> {
        let Some(id) = self.directories.get(&directory) else { return Ok(false) };
        if !self.nodes[id].has_reported {
            return Err(ErrorKind::Unavailable
                .because(format!("node {} is not connected; try again", self.nodes[id].spec.name)));
        }
        self.effects.nodes.send(*id, message);
        Ok(true)
    }

    pub(super) fn add_node(&mut self, id: NodeId, spec: Arc<NodeSpec>) {
        let pool = self.pools.change_cluster();
        let slot = pool.hosts().vacant_slot();
        pool.add_host(slot, Host::new(id, spec.clone(), Capacity::of_node(&spec), Presence::Away));
        self.directories.insert(spec.directory, id);
        let node = Node {
            spec,
            slot,
            has_reported: false,
            is_draining: false,
            is_paused: false,
            silence: Duration::ZERO,
            round_trip: FIRST_ROUND_TRIP,
            leases: BTreeSet::new(),
            bundles: BTreeSet::new(),
            jobs: BTreeSet::new(),
            unconfirmed_children: Vec::new(),
            owners: BTreeSet::new(),
            freed_in: 0,
        };
        self.nodes.insert(id, node);
    }

    /// Makes a change to a node that bears on whether it can be given work.
    pub(super) fn change_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let before = node.presence();
        change(node);
        if node.presence() == before {
            return;
        }
        let bundles = node.bundles.iter().map(|(group, index)| (Some(*group), *index));
        for (pool, slot) in bundles.chain([(None, node.slot)]) {
            if let Some(pool) = self.pools.change(pool) {
                pool.set_presence(slot, node.presence());
            }
        }
        node.leases.iter().for_each(|lease| self.leases.touch(*lease));
    }

    pub(super) fn lose_silent_nodes(&mut self) {
        let (tick, timeout) = (self.config.tick(), self.config.node_timeout);
        let aged = self.nodes.iter_mut().update(|(_, node)| node.silence += tick);
        let silent = aged.filter(|(_, node)| node.silence > timeout).map(|(id, _)| id).sorted().collect_vec();
        self.lose_nodes(&silent, &format!("it was silent for {}", humantime::format_duration(timeout)));
    }

    fn lose_nodes(&mut self, ids: &[NodeId], why: &str) {
        for id in ids {
            let Node { spec, bundles, leases, .. } = &self.nodes[id];
            let (name, bundles, leases) = (spec.name.clone(), bundles.len(), leases.len());
            let loss = Loss { node: *id, name, reason: why.into(), time: self.now, bundles, leases };
            self.effects.losses.push(loss.clone());
            self.counters.count_loss(loss);
        }
        self.lose_bundles_on(ids);
        ids.iter().for_each(|id| self.remove_node(*id, why, true));
        if !ids.is_empty() {
            self.pardon_nodes();
        }
    }

    fn remove_node(&mut self, id: NodeId, why: &str, is_charged: bool) {
        // The bundles' records must be written first: none may name a node that is not stored.
        self.change_node(id, |node| node.is_draining = true);
        self.lose_bundles_on(&[id]);
        let commit = self.effects.delete(Key::Node(id));
        self.effects.nodes.send_after(commit, id, ToNode::Dismissed(why.into()));

        let failure = FailureKind::NodeLost.because(format!("node {} was lost: {why}", self.nodes[&id].spec.name));
        // Newest first, so that borrowers go before their lenders.
        while let Some(&lease) = self.nodes[&id].leases.last() {
            self.lose_lease(lease, &failure, is_charged);
        }
        self.forget_definitions_on(id);
        let node = self.nodes.remove(id).expect("it was there throughout");
        self.pools.change_cluster().remove_host(node.slot);
        self.directories.remove(&node.spec.directory);
        self.warm_gpus.forget_node(id);
        node.owners.iter().for_each(|owner| self.forget_sender(*owner, id));
        self.programs.node_disconnected(id, &mut self.effects);
        node.unconfirmed_children.iter().for_each(|child| self.end_owner(*child, "its parent task was lost"));
        self.shortages.forget(id);
        self.stop_awaiting(id);
    }
}
