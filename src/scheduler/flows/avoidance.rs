//! A job keeps away from nodes that cannot start its tasks, or that fail them where other nodes do not.
//!
//! A node is avoided only while the job could run without it.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    model::{FailureKind, JobId, NodeId, messages::ToOwner, records::GroupRecord},
    scheduler::{Scheduler, capacity::Demand, groups::NodeNeeds, jobs::NodeFailures},
};

impl Scheduler {
    /// Records the outcomes of tasks on a node, and updates which nodes the job avoids. `None` is a success.
    pub(super) fn record_outcomes(
        &mut self,
        id: JobId,
        node: NodeId,
        outcomes: impl Iterator<Item = Option<FailureKind>>,
    ) {
        let spec = &self.jobs[id].spec;
        if spec.gang.is_some() || spec.program.actor().is_some() || self.jobs[id].stop().is_some() {
            return;
        }
        self.jobs.node_failures_mut(id).record_outcomes(node, outcomes);
        let job = &self.jobs[id];
        if job.node_failures.has_long_streak(node) && !job.key.avoided.contains(&node) {
            let has_other_nodes = self.can_also_avoid(id, &[node]);
            let failures = self.jobs.node_failures_mut(id);
            failures.suspect(node);
            if !has_other_nodes {
                // Every node fails, so the tasks are to blame.
                failures.clear_suspicions();
            }
        }
        for node in self.jobs[id].node_failures.ready_to_confirm() {
            self.confirm_broken(id, node);
        }
        self.update_key(id);
    }

    /// Avoids nodes that could not start the job's tasks. Returns false if there are none, or the job needs them.
    pub(super) fn try_avoid_nodes(&mut self, id: JobId, nodes: &[NodeId]) -> bool {
        let can_avoid = !nodes.is_empty() && self.can_also_avoid(id, nodes);
        if can_avoid {
            for node in nodes {
                self.confirm_broken(id, *node);
            }
            self.update_key(id);
        }
        can_avoid
    }

    /// After the loss of a node, jobs that have only avoided nodes left try those again.
    pub(super) fn reset_avoided_nodes(&mut self) {
        let stuck = self.jobs.avoiding().filter(|id| !self.can_avoid(*id, self.jobs[*id].node_failures.avoided()));
        for id in stuck.collect_vec() {
            *self.jobs.node_failures_mut(id) = NodeFailures::default();
            self.update_key(id);
        }
    }

    /// Applies the gang's avoided nodes to its key and to the group that was made for it. The gang must have no leases.
    pub(super) fn move_gang_to_usable_nodes(&mut self, id: JobId) {
        let avoided = self.jobs[id].node_failures.avoided();
        // The other nodes may have been lost since the verdict.
        if avoided != self.jobs[id].key.avoided && !self.can_avoid(id, avoided) {
            *self.jobs.node_failures_mut(id) = NodeFailures::default();
        }
        self.update_key(id);
        if let Some(group) = self.own_group(id) {
            let job = &self.jobs[id];
            self.set_node_needs(group.id, NodeNeeds::of_gang(&job.spec, job.node_failures.avoided()));
        }
    }

    /// The group that was made for the job, if it is a gang with one.
    fn own_group(&self, id: JobId) -> Option<&GroupRecord> {
        let group = self.groups.live(self.jobs[id].spec.group?)?;
        Some(&*group.record).filter(|record| record.gang == Some(id))
    }

    fn can_also_avoid(&self, id: JobId, nodes: &[NodeId]) -> bool {
        let mut avoided = self.jobs[id].node_failures.avoided();
        avoided.extend(nodes);
        self.can_avoid(id, avoided)
    }

    fn can_avoid(&self, id: JobId, avoided: BTreeSet<NodeId>) -> bool {
        let job = &self.jobs[id];
        if let Some(group) = self.own_group(id) {
            let unplaced = GroupRecord { reservations: Vec::new(), ..group.clone() };
            let bundles = (0..group.spec.bundles.len()).collect_vec();
            let demand = self.demand_of_group(&unplaced, &bundles, &NodeNeeds::of_gang(&job.spec, avoided));
            return !self.pools.cluster().is_infeasible(&demand);
        }
        let demand = Demand { avoided, first_choice: None, ..self.demand_for(&job.key) };
        self.pools.get(job.key.pool).is_some_and(|pool| !pool.is_infeasible(&demand))
    }

    fn confirm_broken(&mut self, id: JobId, node: NodeId) {
        let is_new = self.jobs.node_failures_mut(id).confirm(node);
        if is_new
            && let Some(owner) = self.jobs[id].owner()
            && let Some(node) = self.nodes.get(node)
        {
            self.effects.send(owner, ToOwner::NodeAvoided(id, node.spec.name.clone()));
        }
    }

    /// The avoided nodes are part of the scheduling key, so the job's queued tasks move to another entry.
    fn update_key(&mut self, id: JobId) {
        let job = &self.jobs[id];
        // A gang's verdict is worked out for one key, so its key stays while any rank is in flight.
        let can_change = job.spec.gang.is_none() || !self.leases.has_in_flight(id);
        if can_change && job.node_failures.avoided() != job.key.avoided {
            let queued = self.leases.leave_key(id);
            self.jobs.update_key(id);
            self.enqueue(id, queued);
        }
    }
}
