//! Waiting tasks that have been handed over, which means sent ahead to a worker process. The process may start any of
//! them, so none leaves the pipeline until the process has confirmed a recall, or is gone.

use super::{
    Action, NodeState,
    pipeline::{Deferred, Pipeline},
};
use crate::model::{JobId, LeaseId, Task};

impl Pipeline {
    /// Lists the waiting tasks of the running task's job, up to the first task of another job. Only these are handed
    /// to the process, so that whatever it prints belongs to one job.
    fn next_of_job(&self) -> impl Iterator<Item = &Task> {
        let job = self.running.as_ref().map(|running| running.job);
        self.waiting.iter().take_while(move |batch| Some(batch.context.job.job) == job).flat_map(|batch| &batch.tasks)
    }

    pub fn has_handed_over(&self, job: JobId, is_selected: impl Fn(u64) -> bool) -> bool {
        self.waiting.front().is_some_and(|batch| batch.context.job.job == job)
            && self.waiting.iter().flat_map(|batch| &batch.tasks).take(self.handed).any(|task| is_selected(task.index))
    }

    pub fn defer(&mut self, change: Deferred) -> Action {
        self.deferred.push(change);
        Action::Interrupt(self.grant.lease)
    }

    fn wants_recall(&self) -> bool {
        self.handed > 0 && (self.is_stopped() || !self.deferred.is_empty())
    }
}

impl NodeState {
    /// Returns more tasks for the worker process that has the lease's running task.
    pub fn hand_over(&mut self, lease: LeaseId) -> Vec<Task> {
        let pipeline = self.pipelines.get_mut(&lease);
        let Some(pipeline) = pipeline.filter(|pipeline| !pipeline.is_stopped() && pipeline.deferred.is_empty()) else {
            return Vec::new();
        };
        let tasks: Vec<_> = pipeline.next_of_job().skip(pipeline.handed).cloned().collect();
        pipeline.handed += tasks.len();
        tasks
    }

    /// How many tasks the lease's process has behind the running one.
    pub fn handed(&self, lease: LeaseId) -> usize {
        self.pipelines.get(&lease).map_or(0, |pipeline| pipeline.handed)
    }

    pub fn wants_recall(&self, lease: LeaseId) -> bool {
        self.pipelines.get(&lease).is_some_and(Pipeline::wants_recall)
    }

    /// Takes note that the lease's process has no task behind the running one any more.
    pub fn confirm_recall(&mut self, lease: LeaseId) {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        pipeline.handed = 0;
        for change in std::mem::take(&mut pipeline.deferred) {
            match change {
                Deferred::Stop(job, tasks, failure) => self.stop_on(lease, job, &tasks, &failure),
                Deferred::GiveBack(cause) => self.give_back_waiting(lease, cause),
            }
        }
    }
}
