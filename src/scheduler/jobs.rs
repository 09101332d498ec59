//! The life of jobs: opening, stopping and forgetting.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Commit, Scheduler,
    cleanup::Cleanup,
    leases::{KeyId, SchedulingKey},
    recovery::Unsettled,
    suspects::Suspects,
};
use crate::model::{
    Endings, ErrorKind, Failure, FailureKind, JobId, JobSpec, LeaseId, NodeId, OwnerId, Result, Time, limits,
    messages::{ToNode, Urgency},
};

pub struct Job {
    pub spec: Arc<JobSpec>,
    pub owner: Option<OwnerId>,
    pub key: Arc<SchedulingKey>,
    /// The key's entry, when it last had one.
    pub entry: KeyId,
    pub submitted: Time,
    /// No task of it starts before this commit is durable.
    pub stored_in: Commit,
    pub next_index: u64,
    pub tasks: u64,
    pub ended: Endings,
    /// What its tasks take of its owner's credit. Nothing once it is closed.
    pub weight: usize,
    /// How many of its tasks each lease has in flight.
    pub in_flight: FxHashMap<LeaseId, usize>,
    /// Tasks that were cancelled while they were, or might have been, on a node.
    pub cancelled: FxHashSet<u64>,
    /// Tasks that may finish where they are, and are cancelled if they come back to the queue.
    pub not_to_start: FxHashSet<u64>,
    /// The final state of every task that has not got one.
    pub stopped: Option<Failure>,
    /// The commit with the cause of that, such as the removal of its group. Nobody is told before it is durable.
    pub stopped_in: Commit,
    /// Nobody wants its results. It is forgotten once no task of it is in flight.
    pub is_closed: bool,
    pub unsettled: Option<Box<Unsettled>>,
    pub defined_on: FxHashSet<NodeId>,
    pub suspects: Suspects,
    /// The waiting reason that its owner was last told.
    pub told: Option<String>,
}

impl Job {
    /// Takes the owner's count of the tasks that ended under earlier servers. A later count has this server's in it too.
    fn count_earlier(&mut self, ended: Endings) {
        if self.unsettled.as_mut().is_some_and(|unsettled| !std::mem::replace(&mut unsettled.is_counted, true)) {
            (self.ended, self.tasks) = (ended, self.tasks + ended.total());
        }
    }

    pub fn is_finished_gang(&self) -> bool {
        self.spec.gang.is_some_and(|gang| self.ended.total() >= gang.size.into()) && self.in_flight.is_empty()
    }
}

impl Scheduler {
    pub(super) fn open_job(&mut self, owner: OwnerId, id: JobId, spec: Result<Arc<JobSpec>>, ended: Endings) {
        match self.jobs.get_mut(&id) {
            Some(job) if job.owner == Some(owner) => return job.count_earlier(ended),
            None if !self.archive.contains(id) => {}
            _ => return self.end_owner(owner, "it opened a job with the id of another"),
        }
        let is_recovering = self.owners[&owner].is_recovering;
        let context_bytes = self.owners[&owner].context_bytes;
        let admitted = spec.clone().and_then(|spec| {
            let what = "bytes in the contexts of this client's open jobs; close some";
            limits::check(what, context_bytes + spec.context.len(), limits::OWNER_CONTEXT_BYTES)?;
            self.admit(id, Some(owner), spec, is_recovering)
        });
        let admitted = admitted.map_err(|error| match error.kind {
            ErrorKind::GroupRemoved => Failure::group_removed(),
            _ => FailureKind::Refused.because(error.message),
        });
        // A refused job is kept, so that each of its tasks gets the refusal as its result.
        // If it ran under an earlier server, its spec still says what its leases hold.
        let refused = spec.map(|spec| JobSpec { context: Bytes::new(), ..JobSpec::clone(&spec) });
        let spec = admitted.clone().unwrap_or_else(|_| Arc::new(refused.unwrap_or_else(|_| JobSpec::handler(""))));
        let job = self.insert_job(id, Some(owner), spec, is_recovering);
        job.count_earlier(ended);
        job.stopped = admitted.err().or(job.stopped.take());
        self.stop_if_failing(id);
    }

    /// `is_unsettled` is for a job from before this server, whose tasks may be on nodes.
    pub(super) fn insert_job(
        &mut self,
        id: JobId,
        owner: Option<OwnerId>,
        spec: Arc<JobSpec>,
        is_unsettled: bool,
    ) -> &mut Job {
        let group = spec.group.map(|group| self.groups.live.get_mut(&group).map(|group| group.jobs.insert(id)));
        if let Some(owner) = owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.jobs.insert(id);
            owner.context_bytes += spec.context.len();
        }
        self.unsettled.extend(is_unsettled.then_some(id));
        self.jobs.entry(id).or_insert(Job {
            key: Arc::new(SchedulingKey::new(id, &spec, owner)),
            spec,
            owner,
            entry: KeyId::NONE,
            submitted: self.now,
            stored_in: 0,
            next_index: 0,
            tasks: 0,
            ended: Endings::default(),
            weight: 0,
            in_flight: FxHashMap::default(),
            cancelled: FxHashSet::default(),
            not_to_start: FxHashSet::default(),
            stopped: (group == Some(None)).then(Failure::group_removed),
            stopped_in: if group == Some(None) { self.effects.latest_commit() } else { 0 },
            is_closed: false,
            unsettled: is_unsettled.then(Box::default),
            defined_on: FxHashSet::default(),
            suspects: Suspects::default(),
            told: None,
        })
    }

    /// Ends all of the job's unfinished tasks, and any that come later.
    pub(super) fn stop_job(&mut self, id: JobId, failure: Failure, cause: Commit) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.stopped.is_none()) else { return };
        job.stopped = Some(failure.clone());
        let queued = self.leases.take_queued(job.entry, id, None);
        job.stopped_in = cause;
        if job.owner.is_none() {
            self.archive.mark_stopped(id, failure.clone(), &mut self.effects);
            job.stopped_in = self.effects.latest_commit();
        }
        self.stop_in_flight(id, None, &failure);
        self.fail_tasks(id, queued, failure);
    }

    pub(super) fn stop_if_failing(&mut self, id: JobId) {
        let limit = self.jobs.get(&id).and_then(|job| job.spec.max_failures.filter(|limit| job.ended.failed >= *limit));
        if let Some(limit) = limit {
            let tasks = if limit == 1 { "a task".into() } else { format!("{limit} tasks") };
            let failure = FailureKind::Cancelled.because(format!("cancelled after {tasks} had failed"));
            self.cleanups.push_back(Cleanup::StopJob(id, failure));
        }
    }

    /// Tells each node that holds any of these of the job's tasks to end them, or with `None` all.
    pub(super) fn stop_in_flight(&mut self, id: JobId, wanted: Option<&FxHashSet<u64>>, failure: &Failure) {
        let (job, mut by_node) = (&self.jobs[&id], BTreeMap::<NodeId, Vec<u64>>::new());
        for lease in job.in_flight.keys().sorted().filter_map(|lease| self.leases.lease(*lease)) {
            let held = lease.tasks_of(id).map(|task| task.index);
            let indexes = wanted.map(|wanted| held.filter(|index| wanted.contains(index)).collect_vec());
            if indexes.as_ref().is_none_or(|indexes| !indexes.is_empty()) {
                by_node.entry(lease.node).or_default().extend(indexes.into_iter().flatten());
            }
        }
        for (node, indexes) in by_node {
            let stop = ToNode::Stop { job: id, indexes, failure: failure.clone() };
            self.effects.nodes.send_after(job.stopped_in, node, stop);
        }
    }

    pub(super) fn close_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (owner, weight) = (job.owner, std::mem::take(&mut job.weight));
        job.is_closed = true;
        job.unsettled = None;
        self.unsettled.remove(&id);
        // A gang's ranks get no verdict while it is unsettled.
        for lease in job.in_flight.keys() {
            self.leases.touch(*lease);
        }
        if let Some(owner) = owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.weight -= weight;
        }
        // Unless its owner has closed it, the cause is that owner's end.
        let has_owner = owner.is_some_and(|owner| self.owners.contains_key(&owner));
        self.stop_job(id, Failure::cancelled(), if has_owner { 0 } else { self.effects.latest_commit() });
        self.tidy_up_job(id);
    }

    pub(super) fn tidy_up_job(&mut self, id: JobId) {
        self.cleanups.push_back(Cleanup::ForgetJob(id));
    }

    /// Lets go of what the job no longer needs: the group that was made for it, and in the end its own record.
    pub(super) fn forget_job_if_done(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get(&id).filter(|job| job.is_finished_gang()) {
            self.remove_groups_of_ended_gangs(job.spec.group);
        }
        let Some(job) = self.jobs.get(&id) else { return };
        // A node that is still reporting may have told of the job and not yet of its tasks.
        let is_reported = || job.defined_on.iter().all(|node| self.nodes[node].has_reported);
        if !(job.is_closed && job.in_flight.is_empty() && is_reported()) {
            return;
        }
        let job = self.jobs.remove(&id).expect("it was just looked at");
        self.avoiding.remove(&id);
        // Some are left if a node has reported results for tasks that it never had.
        self.leases.take_queued(job.entry, id, None);
        for node in job.defined_on {
            if let Some(node) = self.nodes.get_mut(&node) {
                node.jobs.remove(&id);
            }
            self.effects.nodes.post(0, node, ToNode::ForgetJob(id), Urgency::Later);
        }
        if let Some(owner) = job.owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.jobs.remove(&id);
            owner.context_bytes -= job.spec.context.len();
        }
        if let Some(group) = job.spec.group.and_then(|group| self.groups.live.get_mut(&group)) {
            group.jobs.remove(&id);
        }
        self.dispatches.forget_job(job.owner, id, &mut self.effects);
        self.remove_groups_of_ended_gangs(job.spec.group);
    }

    /// The node may have missed definitions, and will tell which it has.
    pub(super) fn forget_definitions_on(&mut self, node: NodeId) {
        for id in self.nodes.get_mut(&node).map(|node| std::mem::take(&mut node.jobs)).unwrap_or_default() {
            if let Some(job) = self.jobs.get_mut(&id) {
                job.defined_on.remove(&node);
            }
            self.tidy_up_job(id);
        }
    }
}
