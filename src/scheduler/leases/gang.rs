//! Gangs. All ranks start together, and their results are final or retried together.
//!
//! An ended rank's result stays with its agent until the verdict. The verdict follows only from what nodes hold and
//! what is queued, so a server that takes over in the middle comes to the same one.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{LeaseManager, lease::Status};
use crate::{
    model::{
        Failure, FailureKind, JobId, JobSpec, LeaseId, NodeId, OutcomeCounts, Selection, Task, Time,
        messages::{Rank, Verdict},
    },
    scheduler::{ids::KeyId, key::Reuse},
};

/// How far the ranks of one gang have got.
#[derive(Default)]
pub struct Ranks {
    /// The leases in the order of their ranks, while the agent of rank 0 looks for a free port.
    waiting_for_port: Option<Vec<LeaseId>>,
    ended: FxHashMap<LeaseId, EndedRank>,
    told_to_stop: FxHashSet<LeaseId>,
}

struct EndedRank {
    failure: Option<FailureKind>,
    has_started: bool,
    has_verdict: bool,
}

impl Ranks {
    pub fn waits_for_port(&self, lease: LeaseId) -> bool {
        self.waiting_for_port.as_ref().is_some_and(|leases| leases.contains(&lease))
    }

    /// Lets the rank be told to stop again, since the first message may have been lost with the node's stream.
    pub fn forget_stop(&mut self, lease: LeaseId) {
        self.told_to_stop.remove(&lease);
    }

    pub fn forget(&mut self, lease: LeaseId) {
        self.forget_stop(lease);
        self.ended.remove(&lease);
    }
}

/// What the caller must do for a gang.
pub enum GangStep {
    Wait,
    /// The gang has no leases, so the nodes that it may use can be changed now.
    Relocate,
    /// Fail these queued ranks. The gang cannot run again, since another rank's result is final.
    Abandon(Vec<Task>),
    /// Stop the ranks on these nodes.
    Stop {
        nodes: Vec<NodeId>,
        failure: Failure,
    },
    /// Every rank has ended, and waits for the verdict.
    Judge(Round),
}

/// One run of a gang's ranks.
pub struct Round {
    /// The node of each rank that is in flight.
    pub nodes: Vec<NodeId>,
    /// Whether some rank is back in the queue, as after the loss of its node.
    lacks_rank: bool,
    /// Whether some rank may have run.
    has_started: bool,
    /// The ranks that failed by themselves, and were not merely stopped.
    failed: Vec<FailedRank>,
}

struct FailedRank {
    index: u64,
    attempt: u32,
    node: NodeId,
    kind: FailureKind,
}

impl Round {
    pub fn nodes_that_cannot_start(&self) -> Vec<NodeId> {
        self.failed.iter().filter(|rank| rank.kind == FailureKind::CannotStart).map(|rank| rank.node).collect()
    }

    /// Whether the job's retries allow another round at all.
    pub fn may_repeat(&self, spec: &JobSpec) -> bool {
        !spec.is_at_most_once() || !self.has_started
    }

    pub fn lacks_rank(&self) -> bool {
        self.lacks_rank
    }

    /// The verdict for a round that may be repeated. `can_move` says that other nodes can start the ranks that did not.
    pub fn verdict(&self, spec: &JobSpec, can_move: bool) -> Verdict {
        if self.lacks_rank || can_move {
            Verdict::Retry { charged: false }
        } else if self.failed.iter().any(|rank| spec.retries_after(rank.kind, rank.attempt)) {
            Verdict::Retry { charged: true }
        } else {
            Verdict::Final
        }
    }
}

impl LeaseManager {
    /// Keeps a gang's new leases empty until `launch_gang`.
    pub fn wait_for_port(&mut self, key: KeyId, leases: Vec<LeaseId>) {
        self.entry_mut(key).ranks.waiting_for_port = Some(leases);
    }

    fn can_launch(&self, key: KeyId, leases: &[LeaseId]) -> bool {
        let entry = &self.entries[&key];
        let is_usable = |id| {
            let lease = entry.leases.get(id);
            lease.is_some_and(|lease| lease.status != Status::Retiring && self.nodes[&lease.place.node].takes_tasks)
        };
        entry.queue.len() == leases.len() && leases.iter().all(is_usable)
    }

    /// Sends each lease its rank, now that the node of the first has found a port.
    pub fn launch_gang(&mut self, master: NodeId, first: LeaseId, address: &str, port: u32, now: Time) {
        let waiting = self.entry_on(master, first).and_then(|entry| entry.ranks.waiting_for_port.clone());
        let Some(leases) = waiting.filter(|leases| leases[0] == first) else { return };
        let key = self.key_of_lease[&first];
        let Reuse::Gang { job, .. } = self.entries[&key].key.reuse else { return };
        if !self.can_launch(key, &leases) {
            return;
        }
        let entry = self.entry_mut(key);
        entry.ranks.waiting_for_port = None;
        let tasks = entry.queue.remove(job, Selection::All);
        let attempt = tasks.iter().map(|task| task.attempt).max().unwrap_or(1);

        let places = leases.iter().map(|id| &entry.leases[id].place);
        let places = places.map(|place| (place.node, place.share.devices.clone())).collect_vec();
        for ((id, rank), task) in leases.iter().zip(Rank::of_gang(&places, address, port)).zip(tasks) {
            self.send(*id, job, vec![Task { attempt, ..task }], None, Some(rank.into()), now);
            self.lease_mut(*id).expect("the lease has just been sent a task").status = Status::Retiring;
        }
    }

    pub fn rank_ended(&mut self, node: NodeId, id: LeaseId, failure: Option<FailureKind>, has_started: bool) {
        if let Some(entry) = self.entry_on(node, id) {
            entry.ranks.ended.insert(id, EndedRank { failure, has_started, has_verdict: false });
            self.mark_changed(id);
        }
    }

    /// Ends the leases of a gang that waits for its port, if it has lost a lease or a rank meanwhile.
    pub fn end_leases_of_unusable_gang(&mut self, key: KeyId) {
        let Some(leases) = self.entry_mut(key).ranks.waiting_for_port.take() else { return };
        if self.can_launch(key, &leases) {
            return self.wait_for_port(key, leases);
        }
        for lease in leases {
            self.end_lease(lease);
        }
    }

    /// Decides the gang's next step. `ended` counts the ranks whose results are final.
    pub fn review_gang(&mut self, key: KeyId, job: JobId, ended: OutcomeCounts) -> GangStep {
        let entry = self.entry_mut(key);
        let in_flight = entry.leases.iter().filter(|(_, lease)| !lease.pipeline.is_empty());
        let in_flight = in_flight.sorted_by_key(|(id, _)| **id).collect_vec();
        if in_flight.is_empty() {
            return match ended.total() {
                0 if entry.leases.is_empty() => GangStep::Relocate,
                0 => GangStep::Wait,
                _ => GangStep::Abandon(entry.queue.remove(job, Selection::All)),
            };
        }
        let failed = in_flight.iter().filter_map(|(id, lease)| {
            let kind = entry.ranks.ended.get(id)?.failure.filter(|kind| !kind.is_interruption())?;
            let Task { index, attempt, .. } = lease.pipeline[0].1;
            Some(FailedRank { index, attempt, node: lease.place.node, kind })
        });
        let round = Round {
            nodes: in_flight.iter().map(|(_, lease)| lease.place.node).collect(),
            lacks_rank: !entry.queue.is_empty(),
            has_started: in_flight.iter().any(|(id, _)| entry.ranks.ended.get(id).is_none_or(|rank| rank.has_started)),
            failed: failed.collect(),
        };
        if in_flight.iter().all(|(id, _)| entry.ranks.ended.contains_key(id)) {
            return GangStep::Judge(round);
        }
        let why = match round.failed.first() {
            Some(rank) => format!("stopped because rank {} failed", rank.index),
            None if round.lacks_rank || ended.unsuccessful() > 0 => "stopped because its gang lost a rank".into(),
            None => return GangStep::Wait,
        };
        let mut nodes = Vec::new();
        for (id, lease) in in_flight {
            // An evicted rank is ending already, and another order would cut its grace time short.
            if lease.eviction.is_none() && entry.ranks.told_to_stop.insert(*id) {
                nodes.push(lease.place.node);
            }
        }
        GangStep::Stop { nodes: nodes.into_iter().unique().collect(), failure: FailureKind::Cancelled.because(why) }
    }

    /// Returns the ranks that have not been told the verdict, and marks them as told.
    pub fn take_unjudged(&mut self, key: KeyId) -> Vec<(LeaseId, NodeId)> {
        let entry = self.entry_mut(key);
        let mut unjudged = Vec::new();
        for (id, rank) in &mut entry.ranks.ended {
            let lease = &entry.leases[id];
            if !rank.has_verdict && !lease.pipeline.is_empty() {
                rank.has_verdict = true;
                unjudged.push((*id, lease.place.node));
            }
        }
        unjudged.sort_unstable();
        unjudged
    }
}
