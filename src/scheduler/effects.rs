//! What the scheduler wants done: records to store and messages to send.

use super::outbox::{Commit, NO_WRITE, Outbox, Outgoing};
use crate::model::{
    ActorId, GroupId, JobId, NodeId, OwnerId,
    history::Event,
    messages::{ToNode, ToOwner, Urgency},
    records::{Key, Record, Write},
};

#[derive(Default)]
pub struct Effects {
    pub nodes: Outbox<NodeId, ToNode>,
    pub owners: Outbox<OwnerId, ToOwner>,
    /// A call may be waiting for a change to one of these groups, actors or detached jobs.
    pub changed_groups: Vec<GroupId>,
    pub changed_actors: Vec<ActorId>,
    pub changed_jobs: Vec<JobId>,
    /// The caller logs these.
    pub events: Vec<Event>,
    writes: Vec<Write>,
    last_taken: Commit,
}

/// A node or an owner, as somebody to send messages to.
pub trait Peer: Copy + Ord {
    type Message: Outgoing;

    fn outbox(effects: &mut Effects) -> &mut Outbox<Self, Self::Message>;
}

impl Peer for NodeId {
    type Message = ToNode;

    fn outbox(effects: &mut Effects) -> &mut Outbox<Self, ToNode> {
        &mut effects.nodes
    }
}

impl Peer for OwnerId {
    type Message = ToOwner;

    fn outbox(effects: &mut Effects) -> &mut Outbox<Self, ToOwner> {
        &mut effects.owners
    }
}

impl Effects {
    pub(super) fn put(&mut self, record: Record) -> Commit {
        self.writes.push(Write::Put(record));
        self.latest_commit()
    }

    pub(super) fn delete(&mut self, key: Key) -> Commit {
        self.writes.push(Write::Delete(key));
        self.latest_commit()
    }

    /// A message of a kind that can depend on a write waits for all writes so far, so no caller can forget to wait.
    pub(super) fn send<P: Peer>(&mut self, peer: P, message: P::Message) {
        self.send_with(Urgency::Now, peer, message);
    }

    pub(super) fn send_with<P: Peer>(&mut self, urgency: Urgency, peer: P, message: P::Message) {
        let commit = if message.can_depend_on_write() { self.latest_commit() } else { NO_WRITE };
        self.send_after_with(commit, urgency, peer, message);
    }

    /// Waits only for the given commit. This is for a caller that knows which write the message depends on.
    pub(super) fn send_after<P: Peer>(&mut self, commit: Commit, peer: P, message: P::Message) {
        self.send_after_with(commit, Urgency::Now, peer, message);
    }

    pub(super) fn send_after_with<P: Peer>(&mut self, commit: Commit, urgency: Urgency, peer: P, message: P::Message) {
        P::outbox(self).add(commit, peer, message, urgency);
    }

    /// Once this commit is durable, so is all that the scheduler now knows. Replies to calls must wait for it.
    pub fn latest_commit(&self) -> Commit {
        self.last_taken + u64::from(!self.writes.is_empty())
    }

    pub fn durable_commit(&self) -> Commit {
        self.nodes.durable_commit()
    }

    /// Takes the next commit. The caller stores one at a time, and all that is written meanwhile goes into the next.
    pub fn take_writes(&mut self) -> Option<(Commit, Vec<Write>)> {
        self.last_taken = self.latest_commit();
        (!self.writes.is_empty()).then(|| (self.last_taken, std::mem::take(&mut self.writes)))
    }

    pub(super) fn committed(&mut self, commit: Commit) {
        self.nodes.release(commit);
        self.owners.release(commit);
    }
}
