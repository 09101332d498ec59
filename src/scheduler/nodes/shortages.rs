//! Nodes that have failed to start a process for want of descriptors or the like. Each gets no tasks for a while.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::{NodeId, Time};

/// The pause doubles for as long as the shortage lasts.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Shortages {
    nodes: BTreeMap<NodeId, Shortage>,
    paused: BTreeSet<(Time, NodeId)>,
}

struct Shortage {
    lacking: String,
    pause: Duration,
    resumes: Time,
}

impl Shortages {
    pub fn note(&mut self, node: NodeId, lacking: String, now: Time) {
        let pause = match self.nodes.get(&node) {
            Some(earlier) if self.paused.contains(&(earlier.resumes, node)) => return,
            Some(earlier) if now < earlier.resumes + LONGEST_PAUSE => LONGEST_PAUSE.min(earlier.pause * 2),
            _ => FIRST_PAUSE,
        };
        self.nodes.insert(node, Shortage { lacking, pause, resumes: now + pause });
        self.paused.insert((now + pause, node));
    }

    /// The nodes that get no tasks just now, with what each lacks.
    pub fn paused(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.paused.iter().map(|(_, node)| (*node, self.nodes[node].lacking.as_str()))
    }

    pub fn deadline(&self) -> Option<Time> {
        self.paused.first().map(|(time, _)| *time)
    }

    pub fn next_to_resume(&mut self, now: Time) -> Option<NodeId> {
        self.deadline().filter(|time| *time <= now)?;
        self.paused.pop_first().map(|(_, node)| node)
    }

    pub fn forget(&mut self, node: NodeId) {
        if let Some(shortage) = self.nodes.remove(&node) {
            self.paused.remove(&(shortage.resumes, node));
        }
    }
}
