//! The nodes: which there are, whether each can be given work, and how long each has been silent.

mod shortages;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use self::shortages::Shortages;
use super::{
    capacity::{Presence, Slot},
    outbox::{Commit, NO_WRITE},
};
use crate::model::{DirectoryId, ErrorKind, JobId, NodeId, NodeSpec, OwnerId, Result, Time};

pub struct Node {
    pub spec: Arc<NodeSpec>,
    /// Its place among the hosts of the cluster's pool.
    pub slot: Slot,
    /// Whether its agent has said what it holds, on its present stream.
    pub is_reconciled: bool,
    pub is_draining: bool,
    /// The commit that last freed one of its bundles or members. No lease starts here before that is durable.
    pub freed_by_commit: Commit,
    is_paused: bool,
    silence: Duration,
    /// Owners that claim to run inside a task here. That is checked when the node is reconciled.
    unconfirmed_children: Vec<OwnerId>,
}

/// Something that bears on whether a node can be given work.
#[derive(Clone, Copy)]
pub enum NodeEvent {
    /// Its agent has said what it holds, and the server has made its own picture agree.
    Reconciled,
    Disconnected,
    Draining,
    /// It is short of something that it needs to start processes.
    Paused,
    Resumed,
}

impl Node {
    pub fn presence(&self) -> Presence {
        if self.is_draining {
            Presence::Draining
        } else if self.is_reconciled && !self.is_paused {
            Presence::Open
        } else {
            Presence::Away
        }
    }
}

#[derive(Default)]
pub struct NodeTable {
    /// This is a hash map, since every result looks up its node and a tree of thousands would cause many cache misses.
    by_id: FxHashMap<NodeId, Node>,
    sorted_ids: BTreeSet<NodeId>,
    by_directory: BTreeMap<DirectoryId, NodeId>,
    /// Stored nodes that have neither been reconciled with this server nor been lost.
    awaited: BTreeSet<NodeId>,
    shortages: Shortages,
    /// What nodes are doing before they can start a job's tasks.
    preparations: BTreeMap<(JobId, NodeId), String>,
}

impl NodeTable {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.by_id.get(&id)
    }

    /// Lists the nodes in the order of their ids, from `first` on.
    pub fn starting_at(&self, first: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.sorted_ids.range(first..).map(|id| (*id, &self[*id]))
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.starting_at(NodeId(0))
    }

    pub fn on_directory(&self, directory: DirectoryId) -> Option<NodeId> {
        self.by_directory.get(&directory).copied()
    }

    pub fn find(&self, name_or_id: &str) -> Result<NodeId> {
        let wanted = name_or_id.parse().ok();
        let found = self.iter().filter(|(id, node)| wanted == Some(*id) || node.spec.name == name_or_id);
        match found.map(|(id, _)| id).collect_vec()[..] {
            [id] => Ok(id),
            [] => Err(ErrorKind::NotFound.because(format!("there is no node {name_or_id:?}"))),
            _ => Err(ErrorKind::Invalid.because(format!("several nodes are named {name_or_id:?}; give an id"))),
        }
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.by_id.get_mut(&id).expect("only live nodes are changed")
    }

    pub fn insert(&mut self, id: NodeId, spec: Arc<NodeSpec>, slot: Slot) {
        self.sorted_ids.insert(id);
        self.by_directory.insert(spec.directory, id);
        let node = Node {
            spec,
            slot,
            is_reconciled: false,
            is_draining: false,
            freed_by_commit: NO_WRITE,
            is_paused: false,
            silence: Duration::ZERO,
            unconfirmed_children: Vec::new(),
        };
        self.by_id.insert(id, node);
    }

    pub fn remove(&mut self, id: NodeId) {
        let node = self.by_id.remove(&id).expect("only live nodes are removed");
        self.sorted_ids.remove(&id);
        self.by_directory.remove(&node.spec.directory);
        self.shortages.forget(id);
        self.preparations.retain(|(_, node), _| *node != id);
    }

    pub fn note_preparation(&mut self, id: NodeId, job: JobId, activity: Option<String>) {
        match activity {
            Some(activity) => self.preparations.insert((job, id), activity),
            None => self.preparations.remove(&(job, id)),
        };
    }

    /// Returns a node that is preparing for the job, and what it is doing.
    pub fn preparation_for(&self, job: JobId) -> Option<(&Node, &str)> {
        let ((_, node), activity) = self.preparations.range((job, NodeId(0))..=(job, NodeId(u64::MAX))).next()?;
        Some((&self[*node], activity))
    }

    /// Returns the node's new presence, if the event changes it.
    pub fn apply(&mut self, id: NodeId, event: NodeEvent) -> Option<Presence> {
        // A node that is away cannot say that it has finished.
        if matches!(event, NodeEvent::Disconnected) {
            self.preparations.retain(|(_, node), _| *node != id);
        }
        let node = self.node_mut(id);
        let before = node.presence();
        match event {
            NodeEvent::Reconciled => node.is_reconciled = true,
            NodeEvent::Disconnected => node.is_reconciled = false,
            NodeEvent::Draining => node.is_draining = true,
            NodeEvent::Paused => node.is_paused = true,
            NodeEvent::Resumed => node.is_paused = false,
        }
        Some(node.presence()).filter(|after| *after != before)
    }

    pub fn note_freed_bundle(&mut self, id: NodeId, commit: Commit) {
        self.node_mut(id).freed_by_commit = commit;
    }

    pub fn heard_from(&mut self, id: NodeId) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.silence = Duration::ZERO;
        }
    }

    /// Adds a tick to every node's silence. Returns the nodes that have now been silent for too long.
    pub fn count_silence(&mut self, tick: Duration, timeout: Duration) -> Vec<NodeId> {
        let mut silent = Vec::new();
        for (id, node) in &mut self.by_id {
            node.silence += tick;
            if node.silence > timeout {
                silent.push(*id);
            }
        }
        silent.sort_unstable();
        silent
    }

    pub fn add_unconfirmed_child(&mut self, id: NodeId, owner: OwnerId) {
        self.node_mut(id).unconfirmed_children.push(owner);
    }

    pub fn take_unconfirmed_children(&mut self, id: NodeId) -> Vec<OwnerId> {
        std::mem::take(&mut self.node_mut(id).unconfirmed_children)
    }

    pub fn await_reconciliation(&mut self, id: NodeId) {
        self.awaited.insert(id);
    }

    /// Returns whether this was the last node that the server was waiting for.
    pub fn stop_awaiting(&mut self, id: NodeId) -> bool {
        self.awaited.remove(&id) && self.awaited.is_empty()
    }

    pub fn awaited_count(&self) -> usize {
        self.awaited.len()
    }

    pub fn note_shortage(&mut self, id: NodeId, lacking: String, now: Time) {
        self.shortages.note(id, lacking, now);
    }

    /// Lists the nodes that are paused for a shortage, with what each lacks.
    pub fn shortages(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.shortages.paused()
    }

    /// When the next pause ends.
    pub fn deadline(&self) -> Option<Time> {
        self.shortages.deadline()
    }

    pub fn next_to_resume(&mut self, now: Time) -> Option<NodeId> {
        self.shortages.next_to_resume(now)
    }

    #[cfg(test)]
    pub fn check(&self) {
        assert!(self.by_id.keys().sorted().eq(&self.sorted_ids));
        assert!(self.by_directory.iter().all(|(directory, id)| self[*id].spec.directory == *directory));
        assert!(self.awaited.iter().all(|id| !self[*id].is_reconciled));
        assert!(
            self.shortages()
                .map(|(id, _)| id)
                .sorted()
                .eq(self.iter().filter(|(_, it)| it.is_paused).map(|(id, _)| id))
        );
    }
}

impl Index<NodeId> for NodeTable {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.by_id[&id]
    }
}
