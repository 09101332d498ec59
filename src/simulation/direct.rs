//! Direct connections from handles to nodes. They delay messages, break, and go silent.

use std::time::Duration;

use super::{World, ms, streams::Direction};
use crate::{
    client::owner::direct::DirectStep,
    model::{HandleId, LeaseId, MethodCall, Time},
    wire::data::{DirectCall, DirectReply},
};

const TICK: Duration = ms(100);

pub struct Connection {
    owner: usize,
    node: usize,
    lease: LeaseId,
    calls: Direction<DirectCall>,
    replies: Direction<DirectReply>,
    next_tick: Time,
    is_silent: bool,
}

impl World {
    pub(super) fn submit_call(&mut self, owner: usize, handle: HandleId, call: MethodCall) {
        match self.owners[owner].state.handles.change(handle, |it| it.submit(call)).and_then(|(_, step)| step) {
            Some(DirectStep::Dial(route)) => self.dial(owner, handle, route.lease),
            Some(DirectStep::Send(call)) => {
                let arrival = self.arrival();
                let calls = &mut self.direct.get_mut(&handle).unwrap().calls;
                calls.add([call]);
                calls.send(arrival);
                self.direct_calls += 1;
            }
            None => {}
        }
    }

    fn dial(&mut self, owner: usize, handle: HandleId, lease: LeaseId) {
        let node = self.nodes.iter().position(|node| node.members.iter().any(|member| member.lease == lease));
        let handles = &mut self.owners[owner].state.handles;
        let Some(node) = node else {
            handles.change(handle, |it| it.shortcut().note_closed());
            return;
        };
        handles.change(handle, |it| it.shortcut().note_free());
        let (calls, replies) = (Direction::new(self.now), Direction::new(self.now));
        let connection =
            Connection { owner, node, lease, calls, replies, next_tick: self.now + TICK, is_silent: false };
        assert!(self.direct.insert(handle, connection).is_none(), "a handle has two connections");
    }

    pub(super) fn reply_directly(&mut self, handle: HandleId, reply: DirectReply) {
        let arrival = self.arrival();
        if let Some(Connection { replies, .. }) = self.direct.get_mut(&handle) {
            replies.add([reply]);
            replies.send(arrival);
        }
    }

    pub(super) fn silence_direct_connection(&mut self, handle: HandleId) {
        self.direct.entry(handle).and_modify(|connection| connection.is_silent = true);
    }

    pub(super) fn close_direct_connection(&mut self, handle: HandleId) {
        if let Some(Connection { owner, .. }) = self.direct.remove(&handle) {
            self.owners[owner].state.handles.change(handle, |it| it.shortcut().note_closed());
        }
    }

    pub(super) fn step_direct_connections(&mut self) {
        for handle in self.direct.keys().copied().collect::<Vec<_>>() {
            self.deliver_direct_calls(handle);
            if !self.deliver_direct_replies(handle) {
                self.close_direct_connection(handle);
            }
        }
    }

    fn deliver_direct_calls(&mut self, handle: HandleId) {
        let Connection { node, lease, calls, is_silent, .. } = self.direct.get_mut(&handle).unwrap();
        let node = &mut self.nodes[*node];
        if *is_silent || node.is_dead || self.now < node.frozen_until {
            return;
        }
        let calls = calls.receive(self.now).into_iter().flatten();
        let refusals: Vec<_> =
            calls.filter_map(|call| node.state.take_direct_call(*lease, handle, call).err()).collect();
        refusals.into_iter().for_each(|refusal| self.reply_directly(handle, refusal));
    }

    /// Returns whether the owner keeps the connection.
    fn deliver_direct_replies(&mut self, handle: HandleId) -> bool {
        let Connection { owner, replies, next_tick, is_silent, .. } = self.direct.get_mut(&handle).unwrap();
        let owner = &mut self.owners[*owner];
        if self.now < owner.frozen_until {
            return true;
        }
        for reply in replies.receive(self.now).into_iter().flatten().filter(|_| !*is_silent) {
            owner.state.change_handle(handle, |it| it.take_direct_reply(reply));
        }
        if self.now < *next_tick {
            return true;
        }
        *next_tick = self.now + TICK;
        owner.state.handles.change(handle, |it| it.shortcut().tick());
        owner.state.handles.change(handle, |it| it.shortcut().wants_connection()) == Some(true)
    }
}
