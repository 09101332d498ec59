//! All of an owner's handles to actors, and which of them have something to send.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{graph::Slot, open_handle::OpenHandle};
use crate::model::{ActorId, HandleId, TaskResult, limits, messages::FromOwner};

#[derive(Default)]
pub struct Handles {
    open: BTreeMap<HandleId, OpenHandle>,
    sendable: BTreeSet<HandleId>,
    /// The handle that sent last, so that they take turns.
    last_sender: Option<HandleId>,
    backlog_bytes: usize,
    unread_bytes: usize,
    with_events: Vec<HandleId>,
    /// The results that the graph of futures has yet to see.
    ended: VecDeque<(Slot, TaskResult)>,
}

impl Handles {
    pub fn contains(&self, id: HandleId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    /// Lists the handles that have got new events since the last call.
    pub fn take_with_events(&mut self) -> impl Iterator<Item = HandleId> {
        self.with_events.drain(..)
    }

    /// Returns the message that tells the server.
    pub fn open(&mut self, id: HandleId, actor: ActorId) -> FromOwner {
        self.open.entry(id).or_insert(OpenHandle::new(id, actor)).opening()
    }

    pub fn close(&mut self, id: HandleId) {
        if let Some(handle) = self.open.remove(&id) {
            self.sendable.remove(&id);
            self.backlog_bytes -= handle.backlog_bytes();
            self.unread_bytes -= handle.unread_bytes();
        }
    }

    /// Changes a handle, and keeps the sums over all handles in step with it.
    pub fn change<T>(&mut self, id: HandleId, change: impl FnOnce(&mut OpenHandle) -> T) -> Option<T> {
        let handle = self.open.get_mut(&id)?;
        self.backlog_bytes -= handle.backlog_bytes();
        self.unread_bytes -= handle.unread_bytes();
        let had_events = handle.has_events();
        let outcome = change(handle);
        self.backlog_bytes += handle.backlog_bytes();
        self.unread_bytes += handle.unread_bytes();
        if handle.has_events() && !had_events {
            self.with_events.push(id);
        }
        while let Some(result) = handle.next_followed() {
            self.ended.push_back(((id, result.index), result));
        }
        match handle.can_send() {
            true => self.sendable.insert(id),
            false => self.sendable.remove(&id),
        };
        Some(outcome)
    }

    pub fn next_ended(&mut self) -> Option<(Slot, TaskResult)> {
        self.ended.pop_front()
    }

    pub fn can_send(&self) -> bool {
        !self.sendable.is_empty()
    }

    /// Sends at most about one frame of requests.
    pub fn send(&mut self, outgoing: &mut Vec<FromOwner>) {
        let mut bytes = 0;
        while bytes < limits::FRAME_BYTES
            && let Some(&first) = self.sendable.first()
        {
            let later = self.last_sender.and_then(|last| self.sendable.range(last..).find(|id| **id != last));
            let id = later.copied().unwrap_or(first);
            self.last_sender = Some(id);
            bytes += self.change(id, |handle| handle.send_batch(outgoing)).unwrap_or(0);
        }
    }

    pub fn close_routes(&mut self) {
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.change(id, OpenHandle::close_route);
        }
    }

    pub fn openings(&self) -> impl Iterator<Item = FromOwner> {
        self.open.values().map(OpenHandle::opening)
    }

    #[cfg(test)]
    pub fn check(&self) {
        let sum = |part: fn(&OpenHandle) -> usize| self.open.values().map(part).sum::<usize>();
        assert_eq!(
            (self.backlog_bytes, self.unread_bytes),
            (sum(OpenHandle::backlog_bytes), sum(OpenHandle::unread_bytes))
        );
        self.open.values().for_each(OpenHandle::check);
    }
}
