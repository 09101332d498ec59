//! Starting from stored records, and piecing together from nodes and owners what was in flight.
//!
//! A job from before this server is *unsettled* until every stored node has reported or been lost and its owner has
//! sent its unfinished tasks again. Only then is it known which of those tasks no node holds.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Config, Effects, Scheduler, owners::Owner, pool::Use};
use crate::model::{
    ClusterId, Failure, FailureKind, JobId, LeaseId, NodeId, OwnerId, Task, Time,
    messages::{Cause, HeldPipeline, JobDefinition, Membership, Report, ToNode},
    records::{Key, Record},
};

#[derive(Default)]
pub struct Unsettled {
    /// The unfinished tasks according to the owner or the store, in the order of their indexes.
    pub tasks: Vec<Task>,
    /// Those that have got a final state since, and whether each failed.
    pub finished: FxHashMap<u64, bool>,
    /// The attempts of those that nodes have given back since.
    pub attempts: FxHashMap<u64, u32>,
}

/// Where each task that runs at most once was sent, until its result is safe.
#[derive(Default)]
pub struct Dispatches(BTreeMap<(JobId, u64), (NodeId, Option<OwnerId>)>);

impl Dispatches {
    /// Holds the node's messages until the record is durable.
    pub fn record(&mut self, job: JobId, index: u64, node: NodeId, owner: Option<OwnerId>, effects: &mut Effects) {
        self.0.insert((job, index), (node, owner));
        let commit = effects.put(Record::Dispatch { job, index, node, owner });
        effects.nodes.hold(node, commit);
    }

    pub fn forget(&mut self, job: JobId, index: u64, effects: &mut Effects) {
        if self.0.remove(&(job, index)).is_some() {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_finished(&mut self, report: &Report, effects: &mut Effects) {
        if self.0.range((report.job, 0)..=(report.job, u64::MAX)).next().is_some() {
            report.body.results().iter().for_each(|result| self.forget(report.job, result.index, effects));
        }
    }

    pub fn forget_job(&mut self, job: JobId, effects: &mut Effects) {
        for ((job, index), _) in self.0.extract_if((job, 0)..=(job, u64::MAX), |_, _| true) {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_owner(&mut self, id: OwnerId, effects: &mut Effects) {
        for ((job, index), _) in self.0.extract_if(.., |_, (_, owner)| *owner == Some(id)) {
            effects.delete(Key::Dispatch(job, index));
        }
    }
}

impl Scheduler {
    /// Starts from the store's records, given in the order of their keys. `new_cluster` is used if there are none.
    pub fn load(config: Config, records: Vec<Record>, new_cluster: ClusterId, now: Time) -> Self {
        let (cluster, last_epoch) = match records.first() {
            Some(Record::Cluster { id, epoch }) => (*id, *epoch),
            _ => (new_cluster, 0),
        };
        // The time keeps epochs, and so ids, rising even when the store is restored from a backup.
        let epoch = now.as_secs().max(last_epoch + 1);
        let mut scheduler = Self {
            config,
            membership: Membership { cluster, epoch },
            now,
            next_tick: now + config.tick(),
            last_id: epoch << 32,
            nodes: BTreeMap::new(),
            directories: BTreeMap::new(),
            owners: BTreeMap::new(),
            groups: Default::default(),
            jobs: BTreeMap::new(),
            archive: Default::default(),
            pools: Default::default(),
            leases: Default::default(),
            dispatches: Dispatches::default(),
            awaited: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            explained: JobId(0),
            counters: Default::default(),
            effects: Effects::default(),
        };
        scheduler.effects.put(Record::Cluster { id: cluster, epoch });
        for record in records {
            scheduler.restore(record);
        }
        scheduler.resume_detached_jobs();
        // A crash can come between a detached job's last result and the deletion of its dispatches.
        let detached =
            scheduler.dispatches.0.iter().filter(|(_, (_, owner))| owner.is_none()).map(|((job, _), _)| *job);
        for job in detached.dedup().filter(|job| !scheduler.jobs.contains_key(job)).collect_vec() {
            scheduler.dispatches.forget_job(job, &mut scheduler.effects);
        }
        for owner in scheduler.owners.keys().copied().collect_vec() {
            scheduler.attach_to_parent(owner);
        }
        let detached = scheduler.groups.live.values().filter(|group| group.record.owner.is_none());
        scheduler.remove_groups_of_ended_gangs(detached.map(|group| group.record.id).collect_vec());
        scheduler
    }

    fn restore(&mut self, record: Record) {
        match record {
            Record::Cluster { .. } => {}
            Record::Node(id, spec) => {
                self.add_node(id, spec);
                self.awaited.insert(id);
            }
            Record::Owner(id, parent) => _ = self.owners.insert(id, Owner::stored(parent)),
            Record::Group(record) => {
                self.groups.insert(record.clone(), None, self.now);
                if !record.removed {
                    record
                        .owner
                        .and_then(|owner| self.owners.get_mut(&owner))
                        .map(|owner| owner.groups.insert(record.id));
                    for (index, node, share) in record.shares() {
                        self.pools.change_cluster().book(self.nodes[&node].slot, &share, Use::Bundle);
                        self.add_bundle_to_node(record.id, index, node, &share, 0);
                    }
                    self.request_bundles(record.id);
                }
            }
            Record::Dispatch { job, index, node, owner } => _ = self.dispatches.0.insert((job, index), (node, owner)),
            Record::Job(_) | Record::Payloads { .. } | Record::Results { .. } => {
                self.archive.restore(record, &mut self.effects)
            }
        }
    }

    /// Takes note of a job that a node knows, which its owner may have yet to open again or may have closed.
    pub(super) fn adopt_job(&mut self, node: NodeId, JobDefinition { job: id, owner, spec }: JobDefinition) {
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
            self.effects.nodes.send(node, ToNode::Drain);
        }
        for job in kept_jobs.into_iter().filter(|job| !self.archive.contains(*job)).collect_vec() {
            self.effects.nodes.hold(node, self.effects.latest_commit());
            self.effects.nodes.send(node, ToNode::DeleteOutput(job));
        }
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
        let (indexes, failure) = match &job.stopped {
            Some(failure) => (Vec::new(), failure.clone()),
            None if job.cancelled.is_empty() => return,
            None => (job.cancelled.iter().copied().collect(), Failure::cancelled()),
        };
        self.effects.nodes.hold(node, self.effects.latest_commit());
        self.effects.nodes.send(node, ToNode::Stop { job: id, indexes, failure });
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
        let Unsettled { mut tasks, finished, attempts } = *unsettled;
        self.unsettled.remove(&id);
        if owner.is_some() {
            let news = tasks.iter().filter_map(|task| finished.get(&task.index)).collect_vec();
            job.count_results(news.len(), news.iter().filter(|has_failed| ***has_failed).count());
        }
        if let Some(gang) = job.spec.gang {
            let unfinished = tasks.iter().filter(|task| !finished.contains_key(&task.index)).count() as u64;
            job.succeeded = job.succeeded.max(u64::from(gang.size).saturating_sub(unfinished + job.failed));
        }

        // Held tasks get their payloads back, in case they must run again.
        let (mut held, mut unwanted) = (FxHashSet::default(), Vec::new());
        for lease in job.in_flight.keys() {
            self.leases.touch(*lease);
            let pipeline = self.leases.lease_mut(*lease).into_iter().flat_map(|lease| &mut lease.pipeline);
            for (_, task) in pipeline.filter(|(job, _)| *job == id) {
                match tasks.binary_search_by_key(&task.index, |task| task.index) {
                    Ok(at) if !finished.contains_key(&task.index) => {
                        held.insert(task.index);
                        task.payload = tasks[at].payload.clone();
                    }
                    _ => unwanted.push(task.index),
                }
            }
        }
        job.cancelled.extend(&unwanted);
        if !unwanted.is_empty() {
            self.stop_in_flight(id, unwanted, &Failure::cancelled());
        }
        self.return_credit(owner, tasks.iter().filter(|task| finished.contains_key(&task.index)));
        tasks.retain(|task| !finished.contains_key(&task.index) && !held.contains(&task.index));
        tasks.iter_mut().for_each(|task| task.attempt = attempts.get(&task.index).copied().unwrap_or(task.attempt));

        // A node that is alive and has no trace of a task never started it. Of a lost node that cannot be known.
        let sent_to = |task: &Task| self.dispatches.0.get(&(id, task.index)).map(|(node, _)| node);
        let lost =
            tasks.extract_if(.., |task| sent_to(task).is_some_and(|node| !self.nodes.contains_key(node))).collect();
        self.fail_tasks(id, lost, FailureKind::NodeLost.because("its node was lost while the server was away"));
        self.enqueue(id, tasks);
        self.stop_if_failing(id);
        self.tidy_up_job(id);
    }
}
