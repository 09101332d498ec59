//! The reports that one owner has not acknowledged. Its acknowledgements go on to the nodes that sent them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::transfers::Transfers;
use crate::model::{
    NodeId,
    messages::{Report, ReportBody, Urgency},
};

/// Lets a node drop its reports up to this sequence number.
pub struct Acknowledgement {
    pub node: NodeId,
    pub sequence: u64,
    pub urgency: Urgency,
}

/// Where a report stands with the owner that it is for.
#[derive(PartialEq)]
pub enum Receipt {
    New,
    /// The server has it already, and the owner has yet to acknowledge it.
    Pending,
    Acknowledged,
    OwnerGone,
}

#[derive(Default)]
pub struct Deliveries {
    unacknowledged: VecDeque<Report>,
    /// How many reports the owner has acknowledged on its present stream.
    acknowledged: u64,
    senders: FxHashMap<NodeId, Sequences>,
    transfers: Transfers,
}

/// How far one node's reports have got.
#[derive(Default)]
struct Sequences {
    received: u64,
    acknowledged: u64,
}

impl Deliveries {
    pub fn senders(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.senders.keys().copied()
    }

    pub fn unacknowledged(&self) -> impl Iterator<Item = &Report> {
        self.unacknowledged.iter()
    }

    pub fn restart_count(&mut self) {
        self.acknowledged = 0;
    }

    /// Returns whether the node is new.
    pub fn add_sender(&mut self, node: NodeId) -> bool {
        let count = self.senders.len();
        self.senders.entry(node).or_default();
        self.senders.len() > count
    }

    pub fn remove_sender(&mut self, node: NodeId) {
        self.senders.remove(&node);
    }

    pub fn receive(&mut self, node: NodeId, sequence: u64) -> Receipt {
        let sequences = self.senders.entry(node).or_default();
        if sequence <= sequences.acknowledged {
            Receipt::Acknowledged
        } else if sequence <= sequences.received {
            Receipt::Pending
        } else {
            sequences.received = sequence;
            Receipt::New
        }
    }

    pub fn add(&mut self, report: Report) -> Vec<Acknowledgement> {
        let mut next_turns = Vec::new();
        if let (ReportBody::Value(piece), Some(node)) = (&report.body, report.node) {
            match piece.remaining {
                0 => next_turns = self.end_transfer(node),
                remaining => self.transfers.note(node, remaining),
            }
        }
        self.unacknowledged.push_back(report);
        next_turns
    }

    /// Ends the node's transfer. Returns the acknowledgements that were withheld from the nodes that may now send.
    pub fn end_transfer(&mut self, node: NodeId) -> Vec<Acknowledgement> {
        let kept_back =
            |node| Acknowledgement { node, sequence: self.senders[&node].acknowledged, urgency: Urgency::Now };
        self.transfers.end(node).into_iter().map(kept_back).collect()
    }

    pub fn acknowledge(&mut self, count: u64, mut on_report: impl FnMut(&Report)) -> Vec<Acknowledgement> {
        let newly = (count.saturating_sub(self.acknowledged) as usize).min(self.unacknowledged.len());
        self.acknowledged += newly as u64;
        let mut urgencies: FxHashMap<NodeId, Urgency> = FxHashMap::default();
        for report in self.unacknowledged.drain(..newly) {
            on_report(&report);
            if let Some(node) = report.node
                && let Some(sequences) = self.senders.get_mut(&node)
            {
                sequences.acknowledged = report.sequence;
                let urgency = urgencies.entry(node).or_insert(Urgency::Later);
                if report.acknowledge_now {
                    *urgency = Urgency::Now;
                }
            }
        }
        let with_turn = urgencies.into_iter().filter(|(node, _)| !self.transfers.must_wait(*node));
        with_turn
            .map(|(node, urgency)| Acknowledgement { node, sequence: self.senders[&node].acknowledged, urgency })
            .collect()
    }

    pub fn acknowledge_all(self) -> Vec<Acknowledgement> {
        let senders = self.senders.into_iter();
        senders.map(|(node, it)| Acknowledgement { node, sequence: it.received, urgency: Urgency::Now }).collect()
    }
}
