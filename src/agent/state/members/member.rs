//! One member's life on its node, from the start of its process to its exit.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use smol_str::SmolStr;

use super::{
    calls::Calls,
    direct::DirectCalls,
    pool_calls::PoolCalls,
    replies::{Replies, ReplyTo, outcome_of},
};
use crate::{
    agent::state::pipeline::grace_after,
    model::{
        ActorId, ActorSpec, Amount, Channel, Eviction, Failure, FailureKind, HandleId, LeaseId, MethodCall, OwnerId,
        Time,
        actor_messages::{MemberEnd, MemberReport, MemberState, Request},
        after_printing, limits,
        messages::Grant,
        shorten,
    },
    wire::{
        api::{from_worker, to_worker},
        data::DirectCall,
    },
};

/// This much of what a member prints before its first call is kept for that call's caller.
const EARLY_OUTPUT_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub(super) enum Phase {
    Starting,
    Constructing,
    Ready,
    /// It has been sent Close.
    Closing,
    Ended,
}

/// How long a process that must end may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// It runs no call, so it gets time to exit by itself.
    LetExit,
    KillNow,
}

pub struct Member {
    pub grant: Arc<Grant>,
    /// The time between TERM and KILL.
    pub grace: Duration,
    pub(super) actor: ActorId,
    pub(super) index: u32,
    pub(super) attempt: u32,
    pub(super) node_name: SmolStr,
    pub(super) phase: Phase,
    pub(super) calls: Calls,
    pub(super) direct: DirectCalls,
    pub(super) pool: PoolCalls,
    /// Whether its process runs one call at a time, and takes more ahead.
    pub(super) queues_calls: bool,
    pub(super) unsent: Vec<to_worker::Message>,
    pub(super) end: Option<Patience>,
    /// The server has dropped it, so it is removed once it has ended.
    pub(super) is_forgotten: bool,
    spec: Arc<ActorSpec>,
    pid: u32,
    started: Time,
    must_close: bool,
    /// What a pool's call that it is running fails with, if it has been evicted.
    eviction: Option<Failure>,
    ending: MemberEnd,
    /// Standard output and error so far, until it has had a call.
    early_output: Option<[Vec<u8>; 2]>,
    /// Whether it has had a call since the last look, and whether it had by then.
    was_used: bool,
    is_busy: bool,
    last_reported: MemberState,
}

impl Member {
    pub(super) fn new(
        actor: ActorId,
        index: u32,
        attempt: u32,
        node_name: &str,
        spec: Arc<ActorSpec>,
        grant: Arc<Grant>,
        now: Time,
    ) -> Self {
        Self {
            grant,
            grace: limits::STOP_GRACE,
            actor,
            index,
            phase: Phase::Starting,
            calls: Calls::default(),
            direct: DirectCalls::default(),
            pool: PoolCalls::default(),
            queues_calls: false,
            unsent: Vec::new(),
            end: None,
            is_forgotten: false,
            spec,
            attempt,
            node_name: node_name.into(),
            pid: 0,
            started: now,
            must_close: false,
            eviction: None,
            ending: MemberEnd::default(),
            early_output: Some(Default::default()),
            was_used: false,
            is_busy: false,
            last_reported: MemberState::Starting,
        }
    }

    /// Its actor, its index, its attempt and its actor's spec.
    pub fn identity(&self) -> (ActorId, u32, u32, &ActorSpec) {
        (self.actor, self.index, self.attempt, &self.spec)
    }

    pub fn started(&self) -> Time {
        self.started
    }

    /// The method of each call from a handle that the process is running, and since when.
    pub fn running_calls(&self) -> Vec<(String, Time)> {
        match self.phase {
            Phase::Starting | Phase::Constructing => vec![("(constructor)".into(), self.started)],
            _ => self.calls.handed().take(if self.queues_calls { 1 } else { usize::MAX }).collect(),
        }
    }

    /// The lease of the pool's call that the process is running.
    pub fn pool_lease(&self) -> Option<LeaseId> {
        self.pool.running_lease()
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Returns `None` for a thread of the agent, and while it has no process.
    pub fn own_process(&self) -> Option<u32> {
        Some(self.pid).filter(|pid| ![0, std::process::id()].contains(pid) && !self.has_ended())
    }

    pub fn share_of_each_gpu(&self) -> Amount {
        if self.has_ended() { Amount::ZERO } else { self.spec.job.resources.share_of_each_gpu() }
    }

    pub(super) fn report(&self) -> MemberReport {
        let state = match self.phase {
            Phase::Starting => MemberState::Starting,
            Phase::Constructing => MemberState::Constructing,
            Phase::Ready | Phase::Closing if self.is_busy => MemberState::Busy,
            Phase::Ready | Phase::Closing => MemberState::Ready,
            Phase::Ended => MemberState::Ended(self.ending.clone().into()),
        };
        MemberReport { actor: self.actor, lease: self.grant.lease, pid: self.pid, state }
    }

    pub(super) fn take_changed_report(&mut self) -> Option<MemberReport> {
        let report = Some(self.report()).filter(|report| report.state != self.last_reported && !self.is_forgotten)?;
        self.last_reported = report.state.clone();
        Some(report)
    }

    fn has_work(&self) -> bool {
        !self.calls.is_empty() || !self.pool.is_empty()
    }

    pub(super) fn note_idleness(&mut self) {
        self.is_busy &= std::mem::take(&mut self.was_used) || self.has_work();
    }

    /// The call that the process is running, or the oldest of those.
    pub(super) fn oldest_call(&self) -> Option<ReplyTo> {
        self.calls.oldest(self.index).or_else(|| self.pool.running())
    }

    /// The owners of the calls that the process may be running.
    pub(super) fn callers(&self) -> impl Iterator<Item = OwnerId> {
        let running = self.calls.owners_of_handed().take(if self.queues_calls { 1 } else { usize::MAX });
        running.dedup().chain(self.pool.running().map(|call| call.owner))
    }

    pub(super) fn note_start(&mut self, pid: u32, now: Time) {
        self.pid = pid;
        self.started = now;
    }

    pub(super) fn close(&mut self) {
        self.must_close = true;
    }

    /// Has the process end. With no failure, that is on the server's order. Only the first reason counts.
    pub fn kill(&mut self, failure: Option<Failure>) {
        self.grace = self.grace.min(grace_after(failure.as_ref()));
        let is_idle = self.phase == Phase::Ready && self.oldest_call().is_none() && !self.grace.is_zero();
        self.end_with(failure, if is_idle { Patience::LetExit } else { Patience::KillNow });
    }

    /// It gets TERM even if it is idle, since that is its sign to save a checkpoint.
    pub(super) fn evict(&mut self, eviction: &Eviction) {
        if self.end.is_none() {
            self.grace = eviction.grace.0;
            self.eviction = Some(eviction.failure());
            self.end_with(None, Patience::KillNow);
        }
    }

    fn end_with(&mut self, failure: Option<Failure>, patience: Patience) {
        if self.end.is_none() && !self.has_ended() {
            self.end = Some(patience);
            self.ending.failure = failure;
        }
    }

    /// Returns whether the process has been silent for too long since it was started.
    pub(super) fn give_up_if_silent(&mut self, now: Time) -> bool {
        let limit = limits::LONGEST_SET_UP;
        // Until it has a process, it may be waiting for an install, which has a limit of its own.
        let is_overdue = self.phase == Phase::Starting && self.pid != 0 && now >= self.started + limit;
        if is_overdue {
            self.kill(Some(FailureKind::CannotStart.because(format!("its worker sent no Hello within {limit:?}"))));
        }
        is_overdue
    }

    pub(super) fn take_requests(
        &mut self,
        handle: HandleId,
        owner: OwnerId,
        requests: &[Request],
        replies: &mut Replies,
    ) {
        self.direct.fall_back(handle, replies);
        if self.takes_calls() {
            self.calls.take_requests(handle, owner, requests, replies, &mut self.unsent);
        }
    }

    /// Returns whether it has taken the call. Only a handle that is open here can call directly, so a copy that
    /// arrives after the handle's end cannot run again.
    pub(super) fn take_direct_call(&mut self, handle: HandleId, call: DirectCall, replies: &mut Replies) -> bool {
        let DirectCall { number, method, payload } = call;
        let owner = self.calls.owner_of_new_call(handle, number).filter(|_| self.takes_calls() && !self.must_close);
        let Some(owner) = owner else { return false };
        let request = Request::Call(number, MethodCall::new(method, payload));
        self.calls.take_requests(handle, owner, &[request], replies, &mut self.unsent);
        self.direct.begin(handle, number);
        true
    }

    pub(super) fn takes_calls(&self) -> bool {
        self.phase == Phase::Ready && self.end.is_none()
    }

    pub(super) fn close_handle(&mut self, handle: HandleId) {
        self.direct.forget(handle);
        self.calls.close_handle(handle, &mut self.unsent);
    }

    /// Returns what to send to the process now.
    pub(super) fn take_messages(&mut self, replies: &mut Replies, now: Time) -> Vec<to_worker::Message> {
        if self.end.is_some() {
            return Vec::new();
        }
        if self.phase == Phase::Ready {
            let at_once = (!self.queues_calls).then_some(self.spec.concurrency as usize);
            self.calls.hand_over(at_once, replies, &mut self.unsent, now);
        }
        if let Some(call) = self.oldest_call() {
            self.was_used = true;
            self.is_busy = self.spec.idle_timeout.is_some();
            for (channel, data) in Channel::ALL.into_iter().zip(self.early_output.take().unwrap_or_default()) {
                self.print(call, channel, data.into(), replies);
            }
        }
        if self.must_close && self.phase == Phase::Ready && !self.has_work() {
            self.phase = Phase::Closing;
            self.unsent.push(to_worker::Message::Close(to_worker::Close {}));
        }
        std::mem::take(&mut self.unsent)
    }

    pub(super) fn take_message(&mut self, message: from_worker::Message, replies: &mut Replies, now: Time) {
        use from_worker::Message;
        match (&self.phase, message) {
            (Phase::Starting, Message::Hello(hello)) if hello.hosts_actors => {
                self.phase = Phase::Constructing;
                self.unsent.push(to_worker::Message::Construct(to_worker::Construct {
                    arguments: self.spec.job.context.clone(),
                    concurrency: self.spec.concurrency,
                    ..Default::default()
                }));
            }
            (Phase::Starting, Message::Hello(_)) => {
                self.kill(Some(FailureKind::CannotStart.because("its worker runs tasks, and does not host actors")));
            }
            (Phase::Constructing, Message::Constructed(constructed)) => self.finish_constructing(constructed),
            (Phase::Closing, Message::Result(result)) => {
                let failure = result.error.map(|error| failure_of(FailureKind::Crashed, "its close() failed", &error));
                self.end_with(failure, Patience::LetExit);
            }
            (Phase::Ready, Message::Result(result)) if self.calls.is_handed(result.id) => {
                if let Some(call) = self.calls.finish(result.id, self.queues_calls, self.index, now) {
                    let (value, failure) = outcome_of(result);
                    self.direct.finish(call, value, failure, replies);
                }
            }
            (Phase::Ready, Message::Item(item)) => {
                self.calls.reply_to(item.id, self.index).inspect(|call| replies.item(*call, item.value));
            }
            (Phase::Ready | Phase::Closing, Message::NotCancelled(id)) => {
                self.calls.reply_to(id, self.index).inspect(|call| replies.not_cancelled(*call));
            }
            (Phase::Ready | Phase::Closing, Message::Printed(from_worker::Printed { id, is_stderr, data })) => {
                let channel = if is_stderr { Channel::Stderr } else { Channel::Stdout };
                let call = self.calls.reply_to(id, self.index).or_else(|| self.pool.running());
                call.inspect(|call| self.print(*call, channel, data, replies));
            }
            (_, Message::Preparing(_)) => {}
            _ => self.kill(Some(FailureKind::Crashed.because("its worker sent a message that was not due"))),
        }
    }

    fn finish_constructing(
        &mut self,
        from_worker::Constructed { error, value, queues_calls }: from_worker::Constructed,
    ) {
        let Some(error) = error else {
            self.phase = Phase::Ready;
            self.queues_calls = queues_calls;
            return;
        };
        if value.len() <= limits::ACTOR_FIELD_BYTES {
            self.ending.constructor_value = value;
        }
        self.end_with(Some(failure_of(FailureKind::Failed, "its constructor failed", &error)), Patience::LetExit);
    }

    fn print(&mut self, call: ReplyTo, channel: Channel, data: Bytes, replies: &mut Replies) {
        if !data.is_empty() {
            self.pool.has_printed = self.pool.is_running();
            self.direct.fall_back(call.job, replies);
            replies.output(call, channel, data);
        }
    }

    /// Returns false if the output belongs to no call.
    pub(super) fn take_output(&mut self, channel: Channel, data: Bytes, replies: &mut Replies) -> bool {
        if let Some(call) = self.oldest_call() {
            self.print(call, channel, data, replies);
            return true;
        }
        if let Some(early) = &mut self.early_output {
            let kept = &mut early[channel as usize];
            kept.extend_from_slice(&data);
            kept.drain(..kept.len().saturating_sub(EARLY_OUTPUT_BYTES));
        }
        false
    }

    /// Returns what a call that was running fails with.
    pub(super) fn note_exit(&mut self, exit: Failure) -> Failure {
        if self.end.is_none() {
            let stderr = self.early_output.as_ref().map(|[_, stderr]| after_printing(stderr)).unwrap_or_default();
            // A SIGKILL is likelier to mean that memory ran out than that the program cannot start.
            let cannot_start = self.phase == Phase::Starting && exit.exit_code != Some(128 + 9);
            let (kind, what) = match cannot_start {
                true => (FailureKind::CannotStart, "its process cannot start"),
                false => (FailureKind::Crashed, "its process died"),
            };
            self.ending.failure = Some(Failure { kind, message: format!("{what}: {exit}{stderr}"), ..exit });
        }
        self.phase = Phase::Ended;
        self.ending.first_unstarted = self.calls.end(self.queues_calls);
        self.ending
            .failure
            .clone()
            .or(self.eviction.take())
            .unwrap_or_else(|| FailureKind::Crashed.because("its actor was killed"))
    }
}

fn failure_of(kind: FailureKind, what: &str, error: &str) -> Failure {
    kind.because(format!("{what}: {}", shorten(error, limits::MESSAGE_BYTES)))
}
