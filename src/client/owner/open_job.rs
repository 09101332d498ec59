//! An owner's record of one job: its tasks on their way out, and its events on their way in.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
    sync::Arc,
};

use bytes::{Bytes, BytesMut};
use rustc_hash::FxHashSet;

use super::{
    credit::{self, Usage},
    graph::TaskRecipe,
    unfinished::Unfinished,
};
use crate::client::OutputAssembler;
use crate::model::{
    Arguments, Failure, FailureKind, JobId, JobSpec, OutcomeCounts, OutputChunk, Program, Selection, Task, TaskResult,
    ValueRef, WaitingReason, limits,
    messages::{FromOwner, ReportBody, ValuePiece, batches, take_batch, take_task},
};

/// What happens to a job.
#[derive(Debug)]
pub enum Event {
    /// A task's final state. Each task has exactly one.
    Finished(TaskResult),
    /// Output of a task that has not finished. Only the run that its result names counts.
    Output(OutputChunk),
    /// None of the job's tasks can start just now.
    Waiting(WaitingReason),
    /// The node of this name gets no more of the job's tasks, since they fail there and not on other nodes.
    NodeAvoided(String),
}

pub struct OpenJob {
    id: JobId,
    spec: Arc<JobSpec>,
    /// Values in the context count in full, so that a flood of them waits in the client too.
    context_bytes: usize,
    /// Whether the job has been sent to the server. It goes with its first tasks, so that its context waits for credit
    /// too.
    is_announced: bool,
    next_index: u64,
    /// Tasks that wait for credit, and their weight.
    unsent: VecDeque<Task>,
    unsent_bytes: usize,
    unfinished: Unfinished,
    unfinished_bytes: usize,
    /// Cancels that may have to be sent again.
    cancelled: BTreeSet<u64>,
    cancelled_unless_started: BTreeSet<u64>,
    is_cancelled: bool,
    ended: OutcomeCounts,
    /// The pieces of large values that have arrived before their tasks' results.
    values: OutputAssembler<BytesMut>,
    events: VecDeque<Event>,
    unread_bytes: usize,
    /// The unfinished tasks that have futures.
    followed: FxHashSet<u64>,
    /// The results of those, and any that are values, with their tasks' payloads. They go to the graph of futures.
    followed_results: VecDeque<(TaskResult, Bytes)>,
}

impl OpenJob {
    pub fn new(id: JobId, spec: Arc<JobSpec>) -> Self {
        Self {
            id,
            context_bytes: Arguments::size_of(&spec.context),
            spec,
            is_announced: false,
            next_index: 0,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            unfinished: Unfinished::default(),
            unfinished_bytes: 0,
            cancelled: BTreeSet::new(),
            cancelled_unless_started: BTreeSet::new(),
            is_cancelled: false,
            ended: OutcomeCounts::default(),
            values: OutputAssembler::default(),
            events: VecDeque::new(),
            unread_bytes: 0,
            followed: FxHashSet::default(),
            followed_results: VecDeque::new(),
        }
    }

    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.unsent_bytes + self.unfinished_bytes == 0
    }

    pub fn takes_inputs(&self) -> bool {
        self.spec.gang.is_none() && !matches!(self.spec.program, Program::Command { .. })
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// Whether sending its next tasks would send a large context too.
    pub fn brings_large_context(&self) -> bool {
        !self.is_announced && credit::is_large(self.context_bytes)
    }

    /// How many bytes wait for credit.
    pub fn backlog_bytes(&self) -> usize {
        self.unsent_bytes + if self.has_unsent() && !self.is_announced { self.context_bytes } else { 0 }
    }

    pub fn usage(&self) -> Usage {
        let context = if self.unfinished_bytes > 0 { self.context_bytes } else { 0 };
        Usage { tasks: self.unfinished_bytes, context }
    }

    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    /// Returns the indexes of the new tasks.
    pub fn submit(&mut self, payloads: impl IntoIterator<Item = Bytes>) -> Range<u64> {
        let first = self.next_index;
        for payload in payloads {
            let index = self.reserve();
            self.push(Task::new(index, payload));
        }
        if self.is_cancelled {
            self.cancel_all_unsent();
        }
        first..self.next_index
    }

    /// Returns an index for a task that has a future. It can be sent under it only before any later task is added.
    pub fn reserve(&mut self) -> u64 {
        self.next_index += 1;
        self.next_index - 1
    }

    pub fn submit_reserved(&mut self, index: u64, payload: Bytes) {
        self.followed.insert(index);
        self.push(Task::new(index, payload));
    }

    fn push(&mut self, task: Task) {
        self.unsent_bytes += task.weight();
        self.unsent.push_back(task);
    }

    /// Sends the task's result to the graph of futures. Returns false if the job does not have the task.
    pub fn follow(&mut self, index: u64) -> bool {
        let has_task =
            self.unfinished.contains(index) || self.unsent.binary_search_by_key(&index, |it| it.index).is_ok();
        if has_task {
            self.followed.insert(index);
        }
        has_task
    }

    pub fn next_followed(&mut self) -> Option<(TaskResult, Bytes)> {
        self.followed_results.pop_front()
    }

    pub fn recipe(&self, payload: Bytes) -> TaskRecipe {
        let context_bytes = self.context_bytes / Arc::strong_count(&self.spec);
        TaskRecipe { job: self.id, spec: self.spec.clone(), payload, takes_inputs: false, reruns: 0, context_bytes }
    }

    /// Sends the next batch of tasks, and returns how many bytes that is.
    pub fn send_batch(&mut self, outgoing: &mut Vec<FromOwner>) -> usize {
        let before = self.backlog_bytes();
        if !std::mem::replace(&mut self.is_announced, true) {
            outgoing.push(self.opening());
        }
        let tasks = match self.spec.gang {
            // A server must never see only some of a gang's ranks.
            Some(_) => self.unsent.drain(..).collect(),
            None => take_batch(&mut self.unsent, usize::MAX, usize::MAX),
        };
        let weight: usize = tasks.iter().map(Task::weight).sum();
        self.unsent_bytes -= weight;
        self.unfinished_bytes += weight;
        self.unfinished.insert(&tasks);
        outgoing.push(FromOwner::Submit { job: self.id, tasks });
        before - self.backlog_bytes()
    }

    fn opening(&self) -> FromOwner {
        FromOwner::Open { job: self.id, spec: Ok(self.spec.clone()), ended: self.ended }
    }

    /// Cancels the job, with any tasks that are submitted later. Returns whether the server must be told.
    pub fn cancel_all(&mut self) -> bool {
        self.is_cancelled = true;
        self.cancel_all_unsent();
        self.is_announced
    }

    /// Returns whether the server has the task, and so must be told.
    pub fn cancel(&mut self, index: u64) -> bool {
        let is_sent = self.unfinished.contains(index);
        if is_sent {
            self.cancelled.insert(index);
        } else {
            self.cancel_unsent(index);
        }
        is_sent
    }

    /// Returns whether the server has the task, and so must be told.
    pub fn cancel_unless_started(&mut self, index: u64) -> bool {
        let is_sent = self.unfinished.contains(index);
        if is_sent {
            self.cancelled_unless_started.insert(index);
        } else {
            self.cancel_unsent(index);
        }
        is_sent
    }

    fn cancel_unsent(&mut self, index: u64) {
        let Some(task) = take_task(&mut self.unsent, index) else { return };
        self.unsent_bytes -= task.weight();
        self.end_as_cancelled([index]);
        if self.spec.gang.is_some() {
            self.cancel_all_unsent();
        }
    }

    fn cancel_all_unsent(&mut self) {
        let indexes = std::mem::take(&mut self.unsent).into_iter().map(|task| task.index);
        self.unsent_bytes = 0;
        self.end_as_cancelled(indexes);
    }

    fn end_as_cancelled(&mut self, indexes: impl IntoIterator<Item = u64>) {
        for result in TaskResult::all_failed(indexes, Failure::cancelled()) {
            match self.followed.remove(&result.index) {
                true => self.followed_results.push_back((result, Bytes::new())),
                false => self.events.push_back(Event::Finished(result)),
            }
        }
    }

    /// Sends the job, its unfinished tasks and its cancels again, on a new stream.
    pub fn resume(&self, outgoing: &mut Vec<FromOwner>) {
        if !self.is_announced {
            return;
        }
        let job = self.id;
        outgoing.push(self.opening());
        outgoing.extend(batches(self.unfinished.tasks(), Task::weight).map(|tasks| FromOwner::Submit { job, tasks }));
        if self.is_cancelled {
            outgoing.push(FromOwner::Cancel { job, tasks: Selection::All });
        } else if !self.cancelled.is_empty() {
            outgoing.push(FromOwner::Cancel { job, tasks: Selection::Only(self.cancelled.iter().copied().collect()) });
        }
        if !self.cancelled_unless_started.is_empty() {
            let indexes = self.cancelled_unless_started.iter().copied().collect();
            outgoing.push(FromOwner::CancelUnstarted { job, indexes });
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn add_result(&mut self, result: TaskResult) {
        self.unread_bytes += result.weight().max(ValueRef::size_of(&result.value));
        self.events.push_back(Event::Finished(result));
    }

    pub fn add_event(&mut self, event: Event) {
        if let Event::Output(chunk) = &event {
            self.unread_bytes += chunk.data.len() + limits::TASK_OVERHEAD_BYTES;
        }
        self.events.push_back(event);
    }

    /// Swaps its events with `events`, which must be empty.
    pub fn take_events(&mut self, events: &mut VecDeque<Event>) {
        std::mem::swap(&mut self.events, events);
        self.unread_bytes = 0;
    }

    pub fn take(&mut self, body: ReportBody) {
        match body {
            ReportBody::Results(results) => {
                for result in Arc::unwrap_or_clone(results) {
                    self.finish(result);
                }
            }
            ReportBody::Value(ValuePiece { index, run, data, remaining }) if self.unfinished.contains(index) => {
                let value = self.values.piece_mut(index, run);
                value.reserve(data.len() + remaining);
                value.extend_from_slice(&data);
            }
            ReportBody::Output(chunk) if self.unfinished.contains(chunk.index) => {
                self.add_event(Event::Output(chunk));
            }
            ReportBody::Value(_) | ReportBody::Output(_) | ReportBody::Items(_) | ReportBody::NotCancelled(_) => {}
        }
    }

    /// Only a task's first result counts.
    fn finish(&mut self, mut result: TaskResult) {
        let Some(task) = self.unfinished.remove(result.index) else { return };
        self.unfinished_bytes -= task.weight();
        self.cancelled.remove(&result.index);
        self.cancelled_unless_started.remove(&result.index);
        self.ended.count([result.failure_kind()]);
        if !self.values.is_empty()
            && let Some(mut value) = self.values.finish(&result).counted.pop()
            // Only a task that ran to its end, well or not, has sent all of its value.
            && result.failure_kind().is_none_or(|kind| kind == FailureKind::Failed)
        {
            value.extend_from_slice(&result.value);
            result.value = value.freeze();
        }
        match (!self.followed.is_empty() && self.followed.remove(&result.index)) || result.stored().is_some() {
            true => self.followed_results.push_back((result, task.payload)),
            false => self.add_result(result),
        }
    }

    #[cfg(test)]
    pub fn check(&self) {
        assert_eq!(self.unsent_bytes, self.unsent.iter().map(Task::weight).sum::<usize>());
        assert_eq!(self.unfinished_bytes, self.unfinished.tasks().map(|task| task.weight()).sum::<usize>());
        let mut kept = self.cancelled.iter().chain(&self.cancelled_unless_started).chain(self.values.indexes());
        assert!(kept.all(|index| self.unfinished.contains(*index)), "something is kept for a finished task");
    }
}
