//! The large values that nodes are sending to one owner.
//!
//! The owner holds each until all of it has come. So only the first few go on, and the other nodes wait for their turn:
//! they get no acknowledgement, and so run out of credit.

use std::collections::VecDeque;

use crate::model::{NodeId, limits};

/// Each sending node, in the order in which they began, with the bytes that were still to come then.
#[derive(Default)]
pub struct Transfers(VecDeque<(NodeId, usize)>);

impl Transfers {
    fn count_with_turn(&self) -> usize {
        let mut bytes = 0;
        let fitting = self.0.iter().take_while(|(_, size)| {
            bytes += size;
            bytes <= limits::UNREAD_BYTES
        });
        fitting.count().max(1).min(self.0.len())
    }

    pub fn must_wait(&self, node: NodeId) -> bool {
        self.0.iter().skip(self.count_with_turn()).any(|(sender, _)| *sender == node)
    }

    /// Adds the node to the queue, unless it is there already. `bytes` is how much of its value is still to come.
    pub fn note(&mut self, node: NodeId, bytes: usize) {
        if self.0.iter().all(|(sender, _)| *sender != node) {
            self.0.push_back((node, bytes));
        }
    }

    /// Returns the nodes that need not wait any longer.
    pub fn end(&mut self, node: NodeId) -> Vec<NodeId> {
        let waiting: Vec<_> = self.0.iter().skip(self.count_with_turn()).map(|(sender, _)| *sender).collect();
        self.0.retain(|(sender, _)| *sender != node);
        let with_turn = self.0.iter().take(self.count_with_turn()).map(|(sender, _)| *sender);
        with_turn.chain([node]).filter(|sender| waiting.contains(sender)).collect()
    }
}
