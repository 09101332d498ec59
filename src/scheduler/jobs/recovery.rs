//! What is learnt of a job from before this server, until the nodes are reconciled and its owner has resumed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{JobTable, weight_of};
use crate::model::{FailureKind, JobId, OutcomeCounts, Recipient, Task, TaskResult};

#[derive(Default)]
pub struct Recovery {
    /// The unfinished tasks according to the owner or the store, in the order of their indexes.
    tasks: Vec<Task>,
    /// The tasks that have finished during the recovery, each with its kind of failure, or `None` for a success.
    finished: FxHashMap<u64, Option<FailureKind>>,
    /// The attempt numbers of the tasks that nodes have given back during the recovery.
    attempts: FxHashMap<u64, u32>,
    /// Whether the owner has said how its other tasks ended.
    has_earlier_counts: bool,
    /// The tasks that have been found in a pipeline.
    held: FxHashSet<u64>,
}

impl Recovery {
    pub fn tasks(&self) -> &[Task] {
        &self.tasks
    }

    /// Records the results without counting them yet, since the owner may have had them from an earlier server.
    pub(super) fn note_results(&mut self, results: &[TaskResult]) {
        self.finished.extend(results.iter().map(|result| (result.index, result.failure_kind())));
    }

    /// Restores the payload of a task that a node holds, in case it must run again. Returns false if the task is
    /// unknown, has finished or was already found in a pipeline.
    pub fn match_held(&mut self, task: &mut Task) -> bool {
        let Ok(position) = self.tasks.binary_search_by_key(&task.index, |task| task.index) else { return false };
        let is_needed = !self.finished.contains_key(&task.index) && self.held.insert(task.index);
        if is_needed {
            task.payload = self.tasks[position].payload.clone();
        }
        is_needed
    }

    /// Returns the tasks that no node holds or has finished.
    pub fn into_unheld(self) -> Vec<Task> {
        let Self { mut tasks, finished, attempts, held, .. } = self;
        tasks.retain(|task| !finished.contains_key(&task.index) && !held.contains(&task.index));
        for task in &mut tasks {
            task.attempt = attempts.get(&task.index).copied().unwrap_or(task.attempt);
        }
        tasks
    }
}

impl JobTable {
    fn recovery_mut(&mut self, id: JobId) -> &mut Recovery {
        self.job_mut(id).recovery.as_mut().expect("the job is recovering")
    }

    /// Records the owner's first count of its ended tasks. Later counts are ignored, since they include results that
    /// this server has seen too.
    pub fn count_earlier(&mut self, id: JobId, ended: OutcomeCounts) {
        let job = self.job_mut(id);
        if let Some(recovery) = job.recovery.as_mut().filter(|recovery| !recovery.has_earlier_counts) {
            recovery.has_earlier_counts = true;
            job.ended = ended;
            job.tasks += ended.total();
        }
    }

    /// Keeps tasks that the owner has sent again.
    pub fn keep_until_recovered(&mut self, id: JobId, tasks: Vec<Task>) {
        self.recovery_mut(id).tasks.extend(tasks);
    }

    /// Tasks that a node gives back have no payloads, so only their attempts are kept.
    pub fn note_attempts(&mut self, id: JobId, tasks: &[Task]) {
        self.recovery_mut(id).attempts.extend(tasks.iter().map(|task| (task.index, task.attempt)));
    }

    /// Counts the tasks that finished meanwhile, and frees their credit.
    pub fn finish_recovery(&mut self, id: JobId) -> Recovery {
        self.recovering.remove(&id);
        let job = self.job_mut(id);
        let recovery = *job.recovery.take().expect("the job is recovering");
        let finished = || recovery.tasks.iter().filter(|task| recovery.finished.contains_key(&task.index));
        if job.recipient != Recipient::Store {
            job.ended.count(finished().map(|task| recovery.finished[&task.index]));
        }
        if let Some(gang) = job.spec.gang {
            // A rank that is neither unfinished nor unsuccessful has succeeded, whether or not its owner counted it.
            let unfinished = (recovery.tasks.len() - finished().count()) as u64;
            let succeeded = u64::from(gang.size).saturating_sub(unfinished + job.ended.unsuccessful());
            job.ended.succeeded = job.ended.succeeded.max(succeeded);
        }
        self.release_credit(id, weight_of(finished()));
        recovery
    }
}
