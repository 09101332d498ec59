//! Piecing together from nodes and owners what was in flight, after a broken stream or under an earlier server.
//!
//! A job from before this server is *unsettled* until every stored node has reported or been lost and its owner has
//! sent its unfinished tasks again. Only then is it known which of those tasks no node holds.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Scheduler, tasks::weight_of};
use crate::model::{
    Failure, FailureKind, JobId, LeaseId, NodeId, Task,
    messages::{Cause, HeldPipeline, JobDefinition, ToNode},
};

#[derive(Default)]
pub struct Unsettled {
    /// The unfinished tasks according to the owner or the store, in the order of their indexes.
    pub tasks: Vec<Task>,
    /// Those that have got a final state since, and how each failed if it did.
    pub finished: FxHashMap<u64, Option<FailureKind>>,
    /// The attempts of those that nodes have given back since.
    pub attempts: FxHashMap<u64, u32>,
    /// Whether the owner has said how its other tasks ended.
    pub is_counted: bool,
}

impl Scheduler {
    /// Takes note of a job that a node knows, which its owner may have yet to open again or may have closed.
    pub(super) fn adopt_job(&mut self, node: NodeId, JobDefinition { job: id, owner, spec, .. }: JobDefinition) {
        if !self.jobs.contains_key(&id) {
            let may_reopen = owner.and_then(|owner| self.owners.get(&owner)).is_some_and(|owner| owner.is_recovering);
            let job = self.insert_job(id, owner, spec, may_reopen);
            if !may_reopen {
                (job.is_closed, job.stopped) = (true, Some(Failure::cancelled()));
            }
        }
        if let Some(job) = self.jobs.get_mut(&id) {
            job.defined_on.insert(node);
        }
        if let Some(node) = self.nodes.get_mut(&node) {
            node.jobs.insert(id);
        }
    }

    /// Makes the server's picture of a node agree with what the node holds.
    pub(super) fn reconcile(&mut self, node: NodeId, pipelines: Vec<HeldPipeline>, kept_jobs: Vec<JobId>) {
        if self.nodes[&node].has_reported {
            return;
        }
        let mut held: BTreeMap<LeaseId, HeldPipeline> =
            pipelines.into_iter().map(|held| (held.grant.lease, held)).collect();
        for lease in self.nodes[&node].leases.clone() {
            self.take_back_missing(node, lease, held.remove(&lease));
        }
        // Oldest first, so that lenders come before their borrowers.
        held.into_values().for_each(|pipeline| self.adopt_lease(node, pipeline));
        self.change_node(node, |node| node.has_reported = true);

        if self.nodes[&node].is_draining {
            self.start_drain(node);
        }
        kept_jobs.into_iter().for_each(|job| self.note_kept_output(job, node));
        for job in self.nodes[&node].jobs.clone() {
            self.repeat_stops(job, node);
            self.tidy_up_job(job);
        }
        let children = self.nodes.get_mut(&node).map(|node| std::mem::take(&mut node.unconfirmed_children));
        children.into_iter().flatten().for_each(|child| self.attach_to_parent(child));
        self.stop_awaiting(node);
    }

    /// Queues again the tasks of a known lease that never reached the node, or whose return never reached the server.
    fn take_back_missing(&mut self, node: NodeId, id: LeaseId, held: Option<HeldPipeline>) {
        let Some(lease) = self.leases.lease_mut(id) else { return };
        // The agent has dropped the lease if it was empty.
        lease.is_retiring |= held.is_none();
        lease.rank_stop_sent = false;
        let held: FxHashSet<_> =
            held.iter().flat_map(|held| &held.tasks).map(|(job, task)| (*job, task.index)).collect();
        let sent = lease.pipeline.iter().map(|(job, task)| (*job, task.index));
        let missing: BTreeMap<_, _> = sent.filter(|task| !held.contains(task)).into_group_map().into_iter().collect();
        self.leases.touch(id);
        for (job, indexes) in missing {
            self.take_back(node, id, job, &indexes, Cause::Blameless);
        }
    }

    /// Says again what the node may have missed while it was away.
    fn repeat_stops(&mut self, id: JobId, node: NodeId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let leases = self.nodes[&node].leases.iter().filter(|lease| job.in_flight.contains_key(lease));
        let held = leases.filter_map(|lease| self.leases.lease(*lease)).flat_map(|lease| lease.tasks_of(id));
        let cancelled = held.map(|task| task.index).filter(|index| job.cancelled.contains(index)).collect_vec();
        let (indexes, failure) = match &job.stopped {
            Some(failure) => (Vec::new(), failure.clone()),
            None if cancelled.is_empty() => return,
            None => (cancelled, Failure::cancelled()),
        };
        self.effects.nodes.send_after(self.effects.latest_commit(), node, ToNode::Stop { job: id, indexes, failure });
    }

    pub(super) fn stop_awaiting(&mut self, node: NodeId) {
        if self.awaited.remove(&node) && self.awaited.is_empty() {
            for job in self.unsettled.clone() {
                self.settle_if_possible(job);
            }
        }
    }

    pub(super) fn settle_if_possible(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|_| self.awaited.is_empty()) else { return };
        let owner = job.owner;
        let is_complete = owner.and_then(|owner| self.owners.get(&owner)).is_none_or(|owner| !owner.is_recovering);
        let Some(unsettled) = job.unsettled.take_if(|_| is_complete) else { return };
        let Unsettled { mut tasks, finished, attempts, .. } = *unsettled;
        self.unsettled.remove(&id);
        if owner.is_some() {
            job.ended.count(tasks.iter().filter_map(|task| finished.get(&task.index).copied()));
        }
        if let Some(gang) = job.spec.gang {
            let unfinished = tasks.iter().filter(|task| !finished.contains_key(&task.index)).count() as u64;
            let succeeded = u64::from(gang.size).saturating_sub(unfinished + job.ended.unsuccessful());
            job.ended.succeeded = job.ended.succeeded.max(succeeded);
        }

        // Held tasks get their payloads back, in case they must run again.
        let (mut held, mut unwanted) = (FxHashSet::default(), FxHashSet::default());
        let mut unwanted_weight = 0;
        for lease in job.in_flight.keys() {
            self.leases.touch(*lease);
            let pipeline = self.leases.lease_mut(*lease).into_iter().flat_map(|lease| &mut lease.pipeline);
            for (_, task) in pipeline.filter(|(job, _)| *job == id) {
                match tasks.binary_search_by_key(&task.index, |task| task.index) {
                    Ok(at) if !finished.contains_key(&task.index) && held.insert(task.index) => {
                        task.payload = tasks[at].payload.clone();
                    }
                    _ => {
                        unwanted.insert(task.index);
                        unwanted_weight += task.weight() as isize;
                    }
                }
            }
        }
        job.cancelled.extend(&unwanted);
        self.stop_in_flight(id, Some(&unwanted), &Failure::cancelled());
        self.change_credit(
            id,
            unwanted_weight - weight_of(tasks.iter().filter(|task| finished.contains_key(&task.index))),
        );
        tasks.retain(|task| !finished.contains_key(&task.index) && !held.contains(&task.index));
        tasks.iter_mut().for_each(|task| task.attempt = attempts.get(&task.index).copied().unwrap_or(task.attempt));

        // A node that is alive and has no trace of a task never started it. Of a lost node that cannot be known.
        let sent_to = |task: &Task| self.dispatches.node_of(id, task.index);
        let lost = tasks.extract_if(.., |task| sent_to(task).is_some_and(|node| !self.nodes.contains(node))).collect();
        self.fail_tasks(id, lost, FailureKind::NodeLost.because("its node was lost while the server was away"));
        self.enqueue(id, tasks);
        self.stop_if_failing(id);
        self.tidy_up_job(id);
    }
}
