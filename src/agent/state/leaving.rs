//! How a node stops: drained, or dismissed by the server.

use itertools::Itertools;

use super::{Action, NodeState};
use crate::model::{
    Failure, FailureKind, Time, limits,
    messages::{Cause, FromNode},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Serving,
    /// Running tasks may go on until this time.
    Draining(Time),
    /// The drain has been over since this time. Running tasks are ended, and no acknowledgement is waited for.
    Leaving(Time),
    /// The server has forgotten this node, for this reason.
    Dismissed(String),
}

impl NodeState {
    pub fn dismissal(&self) -> Option<&str> {
        if let Phase::Dismissed(reason) = &self.phase { Some(reason) } else { None }
    }

    pub fn was_asked_to_leave(&self) -> bool {
        self.was_asked_to_leave
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining(_) | Phase::Leaving(_))
    }

    /// Records whether the node's value store has values that a drain must hand over.
    pub fn set_keeps_values(&mut self, keeps_values: bool) {
        self.keeps_values = keeps_values;
    }

    /// Whether a drain has nothing left to wait for.
    pub fn may_leave(&self) -> bool {
        match self.phase {
            Phase::Draining(_) => !self.holds_results() && !self.keeps_values,
            Phase::Leaving(_) => !self.has_unsent_results(),
            Phase::Serving | Phase::Dismissed(_) => false,
        }
    }

    pub(super) fn should_say_goodbye(&self) -> bool {
        !self.has_said_goodbye && self.may_leave()
    }

    /// Starts nothing more, and says goodbye once the running tasks have ended and their results are safe.
    pub fn drain(&mut self, now: Time) {
        self.was_asked_to_leave = true;
        if self.phase == Phase::Serving {
            self.phase = Phase::Draining(now + self.drain_timeout);
            self.send(FromNode::Draining);
            self.give_back_all_waiting();
            self.next_tick = now;
        }
    }

    fn give_back_all_waiting(&mut self) {
        for lease in self.pipelines.keys().copied().collect_vec() {
            self.give_back_waiting(lease, Cause::Requeue);
        }
    }

    /// Cuts a drain short.
    pub fn hurry(&mut self, now: Time) {
        self.drain(now);
        if let Phase::Draining(deadline) = &mut self.phase
            && *deadline > now
        {
            *deadline = now;
            self.next_tick = now;
        }
    }

    /// Whether the agent must exit now, even if no server has taken its last results.
    pub fn is_overdue(&self, now: Time) -> bool {
        matches!(self.phase, Phase::Leaving(since) if now >= since + limits::STOP_GRACE)
    }

    pub(super) fn dismiss(&mut self, reason: String) {
        self.disconnect();
        self.give_back_all_waiting();
        self.interrupt_all(&FailureKind::NodeLost.because(&reason));
        self.phase = Phase::Dismissed(reason);
    }

    pub(super) fn watch_drain(&mut self, now: Time) {
        match self.phase {
            Phase::Draining(deadline) if now >= deadline => self.phase = Phase::Leaving(now),
            Phase::Draining(deadline) => self.next_tick = self.next_tick.min(deadline),
            _ => {}
        }
        if matches!(self.phase, Phase::Leaving(_)) {
            self.interrupt_all(&FailureKind::NodeLost.because(format!("node {} was drained", self.spec.name)));
        }
    }

    fn interrupt_all(&mut self, failure: &Failure) {
        let stopped =
            self.pipelines.iter_mut().filter_map(|(lease, pipeline)| pipeline.interrupt(failure).then_some(*lease));
        self.actions.extend(stopped.map(Action::Interrupt));
        self.kill_members(failure);
    }
}
