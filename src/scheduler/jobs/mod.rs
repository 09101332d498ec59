//! The jobs that are open or have unfinished tasks: their states, their counts and their owners' credit.
//!
//! Their tasks are in the lease manager.

mod at_most_once;
mod job;
mod node_failures;
mod recovery;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
};

pub use at_most_once::AtMostOnceLog;
pub use job::{Job, JobState, NewJob, Stop};
pub use node_failures::NodeFailures;
pub use recovery::Recovery;
use rustc_hash::FxHashMap;

use crate::model::{Amount, GroupId, JobId, NodeId, OutcomeCounts, OwnerId, Recipient, Resource, Task, TaskResult};

#[derive(Default)]
pub struct JobTable {
    jobs: BTreeMap<JobId, Job>,
    by_owner: FxHashMap<OwnerId, OwnerJobs>,
    by_group: BTreeSet<(GroupId, JobId)>,
    /// The jobs whose definition each node's agent has.
    by_node: FxHashMap<NodeId, BTreeSet<JobId>>,
    recovering: BTreeSet<JobId>,
    /// The jobs whose key avoids some node.
    avoiding: BTreeSet<JobId>,
    /// The job at which the next round of waiting reasons starts.
    next_to_explain: Option<JobId>,
}

/// What the server holds for one owner.
#[derive(Default)]
pub struct OwnerJobs {
    pub ids: BTreeSet<JobId>,
    pub task_bytes: usize,
    pub context_bytes: usize,
}

pub fn weight_of<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> usize {
    tasks.into_iter().map(Task::weight).sum()
}

impl JobTable {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// Lists the jobs in the order of their ids, from `first` on.
    pub fn starting_at(&self, first: JobId) -> impl Iterator<Item = (JobId, &Job)> {
        self.jobs.range(first..).map(|(id, job)| (*id, job))
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &Job)> {
        self.starting_at(JobId(0))
    }

    pub fn of_owner(&self, owner: OwnerId) -> &OwnerJobs {
        static NONE: OwnerJobs = OwnerJobs { ids: BTreeSet::new(), task_bytes: 0, context_bytes: 0 };
        self.by_owner.get(&owner).unwrap_or(&NONE)
    }

    pub fn in_group(&self, group: GroupId) -> impl Iterator<Item = JobId> {
        self.by_group.range((group, JobId(0))..=(group, JobId(u64::MAX))).map(|(_, id)| *id)
    }

    pub fn defined_on(&self, node: NodeId) -> impl Iterator<Item = JobId> {
        self.by_node.get(&node).into_iter().flatten().copied()
    }

    pub fn recovering(&self) -> impl Iterator<Item = JobId> {
        self.recovering.iter().copied()
    }

    pub fn avoiding(&self) -> impl Iterator<Item = JobId> {
        self.avoiding.iter().copied()
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job is removed only between events")
    }

    fn owner_mut(&mut self, id: JobId) -> Option<&mut OwnerJobs> {
        self.by_owner.get_mut(&self.jobs[&id].owner()?)
    }

    /// No job may have the id already.
    pub fn insert(&mut self, id: JobId, new: NewJob) {
        let job = Job::new(id, new);
        if let Recipient::Owner(owner) = job.recipient {
            let of_owner = self.by_owner.entry(owner).or_default();
            of_owner.ids.insert(id);
            of_owner.context_bytes += job.spec.context.len();
        }
        if let Some(group) = job.spec.group {
            self.by_group.insert((group, id));
        }
        if job.is_recovering() {
            self.recovering.insert(id);
        }
        self.jobs.insert(id, job);
    }

    /// The job must be closed.
    pub fn remove(&mut self, id: JobId) -> Job {
        let job = self.jobs.remove(&id).expect("a job is removed once");
        for node in &job.defined_on {
            self.by_node.get_mut(node).expect("the job is listed for the node").remove(&id);
        }
        if let Recipient::Owner(owner) = job.recipient {
            let of_owner = self.by_owner.get_mut(&owner).expect("the job is listed for its owner");
            of_owner.ids.remove(&id);
            of_owner.context_bytes -= job.spec.context.len();
            if of_owner.ids.is_empty() {
                self.by_owner.remove(&owner);
            }
        }
        if let Some(group) = job.spec.group {
            self.by_group.remove(&(group, id));
        }
        self.avoiding.remove(&id);
        job
    }

    /// Returns whether the job was open. The first reason to stop is the one that counts.
    pub fn stop(&mut self, id: JobId, stop: Stop) -> bool {
        let job = self.job_mut(id);
        let was_open = job.stop().is_none();
        if was_open {
            job.state = JobState::Stopping(stop);
        }
        was_open
    }

    /// Closes the job and frees its credit at once, as the owner does on its side. Returns whether the job was open.
    pub fn close(&mut self, id: JobId, stop: Stop) -> bool {
        self.release_credit(id, self[id].task_bytes);
        self.recovering.remove(&id);
        let job = self.job_mut(id);
        let earlier = job.stop().cloned();
        job.recovery = None;
        job.state = JobState::Closed(earlier.clone().unwrap_or(stop));
        earlier.is_none()
    }

    /// Counts and charges the tasks that the job has not had before, and returns them.
    pub fn accept(&mut self, id: JobId, mut tasks: Vec<Task>) -> Vec<Task> {
        let job = self.job_mut(id);
        tasks.retain(|task| {
            let is_new = task.index >= job.next_index;
            job.next_index = job.next_index.max(task.index.saturating_add(1));
            is_new
        });
        job.tasks += tasks.len() as u64;
        self.charge_credit(id, weight_of(&tasks));
        tasks
    }

    /// Takes note that the server holds this many more bytes of the job's tasks.
    pub fn charge_credit(&mut self, id: JobId, bytes: usize) {
        if !self[id].is_closed() {
            self.job_mut(id).task_bytes += bytes;
            if let Some(owner) = self.owner_mut(id) {
                owner.task_bytes += bytes;
            }
        }
    }

    pub fn release_credit(&mut self, id: JobId, bytes: usize) {
        if !self[id].is_closed() {
            self.job_mut(id).task_bytes -= bytes;
            if let Some(owner) = self.owner_mut(id) {
                owner.task_bytes -= bytes;
            }
        }
    }

    pub fn note_results(&mut self, id: JobId, results: &[TaskResult]) {
        self.job_mut(id).note_results(results);
    }

    pub fn note_failures(&mut self, id: JobId, results: &[TaskResult]) {
        self.job_mut(id).stats.note_failures(results);
    }

    pub fn count_retries(&mut self, id: JobId, count: u64) {
        self.job_mut(id).stats.retried += count;
    }

    /// The job may be gone by now.
    pub fn note_memory(&mut self, id: JobId, bytes: u64) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.stats.peak_memory_bytes = job.stats.peak_memory_bytes.max(bytes);
        }
    }

    /// Sets a detached job's counts. They come from `DetachedJobs`, since only it can tell which results are repeats.
    pub fn set_ended(&mut self, id: JobId, ended: OutcomeCounts) {
        self.job_mut(id).ended = ended;
    }

    /// Marks these tasks to be cancelled, whether they are later found on a node or given back.
    pub fn mark_cancelled(&mut self, id: JobId, indexes: impl IntoIterator<Item = u64>) {
        self.job_mut(id).cancelled.extend(indexes);
    }

    /// Marks these tasks to be cancelled if a node gives them back. They may still finish on the node that has them.
    pub fn mark_not_to_start(&mut self, id: JobId, indexes: impl IntoIterator<Item = u64>) {
        self.job_mut(id).not_to_start.extend(indexes);
    }

    /// Returns whether the node did not have the job's definition before.
    pub fn define_on(&mut self, id: JobId, node: NodeId) -> bool {
        let is_new = self.job_mut(id).defined_on.insert(node);
        if is_new {
            self.by_node.entry(node).or_default().insert(id);
        }
        is_new
    }

    /// Returns the jobs that were defined on the node.
    pub fn forget_definitions_on(&mut self, node: NodeId) -> BTreeSet<JobId> {
        let ids = self.by_node.remove(&node).unwrap_or_default();
        for id in &ids {
            self.job_mut(*id).defined_on.remove(&node);
        }
        ids
    }

    pub fn node_failures_mut(&mut self, id: JobId) -> &mut NodeFailures {
        &mut self.job_mut(id).node_failures
    }

    /// Makes the nodes that the job now avoids part of its key.
    pub fn update_key(&mut self, id: JobId) {
        let job = self.job_mut(id);
        std::sync::Arc::make_mut(&mut job.key).avoided = job.node_failures.avoided();
        if job.key.avoided.is_empty() {
            self.avoiding.remove(&id);
        } else {
            self.avoiding.insert(id);
        }
    }

    /// Changes how much memory the job's key books.
    pub fn set_memory(&mut self, id: JobId, amount: Amount) {
        std::sync::Arc::make_mut(&mut self.job_mut(id).key).need.resources.set(Resource::Memory, amount);
    }

    /// Returns whether the cause differs from that of the job's last eviction.
    pub fn note_eviction(&mut self, id: JobId, cause: &str) -> bool {
        self.job_mut(id).last_eviction.replace(cause.into()).as_deref() != Some(cause)
    }

    /// Lists the jobs from where the last round of waiting reasons stopped.
    pub fn to_explain(&self) -> impl Iterator<Item = (JobId, &Job)> {
        self.starting_at(self.next_to_explain.unwrap_or(JobId(0)))
    }

    pub fn set_next_to_explain(&mut self, id: Option<JobId>) {
        self.next_to_explain = id;
    }

    /// Records the job's waiting reason. Returns whether it differs from the one that the owner was last told.
    pub fn note_reason(&mut self, id: JobId, message: &str) -> bool {
        self.job_mut(id).last_reason.replace(message.into()).as_deref() != Some(message)
    }

    #[cfg(test)]
    pub fn check(&self) {
        let ids_where = |test: fn(&Job) -> bool| self.iter().filter(move |(_, job)| test(job)).map(|(id, _)| id);
        assert!(ids_where(Job::is_recovering).eq(self.recovering()));
        assert!(ids_where(|job| !job.key.avoided.is_empty()).eq(self.avoiding()));
        assert_eq!(
            self.iter().filter_map(|(id, job)| Some((job.spec.group?, id))).collect::<BTreeSet<_>>(),
            self.by_group
        );
        let defined = self.iter().flat_map(|(id, job)| job.defined_on.iter().map(move |node| (*node, id)));
        let listed = self.by_node.iter().flat_map(|(node, ids)| ids.iter().map(|id| (*node, *id)));
        assert_eq!(defined.collect::<BTreeSet<_>>(), listed.collect());
        assert_eq!(
            ids_where(|job| job.owner().is_some()).count(),
            self.by_owner.values().map(|it| it.ids.len()).sum::<usize>()
        );
        for (owner, OwnerJobs { ids, task_bytes, context_bytes }) in &self.by_owner {
            let jobs = || ids.iter().map(|id| &self[*id]);
            assert!(jobs().all(|job| job.owner() == Some(*owner)));
            assert_eq!(*task_bytes, jobs().map(|job| job.task_bytes).sum::<usize>(), "the credit of {owner}");
            assert_eq!(*context_bytes, jobs().map(|job| job.spec.context.len()).sum::<usize>());
        }
    }
}

impl Index<JobId> for JobTable {
    type Output = Job;

    fn index(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }
}
