//! An owner's record of one handle: its calls on their way out, and their events on their way in.
//!
//! A call is kept until every member that it went to has replied. Whenever a route opens, all unfinished calls are sent
//! again in order. When an incarnation ends, those that it may have started fail, and the others wait for the next.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use bytes::{Bytes, BytesMut};
use rustc_hash::FxHashMap;

use super::{
    direct::{DirectStep, Shortcut},
    followed_calls::{FollowedCalls, Interest},
    reply::{CallEvent, Replies, Reply},
};
use crate::{
    model::{
        ActorId, Arguments, Failure, FailureKind, HandleId, MethodCall, OutputChunk, Payloads, TaskResult,
        WaitingReason,
        actor_messages::{Cutoff, FromHandle, Request, Route, RouteState, reply_index, split_reply_index},
        limits,
        messages::{FromOwner, ReportBody, ValuePiece},
    },
    wire::data::{DirectReply, direct_reply::Outcome},
};

pub struct OpenHandle {
    id: HandleId,
    actor: ActorId,
    route: RouteState,
    unfinished: BTreeMap<u64, Unfinished>,
    next_number: u64,
    /// The calls below this number have been sent on the present route.
    next_to_send: u64,
    /// The incarnation that calls have been sent to on any route, and the number below which they have.
    sent_to: Option<(u64, u64)>,
    /// The weight of all unfinished calls, and of those that have been sent on the present route.
    bytes: usize,
    sent_bytes: usize,
    /// Cancels and credit for calls that have been sent.
    signals: Vec<Request>,
    /// The pieces of large values that have arrived before their results or items, by index.
    values: FxHashMap<u64, BytesMut>,
    events: VecDeque<CallEvent>,
    unread_bytes: usize,
    /// Whether it has been given a waiting reason since its route last opened.
    has_reason: bool,
    followed: FollowedCalls,
    shortcut: Shortcut,
}

struct Unfinished {
    call: MethodCall,
    replies: Replies,
    wants_cancel: bool,
    /// How much of its stream has been read, and how much of that the actor has been told.
    consumed: u64,
    told_consumed: u64,
}

impl OpenHandle {
    pub fn new(id: HandleId, actor: ActorId) -> Self {
        Self {
            id,
            actor,
            route: RouteState::Closed,
            unfinished: BTreeMap::new(),
            next_number: 0,
            next_to_send: 0,
            sent_to: None,
            bytes: 0,
            sent_bytes: 0,
            signals: Vec::new(),
            values: FxHashMap::default(),
            events: VecDeque::new(),
            unread_bytes: 0,
            has_reason: false,
            followed: FollowedCalls::default(),
            shortcut: Shortcut::default(),
        }
    }

    pub fn opening(&self) -> FromOwner {
        let sent_to = self.sent_to.map(|(incarnation, _)| incarnation);
        FromOwner::Handle(self.id, FromHandle::Open { actor: self.actor, sent_to })
    }

    pub fn shortcut(&mut self) -> &mut Shortcut {
        &mut self.shortcut
    }

    pub fn backlog_bytes(&self) -> usize {
        self.bytes - self.sent_bytes
    }

    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn add_event(&mut self, mut event: CallEvent) {
        if let CallEvent::Finished(reply) = &mut event
            && !self.followed.finish(reply)
        {
            return;
        }
        self.unread_bytes += event.weight();
        self.events.push_back(event);
    }

    /// Swaps its events with `events`, which must be empty.
    pub fn take_events(&mut self, events: &mut VecDeque<CallEvent>) {
        std::mem::swap(&mut self.events, events);
        self.unread_bytes = 0;
    }

    /// Returns the call's number, and what to do for it outside the stream.
    pub fn submit(&mut self, call: MethodCall) -> (u64, Option<DirectStep>) {
        let number = self.add(call);
        (number, self.try_shortcut(number))
    }

    fn try_shortcut(&mut self, number: u64) -> Option<DirectStep> {
        let RouteState::Open { incarnation, members, .. } = self.route else { return None };
        // A direct reply needs no credit, so a caller that is behind with reading gets none.
        let is_alone = self.unfinished.len() == 1 && self.events.is_empty();
        let only = self.unfinished.get_mut(&number).filter(|it| is_alone && replies_due(&it.call, members) == Ok(1))?;
        let step = self.shortcut.offer(number, &only.call);
        if self.shortcut.carries_call() {
            only.replies.expect(1);
            self.sent_to = Some((incarnation, number + 1));
        }
        step
    }

    pub fn take_direct_reply(&mut self, DirectReply { number, outcome }: DirectReply) {
        self.shortcut.note_free();
        match outcome {
            Some(Outcome::Value(value)) => {
                self.take_result(TaskResult { index: reply_index(number, 0), value, detail: None })
            }
            Some(Outcome::Refused(_)) => self.shortcut.fall_back(),
            None => {}
        }
    }

    fn add(&mut self, call: MethodCall) -> u64 {
        self.shortcut.fall_back();
        let number = self.next_number;
        self.next_number += 1;
        self.bytes += call.weight();
        let new = Unfinished { call, replies: Replies::default(), wants_cancel: false, consumed: 0, told_consumed: 0 };
        self.unfinished.insert(number, new);
        if let RouteState::Ended(failure) = &self.route {
            self.fail(number, failure.clone());
        }
        number
    }

    /// Adds a call that is not sent until `release`. Each payload will get this many inputs.
    pub fn hold(&mut self, call: MethodCall, input_counts: Vec<usize>, interest: Interest) -> u64 {
        self.followed.hold(self.next_number, input_counts, interest);
        self.add(call)
    }

    /// Divides the inputs of a held call among its payloads.
    pub fn held_arguments(&self, number: u64, inputs: Vec<Bytes>) -> Option<Vec<Arguments>> {
        self.followed.arguments(number, self.unfinished.get(&number)?.call.payloads.as_slice(), inputs)
    }

    pub fn release(&mut self, number: u64, payloads: Vec<Bytes>) {
        let Some(Unfinished { call, .. }) = self.unfinished.get_mut(&number) else { return };
        self.followed.release(number);
        self.bytes -= call.weight();
        call.payloads.as_mut_slice().clone_from_slice(&payloads);
        self.bytes += call.weight();
    }

    /// Notes that the call's future is an input of other work. Returns false if the call has ended.
    pub fn pass_on(&mut self, number: u64) -> bool {
        let is_unfinished = self.unfinished.get(&number).is_some_and(|call| !call.replies.has_failed());
        if is_unfinished {
            self.followed.pass_on(number);
        }
        is_unfinished
    }

    pub fn next_followed(&mut self) -> Option<TaskResult> {
        self.followed.next_ended()
    }

    fn may_have_arrived(&self, number: u64) -> bool {
        self.sent_to.is_some_and(|(_, below)| number < below)
    }

    pub fn cancel(&mut self, number: u64) {
        let may_have_arrived = self.may_have_arrived(number);
        let Some(unfinished) = self.unfinished.get_mut(&number) else { return };
        if !may_have_arrived {
            self.fail(number, Failure::cancelled());
        } else if unfinished.replies.expected() > 1 {
            // Some ranks could drop the call while others wait for them in a collective.
            self.add_event(CallEvent::NotCancelled(number));
        } else {
            unfinished.wants_cancel = true;
            self.shortcut.fall_back();
            if number < self.next_to_send {
                self.signals.push(Request::Cancel(number));
            }
        }
    }

    /// Lets a stream go on by this many bytes.
    pub fn consume(&mut self, number: u64, bytes: u64) {
        let Some(stream) = self.unfinished.get_mut(&number) else { return };
        stream.consumed += bytes;
        if stream.consumed - stream.told_consumed >= limits::STREAM_WINDOW_BYTES / 4 && number < self.next_to_send {
            stream.told_consumed = stream.consumed;
            self.signals.push(Request::Consumed { number, bytes: stream.consumed });
        }
    }

    fn remove(&mut self, number: u64) -> Option<Unfinished> {
        let removed = self.unfinished.remove(&number)?;
        self.bytes -= removed.call.weight();
        if number < self.next_to_send {
            self.sent_bytes -= removed.call.weight();
        }
        Some(removed)
    }

    fn fail(&mut self, number: u64, failure: Failure) {
        self.fail_with(number, failure, Bytes::new());
    }

    pub fn fail_with(&mut self, number: u64, failure: Failure, value: Bytes) {
        if self.remove(number).is_some_and(|removed| !removed.replies.has_failed()) {
            self.add_event(CallEvent::Finished(Reply::failed(number, failure, value)));
        }
    }

    pub fn can_send(&self) -> bool {
        let has_calls = self.bytes > self.sent_bytes
            && !self.shortcut.carries_call()
            && self.sent_bytes < limits::HANDLE_CREDIT_BYTES
            && self
                .followed
                .first_held()
                .is_none_or(|held| self.unfinished.range(self.next_to_send..held).next().is_some());
        matches!(self.route, RouteState::Open { .. }) && (has_calls || !self.signals.is_empty())
    }

    /// Sends the next batch of requests, and returns how many bytes that is.
    pub fn send_batch(&mut self, outgoing: &mut Vec<FromOwner>) -> usize {
        let RouteState::Open { id: route, incarnation, members, .. } = self.route else { return 0 };
        let mut requests = std::mem::take(&mut self.signals);
        let mut refused = Vec::new();
        let before = self.sent_bytes;
        let most = (before + limits::BATCH_BYTES).min(limits::HANDLE_CREDIT_BYTES);
        let held = self.followed.first_held().unwrap_or(u64::MAX);
        for (&number, unfinished) in self.unfinished.range_mut(self.next_to_send..held) {
            if self.sent_bytes >= most {
                break;
            }
            self.next_to_send = number + 1;
            self.sent_bytes += unfinished.call.weight();
            match replies_due(&unfinished.call, members) {
                Ok(count) => unfinished.send(number, count, &mut requests),
                Err(problem) => refused.push((number, problem)),
            }
        }
        let bytes = self.sent_bytes - before;
        self.sent_to = Some((incarnation, self.sent_to.map_or(0, |(_, below)| below).max(self.next_to_send)));
        for (number, problem) in refused {
            self.fail(number, FailureKind::Refused.because(problem));
        }
        outgoing.push(FromOwner::Handle(self.id, FromHandle::Requests { route, requests }));
        bytes
    }

    /// Has all calls wait for the next route.
    pub fn close_route(&mut self) {
        if !matches!(self.route, RouteState::Ended(_)) {
            self.route = RouteState::Closed;
        }
        self.next_to_send = 0;
        self.sent_bytes = 0;
        self.signals.clear();
        self.shortcut.set_route(None);
    }

    pub fn set_route(&mut self, Route { state, cutoff }: Route) {
        self.close_route();
        match (self.sent_to, cutoff, &state) {
            (Some((incarnation, _)), Some(Cutoff { incarnation: ended, first_unstarted, cause }), _)
                if incarnation <= ended =>
            {
                self.cut_off(if incarnation == ended { first_unstarted } else { u64::MAX }, &cause);
            }
            (Some(_), _, RouteState::Ended(cause)) => self.cut_off(u64::MAX, cause),
            _ => {}
        }
        if let RouteState::Ended(failure) = &state {
            while let Some(&number) = self.unfinished.keys().next() {
                self.fail(number, failure.clone());
            }
        }
        if let RouteState::Open { direct, .. } = &state {
            self.shortcut.set_route(direct.clone());
            if std::mem::take(&mut self.has_reason) {
                self.add_event(CallEvent::Ready);
            }
        }
        self.route = state;
    }

    pub fn take_reason(&mut self, reason: WaitingReason) {
        self.has_reason = true;
        self.add_event(CallEvent::Waiting(reason));
    }

    /// Fails the calls that an incarnation which has ended may have started.
    fn cut_off(&mut self, first_unstarted: u64, cause: &Failure) {
        let Some((_, first_unsent)) = self.sent_to.take() else { return };
        let kind = match cause.kind {
            FailureKind::NodeLost | FailureKind::OutOfMemory | FailureKind::Preempted => cause.kind,
            _ => FailureKind::Crashed,
        };
        let message = format!("the call may have run, and its actor stopped before it replied: {cause}");
        let failure = Failure { kind, message, exit_code: cause.exit_code };
        let sent: Vec<_> =
            self.unfinished.range(..first_unsent).map(|(number, it)| (*number, it.wants_cancel)).collect();
        for (number, wants_cancel) in sent {
            if number < first_unstarted {
                self.fail(number, failure.clone());
            } else if wants_cancel {
                self.fail(number, Failure::cancelled());
            }
        }
        self.values.clear();
    }

    pub fn take(&mut self, body: ReportBody) {
        match body {
            ReportBody::Results(results) => {
                Arc::unwrap_or_clone(results).into_iter().for_each(|it| self.take_result(it))
            }
            ReportBody::Items(items) => {
                for TaskResult { index, value, .. } in Arc::unwrap_or_clone(items) {
                    let value = self.whole_value(index, value);
                    self.add_if_unfinished(index, |call, _| CallEvent::Item { call, value });
                }
            }
            ReportBody::Value(ValuePiece { index, data, remaining, .. }) => {
                let value = self.values.entry(index).or_default();
                value.reserve(data.len() + remaining);
                value.extend_from_slice(&data);
            }
            ReportBody::Output(OutputChunk { index, channel, data, .. }) => {
                self.add_if_unfinished(index, |call, rank| CallEvent::Output { call, rank, channel, data });
            }
            ReportBody::NotCancelled(index) => {
                if let Some(unfinished) = self.unfinished.get_mut(&split_reply_index(index).0) {
                    unfinished.wants_cancel &= unfinished.call.is_stream;
                }
                self.add_if_unfinished(index, |call, _| CallEvent::NotCancelled(call));
            }
        }
    }

    fn add_if_unfinished(&mut self, index: u64, event: impl FnOnce(u64, u32) -> CallEvent) {
        let (number, rank) = split_reply_index(index);
        if self.unfinished.get(&number).is_some_and(|unfinished| !unfinished.replies.has_failed()) {
            self.add_event(event(number, rank));
        }
    }

    fn whole_value(&mut self, index: u64, value: Bytes) -> Bytes {
        self.values.remove(&index).map_or(value, BytesMut::freeze)
    }

    fn take_result(&mut self, result: TaskResult) {
        let (number, rank) = split_reply_index(result.index);
        let value = self.whole_value(result.index, result.value);
        let Some(Unfinished { replies, .. }) = self.unfinished.get_mut(&number) else { return };
        let reply = replies.add(number, rank, value, result.detail.as_deref());
        if replies.is_complete() {
            self.remove(number);
        }
        if let Some(reply) = reply {
            self.add_event(CallEvent::Finished(reply));
        }
    }

    #[cfg(test)]
    pub fn check(&self) {
        let weight = |below| self.unfinished.range(..below).map(|(_, it)| it.call.weight()).sum::<usize>();
        assert_eq!((self.bytes, self.sent_bytes), (weight(u64::MAX), weight(self.next_to_send)));
    }
}

impl Unfinished {
    fn send(&mut self, number: u64, replies_due: u32, requests: &mut Vec<Request>) {
        self.replies.expect(replies_due);
        requests.push(Request::Call(number, self.call.clone()));
        if self.wants_cancel {
            requests.push(Request::Cancel(number));
        }
        if self.consumed > 0 {
            self.told_consumed = self.consumed;
            requests.push(Request::Consumed { number, bytes: self.consumed });
        }
    }
}

/// How many members the call goes to, or why it does not suit an actor with this many.
fn replies_due(call: &MethodCall, members: u32) -> Result<u32, String> {
    match &call.payloads {
        Payloads::Rank(rank, _) if *rank >= members => {
            Err(format!("there is no rank {rank}: the last is {}", members - 1))
        }
        Payloads::Rank(..) => Ok(1),
        Payloads::Each(all) if all.len() != members as usize => {
            Err(format!("the actor has {members} ranks, and the call has arguments for {}", all.len()))
        }
        _ if call.is_stream && members > 1 => Err("a stream comes from one rank, and not from a whole gang".into()),
        Payloads::All(_) | Payloads::Each(_) => Ok(members),
    }
}
