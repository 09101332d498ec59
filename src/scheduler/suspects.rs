//! Keeps a job away from nodes that cannot start its tasks, or that fail them where other nodes do not.
//!
//! A broken node fails tasks faster than a sound one finishes them, so it is set aside at the first suspicion. What
//! the other nodes do next confirms the suspicion or clears it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Scheduler, group_table::NodeNeeds, leases::KeyId, placement::Demand};
use crate::model::{Failure, FailureKind, JobId, NodeId, messages::ToOwner, records::GroupRecord};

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
            let can_do_without = self.can_also_do_without(id, &[node]);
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
        let has_others = self.jobs.contains_key(&id) && self.can_also_do_without(id, &[node]);
        if has_others {
            self.confirm(id, node);
            self.update_avoided(id);
        }
        has_others
    }

    /// After the loss of a node, gives the avoided ones another chance in jobs that have no other left.
    pub(super) fn pardon_nodes(&mut self) {
        let stuck = self.avoiding.iter().filter(|id| !self.can_do_without(**id, &self.jobs[*id].suspects.avoided()));
        for id in stuck.copied().collect::<Vec<_>>() {
            if let Some(job) = self.jobs.get_mut(&id) {
                job.suspects = Suspects::default();
            }
            self.update_avoided(id);
        }
    }

    /// Rules out nodes that could not start a gang's ranks. Returns false if there are none, or it would not fit without.
    pub(super) fn avoid_nodes_for_gang(&mut self, id: JobId, nodes: &[NodeId]) -> bool {
        let has_others = !nodes.is_empty() && self.can_also_do_without(id, nodes);
        if has_others {
            nodes.iter().for_each(|node| self.confirm(id, *node));
        }
        has_others
    }

    /// For a gang that has no leases. Its key can change only then, since the verdict is worked out for one key.
    pub(super) fn move_gang_to_fit_nodes(&mut self, id: JobId) {
        let avoided = self.jobs[&id].suspects.avoided();
        // The other nodes may have been lost since the verdict.
        if avoided != self.jobs[&id].key.avoided && !self.can_do_without(id, &avoided) {
            self.jobs.get_mut(&id).expect("it was just looked at").suspects = Suspects::default();
        }
        self.update_avoided(id);
        if let Some(group) = self.own_group(id) {
            self.require_of_nodes(group.id, self.node_needs(id, self.jobs[&id].suspects.avoided()));
        }
    }

    /// The group that was made for the job, if it is a gang with one.
    fn own_group(&self, id: JobId) -> Option<&GroupRecord> {
        let group = self.groups.live.get(&self.jobs.get(&id)?.spec.group?)?;
        Some(&*group.record).filter(|record| record.gang == Some(id))
    }

    fn node_needs(&self, id: JobId, avoided: BTreeSet<NodeId>) -> NodeNeeds {
        NodeNeeds { handler: self.jobs[&id].spec.program.handler().map(Into::into), avoided }
    }

    fn can_also_do_without(&self, id: JobId, nodes: &[NodeId]) -> bool {
        let mut avoided = self.jobs[&id].suspects.avoided();
        avoided.extend(nodes);
        self.can_do_without(id, &avoided)
    }

    fn can_do_without(&self, id: JobId, nodes: &BTreeSet<NodeId>) -> bool {
        if let Some(group) = self.own_group(id) {
            let unplaced = GroupRecord { reservations: Vec::new(), ..group.clone() };
            let bundles: Vec<_> = (0..group.spec.bundles.len()).collect();
            let demand = self.demand_of(&unplaced, &bundles, &self.node_needs(id, nodes.clone()));
            return !self.pools.cluster().is_infeasible(&demand);
        }
        let key = &self.jobs[&id].key;
        let demand = Demand { avoided: nodes.clone(), first_choice: None, ..self.demand_for(key) };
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
        if avoided != job.key.avoided && (job.spec.gang.is_none() || job.in_flight.is_empty()) {
            if avoided.is_empty() {
                self.avoiding.remove(&id)
            } else {
                self.avoiding.insert(id)
            };
            let queued = self.leases.take_queued(job.entry, id, None);
            Arc::make_mut(&mut job.key).avoided = avoided;
            job.entry = KeyId::NONE;
            self.enqueue(id, queued);
        }
    }
}
