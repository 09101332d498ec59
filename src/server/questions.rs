//! Questions to nodes. They go past the scheduler, since they change nothing.

use std::time::Duration;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc;

use super::peers::{Peers, stepped_down};
use crate::{
    model::{
        NodeId,
        messages::{ToNode, Urgency},
    },
    wire::values::random_id,
};

type Answer = (NodeId, Result<Bytes, String>);

/// The calls that wait for answers, by the id of their question.
#[derive(Default)]
pub struct Questions(FxHashMap<u64, mpsc::UnboundedSender<Answer>>);

impl Questions {
    /// `message` makes a node's question from the id that its answer must have.
    pub fn ask(
        &mut self,
        peers: &mut Peers<NodeId, ToNode>,
        nodes: impl IntoIterator<Item = NodeId>,
        message: impl Fn(u64, NodeId) -> ToNode,
    ) -> Answers {
        let (id, (sender, receiver)) = (random_id(), mpsc::unbounded_channel());
        self.0.retain(|_, sender| !sender.is_closed());
        self.0.insert(id, sender);
        let (awaited, away): (FxHashSet<_>, _) = nodes.into_iter().partition(|node| peers.is_connected(*node));
        for &node in &awaited {
            peers.send(node, message(id, node), Urgency::Now, false);
        }
        Answers { receiver, awaited, away }
    }

    pub fn answer(&self, id: u64, node: NodeId, data: Result<Bytes, String>) {
        if let Some(sender) = self.0.get(&id) {
            // The call may have stopped waiting.
            _ = sender.send((node, data));
        }
    }
}

pub struct Answers {
    receiver: mpsc::UnboundedReceiver<Answer>,
    awaited: FxHashSet<NodeId>,
    /// These have no stream, and are not waited for.
    away: FxHashSet<NodeId>,
}

impl Answers {
    /// Returns `None` once all nodes have answered, or none has for as long as `patience`.
    pub async fn next(&mut self, patience: Duration) -> crate::model::Result<Option<Answer>> {
        while !self.awaited.is_empty()
            && let Ok(answer) = tokio::time::timeout(patience, self.receiver.recv()).await
        {
            let answer = answer.ok_or_else(stepped_down)?;
            if self.awaited.remove(&answer.0) {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    pub fn is_missing(&self, node: NodeId) -> bool {
        self.awaited.contains(&node) || self.away.contains(&node)
    }
}
