//! Which nodes have worker processes that serve one program alone. A program is known by its outermost owner.

use std::collections::{BTreeMap, BTreeSet};

use super::Effects;
use crate::model::{
    NodeId, OwnerId,
    messages::{ToNode, ToOwner},
};

#[derive(Default)]
pub struct Programs {
    nodes: BTreeMap<OwnerId, BTreeSet<NodeId>>,
    /// Owners that have ended and have not been told, with the reason and the nodes whose workers are still exiting.
    ending: BTreeMap<OwnerId, (String, BTreeSet<NodeId>)>,
}

impl Programs {
    pub fn add_node(&mut self, owner: OwnerId, node: NodeId) {
        self.nodes.entry(owner).or_default().insert(node);
    }

    /// Ends the owner's workers, and dismisses it once they are gone. It can then read the files that they flushed.
    pub fn end(&mut self, owner: OwnerId, reason: &str, is_connected: impl Fn(NodeId) -> bool, effects: &mut Effects) {
        let mut nodes = self.nodes.remove(&owner).unwrap_or_default();
        // A node that is away asks again when it is back.
        nodes.retain(|node| is_connected(*node));
        for node in &nodes {
            Self::end_workers(owner, *node, effects);
        }
        if nodes.is_empty() {
            effects.owners.send_after(effects.latest_commit(), owner, ToOwner::Dismissed(reason.into()));
        } else {
            self.ending.insert(owner, (reason.into(), nodes));
        }
    }

    pub fn end_workers(owner: OwnerId, node: NodeId, effects: &mut Effects) {
        // The workers' state must not be lost to an end that a crash could undo.
        effects.nodes.send_after(effects.latest_commit(), node, ToNode::EndWorkers(owner));
    }

    pub fn workers_ended(&mut self, owner: OwnerId, node: NodeId, effects: &mut Effects) {
        let Some((reason, nodes)) = self.ending.get_mut(&owner) else { return };
        nodes.remove(&node);
        if nodes.is_empty() {
            effects.owners.send_after(effects.latest_commit(), owner, ToOwner::Dismissed(std::mem::take(reason)));
            self.ending.remove(&owner);
        }
    }

    /// No owner waits for a node that cannot answer.
    pub fn node_disconnected(&mut self, node: NodeId, effects: &mut Effects) {
        for owner in self.ending.keys().copied().collect::<Vec<_>>() {
            self.workers_ended(owner, node, effects);
        }
    }
}
