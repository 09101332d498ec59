//! Finds the nodes that fail a job's tasks where other nodes do not.
//!
//! A broken node fails tasks faster than a healthy one finishes them, so it is avoided as soon as it is suspected. The
//! results from other nodes then confirm the suspicion or clear it.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{FailureKind, NodeId};

/// A node is suspected after this many failures in a row. It takes more if the node has ever succeeded.
const STREAK_WITHOUT_SUCCESS: u32 = 4;
const STREAK_AFTER_SUCCESS: u32 = 32;
/// This many successes on other nodes, with no failure between them, confirm a suspicion.
const CONFIRMING_SUCCESSES: u32 = 6;

#[derive(Default)]
pub struct NodeFailures {
    records: BTreeMap<NodeId, Record>,
    /// Each suspected node, with the number of successes on other nodes since it was suspected.
    suspected: BTreeMap<NodeId, u32>,
    confirmed: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Record {
    has_succeeded: bool,
    streak: u32,
    /// Each mistaken suspicion doubles the streak that the next one takes.
    mistakes: u32,
}

impl NodeFailures {
    pub fn avoided(&self) -> BTreeSet<NodeId> {
        self.suspected.keys().chain(&self.confirmed).copied().collect()
    }

    pub fn confirmed(&self) -> impl Iterator<Item = NodeId> {
        self.confirmed.iter().copied()
    }

    /// Records the outcomes of tasks on the node. `None` is a success.
    pub fn record_outcomes(&mut self, node: NodeId, outcomes: impl Iterator<Item = Option<FailureKind>>) {
        let mut successes = 0;
        for outcome in outcomes {
            match outcome {
                None => successes += 1,
                // A node reports `NodeLost` for a task that its drain has ended.
                Some(kind)
                    if kind.is_interruption() || matches!(kind, FailureKind::NodeLost | FailureKind::Preempted) => {}
                Some(_) => {
                    self.record_successes(node, std::mem::take(&mut successes));
                    self.record_failure(node);
                }
            }
        }
        self.record_successes(node, successes);
    }

    fn record_successes(&mut self, node: NodeId, count: u32) {
        if count > 0 {
            let record = self.records.entry(node).or_default();
            record.has_succeeded = true;
            record.streak = 0;
            self.suspected.remove(&node);
            self.suspected.values_mut().for_each(|elsewhere| *elsewhere += count);
        }
    }

    fn record_failure(&mut self, node: NodeId) {
        let record = self.records.entry(node).or_default();
        record.streak += 1;
        // If a healthy node fails too, the tasks are at fault, so all suspicions are cleared. A node that has never
        // succeeded does not count as healthy.
        if record.has_succeeded && !self.suspected.contains_key(&node) && !self.confirmed.contains(&node) {
            self.clear_suspicions();
        }
    }

    pub fn has_long_streak(&self, node: NodeId) -> bool {
        self.records.get(&node).is_some_and(|record| {
            let streak = if record.has_succeeded { STREAK_AFTER_SUCCESS } else { STREAK_WITHOUT_SUCCESS };
            record.streak >= streak << record.mistakes.min(16)
        })
    }

    pub fn suspect(&mut self, node: NodeId) {
        self.suspected.insert(node, 0);
    }

    pub fn clear_suspicions(&mut self) {
        for node in std::mem::take(&mut self.suspected).into_keys() {
            if let Some(record) = self.records.get_mut(&node) {
                record.streak = 0;
                record.mistakes += 1;
            }
        }
    }

    /// Lists the suspected nodes that other nodes' successes have shown to be broken.
    pub fn ready_to_confirm(&self) -> Vec<NodeId> {
        self.suspected.iter().filter(|(_, count)| **count >= CONFIRMING_SUCCESSES).map(|(node, _)| *node).collect()
    }

    /// Returns whether the node was not confirmed before.
    pub fn confirm(&mut self, node: NodeId) -> bool {
        self.suspected.remove(&node);
        self.confirmed.insert(node)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::{once, repeat_n};

    use super::*;

    fn has_long_streak_after(report: impl Iterator<Item = Option<FailureKind>>) -> bool {
        let mut failures = NodeFailures::default();
        failures.record_outcomes(NodeId(1), report);
        failures.has_long_streak(NodeId(1))
    }

    #[test]
    fn a_streak_follows_the_order_within_a_report_and_leaves_out_a_drain() {
        let streak = |kind| repeat_n(Some(kind), STREAK_AFTER_SUCCESS as usize);
        assert!(has_long_streak_after(once(None).chain(streak(FailureKind::Failed))));
        assert!(!has_long_streak_after(streak(FailureKind::Failed).chain(once(None))));
        assert!(!has_long_streak_after(streak(FailureKind::NodeLost)));
    }
}
