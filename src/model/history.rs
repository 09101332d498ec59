//! What is remembered of the past: events, and what became of a job's tasks.

use std::sync::Arc;

use super::{Failure, NodeId, TaskResult, Time, limits};

const FAILURES_KEPT: usize = 3;
/// This much is kept of each end of a failure's message. A traceback has its cause at the end.
const MESSAGE_END_BYTES: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    NodeLost,
    GroupRepaired,
    Evicted,
    OutOfMemory,
    ActorFailed,
}

impl EventKind {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NodeLost => "node lost",
            Self::GroupRepaired => "group repaired",
            Self::Evicted => "evicted",
            Self::OutOfMemory => "out of memory",
            Self::ActorFailed => "actor failed",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub time: Time,
    pub kind: EventKind,
    pub message: String,
    /// The node's id and name.
    pub node: Option<(NodeId, String)>,
    /// The ids of jobs, actors and groups.
    pub affected: Vec<String>,
}

/// What is known of a job's tasks, beside how many have ended in each way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobStats {
    pub retried: u64,
    pub peak_memory_bytes: u64,
    pub first_failures: Vec<FailedTask>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FailedTask {
    pub index: u64,
    pub node_name: String,
    pub attempt: u32,
    pub failure: Failure,
}

impl JobStats {
    pub fn note_failures(&mut self, results: &[TaskResult]) {
        for result in results {
            if self.first_failures.len() < FAILURES_KEPT
                && let Some(detail) = &result.detail
                && let Some(failure) = detail.failure.as_ref().filter(|failure| !failure.kind.is_interruption())
                && self.first_failures.iter().all(|known| known.index != result.index)
            {
                self.first_failures.push(FailedTask {
                    index: result.index,
                    node_name: detail.node_name.clone(),
                    attempt: detail.attempt,
                    failure: Failure { message: without_middle(&failure.message), ..*failure },
                });
            }
        }
    }
}

fn without_middle(text: &str) -> String {
    if text.len() <= 2 * MESSAGE_END_BYTES {
        return text.into();
    }
    let (head, tail) =
        (text.floor_char_boundary(MESSAGE_END_BYTES), text.ceil_char_boundary(text.len() - MESSAGE_END_BYTES));
    format!("{}\n…\n{}", &text[..head], &text[tail..])
}

/// Some entries of a history, which are stored as one record. Later chunks have higher numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk<T> {
    pub number: u64,
    pub entries: Arc<Vec<T>>,
}

impl<T> Chunk<T> {
    /// A new chunk is stored in the place of the oldest, so the store never has more than the limit.
    pub fn place(&self) -> u64 {
        self.number % limits::HISTORY_CHUNKS as u64
    }
}
