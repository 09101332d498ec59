//! The lease manager: one entry for each scheduling key, with its queue, its leases and its request for more.
//!
//! 1. A task goes at once to a lease whose pipeline has room.
//! 2. Another lease is requested only when all of the key's pipelines are full. Requesting never dispatches.
//! 3. A request is withdrawn when the queue empties, and a lease is returned when its pipeline is empty too.
//! 4. An entry with no queue, lease or request is deleted.

mod backlog;
mod dispatch;
mod entry;
mod gangs;
mod grants;
mod key;
mod lease;
mod loans;
mod queue;
mod window;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

pub use entry::SchedulingKeyEntry;
pub use key::{KeyId, SchedulingKey};
pub use lease::Lease;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{JobId, LeaseId, NodeId, OwnerId, Task, Time};

#[derive(Default)]
pub struct LeaseManager {
    entries: BTreeMap<KeyId, SchedulingKeyEntry>,
    ids: FxHashMap<Arc<SchedulingKey>, KeyId>,
    last_id: u64,
    homes: FxHashMap<LeaseId, KeyId>,
    /// Entries that need attention in the next pass.
    due: BTreeSet<KeyId>,
    /// Keys that may be able to borrow CPU.
    hopeful: VecDeque<KeyId>,
    /// Keys that could have had CPU, but lacked something else on its node.
    refused: BTreeSet<KeyId>,
    /// Leases that have had a loan back, and have askers.
    repaid: Vec<LeaseId>,
    /// Leases whose worker waits for its owner to read.
    blocked: BTreeSet<LeaseId>,
}

impl LeaseManager {
    pub fn entries(&self) -> impl ExactSizeIterator<Item = &SchedulingKeyEntry> {
        self.entries.values()
    }

    pub fn entry(&self, key: KeyId) -> Option<&SchedulingKeyEntry> {
        self.entries.get(&key)
    }

    pub fn entry_of(&self, lease: LeaseId) -> Option<&SchedulingKeyEntry> {
        self.entries.get(self.homes.get(&lease)?)
    }

    fn entry_mut(&mut self, key: KeyId) -> &mut SchedulingKeyEntry {
        self.entries.get_mut(&key).expect("an entry outlives its leases and its request")
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.entry_of(id)?.leases.get(&id)
    }

    pub fn lease_mut(&mut self, id: LeaseId) -> Option<&mut Lease> {
        self.entries.get_mut(self.homes.get(&id)?)?.leases.get_mut(&id)
    }

    /// The entry of a lease that a node has named, if that lease is the node's.
    fn entry_on(&mut self, node: NodeId, lease: LeaseId) -> Option<&mut SchedulingKeyEntry> {
        self.entries.get_mut(self.homes.get(&lease)?).filter(|entry| entry.leases[&lease].node == node)
    }

    pub fn pop_due(&mut self) -> Option<KeyId> {
        self.due.pop_first()
    }

    /// Has the next pass look at the lease.
    pub fn touch(&mut self, lease: LeaseId) {
        if let Some(&key) = self.homes.get(&lease) {
            self.entry_mut(key).touched.insert(lease);
            self.due.insert(key);
        }
    }

    pub fn push(&mut self, key: KeyId, job: JobId, tasks: Vec<Task>) {
        self.entry_mut(key).queue.push(job, tasks);
        self.due.insert(key);
    }

    pub fn take_queued(&mut self, key: KeyId, job: JobId, indexes: Option<&FxHashSet<u64>>) -> Vec<Task> {
        let Some(entry) = self.entries.get_mut(&key) else { return Vec::new() };
        self.due.insert(key);
        entry.queue.remove(job, indexes)
    }

    /// Returns those of the tasks that were in the pipeline, and the owners that descend from them.
    pub fn take_in_flight(
        &mut self,
        node: NodeId,
        id: LeaseId,
        job: JobId,
        indexes: impl Iterator<Item = u64>,
    ) -> (Vec<Task>, Vec<OwnerId>) {
        let Some(entry) = self.entry_on(node, id) else { return Default::default() };
        let lease = entry.leases.get_mut(&id).expect("it is the entry of this lease");
        let tasks = lease.take(job, indexes);
        let orphans = lease.take_orphans();
        entry.tasks_in_flight -= tasks.len();
        if !tasks.is_empty() {
            self.touch(id);
        }
        (tasks, orphans)
    }

    /// Takes note of a report. Returns the round trip to the node, if the report measures one.
    pub fn note_progress(
        &mut self,
        node: NodeId,
        id: LeaseId,
        finished: usize,
        measured: usize,
        busy: Duration,
        now: Time,
    ) -> Option<Duration> {
        self.entry_on(node, id)?.estimate.measure(measured, busy);
        self.blocked.remove(&id);
        let lease = self.lease_mut(id).filter(|_| finished > 0)?;
        lease.is_stuck = false;
        Some(now.saturating_sub(lease.sent_when_idle.take()?).saturating_sub(busy))
    }

    /// A task of the lease has run far longer than expected, so the key's estimate is no longer to be trusted.
    pub fn fall_back(&mut self, id: LeaseId) {
        if let Some(&key) = self.homes.get(&id) {
            let entry = self.entry_mut(key);
            entry.estimate = Default::default();
            if let Some(lease) = entry.leases.get_mut(&id) {
                lease.is_stuck = true;
            }
        }
    }

    pub fn set_start_up(&mut self, node: NodeId, id: LeaseId, cost: Duration) {
        if let Some(lease) = self.lease_mut(id).filter(|lease| lease.node == node) {
            lease.set_start_up(cost);
        }
    }

    pub fn mark_blocked(&mut self, node: NodeId, lease: LeaseId) {
        if self.entry_on(node, lease).is_some() {
            self.blocked.insert(lease);
        }
    }
}
