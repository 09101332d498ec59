//! What the scheduler wants done. A message that depends on a write is held here until that write is durable.

use super::outbox::Outbox;
use crate::model::{
    GroupId, JobId, NodeId, OwnerId,
    messages::{ToNode, ToOwner},
    records::{Key, Record, Write},
    views::Loss,
};

/// Numbers the commits of one run of the server. 0 is before the first.
pub type Commit = u64;

#[derive(Default)]
pub struct Effects {
    pub nodes: Outbox<NodeId, ToNode>,
    pub owners: Outbox<OwnerId, ToOwner>,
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
        self.nodes.durable_commit()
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
