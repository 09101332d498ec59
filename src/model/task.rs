//! Tasks, their output and their final states.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rustc_hash::FxHashSet;

use super::{DirectoryId, ValueRef, error::AFTER_PRINTING, limits, shorten};

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub index: u64,
    /// This is 1, plus the retries that the task has spent.
    pub attempt: u32,
    pub payload: Bytes,
    /// Only the server uses this field. It is not sent in messages.
    pub blame: Blame,
}

/// Whether a task may have caused the loss of a node. Such a task gets a pipeline to itself, so that another loss can
/// be traced to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    None,
    /// It was one of several in a pipeline whose node was lost, and has not spent a retry on that.
    Suspected,
    Charged,
}

impl Task {
    pub fn new(index: u64, payload: Bytes) -> Self {
        Self { index, attempt: 1, payload, blame: Blame::None }
    }

    pub fn must_run_alone(&self) -> bool {
        self.blame != Blame::None
    }

    /// How many bytes it counts for in batches and against credit.
    pub fn weight(&self) -> usize {
        self.payload.len() + limits::TASK_OVERHEAD_BYTES
    }
}

/// Some of a job's tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection<Indexes = Vec<u64>> {
    All,
    Only(Indexes),
}

impl Selection {
    pub fn to_set(&self) -> Selection<FxHashSet<u64>> {
        match self {
            Self::All => Selection::All,
            Self::Only(indexes) => Selection::Only(indexes.iter().copied().collect()),
        }
    }
}

impl Selection<FxHashSet<u64>> {
    pub fn contains(&self, index: u64) -> bool {
        match self {
            Self::All => true,
            Self::Only(indexes) => indexes.contains(&index),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The task's own failure: an exit status other than 0, or a handler's error.
    Failed,
    /// A signal ended the command, or the handler panicked.
    Crashed,
    TimedOut,
    Cancelled,
    GroupRemoved,
    NodeLost,
    /// No node could start it.
    CannotStart,
    /// The server refused the job.
    Refused,
    /// The call never started, because its actor had ended.
    ActorEnded,
    /// A value that it needs or has made is gone, and cannot be made again.
    ValueLost,
    /// Its node ran out of memory.
    OutOfMemory,
    /// It was evicted, and may not run twice.
    Preempted,
}

impl FailureKind {
    /// A failure of this kind, with no exit code.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into(), exit_code: None }
    }

    /// Whether the task was cancelled, its group or actor is gone or its job was refused. A time-out or a lost node
    /// does not count.
    pub fn is_interruption(self) -> bool {
        matches!(self, Self::Cancelled | Self::GroupRemoved | Self::Refused | Self::ActorEnded)
    }
}

/// Why a task did not succeed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// As a shell would give it: the exit status, or 128 plus the signal.
    pub exit_code: Option<i32>,
}

/// A failure, with the bytes that its task returned beside it.
pub type Failed = (Failure, Bytes);

impl Failure {
    pub fn cancelled() -> Self {
        FailureKind::Cancelled.because("cancelled")
    }

    /// A command has exited with this status, which is not 0.
    pub fn exited(code: i32) -> Self {
        Self { kind: FailureKind::Failed, message: format!("exit status {code}"), exit_code: Some(code) }
    }

    pub fn timed_out(after: Duration) -> Self {
        FailureKind::TimedOut.because(format!("timed out after {}", humantime::format_duration(after)))
    }

    /// Adds where the process was when it crashed or timed out, if that is known.
    pub(crate) fn with_stack(self, stack: Option<String>) -> Self {
        let Some(stack) = stack else { return self };
        Self { message: shorten(&format!("{self}\n{stack}"), limits::MESSAGE_BYTES), ..self }
    }

    /// One line with nothing of the task's own in it but the type of its exception. Its output, its stack and the text of
    /// an exception can all hold secrets.
    pub(crate) fn headline(&self) -> String {
        let first = self.message.lines().next().unwrap_or_default();
        match (self.kind, self.exit_code) {
            (FailureKind::Failed, Some(code)) => format!("exit status {code}"),
            (FailureKind::Failed, None) => format!("raised {}", exception_in(&self.message).unwrap_or("an error")),
            // Without an exit code, the message is that of a panic or an exception.
            (FailureKind::Crashed, None) => "crashed".into(),
            (FailureKind::ActorEnded, _) => "its actor has ended".into(),
            _ => first.split(AFTER_PRINTING).next().unwrap_or_default().into(),
        }
    }

    pub fn group_removed() -> Self {
        FailureKind::GroupRemoved.because("group removed")
    }
}

/// Finds the type of the exception that a Python traceback ends with.
fn exception_in(message: &str) -> Option<&str> {
    let name = match message.rsplit_once("\n  File \"") {
        Some((_, last_frame)) => last_frame.lines().skip(1).find(|line| !line.starts_with(' '))?.split(':').next()?,
        // An exception from a function in C has no frames.
        None => message.split(": ").find(|part| part.ends_with("Error"))?,
    };
    name.chars().all(|c| c.is_alphanumeric() || "._".contains(c)).then_some(name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Stdout,
    Stderr,
    /// What a handler returned.
    Value,
}

impl Channel {
    pub const ALL: [Self; 3] = [Self::Stdout, Self::Stderr, Self::Value];
}

/// A piece of a running task's output.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputChunk {
    pub index: u64,
    /// The run tells attempts apart. The task's result names the run that counts.
    pub run: u64,
    pub channel: Channel,
    pub data: Bytes,
}

/// A task's final state.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskResult {
    pub index: u64,
    /// What a handler returned.
    pub value: Bytes,
    /// This is `None` for a handler that succeeded and printed nothing, which keeps the common result small.
    pub detail: Option<Arc<Detail>>,
}

/// All that there is to a result beside its value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail {
    pub failure: Option<Failure>,
    /// `stdout` and `stderr` have the last part of the output. Anything before was sent as chunks of `run`.
    pub stdout: Bytes,
    pub stderr: Bytes,
    pub run: u64,
    pub attempt: u32,
    /// Empty if the task ended on no node.
    pub node_name: String,
    /// For a detached task with long output: the data directory that keeps all of it.
    pub kept_in: Option<DirectoryId>,
}

impl TaskResult {
    /// `None` if the task succeeded.
    pub fn failure(&self) -> Option<&Failure> {
        self.detail.as_ref()?.failure.as_ref()
    }

    pub(crate) fn failure_kind(&self) -> Option<FailureKind> {
        self.failure().map(|failure| failure.kind)
    }

    /// The reference that it has in place of a large result.
    pub(crate) fn stored(&self) -> Option<ValueRef> {
        ValueRef::decode(&self.value).filter(|_| self.failure().is_none())
    }

    /// A failure that is not that of a task which has run, and so has no index yet.
    pub(crate) fn failed(failure: Failure, value: Bytes) -> Self {
        Self { index: 0, value, detail: Some(Arc::new(Detail { failure: Some(failure), ..Detail::default() })) }
    }

    /// Results for tasks that end together, without having run to their end.
    pub fn all_failed(indexes: impl IntoIterator<Item = u64>, failure: Failure) -> impl Iterator<Item = Self> {
        let detail = Arc::new(Detail { failure: Some(failure), ..Detail::default() });
        indexes.into_iter().map(move |index| Self { index, value: Bytes::new(), detail: Some(detail.clone()) })
    }

    /// How many bytes it counts for in batches and against credit. A reference counts as a full batch, so that an owner
    /// that is slow to fetch values pauses the tasks that make them.
    pub fn weight(&self) -> usize {
        let value = if self.stored().is_some() { limits::BATCH_BYTES } else { self.value.len() };
        let detail = self.detail.as_ref().map_or(0, |detail| {
            let failure = detail.failure.as_ref().map_or(0, |failure| failure.message.len());
            detail.stdout.len() + detail.stderr.len() + detail.node_name.len() + failure + limits::TASK_OVERHEAD_BYTES
        });
        value + detail + limits::TASK_OVERHEAD_BYTES
    }
}

/// How many tasks have ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutcomeCounts {
    pub succeeded: u64,
    pub failed: u64,
    /// These were cancelled or refused, and so did not fail by themselves.
    pub interrupted: u64,
}

impl OutcomeCounts {
    pub fn count(&mut self, failures: impl IntoIterator<Item = Option<FailureKind>>) {
        for failure in failures {
            *match failure {
                None => &mut self.succeeded,
                Some(kind) if kind.is_interruption() => &mut self.interrupted,
                Some(_) => &mut self.failed,
            } += 1;
        }
    }

    pub fn unsuccessful(&self) -> u64 {
        self.failed + self.interrupted
    }

    pub fn total(&self) -> u64 {
        self.succeeded + self.unsuccessful()
    }
}
