//! How a node stops: drained, or dismissed by the server.

use super::{Ledger, Order};
use crate::model::{
    Failure, FailureKind, Time, limits,
    messages::{Cause, FromNode},
};
use itertools::Itertools;

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Serving,
    /// Running tasks may go on until then.
    Draining(Time),
    /// The server has forgotten this node, for this reason.
    Dismissed(String),
}

impl Ledger {
    pub fn dismissal(&self) -> Option<&str> {
        if let Phase::Dismissed(reason) = &self.phase { Some(reason) } else { None }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining(_))
    }

    pub(super) fn is_drained(&self) -> bool {
        self.is_draining() && !self.has_said_goodbye && !self.holds_results()
    }

    /// Starts nothing more, and says goodbye once the running tasks have ended.
    pub fn drain(&mut self, now: Time) {
        self.was_asked_to_leave = true;
        if self.phase == Phase::Serving {
            self.phase = Phase::Draining(now + self.drain_timeout);
            self.say(FromNode::Draining);
            self.give_back_all_waiting();
            self.next_tick = now;
        }
    }

    fn give_back_all_waiting(&mut self) {
        for lease in self.pipelines.keys().copied().collect_vec() {
            self.give_back_waiting(lease, Cause::Blameless);
        }
    }

    /// Cuts a drain short.
    pub fn hurry(&mut self, now: Time) {
        self.drain(now);
        if let Phase::Draining(deadline) = &mut self.phase
            && *deadline > now
        {
            (*deadline, self.next_tick) = (now, now);
        }
    }

    /// Whether a drain has gone on for so long that no server can be waited for.
    pub fn is_overdue(&self, now: Time) -> bool {
        matches!(self.phase, Phase::Draining(deadline) if now >= deadline + limits::STOP_GRACE)
    }

    pub(super) fn abandon(&mut self, reason: String) {
        self.disconnect();
        self.give_back_all_waiting();
        self.interrupt_all(&FailureKind::NodeLost.because(&reason));
        self.phase = Phase::Dismissed(reason);
    }

    pub(super) fn watch_drain(&mut self, now: Time) {
        let Phase::Draining(deadline) = self.phase else { return };
        if now >= deadline {
            self.interrupt_all(&FailureKind::NodeLost.because(format!("node {} was drained", self.spec.name)));
        } else {
            self.next_tick = self.next_tick.min(deadline);
        }
    }

    fn interrupt_all(&mut self, failure: &Failure) {
        let stopped =
            self.pipelines.iter_mut().filter_map(|(lease, pipeline)| pipeline.interrupt(failure).then_some(*lease));
        self.orders.extend(stopped.map(Order::Interrupt));
    }
}
