//! The handles that owners have open. Each is one owner's calls to one actor.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use rustc_hash::FxHashMap;

use crate::model::{ActorId, HandleId, JobId, OwnerId};

#[derive(Clone, Copy)]
pub struct Handle {
    pub owner: OwnerId,
    pub actor: ActorId,
    /// The incarnation that it had unfinished calls at when it was opened.
    pub sent_to: Option<u64>,
}

#[derive(Default)]
pub struct HandleTable {
    by_id: FxHashMap<HandleId, Handle>,
    by_actor: BTreeSet<(ActorId, HandleId)>,
    by_owner: FxHashMap<OwnerId, BTreeSet<HandleId>>,
    /// The handles that have no open route, with the last waiting reason that each was told.
    waiting: BTreeMap<HandleId, String>,
    last_explained: Option<HandleId>,
}

impl HandleTable {
    pub fn get(&self, id: HandleId) -> Option<Handle> {
        self.by_id.get(&id).copied()
    }

    pub fn to_actor(&self, actor: ActorId) -> Vec<HandleId> {
        self.by_actor.range((actor, JobId(0))..=(actor, JobId(u64::MAX))).map(|(_, id)| *id).collect()
    }

    pub fn of_owner(&self, owner: OwnerId) -> Vec<HandleId> {
        self.by_owner.get(&owner).into_iter().flatten().copied().collect()
    }

    pub fn count_of(&self, owner: OwnerId) -> usize {
        self.by_owner.get(&owner).map_or(0, BTreeSet::len)
    }

    /// A handle that is there already must keep its owner and its actor.
    pub fn insert(&mut self, id: HandleId, handle: Handle) {
        self.by_actor.insert((handle.actor, id));
        self.by_owner.entry(handle.owner).or_default().insert(id);
        self.by_id.insert(id, handle);
    }

    pub fn remove(&mut self, id: HandleId) -> Option<Handle> {
        let handle = self.by_id.remove(&id)?;
        self.by_actor.remove(&(handle.actor, id));
        self.waiting.remove(&id);
        let of_owner = self.by_owner.get_mut(&handle.owner)?;
        of_owner.remove(&id);
        if of_owner.is_empty() {
            self.by_owner.remove(&handle.owner);
        }
        Some(handle)
    }

    pub fn set_waiting(&mut self, id: HandleId, is_waiting: bool) {
        match is_waiting {
            true => self.waiting.insert(id, String::new()),
            false => self.waiting.remove(&id),
        };
    }

    pub fn waiting(&self) -> Vec<HandleId> {
        self.waiting.keys().copied().collect()
    }

    /// Returns some of the waiting handles. Successive calls go round all of them.
    pub fn next_to_explain(&mut self, count: usize) -> Vec<HandleId> {
        let start = self.last_explained.map_or(Bound::Unbounded, Bound::Excluded);
        let next: Vec<_> = self.waiting.range((start, Bound::Unbounded)).take(count).map(|(id, _)| *id).collect();
        self.last_explained = next.get(count - 1).copied();
        next
    }

    /// Returns whether the reason is new to the handle.
    pub fn note_reason(&mut self, id: HandleId, reason: &str) -> bool {
        self.waiting.get_mut(&id).is_some_and(|last| std::mem::replace(last, reason.into()) != reason)
    }

    #[cfg(test)]
    pub fn check(&self, is_owner: impl Fn(OwnerId) -> bool) {
        assert_eq!(self.by_id.iter().map(|(id, it)| (it.actor, *id)).collect::<BTreeSet<_>>(), self.by_actor);
        assert!(self.by_id.values().all(|handle| is_owner(handle.owner)), "a handle has outlived its owner");
        assert!(self.waiting.keys().all(|id| self.by_id.contains_key(id)));
    }
}
