//! An owner's record of one job: its tasks on their way out, and its events on their way in.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::BytesMut;

use super::unfinished::Unfinished;
use crate::model::{
    Channel, Endings, FailureKind, JobId, JobSpec, OutputChunk, Task, TaskResult, WaitingReason, limits,
    messages::{FromOwner, ReportBody, batches},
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
    /// The node of this name gets no more of the job, since it fails its tasks where others do not.
    NodeAvoided(String),
}

pub struct OpenJob {
    spec: Arc<JobSpec>,
    pub next_index: u64,
    /// Waiting for credit.
    pub unsent: VecDeque<Task>,
    pub unfinished: Unfinished,
    /// Cancels that may have to be sent again.
    pub cancelled: BTreeSet<u64>,
    pub cancelled_unless_started: BTreeSet<u64>,
    pub is_cancelled: bool,
    ended: Endings,
    /// The starts of large values, by task and run.
    values: BTreeMap<(u64, u64), BytesMut>,
    pub events: VecDeque<Event>,
    pub unread_bytes: usize,
}

impl OpenJob {
    /// A gang comes with its ranks, which count as sent.
    pub fn new(spec: Arc<JobSpec>, ranks: &[Task]) -> Self {
        let mut unfinished = Unfinished::default();
        unfinished.insert(ranks);
        Self {
            spec,
            next_index: ranks.len() as u64,
            unsent: VecDeque::new(),
            unfinished,
            cancelled: BTreeSet::new(),
            cancelled_unless_started: BTreeSet::new(),
            is_cancelled: false,
            ended: Endings::default(),
            values: BTreeMap::new(),
            events: VecDeque::new(),
            unread_bytes: 0,
        }
    }

    /// What a new stream must be told of the job.
    pub fn resume(&self, job: JobId, outgoing: &mut Vec<FromOwner>) {
        outgoing.push(FromOwner::Open { job, spec: Ok(self.spec.clone()), ended: self.ended });
        outgoing.extend(batches(self.unfinished.tasks(), Task::weight).map(|tasks| FromOwner::Submit { job, tasks }));
        if self.is_cancelled || !self.cancelled.is_empty() {
            let indexes = self.cancelled.iter().copied().filter(|_| !self.is_cancelled).collect();
            outgoing.push(FromOwner::Cancel { job, indexes });
        }
        if !self.cancelled_unless_started.is_empty() {
            let indexes = self.cancelled_unless_started.iter().copied().collect();
            outgoing.push(FromOwner::CancelUnstarted { job, indexes });
        }
    }

    /// Returns the weight of the tasks that the report finishes.
    pub fn take(&mut self, body: ReportBody) -> usize {
        match body {
            ReportBody::Results(results) => {
                return Arc::unwrap_or_clone(results).into_iter().filter_map(|result| self.finish(result)).sum();
            }
            ReportBody::Output(chunk) if !self.unfinished.contains(chunk.index) => {}
            ReportBody::Output(chunk) if chunk.channel == Channel::Value => {
                self.values.entry((chunk.index, chunk.run)).or_default().extend_from_slice(&chunk.data);
            }
            ReportBody::Output(chunk) => {
                self.unread_bytes += chunk.data.len() + limits::TASK_OVERHEAD_BYTES;
                self.events.push_back(Event::Output(chunk));
            }
        }
        0
    }

    /// Returns the task's weight, unless it has had a result already.
    fn finish(&mut self, mut result: TaskResult) -> Option<usize> {
        let task = self.unfinished.remove(result.index)?;
        self.cancelled.remove(&result.index);
        self.cancelled_unless_started.remove(&result.index);
        self.ended.count([result.failure_kind()]);
        if let Some(detail) = &result.detail {
            for ((_, run), mut value) in self.values.extract_if((task.index, 0)..=(task.index, u64::MAX), |_, _| true) {
                // Only a task that ran to its end, well or not, has sent all of its value.
                if run == detail.run
                    && detail.failure.as_ref().is_none_or(|failure| failure.kind == FailureKind::Failed)
                {
                    value.extend_from_slice(&result.value);
                    result.value = value.freeze();
                }
            }
        }
        self.unread_bytes += result.weight();
        self.events.push_back(Event::Finished(result));
        Some(task.weight())
    }
}
