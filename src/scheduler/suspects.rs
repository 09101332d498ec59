//! Keeps a job away from nodes that cannot start its tasks, or that fail them where other nodes do not.
//!
//! A broken node fails tasks faster than a sound one finishes them, so it is set aside at the first suspicion. What
//! the other nodes do next confirms the suspicion or clears it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Scheduler, leases::KeyId};
use crate::model::{Failure, FailureKind, JobId, NodeId, messages::ToOwner};

/// Failures in a row that put a node under suspicion, if it has never succeeded and if it has.
const STREAK_WITHOUT_SUCCESS: u32 = 4;
const STREAK_AFTER_SUCCESS: u32 = 32;
/// Successes elsewhere, with no failure between them, that confirm it.
const CONFIRMING_SUCCESSES: u32 = 6;

#[derive(Default)]
pub struct Suspects {
    records: BTreeMap<NodeId, Record>,
    /// For each node under suspicion, the successes elsewhere since.
    suspected: BTreeMap<NodeId, u32>,
    pub confirmed: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Record {
    has_succeeded: bool,
    streak: u32,
    /// Each mistaken suspicion makes the next one slower to come.
    clearings: u32,
}

impl Record {
    fn is_suspicious(&self) -> bool {
        let streak = if self.has_succeeded { STREAK_AFTER_SUCCESS } else { STREAK_WITHOUT_SUCCESS };
        self.streak >= streak << self.clearings.min(16)
    }
}

impl Suspects {
    fn avoided(&self) -> BTreeSet<NodeId> {
        self.suspected.keys().chain(&self.confirmed).copied().collect()
    }

    fn note_success(&mut self, node: NodeId, count: u32) {
        let record = self.records.entry(node).or_default();
        (record.has_succeeded, record.streak) = (true, 0);
        self.suspected.remove(&node);
        self.suspected.values_mut().for_each(|successes| *successes += count);
    }

    fn note_failure(&mut self, node: NodeId) {
        let record = self.records.entry(node).or_default();
        record.streak += 1;
        // Another node that has only ever failed may be broken in the same way, and clears nobody.
        if record.has_succeeded && !self.suspected.contains_key(&node) && !self.confirmed.contains(&node) {
            self.clear();
        }
    }

    fn clear(&mut self) {
        for node in std::mem::take(&mut self.suspected).into_keys() {
            if let Some(record) = self.records.get_mut(&node) {
                (record.streak, record.clearings) = (0, record.clearings + 1);
            }
        }
    }
}

impl Scheduler {
    /// Takes note of how tasks ended on a node.
    pub(super) fn judge_node<'a>(
        &mut self,
        id: JobId,
        node: NodeId,
        outcomes: impl Iterator<Item = Option<&'a Failure>>,
    ) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.spec.gang.is_none() && job.stopped.is_none()) else {
            return;
        };
        let (suspects, mut successes) = (&mut job.suspects, 0);
        for outcome in outcomes {
            match outcome {
                None => successes += 1,
                Some(failure) if failure.kind.is_interruption() => {}
                Some(_) => suspects.note_failure(node),
            }
        }
        if successes > 0 {
            suspects.note_success(node, successes);
        }
        let is_suspicious = suspects.records.get(&node).is_some_and(Record::is_suspicious);
        if is_suspicious && !job.key.avoided.contains(&node) {
            let can_do_without = self.can_do_without(id, node);
            let suspects = &mut self.jobs.get_mut(&id).expect("it was just looked at").suspects;
            suspects.suspected.insert(node, 0);
            if !can_do_without {
                // Every node fails, so the tasks are to blame.
                suspects.clear();
            }
        }
        let suspected = self.jobs[&id].suspects.suspected.iter();
        let confirmed: Vec<_> =
            suspected.filter(|(_, count)| **count >= CONFIRMING_SUCCESSES).map(|(node, _)| *node).collect();
        for node in confirmed {
            self.confirm(id, node);
        }
        self.update_avoided(id);
    }

    pub(super) fn judge_retried(&mut self, id: JobId, node: NodeId) {
        self.judge_node(id, node, [Some(&FailureKind::Failed.because(""))].into_iter());
    }

    /// Rules out a node that could not start a task. Returns false if no other is left to try.
    pub(super) fn avoid_node(&mut self, id: JobId, node: NodeId) -> bool {
        let has_others = self.jobs.contains_key(&id) && self.can_do_without(id, node);
        if has_others {
            self.confirm(id, node);
            self.update_avoided(id);
        }
        has_others
    }

    /// After the loss of a node, gives the avoided ones another chance in jobs that have no other left.
    pub(super) fn pardon_nodes(&mut self) {
        let avoiding = self.leases.entries().filter(|entry| !entry.key.avoided.is_empty());
        let stuck = avoiding
            .filter(|entry| self.pools.get(entry.key.group).is_some_and(|pool| pool.is_infeasible(&entry.demand)));
        for id in stuck.flat_map(|entry| entry.queue.jobs()).collect::<Vec<_>>() {
            if let Some(job) = self.jobs.get_mut(&id) {
                job.suspects = Suspects::default();
            }
            self.update_avoided(id);
        }
    }

    fn can_do_without(&self, id: JobId, node: NodeId) -> bool {
        let key = &self.jobs[&id].key;
        let mut demand = self.demand_for(key);
        demand.avoided.insert(node);
        demand.first_choice = None;
        self.pools.get(key.group).is_some_and(|pool| !pool.is_infeasible(&demand))
    }

    fn confirm(&mut self, id: JobId, node: NodeId) {
        let job = self.jobs.get_mut(&id).expect("callers have looked at it");
        job.suspects.suspected.remove(&node);
        if let (true, Some(owner), Some(node)) = (job.suspects.confirmed.insert(node), job.owner, self.nodes.get(&node))
        {
            self.effects.owners.send(owner, ToOwner::NodeAvoided(id, node.spec.name.clone()));
        }
    }

    /// Avoided nodes are part of the scheduling key, so the job's queued tasks move to another entry.
    fn update_avoided(&mut self, id: JobId) {
        let job = self.jobs.get_mut(&id).expect("callers have looked at it");
        let avoided = job.suspects.avoided();
        if avoided != job.key.avoided {
            let queued = self.leases.take_queued(job.entry, id, None);
            Arc::make_mut(&mut job.key).avoided = avoided;
            job.entry = KeyId::NONE;
            self.enqueue(id, queued);
        }
    }
}
