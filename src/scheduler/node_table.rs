//! The nodes by their ids. Every report looks one up, and among thousands a tree's cache misses would show in its cost.

use std::{collections::BTreeSet, ops::Index};

use rustc_hash::FxHashMap;

use super::nodes::Node;
use crate::model::NodeId;

#[derive(Default)]
pub struct Nodes {
    by_id: FxHashMap<NodeId, Node>,
    /// For pages.
    order: BTreeSet<NodeId>,
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn get(&self, id: &NodeId) -> Option<&Node> {
        self.by_id.get(id)
    }

    pub fn get_mut(&mut self, id: &NodeId) -> Option<&mut Node> {
        self.by_id.get_mut(id)
    }

    /// In the order of their ids, from `first` on.
    pub fn starting_at(&self, first: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.order.range(first..).map(|id| (*id, &self.by_id[id]))
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.starting_at(NodeId(0))
    }

    /// In no particular order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (NodeId, &mut Node)> {
        self.by_id.iter_mut().map(|(id, node)| (*id, node))
    }

    pub fn insert(&mut self, id: NodeId, node: Node) {
        self.order.insert(id);
        self.by_id.insert(id, node);
    }

    pub fn remove(&mut self, id: NodeId) -> Option<Node> {
        self.order.remove(&id);
        self.by_id.remove(&id)
    }
}

impl Index<&NodeId> for Nodes {
    type Output = Node;

    fn index(&self, id: &NodeId) -> &Node {
        &self.by_id[id]
    }
}
