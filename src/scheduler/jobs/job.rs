//! One job's state and counts.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{NodeFailures, Recovery};
use crate::{
    model::{
        Failure, FailureKind, JobId, JobSpec, NodeId, OutcomeCounts, OwnerId, Recipient, TaskResult, Time,
        history::JobStats,
    },
    scheduler::{key::SchedulingKey, outbox::Commit},
};

pub struct Job {
    pub spec: Arc<JobSpec>,
    pub recipient: Recipient,
    pub key: Arc<SchedulingKey>,
    pub state: JobState,
    /// This is set for a job from before this server, until it is known where its tasks are.
    pub recovery: Option<Box<Recovery>>,
    pub submitted: Time,
    /// No task of it starts before this commit is durable.
    pub stored_by_commit: Commit,
    /// `tasks` counts all of the job's tasks so far, and `ended` counts the finished ones by outcome.
    pub tasks: u64,
    pub ended: OutcomeCounts,
    /// What its unfinished tasks take of its owner's credit.
    pub task_bytes: usize,
    /// The nodes whose agents have its definition.
    pub defined_on: FxHashSet<NodeId>,
    pub node_failures: NodeFailures,
    pub stats: JobStats,
    /// The cause of the latest eviction of any of its tasks.
    pub last_eviction: Option<String>,
    /// Tasks with lower indexes are repeats, which an owner sends after it has reconnected.
    pub(super) next_index: u64,
    pub(super) cancelled: FxHashSet<u64>,
    pub(super) not_to_start: FxHashSet<u64>,
    pub(super) last_reason: Option<String>,
}

pub enum JobState {
    Open,
    /// Its unfinished tasks are being ended, and so are any that come later.
    Stopping(Stop),
    /// The job is stopping, and nobody wants its results. It is forgotten once none of its tasks is in flight.
    Closed(Stop),
}

#[derive(Clone)]
pub struct Stop {
    /// Every task that has no final state gets this one.
    pub failure: Failure,
    /// The commit that stores the cause, such as the group's removal. No peer hears of the stop before it is durable.
    pub stored_by_commit: Commit,
}

pub struct NewJob {
    pub spec: Arc<JobSpec>,
    pub recipient: Recipient,
    pub state: JobState,
    pub is_recovering: bool,
    pub submitted: Time,
    pub stored_by_commit: Commit,
    /// The outcomes of the tasks that ended under an earlier server.
    pub ended: OutcomeCounts,
}

impl Job {
    pub(super) fn new(id: JobId, new: NewJob) -> Self {
        let NewJob { spec, recipient, state, is_recovering, submitted, stored_by_commit, ended } = new;
        Self {
            key: Arc::new(SchedulingKey::new(id, &spec, recipient.owner())),
            spec,
            recipient,
            state,
            recovery: is_recovering.then(Box::default),
            submitted,
            stored_by_commit,
            tasks: ended.total(),
            ended,
            task_bytes: 0,
            defined_on: FxHashSet::default(),
            node_failures: NodeFailures::default(),
            stats: JobStats::default(),
            last_eviction: None,
            next_index: 0,
            cancelled: FxHashSet::default(),
            not_to_start: FxHashSet::default(),
            last_reason: None,
        }
    }

    pub fn owner(&self) -> Option<OwnerId> {
        self.recipient.owner()
    }

    pub fn stop(&self) -> Option<&Stop> {
        match &self.state {
            JobState::Open => None,
            JobState::Stopping(stop) | JobState::Closed(stop) => Some(stop),
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, JobState::Closed(_))
    }

    pub fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    pub fn have_all_ranks_ended(&self) -> bool {
        self.spec.gang.is_some_and(|gang| self.ended.total() >= gang.size.into())
    }

    pub fn is_cancelled(&self, index: u64) -> bool {
        self.cancelled.contains(&index)
    }

    pub fn has_cancelled_tasks(&self) -> bool {
        !self.cancelled.is_empty() || !self.not_to_start.is_empty()
    }

    pub fn may_start(&self, index: u64) -> bool {
        !self.is_cancelled(index) && !self.not_to_start.contains(&index)
    }

    /// If as many tasks have failed as `max_failures` allows, returns the final state for the others.
    pub fn failure_past_limit(&self) -> Option<Failure> {
        let limit = self.spec.max_failures.filter(|limit| self.ended.failed >= *limit)?;
        let tasks = if limit == 1 { "a task".into() } else { format!("{limit} tasks") };
        Some(FailureKind::Cancelled.because(format!("cancelled after {tasks} had failed")))
    }

    pub(super) fn note_results(&mut self, results: &[TaskResult]) {
        if self.has_cancelled_tasks() {
            for result in results {
                self.cancelled.remove(&result.index);
                self.not_to_start.remove(&result.index);
            }
        }
        match (&mut self.recovery, self.recipient) {
            (Some(recovery), _) => recovery.note_results(results),
            (None, Recipient::Owner(_)) => self.ended.count(results.iter().map(TaskResult::failure_kind)),
            // `DetachedJobs` counts the results of a detached job.
            (None, Recipient::Store) => {}
        }
    }
}
