//! The calls to one object or one rank: each handle's in order, and none twice.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use itertools::Itertools;
use smol_str::SmolStr;

use super::replies::{Replies, ReplyTo};
use crate::{
    model::{
        Failure, HandleId, OwnerId, Time,
        actor_messages::{CALL_NUMBERS, Request, reply_index},
        messages::batches,
    },
    wire::api::to_worker,
};

/// A process that queues calls is sent at most this many ahead, and fewer while other handles wait for their turn.
const QUEUED_CALLS: usize = 4096;
const CALLS_PER_TURN: usize = 32;

#[derive(Default)]
pub struct Calls {
    handles: BTreeMap<HandleId, Handle>,
    /// The handles with waiting calls, in the order of their turns.
    turns: VecDeque<HandleId>,
    /// The calls that the process has been sent and has not finished, by the ids that it knows them by.
    handed: BTreeMap<u64, Handed>,
    last_id: u64,
    /// The age, in seconds, that callers were last told of the oldest call.
    noticed_age: u64,
}

struct Handle {
    owner: OwnerId,
    /// A call with a lower number is a repeat.
    next_number: u64,
    /// No call from this number on has finished. Those in `handed` may have started.
    first_unfinished: u64,
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    number: u64,
    method: SmolStr,
    payload: Bytes,
    is_stream: bool,
}

struct Handed {
    handle: HandleId,
    owner: OwnerId,
    number: u64,
    method: SmolStr,
    since: Time,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.handed.is_empty() && self.turns.is_empty()
    }

    pub fn handles(&self) -> impl Iterator<Item = (HandleId, OwnerId)> {
        self.handles.iter().map(|(id, handle)| (*id, handle.owner))
    }

    /// The handle's owner, if the handle is open here and has not sent this call before.
    pub fn owner_of_new_call(&self, handle: HandleId, number: u64) -> Option<OwnerId> {
        self.handles.get(&handle).filter(|it| (it.next_number..CALL_NUMBERS).contains(&number)).map(|it| it.owner)
    }

    pub fn owners_of_handed(&self) -> impl Iterator<Item = OwnerId> {
        self.handed.values().map(|call| call.owner)
    }

    /// Lists the methods of the calls that the process has been sent, with the time from which each may have run.
    pub fn handed(&self) -> impl Iterator<Item = (String, Time)> {
        self.handed.values().map(|call| (call.method.to_string(), call.since))
    }

    pub fn is_handed(&self, id: u64) -> bool {
        self.handed.contains_key(&id)
    }

    pub fn reply_to(&self, id: u64, rank: u32) -> Option<ReplyTo> {
        self.handed.get(&id).map(|call| call.reply_to(rank))
    }

    pub fn oldest(&self, rank: u32) -> Option<ReplyTo> {
        self.handed.values().next().map(|call| call.reply_to(rank))
    }

    fn id_of(&self, handle: HandleId, number: u64) -> Option<u64> {
        self.handed.iter().find(|(_, call)| (call.handle, call.number) == (handle, number)).map(|(id, _)| *id)
    }

    pub fn take_requests(
        &mut self,
        id: HandleId,
        owner: OwnerId,
        requests: &[Request],
        replies: &mut Replies,
        unsent: &mut Vec<to_worker::Message>,
    ) {
        let new = || Handle { owner, next_number: 0, first_unfinished: 0, waiting: VecDeque::new() };
        let had_turn = !self.handles.entry(id).or_insert_with(new).waiting.is_empty();
        for request in requests {
            let handle = self.handles.get_mut(&id).expect("it has just been added");
            match *request {
                Request::Call(number, ref call) => {
                    if let Some(payload) = call.payload_for(replies.rank).filter(|_| number >= handle.next_number) {
                        handle.next_number = number + 1;
                        let (method, payload) = (call.method.as_str().into(), payload.clone());
                        handle.waiting.push_back(Waiting { number, method, payload, is_stream: call.is_stream });
                    }
                }
                Request::Cancel(number) => match handle.waiting.binary_search_by_key(&number, |call| call.number) {
                    Ok(position) => {
                        handle.waiting.remove(position);
                        let call = ReplyTo { owner, job: id, index: reply_index(number, replies.rank), run: 0 };
                        replies.result(call, Bytes::new(), Some(Failure::cancelled()));
                    }
                    Err(_) => unsent.extend(self.id_of(id, number).map(to_worker::Message::Cancel)),
                },
                Request::Consumed { number, bytes } => {
                    let consumed = self.id_of(id, number).map(|id| to_worker::Consumed { id, bytes });
                    unsent.extend(consumed.map(to_worker::Message::Consumed));
                }
            }
        }
        match (had_turn, self.handles[&id].waiting.is_empty()) {
            (false, false) => self.turns.push_back(id),
            (true, true) => self.turns.retain(|other| *other != id),
            _ => {}
        }
    }

    pub fn close_handle(&mut self, id: HandleId, unsent: &mut Vec<to_worker::Message>) {
        if self.handles.remove(&id).is_some_and(|handle| !handle.waiting.is_empty()) {
            self.turns.retain(|other| *other != id);
        }
        let handed = self.handed.iter().filter(|(_, call)| call.handle == id);
        unsent.extend(handed.map(|(id, _)| to_worker::Message::Cancel(*id)));
    }

    /// Sends the process what it has room for. `at_once` is how many calls it runs at once, unless it queues them.
    pub fn hand_over(
        &mut self,
        at_once: Option<usize>,
        replies: &mut Replies,
        unsent: &mut Vec<to_worker::Message>,
        now: Time,
    ) {
        let mut calls = Vec::new();
        let mut passed = 0;
        while passed < self.turns.len() {
            let id = self.turns[0];
            let room = self.room_for(id, at_once);
            if room == 0 {
                break;
            }
            self.turns.pop_front();
            let handle = self.handles.get_mut(&id).expect("a closed handle has no turn");
            let count = if replies.has_room(handle.owner) { room.min(handle.waiting.len()) } else { 0 };
            passed = if count == 0 { passed + 1 } else { 0 };
            for Waiting { number, method, payload, is_stream: stream } in handle.waiting.drain(..count) {
                self.last_id += 1;
                calls.push(to_worker::Call { id: self.last_id, method: method.to_string(), payload, stream });
                self.handed
                    .insert(self.last_id, Handed { handle: id, owner: handle.owner, number, method, since: now });
            }
            if !handle.waiting.is_empty() {
                self.turns.push_back(id);
            }
        }
        send_calls(calls, unsent);
    }

    fn room_for(&self, id: HandleId, at_once: Option<usize>) -> usize {
        let is_alone = self.turns.len() == 1;
        match (at_once, self.handed.values().next()) {
            (Some(most), _) => most.saturating_sub(self.handed.len()).min(if is_alone { most } else { CALLS_PER_TURN }),
            // A process that queues calls has only one handle's at a time, so whatever it prints is that handle's.
            (None, oldest) if is_alone && oldest.is_none_or(|call| call.handle == id) => {
                QUEUED_CALLS - self.handed.len()
            }
            (None, None) => CALLS_PER_TURN,
            (None, Some(_)) => 0,
        }
    }

    /// Returns where the call's result goes, unless its handle has been closed.
    pub fn finish(&mut self, id: u64, is_queued: bool, rank: u32, now: Time) -> Option<ReplyTo> {
        let was_oldest = self.handed.keys().next() == Some(&id);
        let call = self.handed.remove(&id)?;
        if let Some(mut next) = self.handed.first_entry().filter(|_| is_queued && was_oldest) {
            next.get_mut().since = now;
        }
        // A queued call that is cancelled behind the running one says nothing about those between them.
        let has_run = was_oldest || !is_queued;
        let handle = self.handles.get_mut(&call.handle)?;
        if has_run {
            handle.first_unfinished = handle.first_unfinished.max(call.number + 1);
        }
        Some(call.reply_to(rank))
    }

    /// Once a second, returns a reason for each handle that waits behind a long call.
    pub fn take_busy_notices(&mut self, now: Time) -> Vec<(HandleId, String)> {
        let Some(oldest) = self.handed.values().next() else { return Vec::new() };
        let age = now.saturating_sub(oldest.since).as_secs();
        if std::mem::replace(&mut self.noticed_age, age) == age || age == 0 {
            return Vec::new();
        }
        let age = humantime::format_duration(Duration::from_secs(age));
        let reason = format!("the actor is busy with a call of {}, which has run for {age}", oldest.method);
        let behind = self.handed.values().skip(1).map(|call| call.handle).chain(self.turns.iter().copied());
        behind.unique().map(|handle| (handle, reason.clone())).collect()
    }

    /// Drops all calls, since the process is gone. Returns for each handle the number from which its calls certainly
    /// never started.
    pub fn end(&mut self, is_queued: bool) -> BTreeMap<HandleId, u64> {
        let mut numbers: BTreeMap<_, _> = self.handles.iter().map(|(id, it)| (*id, it.first_unfinished)).collect();
        // A process that queues calls sends each result before it starts the next call.
        for call in std::mem::take(&mut self.handed).values().take(if is_queued { 1 } else { usize::MAX }) {
            numbers.entry(call.handle).and_modify(|number| *number = (call.number + 1).max(*number));
        }
        self.turns.clear();
        self.handles.values_mut().for_each(|handle| handle.waiting.clear());
        numbers.retain(|_, number| *number > 0);
        numbers
    }
}

impl Handed {
    fn reply_to(&self, rank: u32) -> ReplyTo {
        ReplyTo { owner: self.owner, job: self.handle, index: reply_index(self.number, rank), run: 0 }
    }
}

pub fn send_calls(calls: impl IntoIterator<Item = to_worker::Call>, unsent: &mut Vec<to_worker::Message>) {
    let batches = batches(calls, |call| call.method.len() + call.payload.len() + 1);
    unsent.extend(batches.map(|calls| to_worker::Message::Calls(to_worker::Calls { calls })));
}
