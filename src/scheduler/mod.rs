//! Every decision, as a deterministic state machine: events and the time go in, and records to store and messages to
//! send come out. It has no I/O, clock or randomness.
//!
//! Events only note what needs attention. The caller then runs [`Scheduler::pass`], sends what [`Scheduler::effects`]
//! holds, commits its writes and reports each commit to [`Scheduler::committed`].

mod admission;
mod archive;
mod bundles;
mod cleanup;
mod counters;
mod detached;
mod dispatches;
mod effects;
mod group_table;
mod groups;
mod invariants;
mod jobs;
mod leases;
mod loading;
mod node_table;
mod nodes;
mod outbox;
mod overview;
mod owners;
mod placement;
mod pool;
mod pools;
mod programs;
mod reads;
mod reasons;
mod recovery;
mod reports;
mod shortages;
mod stored_job;
mod suspects;
mod tasks;
mod transfers;
mod warm_gpus;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use effects::{Commit, Effects};

use self::{
    archive::Archive, counters::Counters, dispatches::Dispatches, group_table::Groups, jobs::Job, leases::LeaseManager,
    node_table::Nodes, owners::Owner, pool::Waiter, pools::Pools, programs::Programs, shortages::Shortages,
    warm_gpus::WarmGpus,
};
use crate::model::{
    DirectoryId, ErrorKind, JobId, NodeId, OwnerId, Result, Time, limits,
    messages::{Membership, Welcome},
};

/// Bounds the searching in one pass to some ten milliseconds. The rest is left for the next.
const PASS_STEPS: u64 = 800_000;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub node_timeout: Duration,
    pub owner_timeout: Duration,
    /// The cap on every window. 1 turns pipelining off.
    pub max_tasks_in_flight_per_worker: usize,
    /// Pins every window at the cap, with no recall.
    pub fixed_window: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_timeout: Duration::from_secs(10),
            owner_timeout: Duration::from_secs(30),
            max_tasks_in_flight_per_worker: 4096,
            fixed_window: false,
        }
    }
}

impl Config {
    /// How often both ends of a stream send a frame, for peers with this time-out.
    pub(crate) fn heartbeat(timeout: Duration) -> Duration {
        (timeout / 5).min(limits::LONGEST_HEARTBEAT)
    }

    /// Silence is counted in ticks and not read off the clock, so the server's own pauses count against nobody.
    fn tick(&self) -> Duration {
        (self.node_timeout.min(self.owner_timeout) / 10).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }
}

pub struct Scheduler {
    config: Config,
    membership: Membership,
    now: Time,
    next_tick: Time,
    last_id: u64,
    nodes: Nodes,
    directories: BTreeMap<DirectoryId, NodeId>,
    owners: BTreeMap<OwnerId, Owner>,
    groups: Groups,
    /// Jobs that are open or have unfinished tasks.
    jobs: BTreeMap<JobId, Job>,
    archive: Archive,
    pools: Pools,
    leases: LeaseManager,
    dispatches: Dispatches,
    programs: Programs,
    warm_gpus: WarmGpus,
    /// Stored nodes that have neither reported to this server nor been lost.
    awaited: BTreeSet<NodeId>,
    /// Jobs from before this server, whose tasks may be on those nodes.
    unsettled: BTreeSet<JobId>,
    /// Jobs that avoid some node.
    avoiding: BTreeSet<JobId>,
    shortages: Shortages,
    /// The last job whose owner was told why it waits.
    explained: JobId,
    counters: Counters,
    cleanups: std::collections::VecDeque<cleanup::Cleanup>,
    pub effects: Effects,
}

impl Scheduler {
    pub fn membership(&self) -> Membership {
        self.membership
    }

    /// Sets the time for the events that follow.
    pub fn advance(&mut self, now: Time) {
        self.now = now;
    }

    /// Acts on all that the events since the last pass have noted.
    pub fn pass(&mut self) {
        let is_tick_due = self.now >= self.next_tick;
        if is_tick_due {
            self.next_tick = self.now + self.config.tick();
            self.tick();
            self.clean_up();
        }
        while let Some(node) = self.shortages.next_to_resume(self.now) {
            self.change_node(node, |node| node.is_paused = false);
        }
        self.pools.wake(self.now);
        self.allot();
        // Only what is still waiting now is worth explaining.
        if is_tick_due {
            self.tell_owners_why();
        }
    }

    /// When the next pass is due, if no event comes first.
    pub fn deadline(&self) -> Time {
        [self.pools.deadline(), self.shortages.deadline()].into_iter().flatten().fold(self.next_tick, Time::min)
    }

    /// The writes up to and including this commit are durable.
    pub fn committed(&mut self, commit: Commit) {
        self.effects.committed(commit);
        self.acknowledge_stored_reports(commit);
    }

    fn tick(&mut self) {
        self.lose_silent_nodes();
        self.lose_silent_owners();
        self.remove_idle_groups();
        self.expire_jobs();
        self.renew_hopes();
        self.counters.sample(self.now);
    }

    /// Fills pipelines and serves the pools' lines, until nothing is left to do or the steps are spent.
    fn allot(&mut self) {
        let mut steps = 0;
        loop {
            while let Some(key) = self.leases.pop_due() {
                self.attend_to_key(key);
                self.clean_up();
            }
            let mut has_granted = false;
            while let Some((pool, waiter, booking)) = self.pools.serve(self.now, &mut steps, PASS_STEPS) {
                has_granted = true;
                match waiter {
                    Waiter::Group(group) => self.reserve(group, booking),
                    Waiter::Key(key) => self.grant(key, pool, booking),
                }
                self.clean_up();
            }
            if !has_granted && !self.arrange_loans() {
                return;
            }
        }
    }

    /// Rises across restarts too, since the epoch is its upper half.
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn welcome(&self, timeout: Duration) -> Welcome {
        Welcome { membership: self.membership, heartbeat: Config::heartbeat(timeout) }
    }

    /// Why a peer that has been welcomed before cannot come back, if it cannot.
    fn objection(&self, theirs: Option<Membership>, is_known: bool) -> Result<Option<String>> {
        let Some(theirs) = theirs else { return Ok(None) };
        if theirs.cluster != self.membership.cluster {
            return Ok(Some(format!("the server has {}, and no longer {}", self.membership.cluster, theirs.cluster)));
        }
        if theirs.epoch > self.membership.epoch {
            return Err(ErrorKind::Unavailable.because("this server has been succeeded by another leader"));
        }
        Ok((!is_known).then(|| "the server had declared it lost".into()))
    }
}
