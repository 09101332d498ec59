//! The server finds out from nodes and owners what was in flight, after a broken stream or under an earlier server.
//!
//! A job from before this server is *recovering* until every stored node has said what it holds or been lost, and its
//! owner has sent its unfinished tasks again. Only then is it known which of those tasks no node holds.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::groups::bundle_gone;
use crate::{
    model::{
        Failure, FailureKind, GroupId, JobId, LeaseId, NodeId, OutcomeCounts, Selection, Task,
        actor_messages::HeldActors,
        messages::{Cause, HeldPipeline, JobDefinition, ToNode},
    },
    scheduler::{
        Scheduler,
        capacity::{Holding, Occupant, Share, Slot, Use},
        ids::PoolId,
        jobs::{JobState, NewJob, Stop},
        key::Reuse,
        leases::Place,
        nodes::NodeEvent,
        outbox::NO_WRITE,
    },
};

impl Scheduler {
    /// Takes note of a job that a node knows. Its owner may have closed it, or may have yet to open it again.
    pub(super) fn adopt_job(&mut self, node: NodeId, JobDefinition { job: id, recipient, spec, .. }: JobDefinition) {
        if self.jobs.get(id).is_none() {
            let is_recovering = recipient.owner().is_some_and(|owner| self.owners.is_recovering(owner));
            let state = if is_recovering {
                self.first_state(&spec, None)
            } else {
                let stored_by_commit = self.group_removal(&spec).unwrap_or(NO_WRITE);
                JobState::Closed(Stop { failure: Failure::cancelled(), stored_by_commit })
            };
            let ended = OutcomeCounts::default();
            let job = NewJob {
                spec,
                recipient,
                state,
                is_recovering,
                submitted: self.now,
                stored_by_commit: NO_WRITE,
                ended,
            };
            self.jobs.insert(id, job);
        }
        self.jobs.define_on(id, node);
    }

    /// Makes the server's picture of a node agree with what the node holds.
    pub(super) fn reconcile(
        &mut self,
        node: NodeId,
        pipelines: Vec<HeldPipeline>,
        kept_jobs: Vec<JobId>,
        actors: HeldActors,
    ) {
        if self.nodes[node].is_reconciled {
            return;
        }
        let mut held: BTreeMap<LeaseId, HeldPipeline> =
            pipelines.into_iter().map(|held| (held.grant.lease, held)).collect();
        for lease in self.leases.on_node(node).collect_vec() {
            // These tasks never reached the node, or their return never reached the server.
            for (job, indexes) in self.leases.reconcile(lease, held.remove(&lease).as_ref()) {
                self.take_back(node, lease, job, &indexes, Cause::Requeue);
            }
        }
        for id in self.leases.on_node(node) {
            if let Some(eviction) = self.leases.lease(id).and_then(|lease| lease.eviction.as_deref()) {
                self.effects.send(node, ToNode::Evict(id, eviction.clone()));
            }
        }
        // The oldest go first, so that lenders come before their borrowers.
        for pipeline in held.into_values() {
            self.adopt_lease(node, pipeline);
        }
        self.reconcile_actors(node, actors);
        self.change_node(node, NodeEvent::Reconciled);

        if self.nodes[node].is_draining {
            self.start_drain(node);
        }
        for job in kept_jobs {
            self.note_kept_output(job, node);
        }
        for job in self.jobs.defined_on(node).collect_vec() {
            self.repeat_stops(job, node);
            self.forget_job_when_done(job);
        }
        for owner in self.nodes.take_unconfirmed_children(node) {
            self.attach_to_parent(owner);
        }
        self.stop_awaiting(node);
    }

    /// Books a lease that an earlier server granted.
    fn adopt_lease(&mut self, node: NodeId, HeldPipeline { grant, mut tasks }: HeldPipeline) {
        tasks.retain(|(job, _)| self.jobs.get(*job).is_some());
        let gpus = self.nodes[node].spec.gpus.len();
        let is_valid = self.ids.has_reached(grant.lease.0)
            && self.leases.lease(grant.lease).is_none()
            && grant.devices.iter().all(|device| usize::from(*device) < gpus);
        let Some(&(first_job, _)) = tasks.first().filter(|_| is_valid) else { return };
        let key_id = self.key_for(first_job);
        let key = self.jobs[first_job].key.clone();

        let (pool, slot) = self.host_of(key.pool.group(), grant.bundle_index, node);
        let lender = grant.lender.filter(|lender| self.leases.lease(*lender).is_some_and(|it| it.place.node == node));
        let loan = lender.map(|lender| self.leases.loan_for(key.cpu(), lender));
        // The key may have come to book more memory since the lease was granted, which its node may not have room for.
        let need = self.jobs[first_job].spec.resources.trimmed();
        let resources = loan.map_or_else(|| need.clone(), |loan| loan.remaining_need(&need));
        // A lease for a pool's calls is not booked on its member again. It only finishes the calls that it has.
        let is_on_member = matches!(key.pool, PoolId::Actor(_));
        let share = if is_on_member { Share::default() } else { Share { resources, devices: grant.devices } };
        if let Some(pool) = self.pools.change(pool) {
            pool.book(slot, &share, Use::Lease);
            let tenant = self.leases.entry(key_id).expect("the entry has just been made").tenant.clone();
            pool.occupy(Occupant::Lease(grant.lease), Holding { tenant, slot, share: share.clone() });
        }

        let most = if key.reuse == Reuse::Shared { usize::MAX } else { 1 };
        let tasks = tasks.into_iter().unique_by(|(job, task)| (*job, task.index)).take(most).collect_vec();
        for (job, task) in &tasks {
            // While a job recovers, only the tasks that its owner sends again take credit, not those in pipelines.
            if !self.jobs[*job].is_recovering() {
                self.jobs.charge_credit(*job, task.weight());
            }
        }
        self.leases.adopt_lease(key_id, grant.lease, Place { node, pool, slot, share }, loan, tasks, self.now);
        // A crash can have come before the node heard that the lease's bundle was gone.
        if pool == PoolId::Cluster && key.pool.group().is_some_and(|group| self.groups.live(group).is_some()) {
            self.evict_lease(grant.lease, &bundle_gone());
        }
    }

    /// Where to book work that an earlier server placed on a node: on its bundle, or if that is gone on the node itself.
    pub(super) fn host_of(&self, group: Option<GroupId>, bundle_index: Option<u32>, node: NodeId) -> (PoolId, Slot) {
        let bundle = group.zip(bundle_index).filter(|(group, index)| self.groups.node_of(*group, *index) == Some(node));
        bundle.map_or((PoolId::Cluster, self.nodes[node].slot), |(group, index)| (PoolId::Group(group), index))
    }

    /// Repeats the orders to stop that the node may have missed while it was away.
    fn repeat_stops(&mut self, id: JobId, node: NodeId) {
        let job = &self.jobs[id];
        let (tasks, failure) = match job.stop() {
            Some(stop) => (Selection::All, stop.failure.clone()),
            None if !job.has_cancelled_tasks() => return,
            None => {
                let leases = self.leases.on_node(node).filter(|lease| self.leases.holds(*lease, id));
                let leases = leases.filter_map(|lease| self.leases.lease(lease));
                let held = leases.flat_map(|lease| lease.tasks_of(id)).map(|task| task.index);
                let cancelled = held.filter(|index| job.is_cancelled(*index)).collect_vec();
                if cancelled.is_empty() {
                    return;
                }
                (Selection::Only(cancelled), Failure::cancelled())
            }
        };
        self.effects.send(node, ToNode::Stop { job: id, tasks, failure });
    }

    pub(super) fn stop_awaiting(&mut self, node: NodeId) {
        if self.nodes.stop_awaiting(node) {
            for job in self.jobs.recovering().collect_vec() {
                self.try_finish_recovery(job);
            }
            for handle in self.handles.waiting() {
                self.send_route(handle);
            }
        }
    }

    pub(super) fn try_finish_recovery(&mut self, id: JobId) {
        let job = &self.jobs[id];
        let waits_for_owner = job.owner().is_some_and(|owner| self.owners.is_recovering(owner));
        if !job.is_recovering() || waits_for_owner || self.nodes.awaited_count() > 0 {
            return;
        }
        let mut recovery = self.jobs.finish_recovery(id);

        // A node may hold a task that has finished elsewhere, or that its owner has cancelled.
        let mut unwanted = FxHashSet::default();
        self.leases.change_in_flight(id, |task| {
            if !recovery.match_held(task) {
                unwanted.insert(task.index);
                self.jobs.charge_credit(id, task.weight());
            }
        });
        self.jobs.mark_cancelled(id, unwanted.iter().copied());
        self.stop_in_flight(id, Selection::Only(&unwanted), &Failure::cancelled());

        // A live node that has no trace of a task never started it. Of a lost node, that cannot be known.
        let may_have_run =
            |task: &mut Task| self.at_most_once.node_of(id, task.index).is_some_and(|node| !self.nodes.contains(node));
        let mut tasks = recovery.into_unheld();
        let lost = tasks.extract_if(.., may_have_run).collect();
        self.fail_tasks(id, lost, FailureKind::NodeLost.because("its node was lost while the server was away"));
        self.enqueue(id, tasks);
        self.stop_if_past_failure_limit(id);
        self.forget_job_when_done(id);
    }
}
