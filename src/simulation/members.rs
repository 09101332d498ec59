//! The processes of actors' members. Each speaks the worker protocol with its node's real state.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::{World, actors::Request, ms};
use crate::{
    agent::state::{Assignment, NodeState},
    model::{ActorId, FailureKind, HandleId, LeaseId, Time, limits},
    wire::{
        api::{from_worker, to_worker},
        data::DirectReply,
        worker_frames::READ_BYTES,
    },
};

pub struct Process {
    pub actor: ActorId,
    pub lease: LeaseId,
    rank: u32,
    /// Whether its node has asked for its orders to be fetched. Nothing else makes it look.
    pub is_woken: bool,
    pub is_dead: bool,
    pub ignores_term: bool,
    queues_calls: bool,
    may_read: bool,
    unread: VecDeque<to_worker::Message>,
    said: VecDeque<from_worker::Message>,
    queued: VecDeque<to_worker::Call>,
    running: Vec<Running>,
    /// The number of each handle's latest call.
    latest: BTreeMap<HandleId, u64>,
}

struct Running {
    call: to_worker::Call,
    ends: Time,
    items_sent: u64,
    consumed: u64,
}

fn result(id: u64, value: Bytes, cancelled: bool) -> from_worker::Message {
    from_worker::Message::Result(from_worker::Result { id, value, cancelled, error: None })
}

impl Process {
    pub fn start(member: &Assignment, state: &mut NodeState, now: Time) -> Self {
        let lease = member.context.grant.lease;
        state.member_started(lease, 1, now);
        Self {
            actor: ActorId(member.context.job.job.0),
            lease,
            rank: member.task.index as u32,
            is_woken: true,
            is_dead: false,
            ignores_term: false,
            queues_calls: false,
            may_read: true,
            unread: VecDeque::new(),
            said: [from_worker::Message::Hello(from_worker::Hello { answers_recalls: true, hosts_actors: true })]
                .into(),
            queued: VecDeque::new(),
            running: Vec::new(),
            latest: BTreeMap::new(),
        }
    }

    fn obey(&mut self, order: to_worker::Message) {
        use from_worker::Message as Answer;
        use to_worker::Message as Order;
        match order {
            Order::Construct(construct) => {
                self.queues_calls = construct.concurrency == 1;
                let error = (construct.arguments == "fail").then(|| "no".into());
                self.said.push_back(Answer::Constructed(from_worker::Constructed {
                    error,
                    queues_calls: self.queues_calls,
                    ..Default::default()
                }));
            }
            Order::Calls(calls) => self.queued.extend(calls.calls),
            Order::Cancel(id) => match self.queued.iter().position(|call| call.id == id) {
                Some(position) => {
                    self.queued.remove(position);
                    self.said.push_back(result(id, Bytes::new(), true));
                }
                None if self.running.extract_if(.., |it| it.call.id == id && it.call.stream).count() > 0 => {
                    self.said.push_back(result(id, Bytes::new(), true));
                }
                None => self.said.push_back(Answer::NotCancelled(id)),
            },
            Order::Consumed(to_worker::Consumed { id, bytes }) => {
                self.running.iter_mut().filter(|it| it.call.id == id).for_each(|it| it.consumed = bytes);
            }
            Order::Recall(_) => {
                self.queued.truncate(usize::from(self.running.is_empty()));
                self.said.push_back(Answer::Recalled(from_worker::Recalled {}));
            }
            Order::Close(_) => {
                assert!(self.queued.is_empty() && self.running.is_empty(), "a member is closed with calls unfinished");
                self.said.push_back(result(0, Bytes::new(), false));
            }
            order => panic!("an actor got {order:?}"),
        }
    }

    /// Returns the calls of handles that it has started.
    fn work(&mut self, now: Time) -> Vec<Request> {
        let mut started = Vec::new();
        while let Some(order) = self.unread.pop_front() {
            self.obey(order);
        }
        // A full socket stops it.
        while self.said.len() < 50 {
            self.run_calls(now);
            let Some(call) = self.queued.pop_front_if(|_| self.running.is_empty() || !self.queues_calls) else { break };
            let request = Request::from_payload(&call.payload);
            if let Some(request) = request {
                let latest = self.latest.insert(request.handle, request.number);
                assert!(latest < Some(request.number), "a call started twice or out of order");
                started.push(request);
            }
            let millis = request.map_or_else(|| call.payload[0].into(), |request| request.millis);
            self.running.push(Running { call, ends: now + ms(millis), items_sent: 0, consumed: 0 });
        }
        started
    }

    fn run_calls(&mut self, now: Time) {
        self.running.retain_mut(|Running { call, ends, items_sent, consumed }| {
            let Request { items, padding, .. } = Request::from_payload(&call.payload).unwrap_or_default();
            let weight = 8 + padding + limits::ITEM_OVERHEAD_BYTES;
            while *items_sent < items && *items_sent * weight - *consumed < limits::STREAM_WINDOW_BYTES {
                let value = [&items_sent.to_le_bytes()[..], &vec![0; padding as usize]].concat().into();
                self.said.push_back(from_worker::Message::Item(from_worker::Item { id: call.id, value }));
                *items_sent += 1;
            }
            let is_done = *items_sent == items && now >= *ends;
            if is_done {
                self.said.push_back(result(
                    call.id,
                    [&call.payload[..], &vec![0; padding as usize]].concat().into(),
                    false,
                ));
            }
            !is_done
        });
    }

    /// Returns whether the process is still there.
    fn talk(&mut self, state: &mut NodeState, direct_replies: &mut Vec<(HandleId, DirectReply)>, now: Time) -> bool {
        let mut has_spoken = false;
        // The agent reads this much at a time.
        let mut room = if self.may_read { READ_BYTES } else { 0 };
        while let Some(message) = self.said.pop_front_if(|_| room > 0 || self.is_dead) {
            room = room.saturating_sub(message.encoded_len());
            state.member_said(self.lease, message, now);
            has_spoken = true;
        }
        if self.is_dead {
            state.member_exited(self.lease, FailureKind::Crashed.because("it was killed"), now);
            return false;
        }
        if std::mem::take(&mut self.is_woken) || has_spoken {
            let orders = state.member_orders(self.lease, now);
            self.unread.extend(orders.messages);
            direct_replies.extend(orders.direct_replies);
            self.may_read = orders.may_read;
            self.is_dead = orders.end.is_some() && !self.ignores_term;
        }
        true
    }
}

impl World {
    pub(super) fn step_members(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        let mut direct_replies = Vec::new();
        node.members.retain_mut(|process| {
            for request in if process.is_dead { Vec::new() } else { process.work(self.now) } {
                let ranks = self.call_starts.entry((request.handle, request.number)).or_default();
                assert!(ranks.insert(process.rank), "a call ran again after a restart");
            }
            process.talk(&mut node.state, &mut direct_replies, self.now)
        });
        direct_replies.into_iter().for_each(|(handle, reply)| self.reply_directly(handle, reply));
    }
}
