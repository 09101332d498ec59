//! An owner's bookkeeping, free of I/O: what to send and when, what to send again, and what has been heard before.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::open_job::{Event, OpenJob};
use crate::model::{
    Failure, JobId, JobSpec, NodeId, OwnerId, Parent, Task, TaskResult, limits,
    messages::{FromOwner, Membership, OwnerHello, Report, ToOwner, take_batch, take_task},
};

/// Reports are acknowledged only while less than this waits to be read, which is what slows the tasks down.
const UNREAD_BYTES: usize = 32 << 20;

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
        self.weight += ranks.iter().map(Task::weight).sum::<usize>();
        self.jobs.insert(id, OpenJob::new(spec.clone(), &ranks));
        self.say(FromOwner::Open { job: id, spec: Ok(spec), ended: Default::default() });
        if !ranks.is_empty() {
            self.say(FromOwner::Submit { job: id, tasks: ranks });
        }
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

    pub fn cancel_unstarted(&mut self, id: JobId, indexes: impl IntoIterator<Item = u64>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (sent, others): (Vec<_>, Vec<_>) = indexes.into_iter().partition(|index| job.unfinished.contains(*index));
        job.cancelled_unless_started.extend(&sent);
        if !sent.is_empty() {
            self.say(FromOwner::CancelUnstarted { job: id, indexes: sent });
        }
        for index in others {
            self.cancel_unsent(id, Some(index));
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
        self.jobs.iter().for_each(|(id, job)| job.resume(*id, &mut self.outgoing));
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
        self.weight -= job.take(body);
        self.unread_bytes += job.unread_bytes - before;
        self.stirred.push(id);
    }
}
