//! One lease's tasks on the node.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;

use super::handover::Deferred;
use crate::model::{
    Amount, Failure, FailureKind, JobId, Task, TaskResult, Time,
    messages::{FromNode, Grant, JobDefinition, Rank},
};

/// What the tasks of one batch share.
#[derive(Debug)]
pub struct Context {
    pub job: Arc<JobDefinition>,
    pub grant: Arc<Grant>,
    pub rank: Option<Box<Rank>>,
}

/// A task for a worker to run.
pub struct Assignment {
    pub context: Arc<Context>,
    pub task: Task,
    pub run: u64,
    /// The store has no room even for short output.
    pub keeps_all_output: bool,
    /// The lease's worker process has it already.
    pub is_handed_over: bool,
}

/// How a task ended, and the ends of its output.
#[derive(Default)]
pub struct Outcome {
    pub failure: Option<Failure>,
    pub value: Bytes,
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// Earlier output was sent in chunks, or for a detached job all of it is in the data directory.
    pub has_overflowed: bool,
}

impl Outcome {
    pub fn failed(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

pub struct Batch {
    pub context: Arc<Context>,
    pub tasks: VecDeque<Task>,
    pub recall_at: Option<Time>,
}

pub struct Running {
    pub job: JobId,
    pub index: u64,
    pub attempt: u32,
    pub started: Time,
    pub timeout: Option<Duration>,
    /// Since when its time is not its own, while that is so, and how much of it was not before.
    pub excused_since: Option<Time>,
    pub excused: Duration,
    /// How it ends, whatever it does now.
    pub stop: Option<Failure>,
}

/// Results of one job that are not yet in a log.
pub struct Finished {
    pub job: Arc<JobDefinition>,
    pub results: Vec<TaskResult>,
    pub weight: usize,
    pub busy: Duration,
}

pub struct Pipeline {
    pub grant: Arc<Grant>,
    /// Known from its first task on.
    pub share_of_each_gpu: Amount,
    /// No batch here is empty.
    pub waiting: VecDeque<Batch>,
    /// How many of the first of those a worker process has, and what waits for it to give them back.
    pub handed: usize,
    pub deferred: Vec<Deferred>,
    pub running: Option<Running>,
    /// A worker is on it, or it is in line for one, or for room in a log.
    pub is_attended: bool,
    pub finished: Option<Finished>,
    /// A gang's rank that has ended, with its attempt. It waits for the verdict.
    pub ended_rank: Option<(Arc<JobDefinition>, u32, TaskResult)>,
}

impl Pipeline {
    pub fn new(grant: Grant) -> Self {
        Self {
            grant: Arc::new(grant),
            share_of_each_gpu: Amount::ZERO,
            waiting: VecDeque::new(),
            handed: 0,
            deferred: Vec::new(),
            running: None,
            is_attended: false,
            finished: None,
            ended_rank: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_stopped(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.stop.is_some())
    }

    /// The job, index and attempt of each task whose result is not in a log, oldest first.
    pub fn held(&self) -> impl Iterator<Item = (JobId, u64, u32)> {
        let finished = self
            .finished
            .iter()
            .flat_map(|finished| finished.results.iter().map(|result| (finished.job.job, result.index, 1)));
        let ended = self.ended_rank.iter().map(|(job, attempt, result)| (job.job, result.index, *attempt));
        let running = self.running.iter().map(|running| (running.job, running.index, running.attempt));
        let waiting = self
            .waiting
            .iter()
            .flat_map(|batch| batch.tasks.iter().map(|task| (batch.context.job.job, task.index, task.attempt)));
        finished.chain(ended).chain(running).chain(waiting)
    }

    pub fn rank_ended(&self) -> Option<FromNode> {
        let (.., result) = self.ended_rank.as_ref()?;
        Some(FromNode::RankEnded { lease: self.grant.lease, failure: result.failure().cloned() })
    }

    /// Returns whether a running task has to be told. The first reason to stop is the one that counts.
    pub fn interrupt(&mut self, failure: &Failure) -> bool {
        self.running
            .as_mut()
            .filter(|running| running.stop.is_none())
            .map(|running| running.stop = Some(failure.clone()))
            .is_some()
    }

    pub fn timeout_at(&self) -> Option<Time> {
        let running =
            self.running.as_ref().filter(|running| running.stop.is_none() && running.excused_since.is_none())?;
        Some(running.started + running.excused + running.timeout?)
    }

    pub fn time_out(&mut self) -> bool {
        let timeout = self.running.as_ref().and_then(|running| running.timeout).unwrap_or_default();
        self.interrupt(
            &FailureKind::TimedOut.because(format!("timed out after {}", humantime::format_duration(timeout))),
        )
    }

    /// Results can wait while more tasks are still to run than have finished, which saves most of the messages for short
    /// commands. They wait no longer than those tasks may before they are recalled.
    pub fn can_hold_results(&self) -> bool {
        let (finished, mut waiting) = (self.finished.as_ref().map_or(0, |finished| finished.results.len()), 0);
        self.waiting.iter().take_while(|batch| batch.recall_at.is_some()).any(|batch| {
            waiting += batch.tasks.len();
            waiting > finished
        })
    }

    /// When the oldest unstarted task will have waited too long behind running ones.
    pub fn recall_at(&self) -> Option<Time> {
        self.waiting.front().filter(|_| self.is_running() && self.deferred.is_empty())?.recall_at
    }
}
