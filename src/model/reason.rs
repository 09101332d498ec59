//! Why a group, a job or an actor waits.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitingKind {
    /// It cannot fit the present nodes, even when they are idle.
    Infeasible,
    /// It would fit, but others hold or have claimed what it needs.
    Capacity,
    /// The search for a fit is still going on.
    Searching,
    /// The search ended without a fit and without proof that there is none.
    SearchGaveUp,
    GroupNotReady,
    /// Nodes have yet to report to a server that has just started.
    Recovering,
    /// It is placed, and its node is preparing its environment or starting its actor's process.
    Starting,
    /// The actor's constructor is running.
    Constructing,
    /// The actor is busy with other calls.
    Busy,
    /// Its namespace's limit, another's guarantee or its own `max_running` holds it back.
    Quota,
    /// It has evicted other work, and waits for that to exit.
    Preempting,
    /// It has just been evicted.
    Preempted,
    /// It waits for another job to succeed.
    Dependency,
}

impl WaitingKind {
    pub fn because(self, message: impl Into<String>) -> WaitingReason {
        WaitingReason { kind: self, message: message.into(), bundle_index: None, shortage: None, holders: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct WaitingReason {
    pub kind: WaitingKind,
    /// The whole reason, as one sentence for people.
    pub message: String,
    /// The bundle that does not fit, when a single one is to blame.
    pub bundle_index: Option<u32>,
    pub shortage: Option<Shortage>,
    /// The largest holders of what is short.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub resource: super::Resource,
    pub needed: f64,
    pub available: f64,
}

/// A group, a job or an actor that holds what is short.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub id: String,
    pub name: String,
    pub amount: f64,
    /// It is the caller's own group, or a task that the caller descends from.
    pub callers_own: bool,
}

impl fmt::Display for WaitingReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}
