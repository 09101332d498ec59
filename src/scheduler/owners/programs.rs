//! Which nodes have worker processes that serve one program alone. A program is known by its outermost owner.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        NodeId, OwnerId,
        messages::{ToNode, ToOwner},
    },
    scheduler::effects::Effects,
};

#[derive(Default)]
pub struct Programs {
    nodes: BTreeMap<OwnerId, BTreeSet<NodeId>>,
    ending: BTreeMap<OwnerId, Ending>,
}

/// An owner that has ended and has not been told so.
struct Ending {
    reason: String,
    /// The nodes whose workers are still exiting.
    nodes: BTreeSet<NodeId>,
}

impl Programs {
    pub fn add_node(&mut self, owner: OwnerId, node: NodeId) {
        self.nodes.entry(owner).or_default().insert(node);
    }

    /// Ends the owner's workers, and dismisses it once they are gone. It can then read the files that they flushed.
    pub fn end(&mut self, owner: OwnerId, reason: &str, is_connected: impl Fn(NodeId) -> bool, effects: &mut Effects) {
        let mut nodes = self.nodes.remove(&owner).unwrap_or_default();
        // A node that is away says again which workers it has when it is back.
        nodes.retain(|node| is_connected(*node));
        for node in &nodes {
            effects.send(*node, ToNode::EndWorkers(owner));
        }
        if nodes.is_empty() {
            effects.send(owner, ToOwner::Dismissed(reason.into()));
        } else {
            self.ending.insert(owner, Ending { reason: reason.into(), nodes });
        }
    }

    pub fn workers_ended(&mut self, owner: OwnerId, node: NodeId, effects: &mut Effects) {
        let Some(Ending { reason, nodes }) = self.ending.get_mut(&owner) else { return };
        nodes.remove(&node);
        if nodes.is_empty() {
            effects.send(owner, ToOwner::Dismissed(std::mem::take(reason)));
            self.ending.remove(&owner);
        }
    }

    /// Stops waiting for the node's workers to end, since the node cannot answer.
    pub fn node_disconnected(&mut self, node: NodeId, effects: &mut Effects) {
        for owner in self.ending.keys().copied().collect::<Vec<_>>() {
            self.workers_ended(owner, node, effects);
        }
    }
}
