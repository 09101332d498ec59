//! An owner's bookkeeping, free of I/O: what to send and when, what to send again, and what has been heard before.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use rustc_hash::FxHashMap;

use super::unfinished::Unfinished;
use crate::model::{
    Channel, Failure, FailureKind, JobId, JobSpec, NodeId, OutputChunk, OwnerId, Parent, Task, TaskResult,
    WaitingReason, limits,
    messages::{FromOwner, Membership, OwnerHello, Report, ReportBody, ToOwner, batches, take_batch, take_task},
};

/// Reports are acknowledged only while less than this waits to be read, which is what slows the tasks down.
const UNREAD_BYTES: usize = 32 << 20;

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

struct OpenJob {
    spec: Arc<JobSpec>,
    next_index: u64,
    /// Waiting for credit.
    unsent: VecDeque<Task>,
    unfinished: Unfinished,
    /// Cancels that may have to be sent again.
    cancelled: BTreeSet<u64>,
    is_cancelled: bool,
    failures: u64,
    /// The starts of large values, by task and run.
    values: BTreeMap<(u64, u64), BytesMut>,
    events: VecDeque<Event>,
    unread_bytes: usize,
}

pub struct Book {
    id: OwnerId,
    parent: Option<Parent>,
    membership: Option<Membership>,
    /// Set from the present stream's Welcome on.
    pub heartbeat: Option<Duration>,
    /// Why the server has forgotten this owner, once it has.
    pub dismissal: Option<String>,
    is_leaving: bool,
    jobs: BTreeMap<JobId, OpenJob>,
    /// Jobs with unsent tasks, which take turns at the credit.
    backlog: VecDeque<JobId>,
    outgoing: Vec<FromOwner>,
    credit: usize,
    weight: usize,
    /// Each node's latest report.
    seen: FxHashMap<NodeId, u64>,
    /// Counts of the present stream's reports.
    received: u64,
    acknowledged: u64,
    owes_acknowledgement: bool,
    unread_bytes: usize,
    /// Jobs with new events.
    pub stirred: Vec<JobId>,
}

impl Book {
    pub fn new(id: OwnerId, parent: Option<Parent>) -> Self {
        Self {
            id,
            parent,
            membership: None,
            heartbeat: None,
            dismissal: None,
            is_leaving: false,
            jobs: BTreeMap::new(),
            backlog: VecDeque::new(),
            outgoing: Vec::new(),
            credit: 0,
            weight: 0,
            seen: FxHashMap::default(),
            received: 0,
            acknowledged: 0,
            owes_acknowledgement: false,
            unread_bytes: 0,
            stirred: Vec::new(),
        }
    }

    pub fn was_ever_welcomed(&self) -> bool {
        self.membership.is_some()
    }

    pub fn connect(&mut self) {
        self.disconnect();
        self.outgoing.push(FromOwner::Hello(OwnerHello {
            owner: self.id,
            membership: self.membership,
            parent: self.parent,
        }));
    }

    pub fn disconnect(&mut self) {
        (self.heartbeat, self.received, self.acknowledged, self.owes_acknowledgement) = (None, 0, 0, false);
        self.outgoing.clear();
    }

    /// Without a stream nothing is queued, since resuming says all that still matters.
    fn say(&mut self, message: FromOwner) {
        self.outgoing.extend(self.heartbeat.map(|_| message));
    }

    /// A gang's tasks are sent at once, whatever the credit, so that a server never sees only some of them.
    pub fn open(&mut self, id: JobId, spec: Arc<JobSpec>) {
        let ranks: Vec<_> =
            (0..spec.gang.map_or(0, |gang| gang.size.into())).map(|rank| Task::new(rank, Bytes::new())).collect();
        let (unsent, mut unfinished, cancelled, values, events): (_, Unfinished, _, _, _) = Default::default();
        unfinished.insert(&ranks);
        self.weight += ranks.iter().map(Task::weight).sum::<usize>();
        self.say(FromOwner::Open { job: id, spec: Ok(spec.clone()), failures: 0 });
        let next_index = ranks.len() as u64;
        if !ranks.is_empty() {
            self.say(FromOwner::Submit { job: id, tasks: ranks });
        }
        let job = OpenJob {
            spec,
            next_index,
            unsent,
            unfinished,
            cancelled,
            is_cancelled: false,
            failures: 0,
            values,
            events,
            unread_bytes: 0,
        };
        self.jobs.insert(id, job);
    }

    /// Returns the indexes of the new tasks.
    pub fn submit(&mut self, id: JobId, payloads: impl IntoIterator<Item = Bytes>) -> std::ops::Range<u64> {
        let Some(job) = self.jobs.get_mut(&id) else { return 0..0 };
        let (first, backlog) = (job.next_index, job.unsent.len());
        job.unsent.extend((first..).zip(payloads).map(|(index, payload)| Task::new(index, payload)));
        job.next_index += (job.unsent.len() - backlog) as u64;
        self.backlog.extend((backlog == 0).then_some(id));
        let indexes = first..job.next_index;
        if job.is_cancelled {
            self.cancel_unsent(id, None);
        }
        indexes
    }

    /// `None` cancels the whole job, with any tasks that are submitted later.
    pub fn cancel(&mut self, id: JobId, index: Option<u64>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match index {
            None => job.is_cancelled = true,
            Some(index) if job.unfinished.contains(index) => _ = job.cancelled.insert(index),
            Some(index) => return self.cancel_unsent(id, Some(index)),
        }
        // The server looks through the queue once for each message, so cancels in a row share one.
        match (self.outgoing.last_mut(), index) {
            (Some(FromOwner::Cancel { job, indexes }), Some(index)) if *job == id && !indexes.is_empty() => {
                indexes.push(index)
            }
            _ => self.say(FromOwner::Cancel { job: id, indexes: index.into_iter().collect() }),
        }
        if index.is_none() {
            self.cancel_unsent(id, None);
        }
    }

    fn cancel_unsent(&mut self, id: JobId, index: Option<u64>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let tasks = match index {
            Some(index) => take_task(&mut job.unsent, index).into_iter().collect(),
            None => std::mem::take(&mut job.unsent),
        };
        let indexes = tasks.into_iter().map(|task| task.index);
        job.events.extend(TaskResult::all_failed(indexes, Failure::cancelled()).map(Event::Finished));
        self.stirred.push(id);
    }

    pub fn close(&mut self, id: JobId) {
        if let Some(job) = self.jobs.remove(&id) {
            self.weight -= job.unfinished.tasks().map(|task| task.weight()).sum::<usize>();
            self.unread_bytes -= job.unread_bytes;
            self.say(FromOwner::Close(id));
        }
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
        self.say(FromOwner::Goodbye);
    }

    /// Swaps the job's events with `events`, which must be empty.
    pub fn take_events(&mut self, id: JobId, events: &mut VecDeque<Event>) {
        if let Some(job) = self.jobs.get_mut(&id) {
            std::mem::swap(&mut job.events, events);
            self.unread_bytes -= std::mem::take(&mut job.unread_bytes);
        }
    }

    /// Whether the tasks that wait for credit weigh this much.
    pub fn has_backlog_of(&self, bytes: usize) -> bool {
        let mut weight = 0;
        self.backlog.iter().filter_map(|id| self.jobs.get(id)).flat_map(|job| &job.unsent).any(|task| {
            weight += task.weight();
            weight >= bytes
        })
    }

    fn can_acknowledge(&self) -> bool {
        self.received > self.acknowledged && self.unread_bytes < UNREAD_BYTES
    }

    fn can_submit(&self) -> bool {
        self.heartbeat.is_some() && !self.backlog.is_empty() && self.weight < self.credit
    }

    /// Whether `pull` has something that should not wait for the next heartbeat.
    pub fn has_urgent(&self) -> bool {
        !self.outgoing.is_empty() || self.can_submit() || (self.owes_acknowledgement && self.can_acknowledge())
    }

    /// What to send next. It takes about a frame of new tasks at a time.
    pub fn pull(&mut self) -> Vec<FromOwner> {
        if self.can_acknowledge() {
            (self.acknowledged, self.owes_acknowledgement) = (self.received, false);
            self.say(FromOwner::Acknowledge(self.received));
        }
        let limit = self.weight + limits::FRAME_BYTES;
        while self.can_submit()
            && self.weight < limit
            && let Some(id) = self.backlog.pop_front()
        {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let tasks = take_batch(&mut job.unsent, usize::MAX, usize::MAX);
            self.weight += tasks.iter().map(Task::weight).sum::<usize>();
            job.unfinished.insert(&tasks);
            self.backlog.extend((!job.unsent.is_empty()).then_some(id));
            self.outgoing.extend((!tasks.is_empty()).then_some(FromOwner::Submit { job: id, tasks }));
        }
        std::mem::take(&mut self.outgoing)
    }

    pub fn hear(&mut self, message: ToOwner) {
        match message {
            ToOwner::Welcome(welcome) => {
                (self.membership, self.heartbeat) = (Some(welcome.membership), Some(welcome.heartbeat));
                self.resume();
            }
            ToOwner::Report(report) => self.take_report(report),
            ToOwner::Credit(credit) => self.credit = credit,
            ToOwner::Waiting(id, reason) => self.tell(id, Event::Waiting(reason)),
            ToOwner::NodeAvoided(id, name) => self.tell(id, Event::NodeAvoided(name)),
            ToOwner::Dismissed(reason) => self.dismissal = Some(reason),
        }
    }

    fn tell(&mut self, id: JobId, event: Event) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.events.push_back(event);
        }
        self.stirred.push(id);
    }

    /// All of this goes before any acknowledgement, so the server never gets a task whose result it has let go of.
    fn resume(&mut self) {
        if self.is_leaving {
            return self.say(FromOwner::Goodbye);
        }
        for (&id, job) in &self.jobs {
            self.outgoing.push(FromOwner::Open { job: id, spec: Ok(job.spec.clone()), failures: job.failures });
            self.outgoing.extend(
                batches(job.unfinished.tasks(), Task::weight).map(|tasks| FromOwner::Submit { job: id, tasks }),
            );
            if job.is_cancelled || !job.cancelled.is_empty() {
                let indexes = job.cancelled.iter().copied().filter(|_| !job.is_cancelled).collect();
                self.outgoing.push(FromOwner::Cancel { job: id, indexes });
            }
        }
        self.outgoing.push(FromOwner::Resumed);
    }

    fn take_report(&mut self, Report { job: id, node, sequence, acknowledge_now, body }: Report) {
        self.received += 1;
        self.owes_acknowledgement |= acknowledge_now;
        let is_repeat = node.is_some_and(|node| {
            let seen = self.seen.entry(node).or_default();
            std::mem::replace(seen, sequence.max(*seen)) >= sequence
        });
        let Some(job) = self.jobs.get_mut(&id).filter(|_| !is_repeat) else { return };
        let before = job.unread_bytes;
        match body {
            ReportBody::Results(results) => {
                for result in Arc::unwrap_or_clone(results) {
                    self.weight -= job.finish(result).unwrap_or(0);
                }
            }
            ReportBody::Output(chunk) if !job.unfinished.contains(chunk.index) => {}
            ReportBody::Output(chunk) if chunk.channel == Channel::Value => {
                job.values.entry((chunk.index, chunk.run)).or_default().extend_from_slice(&chunk.data);
            }
            ReportBody::Output(chunk) => {
                job.unread_bytes += chunk.data.len() + limits::TASK_OVERHEAD_BYTES;
                job.events.push_back(Event::Output(chunk));
            }
        }
        self.unread_bytes += job.unread_bytes - before;
        self.stirred.push(id);
    }
}

impl OpenJob {
    /// Returns the task's weight, unless it has had a result already.
    fn finish(&mut self, mut result: TaskResult) -> Option<usize> {
        let task = self.unfinished.remove(result.index)?;
        self.cancelled.remove(&result.index);
        if let Some(detail) = &result.detail {
            self.failures += u64::from(detail.failure.is_some());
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
