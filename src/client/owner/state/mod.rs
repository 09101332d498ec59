//! An owner's state, with no I/O: what to send and when, what to send again, and which reports it has had before.

mod futures;
mod stand_ins;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use rustc_hash::FxHashMap;

pub use self::futures::Put;
use self::stand_ins::StandIns;
use super::{
    credit::Credit,
    graph::{Graph, Slot, TaskRecipe},
    handles::Handles,
    needs::Needs,
    open_handle::OpenHandle,
    open_job::{Event, OpenJob},
};
use crate::model::{
    ActorId, HandleId, JobId, JobSpec, NodeId, OwnerId, Parent, Selection, TaskResult,
    actor_messages::FromHandle,
    limits,
    messages::{ClusterEpoch, FromOwner, OwnerHello, Report, ToOwner},
    value_messages::ToValueStore,
};

pub struct OwnerState {
    id: OwnerId,
    parent: Option<Parent>,
    epoch: Option<ClusterEpoch>,
    /// This is set while the owner has a stream on which it has been welcomed.
    heartbeat: Option<Duration>,
    /// Why the server has forgotten this owner, once it has.
    dismissal: Option<String>,
    is_leaving: bool,
    jobs: BTreeMap<JobId, OpenJob>,
    /// Jobs with unsent tasks. They send one batch each in turn, while there is credit.
    backlog: VecDeque<JobId>,
    /// Jobs that wait for credit for their large contexts, before they join the backlog.
    large_jobs: VecDeque<JobId>,
    backlog_bytes: usize,
    pub handles: Handles,
    outgoing: Vec<FromOwner>,
    credit: Credit,
    /// The sequence number of each node's latest report.
    seen: FxHashMap<NodeId, u64>,
    /// How many reports have been received on the present stream, and how many of them have been acknowledged.
    received: u64,
    acknowledged: u64,
    owes_acknowledgement: bool,
    unread_bytes: usize,
    jobs_with_events: Vec<JobId>,
    pub needs: Arc<Needs>,
    graph: Graph,
    stand_ins: StandIns,
    /// The results that the graph has yet to see.
    ended: VecDeque<(Slot, TaskResult, Option<TaskRecipe>)>,
    /// This is `None` for an owner without a value store.
    pub put: Option<Put>,
}

impl OwnerState {
    pub fn new(id: OwnerId, parent: Option<Parent>) -> Self {
        Self {
            id,
            parent,
            epoch: None,
            heartbeat: None,
            dismissal: None,
            is_leaving: false,
            jobs: BTreeMap::new(),
            backlog: VecDeque::new(),
            large_jobs: VecDeque::new(),
            backlog_bytes: 0,
            handles: Handles::default(),
            outgoing: Vec::new(),
            credit: Credit::default(),
            seen: FxHashMap::default(),
            received: 0,
            acknowledged: 0,
            owes_acknowledgement: false,
            unread_bytes: 0,
            jobs_with_events: Vec::new(),
            needs: Arc::default(),
            graph: Graph::default(),
            stand_ins: StandIns::default(),
            ended: VecDeque::new(),
            put: None,
        }
    }

    pub fn heartbeat(&self) -> Option<Duration> {
        self.heartbeat
    }

    pub fn dismissal(&self) -> Option<&str> {
        self.dismissal.as_deref()
    }

    /// Lists the jobs and the handles that have got new events since the last call.
    pub fn take_jobs_with_events(&mut self) -> impl Iterator<Item = JobId> {
        self.jobs_with_events.drain(..).chain(self.handles.take_with_events())
    }

    pub fn was_ever_welcomed(&self) -> bool {
        self.epoch.is_some()
    }

    pub fn connect(&mut self) {
        self.disconnect();
        self.outgoing.push(FromOwner::Hello(OwnerHello { owner: self.id, epoch: self.epoch, parent: self.parent }));
    }

    pub fn disconnect(&mut self) {
        self.heartbeat = None;
        self.received = 0;
        self.acknowledged = 0;
        self.owes_acknowledgement = false;
        self.outgoing.clear();
        self.handles.close_routes();
    }

    /// Drops the message if there is no stream. After the next Welcome, `resume` sends all that still matters.
    fn send(&mut self, message: FromOwner) {
        if self.heartbeat.is_some() {
            self.outgoing.push(message);
        }
    }

    /// Changes a job, and keeps the sums over all jobs in step with it.
    fn change<T>(&mut self, id: JobId, change: impl FnOnce(&mut OpenJob, &mut Vec<FromOwner>) -> T) -> Option<T> {
        let job = self.jobs.get_mut(&id)?;
        self.credit.release(job.usage());
        self.backlog_bytes -= job.backlog_bytes();
        self.unread_bytes -= job.unread_bytes();
        let had_events = job.has_events();
        let outcome = change(job, &mut self.outgoing);
        self.credit.charge(job.usage());
        self.backlog_bytes += job.backlog_bytes();
        self.unread_bytes += job.unread_bytes();
        if job.has_events() && !had_events {
            self.jobs_with_events.push(id);
        }
        while let Some((result, payload)) = job.next_followed() {
            self.ended.push_back(((id, result.index), result, Some(job.recipe(payload))));
        }
        Some(outcome)
    }

    /// Opens a job. For a gang, this also submits a task for each rank.
    pub fn open(&mut self, id: JobId, spec: Arc<JobSpec>) {
        let ranks = spec.gang.map_or(0, |gang| gang.size as usize);
        self.jobs.insert(id, OpenJob::new(id, spec));
        self.submit(id, std::iter::repeat_n(Bytes::new(), ranks));
    }

    /// Returns the indexes of the new tasks.
    pub fn submit(&mut self, id: JobId, payloads: impl IntoIterator<Item = Bytes>) -> Range<u64> {
        self.queue(id, |job| job.submit(payloads)).unwrap_or_default()
    }

    /// Adds tasks to a job, and gives it a turn at sending.
    fn queue<T>(&mut self, id: JobId, add: impl FnOnce(&mut OpenJob) -> T) -> Option<T> {
        let (outcome, needs_turn, is_large) = self.change(id, |job, _| {
            let had_unsent = job.has_unsent();
            (add(job), job.has_unsent() && !had_unsent, job.brings_large_context())
        })?;
        if needs_turn {
            if is_large { &mut self.large_jobs } else { &mut self.backlog }.push_back(id);
        }
        Some(outcome)
    }

    /// Cancels the whole job, with any tasks that are submitted later.
    pub fn cancel_all(&mut self, id: JobId) {
        if self.change(id, |job, _| job.cancel_all()) == Some(true) {
            self.send(FromOwner::Cancel { job: id, tasks: Selection::All });
        }
        self.advance_futures();
        for index in self.graph.indexes_of(id) {
            self.cancel(id, index);
        }
    }

    pub fn cancel(&mut self, id: JobId, index: u64) {
        if let Some((id, index)) = self.graph.cancel((id, index)) {
            self.cancel_sent(id, index);
        }
        self.advance_futures();
    }

    fn cancel_sent(&mut self, id: JobId, index: u64) {
        if self.change(id, |job, _| job.cancel(index)) != Some(true) {
            return;
        }
        // The server looks through the queue once for each message, so cancels in a row share one.
        match self.outgoing.last_mut() {
            Some(FromOwner::Cancel { job, tasks: Selection::Only(indexes) }) if *job == id => indexes.push(index),
            _ => self.send(FromOwner::Cancel { job: id, tasks: Selection::Only(vec![index]) }),
        }
    }

    pub fn cancel_unstarted(&mut self, id: JobId, indexes: impl IntoIterator<Item = u64>) {
        let mut by_job = BTreeMap::<JobId, Vec<u64>>::new();
        for index in indexes {
            if let Some((job, index)) = self.graph.cancel((id, index)) {
                by_job.entry(job).or_default().push(index);
            }
        }
        for (id, mut indexes) in by_job {
            self.change(id, |job, _| indexes.retain(|index| job.cancel_unless_started(*index)));
            if !indexes.is_empty() && self.jobs.contains_key(&id) {
                self.send(FromOwner::CancelUnstarted { job: id, indexes });
            }
        }
        self.advance_futures();
    }

    pub fn close(&mut self, id: JobId) {
        self.abandon_futures(id);
        self.close_job(id);
        if let Some(stand_in) = self.stand_ins.get(id) {
            self.close_stand_in_if_done(stand_in);
        }
        self.advance_futures();
    }

    fn close_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.jobs_with_events.retain(|job| *job != id);
        self.credit.release(job.usage());
        self.backlog_bytes -= job.backlog_bytes();
        self.unread_bytes -= job.unread_bytes();
        if job.is_announced() {
            self.send(FromOwner::Close(id));
        }
    }

    /// Changes a handle, and lets the futures of its calls follow.
    pub fn change_handle<T>(&mut self, id: HandleId, change: impl FnOnce(&mut OpenHandle) -> T) -> Option<T> {
        let outcome = self.handles.change(id, change);
        self.advance_futures();
        outcome
    }

    pub fn open_handle(&mut self, id: HandleId, actor: ActorId) {
        let opening = self.handles.open(id, actor);
        self.send(opening);
    }

    pub fn close_handle(&mut self, id: HandleId) {
        self.abandon_futures(id);
        self.handles.close(id);
        self.send(FromOwner::Handle(id, FromHandle::Close));
        self.advance_futures();
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
        self.send(FromOwner::Goodbye);
    }

    /// Swaps the job's events with `events`, which must be empty.
    pub fn take_events(&mut self, id: JobId, events: &mut VecDeque<Event>) {
        self.change(id, |job, _| job.take_events(events));
    }

    /// Whether at least this many bytes of tasks, calls and contexts are waiting for credit.
    pub fn has_backlog_of(&self, bytes: usize) -> bool {
        self.backlog_bytes + self.handles.backlog_bytes() >= bytes.max(1)
    }

    /// An owner that is behind with reading holds its acknowledgements back, which pauses its tasks on their nodes.
    fn can_acknowledge(&self) -> bool {
        self.received > self.acknowledged && self.unread_bytes + self.handles.unread_bytes() < limits::UNREAD_BYTES
    }

    fn can_start_large_job(&self) -> bool {
        !self.large_jobs.is_empty() && self.credit.allows_large_context()
    }

    fn can_submit(&self) -> bool {
        self.heartbeat.is_some()
            && self.credit.allows_tasks()
            && (!self.backlog.is_empty() || self.can_start_large_job())
    }

    fn can_send_needs(&self) -> bool {
        self.needs.has_outgoing() && self.heartbeat.is_some()
    }

    /// Whether `take_outgoing` has something that should not wait for the next heartbeat.
    pub fn has_urgent(&self) -> bool {
        !self.outgoing.is_empty()
            || self.can_submit()
            || self.handles.can_send()
            || self.can_send_needs()
            || (self.owes_acknowledgement && self.can_acknowledge())
    }

    /// Returns the messages to send next. Each call adds at most about one frame of new tasks.
    pub fn take_outgoing(&mut self) -> Vec<FromOwner> {
        if self.can_acknowledge() {
            self.acknowledged = self.received;
            self.owes_acknowledgement = false;
            self.send(FromOwner::Acknowledge(self.received));
        }
        let mut bytes = 0;
        while self.can_submit() && bytes < limits::FRAME_BYTES {
            let queue = if self.can_start_large_job() { &mut self.large_jobs } else { &mut self.backlog };
            let id = queue.pop_front().expect("one of the queues has a job");
            // Its tasks may have been cancelled while it waited.
            let sent = self.change(id, |job, outgoing| job.has_unsent().then(|| job.send_batch(outgoing)));
            bytes += sent.flatten().unwrap_or(0);
            if self.jobs.get(&id).is_some_and(OpenJob::has_unsent) {
                self.backlog.push_back(id);
            }
        }
        self.handles.send(&mut self.outgoing);
        self.advance_futures();
        // Needs go first. The server frees a value that nobody needs when its report is acknowledged.
        if self.can_send_needs() {
            self.outgoing.splice(..0, self.needs.take_outgoing().into_iter().map(FromOwner::Values));
        }
        std::mem::take(&mut self.outgoing)
    }

    pub fn receive(&mut self, message: ToOwner) {
        match message {
            ToOwner::Welcome(welcome) => {
                self.epoch = Some(welcome.epoch);
                self.heartbeat = Some(welcome.heartbeat);
                self.resume();
            }
            ToOwner::Report(report) => self.take_report(report),
            ToOwner::Credit(credit) => self.credit.set_limit(credit),
            ToOwner::Route(id, route) => _ = self.handles.change(id, |handle| handle.set_route(route)),
            ToOwner::Waiting(id, reason) if self.handles.contains(id) => {
                self.handles.change(id, |handle| handle.take_reason(reason));
            }
            ToOwner::Waiting(id, reason) => self.add_event(id, Event::Waiting(reason)),
            ToOwner::NodeAvoided(id, name) => self.add_event(id, Event::NodeAvoided(name)),
            ToOwner::Values(ToValueStore::Lost(id, why)) => self.graph.lose(id, |value| value.lost(&why)),
            ToOwner::Values(_) => {}
            ToOwner::Dismissed(reason) => self.dismissal = Some(reason),
        }
        self.advance_futures();
    }

    fn add_event(&mut self, id: JobId, event: Event) {
        self.change(id, |job, _| job.add_event(event));
        self.pass_on_events(id);
    }

    /// Sends the open jobs and their unfinished tasks again. This precedes any acknowledgement, or a node could drop a
    /// result whose task the server is still about to get.
    fn resume(&mut self) {
        if self.is_leaving {
            return self.send(FromOwner::Goodbye);
        }
        self.needs.restate();
        self.jobs.values().for_each(|job| job.resume(&mut self.outgoing));
        self.outgoing.extend(self.handles.openings());
        self.outgoing.push(FromOwner::Resumed);
    }

    fn take_report(&mut self, Report { job: id, node, sequence, acknowledge_now, mut body }: Report) {
        self.received += 1;
        self.owes_acknowledgement |= acknowledge_now;
        let is_repeat = node.is_some_and(|node| {
            let seen = self.seen.entry(node).or_default();
            std::mem::replace(seen, sequence.max(*seen)) >= sequence
        });
        if is_repeat {
            return;
        }
        self.need_values(&mut body);
        if self.handles.contains(id) {
            self.handles.change(id, |handle| handle.take(body));
        } else {
            self.change(id, |job, _| job.take(body));
            self.pass_on_events(id);
        }
    }

    #[cfg(test)]
    pub fn has_futures(&self) -> bool {
        !self.graph.is_empty()
    }

    #[cfg(test)]
    pub fn check(&self) {
        self.handles.check();
        let sum = |part: fn(&OpenJob) -> usize| self.jobs.values().map(part).sum::<usize>();
        assert_eq!(self.credit.used(), sum(|job| job.usage().tasks + job.usage().context));
        assert_eq!((self.backlog_bytes, self.unread_bytes), (sum(OpenJob::backlog_bytes), sum(OpenJob::unread_bytes)));
        for (id, job) in &self.jobs {
            job.check();
            assert!(!job.has_unsent() || self.backlog.contains(id) || self.large_jobs.contains(id), "{id} has no turn");
        }
    }
}
