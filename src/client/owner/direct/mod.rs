//! Calls that go straight to their actor's node, which halves the time of a call that is made alone.
//!
//! This is only a shortcut. The handle keeps the call as ever, and *falls back* to sending it through the server as soon
//! as it has more to say or has any doubt. The node drops whichever copy comes second. Only a handle's one unfinished
//! call takes the shortcut, so no call can overtake another.

mod connection;

use std::sync::Arc;

pub use connection::DirectConnections;

use crate::{
    model::{LeaseId, MethodCall, actor_messages::DirectRoute, limits},
    wire::data::DirectCall,
};

/// A handle connects once it has made this many calls alone, so that one with few calls takes no connection.
const CALLS_BEFORE_DIAL: u32 = 8;
/// If it cannot connect, it tries again after this many more.
const CALLS_BETWEEN_DIALS: u32 = 1024;
/// A connection is closed after this many ticks without a call.
const IDLE_TICKS: u32 = 20;

/// What the owner must do for a call.
pub enum DirectStep {
    Dial(Arc<DirectRoute>),
    Send(DirectCall),
}

/// One handle's use of the shortcut.
#[derive(Default)]
pub struct Shortcut {
    /// This is `None` while the handle has no open route to a single member.
    route: Option<Arc<DirectRoute>>,
    /// The member that the connection leads to, from when it is dialled until it has closed.
    dialled: Option<LeaseId>,
    /// Whether the connection is open and its last call has been answered. So a silent one delays only one call.
    is_free: bool,
    /// Whether the handle's latest call has gone directly, and need not go through the server yet.
    carries_call: bool,
    lone_calls: u32,
    idle_ticks: u32,
}

impl Shortcut {
    pub fn carries_call(&self) -> bool {
        self.carries_call
    }

    pub fn set_route(&mut self, route: Option<Arc<DirectRoute>>) {
        self.route = route;
        self.fall_back();
    }

    pub fn fall_back(&mut self) {
        self.carries_call = false;
    }

    fn leads_to_member(&self) -> bool {
        self.route.as_ref().is_some_and(|route| Some(route.lease) == self.dialled)
    }

    /// The call must be the handle's only unfinished one, and must not have been sent.
    pub fn offer(&mut self, number: u64, call: &MethodCall) -> Option<DirectStep> {
        let route = self.route.as_ref()?;
        let payload = call.payload_for(0).filter(|it| it.len() <= limits::DIRECT_BYTES && !call.is_stream)?;
        if self.dialled.is_none() {
            self.lone_calls = (self.lone_calls + 1) % CALLS_BETWEEN_DIALS;
            self.dialled = (self.lone_calls == CALLS_BEFORE_DIAL).then_some(route.lease);
            return self.dialled.map(|_| DirectStep::Dial(route.clone()));
        }
        if !self.is_free || !self.leads_to_member() {
            return None;
        }
        (self.is_free, self.carries_call, self.idle_ticks) = (false, true, 0);
        Some(DirectStep::Send(DirectCall { number, method: call.method.clone(), payload: payload.clone() }))
    }

    /// The connection has opened, or has brought a reply. If it closes later, the count of calls starts again.
    pub fn note_free(&mut self) {
        (self.is_free, self.lone_calls) = (true, 0);
    }

    /// A call that has had no reply for a whole tick falls back.
    pub fn tick(&mut self) {
        if self.idle_ticks > 0 {
            self.fall_back();
        }
        self.idle_ticks += 1;
    }

    pub fn wants_connection(&self) -> bool {
        self.leads_to_member() && self.idle_ticks <= IDLE_TICKS
    }

    /// The connection has closed, or could not be made.
    pub fn note_closed(&mut self) {
        *self = Self { route: self.route.take(), lone_calls: self.lone_calls, ..Self::default() };
    }
}
