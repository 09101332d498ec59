//! What the scheduler wants done. A message that depends on a write is held here until that write is durable.

use std::collections::{BTreeMap, VecDeque};

use crate::model::{
    GroupId, JobId, NodeId, OwnerId,
    messages::{ToNode, ToOwner, Urgency},
    records::{Key, Record, Write},
    views::Loss,
};

/// Numbers the commits of one run of the server. 0 is before the first.
pub type Commit = u64;

#[derive(Default)]
pub struct Effects {
    pub nodes: Post<NodeId, ToNode>,
    pub owners: Post<OwnerId, ToOwner>,
    /// Groups and detached jobs that someone may be watching.
    pub changed_groups: Vec<GroupId>,
    pub changed_jobs: Vec<JobId>,
    /// For the log.
    pub losses: Vec<Loss>,
    writes: Vec<Write>,
    taken: Commit,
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

    /// The commit after which all that the scheduler now knows is durable. Replies to calls must wait for it.
    pub fn latest_commit(&self) -> Commit {
        self.taken + u64::from(!self.writes.is_empty())
    }

    pub fn durable_commit(&self) -> Commit {
        self.nodes.committed
    }

    /// The next commit. Take one at a time: all that is written meanwhile is grouped into the next.
    pub fn take_writes(&mut self) -> Option<(Commit, Vec<Write>)> {
        self.taken = self.latest_commit();
        (!self.writes.is_empty()).then(|| (self.taken, std::mem::take(&mut self.writes)))
    }

    pub(super) fn committed(&mut self, commit: Commit) {
        self.nodes.release(commit);
        self.owners.release(commit);
    }
}

/// Messages for one kind of peer, in order for each peer.
pub struct Post<Peer, Message> {
    pub ready: Vec<(Peer, Message, Urgency)>,
    held: BTreeMap<Peer, Held<Message>>,
    committed: Commit,
}

struct Held<Message> {
    until: Commit,
    messages: VecDeque<(Commit, Message, Urgency)>,
}

impl<Peer, Message> Default for Post<Peer, Message> {
    fn default() -> Self {
        Self { ready: Vec::new(), held: BTreeMap::new(), committed: 0 }
    }
}

impl<Peer: Copy + Ord, Message> Post<Peer, Message> {
    pub(super) fn send(&mut self, peer: Peer, message: Message) {
        self.post(peer, message, Urgency::Now);
    }

    pub(super) fn post(&mut self, peer: Peer, message: Message, urgency: Urgency) {
        match self.held.get_mut(&peer) {
            Some(held) => held.messages.push_back((held.until, message, urgency)),
            None => self.ready.push((peer, message, urgency)),
        }
    }

    /// Holds the peer's further messages until the commit is durable.
    pub(super) fn hold(&mut self, peer: Peer, commit: Commit) {
        if commit > self.committed {
            let held = self.held.entry(peer).or_insert_with(|| Held { until: commit, messages: VecDeque::new() });
            held.until = held.until.max(commit);
        }
    }

    /// Drops what was meant for the peer's previous stream.
    pub(super) fn discard(&mut self, peer: Peer) {
        self.ready.retain(|(addressee, ..)| *addressee != peer);
        self.held.remove(&peer);
    }

    fn release(&mut self, commit: Commit) {
        self.committed = commit;
        self.held.retain(|peer, held| {
            while let Some((_, message, urgency)) = held.messages.pop_front_if(|(needs, ..)| *needs <= commit) {
                self.ready.push((*peer, message, urgency));
            }
            held.until > commit
        });
    }
}
