//! A thread that watches the node's memory, and frees some before the kernel has to.
//!
//! The machine and the cgroups are cheap to read, and are read often. Measuring the processes costs more, and is rare
//! unless memory may be running out, or the node offers less than the system allows.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::Signal;

use super::node::{Locked, Node};
use crate::{
    agent::os::usage::memory_of_trees,
    model::{Failure, LeaseId},
    system::{self, MemoryScopes, MemoryUse},
};

/// Work is assumed to take memory no faster than this many bytes a second, which decides how soon to look again.
const FASTEST_GROWTH: f64 = 8e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
const MEASURING_INTERVAL: Duration = Duration::from_secs(1);
/// The next measuring waits this many times as long as the last one took, and longer while there is much room.
const REST_PER_WORK: u32 = 10;
const CALM_REST_PER_WORK: u32 = 200;
/// How long exiting workers get to free their memory, before running work is ended.
const PATIENCE: Duration = Duration::from_secs(1);
/// A SIGKILL is put down to the kernel if that has ended any process this recently.
const RECENT: Duration = Duration::from_secs(3);

/// What is kept free for the agent, and for the time between two looks.
fn reserve(scope: MemoryUse) -> u64 {
    (scope.limit / 50).clamp(32 << 20, 1 << 30).min(scope.limit / 4)
}

/// Knows whether the kernel has just ended a process for lack of memory.
pub struct KernelKills {
    scopes: MemoryScopes,
    /// The count, and when it was last seen to change.
    latest: Mutex<(Option<u64>, Option<Instant>)>,
}

impl Default for KernelKills {
    fn default() -> Self {
        let scopes = MemoryScopes::of_this_process();
        Self { latest: Mutex::new((scopes.oom_kills(), None)), scopes }
    }
}

impl KernelKills {
    fn has_recent(&self) -> bool {
        let (count, changed) = &mut *self.latest.lock();
        if let Some(now) = self.scopes.oom_kills()
            && count.replace(now).is_some_and(|before| now > before)
        {
            *changed = Some(Instant::now());
        }
        changed.is_some_and(|changed| changed.elapsed() < RECENT)
    }
}

struct Watch {
    node: Arc<Node>,
    scopes: MemoryScopes,
    /// What the node offers, if that is less than the system allows. It then limits the work and the values.
    offer: Option<u64>,
    last_measured: Instant,
    measuring_took: Duration,
    /// What the work and the values used together at that time.
    own_use: u64,
    short_since: Option<Instant>,
}

impl Node {
    /// The thread ends when the returned guard is dropped.
    pub(super) fn watch_memory(self: &Arc<Self>) -> io::Result<impl Send + use<>> {
        let offer = Some(self.setup.spec.resources.memory_bytes());
        let mut watch = Watch {
            node: self.clone(),
            scopes: MemoryScopes::of_this_process(),
            offer: offer.filter(|offer| (1..system::usable_memory()).contains(offer)),
            last_measured: Instant::now(),
            measuring_took: Duration::ZERO,
            own_use: 0,
            short_since: None,
        };
        let (guard, stop) = mpsc::channel::<()>();
        let run = move || while stop.recv_timeout(watch.look()) == Err(RecvTimeoutError::Timeout) {};
        thread::Builder::new().name("memory".into()).spawn(run)?;
        Ok(guard)
    }

    /// Reports the end of the lease's process as a lack of memory, if the kernel seems to have caused it.
    pub(super) fn blame_kernel_if_due(&self, lease: LeaseId, exit: &Failure, locked: &mut Locked) {
        // A shell gives the same code when the process that it waits for is killed.
        if exit.exit_code == Some(128 + Signal::KILL.as_raw()) && self.kernel_kills.has_recent() {
            locked.state.note_kernel_kill(lease);
        }
    }
}

impl Watch {
    /// Returns how soon to look again.
    fn look(&mut self) -> Duration {
        self.node.kernel_kills.has_recent();
        let Some(system) = self.scopes.tightest() else { return LONGEST_INTERVAL };
        let room = system.free().saturating_sub(reserve(system));
        let is_low = room < reserve(system);
        let lacking_in_system = reserve(system).saturating_sub(system.free());
        let rest = match () {
            _ if lacking_in_system > 0 => Duration::ZERO,
            _ if is_low || self.offer.is_some() => (self.measuring_took * REST_PER_WORK).min(MEASURING_INTERVAL),
            // A figure from shortly before is all that can be reported if the kernel ends a process.
            _ if system.used > system.limit / 2 => MEASURING_INTERVAL,
            _ => (self.measuring_took * CALM_REST_PER_WORK).clamp(MEASURING_INTERVAL, 5 * MEASURING_INTERVAL),
        };
        let is_due = self.last_measured.elapsed() >= rest;
        if is_due {
            self.measure();
        }

        let offer = self.offer.unwrap_or(u64::MAX);
        let lacking = self.own_use.saturating_sub(offer).max(lacking_in_system);
        if is_low || lacking > 0 {
            self.node.setup.values.drop_spare_copies();
        }
        // Old figures may count a victim that is gone by now.
        if is_due || lacking == 0 {
            self.relieve(is_low, lacking);
        }
        let until_full = room.min(offer.saturating_sub(self.own_use)) as f64 / FASTEST_GROWTH;
        Duration::from_secs_f64(until_full).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    fn measure(&mut self) {
        let started = Instant::now();
        let pids: Vec<_> = {
            let locked = self.node.locked.lock();
            locked.state.pids().chain(locked.processes.idle_pids()).collect()
        };
        let used = if pids.is_empty() { Default::default() } else { memory_of_trees(pids) };
        self.own_use = used.values().sum::<u64>() + self.node.setup.values.memory_bytes();
        self.last_measured = Instant::now();
        self.measuring_took = started.elapsed();
        self.node.update(|state| state.note_memory(used));
    }

    /// Ends idle workers first, and then one task or member at a time.
    fn relieve(&mut self, is_low: bool, lacking: u64) {
        let was_short = self.short_since.is_some();
        self.short_since = (lacking > 0).then(|| self.short_since.unwrap_or_else(Instant::now));
        if !is_low && lacking == 0 && !was_short {
            return;
        }
        let locked = &mut *self.node.locked.lock();
        locked.state.set_short_of_memory(lacking > 0);
        if is_low || lacking > 0 {
            locked.processes.retire_all_idle();
        }
        let may_wait = |since: Instant| locked.processes.has_exiting() && since.elapsed() < PATIENCE;
        if self.short_since.is_some_and(|since| !may_wait(since))
            && let Some(failure) = locked.state.end_work_for_memory(lacking)
        {
            tracing::warn!(%failure, "ending work");
        }
        self.node.follow_up(locked);
    }
}
