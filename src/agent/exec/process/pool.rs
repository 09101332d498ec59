//! Worker processes that have no task: warm ones, and those that are exiting.

use std::{collections::BTreeMap, time::Duration};

use super::{key::WorkerKey, worker::Process};
use crate::{
    agent::state::NodeState,
    model::{Amount, Devices, LeaseId, OwnerId, Time},
};

/// A process that belongs to no single program is ended after this long without a task.
const SHARED_TIMEOUT: Duration = Duration::from_secs(60);
/// An idle process beyond the number kept warm is ended after this long. Its lease may be about to send more tasks.
const SURPLUS_TIMEOUT: Duration = Duration::from_secs(1);

/// A process that has run a task, and so serves one kind of work.
pub struct Assigned {
    pub(super) process: Process,
    pub(super) key: WorkerKey,
}

struct Idle {
    process: Process,
    key: WorkerKey,
    last_lease: LeaseId,
    since: Time,
}

pub struct Pool {
    /// The one that has been idle the longest comes first.
    idle: Vec<Idle>,
    kept_warm: usize,
    /// The processes that the caller has yet to end.
    retired: Vec<Process>,
    /// The GPUs and the program of each retired process that is not yet gone, by its id.
    exiting: BTreeMap<u64, (Devices, Option<OwnerId>)>,
    is_closed: bool,
}

impl Pool {
    pub fn new(cpus: usize, gpus: usize) -> Self {
        Self {
            idle: Vec::new(),
            kept_warm: (2 * cpus).max(8) + gpus,
            retired: Vec::new(),
            exiting: BTreeMap::new(),
            is_closed: false,
        }
    }

    pub fn add(&mut self, Assigned { process, key }: Assigned, last_lease: LeaseId, since: Time) {
        self.idle.push(Idle { process, key, last_lease, since });
    }

    /// Takes the matching process that was used last, so that any surplus stays idle and is ended.
    pub fn take(&mut self, key: &WorkerKey) -> Option<Process> {
        let position = self.idle.iter().rposition(|idle| idle.key == *key)?;
        Some(self.idle.remove(position).process)
    }

    /// Whether a process that fell idle now would push another out.
    pub fn is_full(&self) -> bool {
        self.idle.len() >= self.kept_warm
    }

    fn retire(&mut self, position: usize) {
        let Idle { process, key, .. } = self.idle.remove(position);
        self.exiting.insert(process.id(), (key.devices, key.program));
        self.retired.push(process);
    }

    /// Retires the idle processes whose program or gang has ended, and those that have been idle for too long.
    pub fn retire_unwanted(&mut self, state: &NodeState, now: Time) {
        loop {
            let has_surplus = self.idle.len() > self.kept_warm;
            let is_unwanted = |Idle { key, since, .. }: &Idle| {
                let idle_for = now.saturating_sub(*since);
                self.is_closed
                    || (has_surplus && idle_for >= SURPLUS_TIMEOUT)
                    || key.rank_lease.is_some_and(|lease| !state.has_lease(lease))
                    || key.program.map_or(idle_for >= SHARED_TIMEOUT, |program| !state.has_program(program))
            };
            let Some(position) = self.idle.iter().position(is_unwanted) else { return };
            self.retire(position);
        }
    }

    /// Retires idle processes on these GPUs, the oldest first, until the rest fit beside the present leases.
    pub fn make_room_on(&mut self, devices: &Devices, state: &NodeState) {
        for device in devices {
            // A process whose lease goes on is counted with that lease.
            let is_extra = |idle: &Idle| idle.key.devices.contains(device) && !state.has_lease(idle.last_lease);
            let free = Amount::ONE.0 - state.leased_share(*device).0;
            while self.idle.iter().filter(|idle| is_extra(idle)).map(|idle| idle.key.gpu_share.0).sum::<i64>() > free
                && let Some(oldest) = self.idle.iter().position(is_extra)
            {
                self.retire(oldest);
            }
        }
    }

    pub fn retire_all_idle(&mut self) {
        while !self.idle.is_empty() {
            self.retire(0);
        }
    }

    pub fn idle_pids(&self) -> impl Iterator<Item = u32> {
        self.idle.iter().map(|idle| idle.process.child.pid())
    }

    pub fn has_exiting(&self) -> bool {
        !self.exiting.is_empty()
    }

    /// Takes a retired process. The caller must end it, and then call `note_exit`.
    pub fn next_retired(&mut self) -> Option<Process> {
        self.retired.pop()
    }

    /// Returns the program that the process served.
    pub fn note_exit(&mut self, process: u64) -> Option<OwnerId> {
        self.exiting.remove(&process).and_then(|(_, program)| program)
    }

    pub fn is_exiting_on(&self, devices: &Devices) -> bool {
        self.exiting.values().any(|(held, _)| held.iter().any(|device| devices.contains(device)))
    }

    pub fn is_exiting_for(&self, program: OwnerId) -> bool {
        self.exiting.values().any(|(_, served)| *served == Some(program))
    }

    /// Retires every process.
    pub fn close(&mut self, state: &NodeState, now: Time) {
        self.is_closed = true;
        self.retire_unwanted(state, now);
    }

    pub fn is_empty(&self) -> bool {
        self.idle.is_empty() && self.exiting.is_empty()
    }
}
