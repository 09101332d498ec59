//! Tasks that submit tasks. Such a task connects as an owner, which is its child and ends with it.

use super::{
    LeaseManager,
    lease::{Child, Lease},
};
use crate::model::{LeaseId, OwnerId, Parent};

impl LeaseManager {
    pub fn set_parent(&mut self, owner: OwnerId, parent: Parent) {
        self.parents.insert(owner, parent.lease);
    }

    pub fn forget_owner(&mut self, owner: OwnerId) {
        self.parents.remove(&owner);
    }

    /// Ties the owner's life to its parent's. Returns false if that task is not in flight.
    pub fn attach_child(&mut self, owner: OwnerId, Parent { lease, job, index, .. }: Parent) -> bool {
        let Some(key) = self.key_of_lease.get(&lease) else { return false };
        let lease = self.entries.get_mut(key).and_then(|entry| entry.leases.get_mut(&lease));
        let Some(lease) = lease.filter(|lease| lease.tasks_of(job).any(|task| task.index == index)) else {
            return false;
        };
        // Children that have ended are dropped, or the list would grow with each owner that a long task connects.
        lease.children.retain(|child| self.parents.contains_key(&child.owner));
        lease.children.push(Child { owner, job, index });
        true
    }

    /// Lists the leases of the tasks that an owner descends from, nearest first.
    pub fn ancestors(&self, owner: Option<OwnerId>) -> impl Iterator<Item = (LeaseId, &Lease)> {
        let parent_of = |owner: Option<OwnerId>| self.parents.get(&owner?).copied();
        let chain = std::iter::successors(parent_of(owner), move |lease| {
            // A parent's lease is older than its child's, which also rules out a cycle.
            parent_of(self.entry_of(*lease)?.key.owner).filter(|parent| parent < lease)
        });
        chain.map_while(|id| Some((id, self.lease(id)?)))
    }

    /// The outermost owner that this one is nested under, or else the owner itself.
    pub fn root_owner(&self, owner: Option<OwnerId>) -> Option<OwnerId> {
        self.ancestors(owner).filter_map(|(id, _)| self.entry_of(id)?.key.owner).last().or(owner)
    }
}
