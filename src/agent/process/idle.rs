//! Worker processes that have no task: kept warm for a while, and then ended.

use std::time::Duration;

use super::{Kind, Process};
use crate::{agent::ledger::Ledger, model::Time};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// For those beyond what the node keeps warm. They may be only between two tasks of one lease.
const SURPLUS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct IdleProcesses {
    /// With when each fell idle, oldest first.
    processes: Vec<(Box<Process>, Time)>,
    kept_warm: usize,
}

impl IdleProcesses {
    pub fn new(cpus: usize) -> Self {
        Self { processes: Vec::new(), kept_warm: (2 * cpus).max(8) }
    }

    pub fn add(&mut self, process: Box<Process>, now: Time) {
        self.processes.push((process, now));
    }

    /// The one that was used last, so that the others can time out.
    pub(super) fn take(&mut self, kind: &Kind) -> Option<Box<Process>> {
        let position = self.processes.iter().rposition(|(process, _)| process.kind == *kind)?;
        Some(self.processes.remove(position).0)
    }

    fn stale(&self, ledger: &Ledger, now: Time) -> Option<usize> {
        let timeout = if self.processes.len() > self.kept_warm { SURPLUS_TIMEOUT } else { IDLE_TIMEOUT };
        self.processes.iter().position(|(process, since)| {
            now >= since.saturating_add(timeout) || process.kind.lease.is_some_and(|lease| !ledger.has_lease(lease))
        })
    }

    pub fn has_stale(&self, ledger: &Ledger, now: Time) -> bool {
        self.stale(ledger, now).is_some()
    }

    /// One that should be ended.
    pub fn take_stale(&mut self, ledger: &Ledger, now: Time) -> Option<Box<Process>> {
        self.stale(ledger, now).map(|at| self.processes.remove(at).0)
    }
}
