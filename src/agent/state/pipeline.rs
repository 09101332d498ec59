//! One lease's tasks on the node.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use rustc_hash::FxHashSet;

use crate::model::{
    Amount, Eviction, Failure, FailureKind, JobId, LeaseId, Selection, Task, TaskResult, Time, limits,
    messages::{Cause, FromNode, Grant, JobDefinition, MemoryNeed, Rank},
};

/// What the tasks of one batch share.
#[derive(Debug)]
pub struct Context {
    pub job: Arc<JobDefinition>,
    pub grant: Arc<Grant>,
    pub rank: Option<Box<Rank>>,
}

/// A task for a thread to run.
#[derive(Debug)]
pub struct Assignment {
    pub context: Arc<Context>,
    pub task: Task,
    pub run: u64,
    /// The store has no room even for short output.
    pub is_store_short_of_room: bool,
    /// Whether the task has already been sent to the lease's worker process.
    pub is_handed_over: bool,
}

/// How a task ended, and the part of its output that has not been sent or written to a file.
#[derive(Default)]
pub struct Outcome {
    pub failure: Option<Failure>,
    pub value: Bytes,
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// Earlier output was sent in chunks, or for a detached job all of it is in the data directory.
    pub has_overflowed: bool,
    /// Where its process was when it crashed or timed out.
    pub stack: Option<String>,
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

/// A rank of a gang whose result waits for the verdict.
pub struct EndedRank {
    pub job: Arc<JobDefinition>,
    pub attempt: u32,
    pub result: TaskResult,
    pub has_started: bool,
}

pub struct Running {
    pub job: JobId,
    /// A command's item. Other payloads mean nothing to people.
    pub item: Option<Bytes>,
    pub index: u64,
    pub attempt: u32,
    pub started: Time,
    pub timeout: Option<Duration>,
    /// When the time-out was paused, if it is paused now. `paused` is the total of the earlier pauses.
    pub paused_since: Option<Time>,
    pub paused: Duration,
    /// Once this is set, the task ends with this failure whatever it returns.
    pub stop: Option<Failure>,
    /// The time between TERM and KILL.
    pub grace: Duration,
    /// This is set if it is ended for lack of memory.
    pub memory_need: Option<MemoryNeed>,
}

/// The time between TERM and KILL for work that is ended with this failure, unless that is an eviction's.
pub fn grace_after(failure: Option<&Failure>) -> Duration {
    if failure.is_some_and(|it| it.kind == FailureKind::OutOfMemory) { Duration::ZERO } else { limits::STOP_GRACE }
}

/// Results of one job that are not yet in a report buffer.
pub struct Finished {
    pub job: Arc<JobDefinition>,
    pub results: Vec<TaskResult>,
    pub weight: usize,
    pub busy: Duration,
}

/// A change to a pipeline that waits until the process has confirmed a recall.
pub enum Deferred {
    Stop(JobId, Selection<FxHashSet<u64>>, Failure),
    GiveBack(Cause),
}

pub struct Pipeline {
    pub grant: Arc<Grant>,
    /// This is 0 until its first task arrives.
    pub share_of_each_gpu: Amount,
    /// For a pool's calls, the member that runs them.
    pub member: Option<LeaseId>,
    /// No batch here is empty.
    pub waiting: VecDeque<Batch>,
    /// How many of the waiting tasks, counted from the front, have been handed to a worker process.
    pub handed: usize,
    /// The changes that wait until the process has given back the tasks that it was handed.
    pub deferred: Vec<Deferred>,
    pub running: Option<Running>,
    /// The process that runs its tasks.
    pub pid: Option<u32>,
    /// This also ends a task that the process starts before it has given the others back.
    pub eviction: Option<Eviction>,
    /// Whether the lease has a thread, or is waiting for a thread or for room in a report buffer.
    pub is_scheduled: bool,
    pub finished: Option<Finished>,
    /// A gang's rank that has ended, with its attempt. It waits for the verdict.
    pub ended_rank: Option<EndedRank>,
}

impl Pipeline {
    pub fn new(grant: Grant) -> Self {
        Self {
            grant: Arc::new(grant),
            share_of_each_gpu: Amount::ZERO,
            member: None,
            waiting: VecDeque::new(),
            handed: 0,
            deferred: Vec::new(),
            running: None,
            pid: None,
            eviction: None,
            is_scheduled: false,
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

    /// The job, index and attempt of each task whose result is not in a report buffer, oldest first.
    pub fn held(&self) -> impl Iterator<Item = (JobId, u64, u32)> {
        let finished = self
            .finished
            .iter()
            .flat_map(|finished| finished.results.iter().map(|result| (finished.job.job, result.index, 1)));
        let ended = self.ended_rank.iter().map(|rank| (rank.job.job, rank.result.index, rank.attempt));
        let running = self.running.iter().map(|running| (running.job, running.index, running.attempt));
        let waiting = self
            .waiting
            .iter()
            .flat_map(|batch| batch.tasks.iter().map(|task| (batch.context.job.job, task.index, task.attempt)));
        finished.chain(ended).chain(running).chain(waiting)
    }

    pub fn rank_ended(&self) -> Option<FromNode> {
        let EndedRank { result, has_started, .. } = self.ended_rank.as_ref()?;
        Some(FromNode::RankEnded {
            lease: self.grant.lease,
            failure: result.failure().cloned(),
            has_started: *has_started,
        })
    }

    /// Marks the running task to end with this failure, unless it is marked already. Returns whether it marked the
    /// task, whose thread must then be woken.
    pub fn interrupt(&mut self, failure: &Failure) -> bool {
        let Some(running) = &mut self.running else { return false };
        running.grace = running.grace.min(grace_after(Some(failure)));
        let is_first = running.stop.is_none();
        running.stop.get_or_insert_with(|| failure.clone());
        is_first
    }

    /// Does what `interrupt` does, if the lease has been evicted.
    pub fn interrupt_if_evicted(&mut self) -> bool {
        let running = self.running.as_mut().filter(|running| running.stop.is_none());
        let Some((running, eviction)) = running.zip(self.eviction.as_ref()) else { return false };
        running.stop = Some(eviction.failure());
        running.grace = eviction.grace.0;
        true
    }

    pub fn timeout_at(&self) -> Option<Time> {
        let running =
            self.running.as_ref().filter(|running| running.stop.is_none() && running.paused_since.is_none())?;
        Some(running.started + running.paused + running.timeout?)
    }

    pub fn time_out(&mut self) -> bool {
        let timeout = self.running.as_ref().and_then(|running| running.timeout).unwrap_or_default();
        self.interrupt(&Failure::timed_out(timeout))
    }

    /// Whether results may be held back, which saves most messages for short commands. They may while more tasks wait
    /// than have finished. Only tasks with a recall time count, so that the delay has a limit.
    pub fn can_hold_results(&self) -> bool {
        let finished = self.finished.as_ref().map_or(0, |finished| finished.results.len());
        let mut waiting = 0;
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
