//! Remembers whose worker process last had each GPU, so that a lease can go where its worker is still warm.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

use crate::model::{Devices, NodeId, OwnerId};
use crate::scheduler::key::SchedulingKey;

/// What it costs to give a device to a lease. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// The lease's own worker is there.
    Nothing,
    /// A worker must start.
    Start,
    /// Somebody else's worker must end first.
    Eviction,
}

/// Identifies worker processes that can run each other's tasks.
#[derive(Clone, Copy, PartialEq)]
pub struct WorkerKind {
    digest: u64,
    program: Option<OwnerId>,
}

impl WorkerKind {
    pub fn new(key: &SchedulingKey, program: Option<OwnerId>) -> Self {
        let mut hasher = FxHasher::default();
        (&key.program, &key.env, &key.workdir, &key.environment, &key.need.resources).hash(&mut hasher);
        Self { digest: hasher.finish(), program }
    }
}

#[derive(Default)]
pub struct WarmGpus(FxHashMap<NodeId, FxHashMap<u16, WorkerKind>>);

impl WarmGpus {
    pub fn cost(&self, node: NodeId, device: u16, wanted: WorkerKind, is_alive: impl Fn(OwnerId) -> bool) -> Cost {
        match self.0.get(&node).and_then(|devices| devices.get(&device)) {
            Some(last) if *last == wanted => Cost::Nothing,
            Some(last) if last.program.is_none_or(is_alive) => Cost::Eviction,
            _ => Cost::Start,
        }
    }

    /// `kind` is `None` for work that leaves no process behind.
    pub fn note_use(&mut self, node: NodeId, devices: &Devices, kind: Option<WorkerKind>) {
        let known = self.0.entry(node).or_default();
        for device in devices {
            match kind {
                Some(kind) => known.insert(*device, kind),
                None => known.remove(device),
            };
        }
    }

    pub fn forget_node(&mut self, node: NodeId) {
        self.0.remove(&node);
    }
}
