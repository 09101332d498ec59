//! The actors: their records, their members, and the handles through which owners call them.
//!
//! Events only change an actor in memory and mark it as due. A *review* then moves it on through its life and stores
//! it, and only after that are its nodes and callers told.
//!
//! | File | Job |
//! | --- | --- |
//! | `actor` | One actor with its members, and the rules of its life |
//! | `members` | What happens to members: they are placed, report, are lost and get orders |
//! | `routes` | Whether calls can go to an actor, and what its callers are told |
//! | `handles` | The owners' open handles |
//! | `contexts` | The stored arguments of constructors |

mod actor;
mod contexts;
mod handles;
mod members;
mod routes;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    sync::Arc,
};

pub use actor::{Actor, Member, Status};
use bytes::Bytes;
pub use handles::{Handle, HandleTable};
pub use routes::{ended_failure, route_of};
use rustc_hash::FxHashMap;

use self::contexts::Contexts;
use super::{
    directory::{Directory, Entry},
    effects::Effects,
};
use crate::model::{
    ActorId, ActorRef, ActorRequest, ErrorKind, Failure, GroupId, LeaseId, NodeId, Outcome, OwnerId, Result, Time,
    limits,
    records::{ActorPhase, ActorRecord, Key, Record, StopMode},
};

#[derive(Default)]
pub struct ActorTable {
    live: BTreeMap<ActorId, Actor>,
    directory: Directory<ActorRecord>,
    contexts: Contexts,
    by_owner: BTreeSet<(OwnerId, ActorId)>,
    by_group: BTreeSet<(GroupId, ActorId)>,
    with_idle_timeout: BTreeSet<ActorId>,
    /// The actor and the index of each member.
    members_by_lease: FxHashMap<LeaseId, (ActorId, u32)>,
    members_by_node: FxHashMap<NodeId, BTreeSet<(ActorId, u32)>>,
    due: BTreeSet<ActorId>,
}

impl Entry for ActorRecord {
    type Id = ActorId;

    fn id(&self) -> ActorId {
        self.id
    }

    fn name(&self) -> (&str, &str) {
        (&self.spec.job.namespace, &self.spec.name)
    }

    fn request_id(&self) -> Option<&str> {
        self.request_id.as_deref()
    }

    fn has_freed_name(&self) -> bool {
        self.is_ending_or_ended()
    }
}

fn under<K: Copy + Ord>(index: &BTreeSet<(K, ActorId)>, key: K) -> Vec<ActorId> {
    index.range((key, ActorId(0))..=(key, ActorId(u64::MAX))).map(|(_, id)| *id).collect()
}

impl ActorTable {
    pub fn len(&self) -> usize {
        self.live.len()
    }

    /// Finds an actor that has not ended.
    pub fn live(&self, id: ActorId) -> Option<&Actor> {
        self.live.get(&id)
    }

    fn live_record(&self, id: ActorId) -> Option<&Arc<ActorRecord>> {
        self.live(id).map(|actor| &actor.record)
    }

    /// Returns the actor, and has the next pass review it.
    fn change(&mut self, id: ActorId) -> &mut Actor {
        self.due.insert(id);
        self.actor_mut(id)
    }

    fn actor_mut(&mut self, id: ActorId) -> &mut Actor {
        self.live.get_mut(&id).expect("only live actors are changed")
    }

    /// Lists the live actors in the order of their ids, from `first` on.
    pub fn starting_at(&self, first: ActorId) -> impl Iterator<Item = &Actor> {
        self.live.range(first..).map(|(_, actor)| actor)
    }

    pub fn owned_by(&self, owner: OwnerId) -> Vec<ActorId> {
        under(&self.by_owner, owner)
    }

    pub fn in_group(&self, group: GroupId) -> Vec<ActorId> {
        under(&self.by_group, group)
    }

    /// Finds ended actors too. A name gives the latest actor that had it.
    pub fn find(&self, reference: &ActorRef) -> Result<&Arc<ActorRecord>> {
        self.directory.find(reference, |id| self.live_record(id))
    }

    /// Lists the live actors that have this name, in any namespace.
    pub fn with_name(&self, name: &str) -> impl Iterator<Item = ActorId> {
        self.directory.with_name(name, |id| self.live_record(id)).map(|record| record.id)
    }

    /// Finds an actor that is ending or has ended only by its id, since its name is free again.
    pub fn get(&self, reference: &ActorRef) -> Result<&Arc<ActorRecord>> {
        self.directory.get(reference, |id| self.live_record(id))
    }

    /// The "get" of create-or-get. Returns `None` if the request needs a new actor.
    pub fn get_for(&mut self, request: &ActorRequest, now: Time) -> Result<Option<(ActorId, Outcome)>> {
        let spec = &request.spec;
        let name = (&*spec.job.namespace, &*spec.name);
        let difference = |actor: &ActorRecord| {
            let ends_too_soon = request.owner.is_none() && actor.owner.is_some();
            let lifetime =
                || ends_too_soon.then(|| "it ends with its owner, and the request is for a detached one".into());
            actor.spec.difference(spec).or_else(lifetime)
        };
        let found = self.directory.existing(name, |id| self.live_record(id), difference);
        let answer = self.directory.answer(request.request_id.as_deref(), found)?;
        if let Some(actor) = answer.and_then(|(id, _)| self.live.get_mut(&id)) {
            actor.last_used = now;
        }
        Ok(answer)
    }

    /// The actor is stored by its first review.
    pub fn create(&mut self, id: ActorId, request: ActorRequest, now: Time, effects: &mut Effects) -> Result<()> {
        if self.live.len() >= limits::ACTORS {
            let message = format!("there are {} actors already; remove some", limits::ACTORS);
            return Err(ErrorKind::Exhausted.because(message));
        }
        let ActorRequest { spec, owner, request_id } = request;
        self.contexts.store(id, &spec.job.context, effects)?;
        let record = ActorRecord {
            id,
            context_bytes: spec.job.context.len(),
            spec: Arc::new(spec),
            owner,
            request_id,
            restarts: 0,
            incarnation: 1,
            master_port: None,
            members: Vec::new(),
            phase: ActorPhase::Running,
            last_end: None,
            constructor_value: Bytes::new(),
        };
        self.insert(record, now).record_mut();
        Ok(())
    }

    fn insert(&mut self, record: ActorRecord, now: Time) -> &mut Actor {
        let id = record.id;
        self.directory.add(&record);
        self.by_owner.extend(record.owner.map(|owner| (owner, id)));
        self.by_group.extend(record.spec.job.group.map(|group| (group, id)));
        if record.spec.idle_timeout.is_some() {
            self.with_idle_timeout.insert(id);
        }
        self.live.insert(id, Actor::new(record, now));
        self.change(id)
    }

    pub fn restore_context(&mut self, id: ActorId, piece: Bytes) {
        self.contexts.restore_piece(id, piece);
    }

    /// Adds a record that is in the store already, without its members. Records must come in the order of their ids.
    pub fn restore(&mut self, record: Arc<ActorRecord>, now: Time) {
        if record.phase == ActorPhase::Ended {
            self.directory.add(&record);
            return self.directory.keep_removed(record);
        }
        let spec = Arc::new(record.spec.with_context(self.contexts.take_restored(record.id)));
        self.insert(ActorRecord { spec, ..Arc::unwrap_or_clone(record) }, now);
    }

    /// Deletes the contexts that a crash left without a live actor.
    pub fn finish_restoring(&mut self, effects: &mut Effects) {
        self.contexts.delete_unclaimed(effects);
    }

    /// Has the actor end, unless it has ended already.
    pub fn end(&mut self, id: ActorId, cause: Failure, mode: StopMode) {
        if self.live.contains_key(&id) {
            self.change(id).end(cause, mode);
        }
    }

    pub fn next_due(&mut self) -> Option<ActorId> {
        self.due.pop_first()
    }

    /// Moves the actor on through its life, and stores it if it has changed. Returns the members that it has dropped.
    pub fn review(
        &mut self,
        id: ActorId,
        draining: impl Fn(NodeId) -> Option<Failure>,
        effects: &mut Effects,
    ) -> Vec<Member> {
        let actor = self.actor_mut(id);
        let dropped = actor.advance(draining);
        if let Some(record) = actor.take_changed_record() {
            actor.stored_by_commit = effects.put(Record::Actor(record));
        }
        effects.changed_actors.push(id);
        for member in &dropped {
            self.unlist_member(id, &member.place);
        }
        dropped
    }

    /// Takes an actor that a review has ended out of the live ones.
    pub fn remove(&mut self, id: ActorId, effects: &mut Effects) {
        let mut record = self.live.remove(&id).expect("only live actors are removed").record;
        self.due.remove(&id);
        self.with_idle_timeout.remove(&id);
        if let Some(owner) = record.owner {
            self.by_owner.remove(&(owner, id));
        }
        if let Some(group) = record.spec.job.group {
            self.by_group.remove(&(group, id));
        }
        self.contexts.delete(id, record.context_bytes, effects);
        Arc::make_mut(&mut record).spec = Arc::new(record.spec.with_context(Bytes::new()));
        self.directory.keep_removed(record);
        for forgotten in self.directory.forget_excess() {
            effects.delete(Key::Actor(forgotten));
        }
    }

    /// Returns the actors whose idle time-out has passed, for the caller to end.
    pub fn find_idle(&mut self, now: Time) -> Vec<ActorId> {
        let has_timed_out = |id: &ActorId| self.live.get_mut(id).is_some_and(|actor| actor.has_been_idle_too_long(now));
        self.with_idle_timeout.iter().copied().filter(has_timed_out).collect()
    }

    #[cfg(test)]
    pub fn check(&self) {
        assert!(self.due.is_empty(), "a pass has left an actor without its review");
        let members = || self.live.iter().flat_map(|(id, actor)| actor.members.values().map(|it| (*id, &it.place)));
        let by_lease = members().map(|(id, place)| (place.grant.lease, (id, place.index)));
        assert_eq!(by_lease.collect::<FxHashMap<_, _>>(), self.members_by_lease);
        assert!(
            self.members_by_node
                .iter()
                .all(|(node, all)| { all.iter().all(|(id, index)| self[*id].members[index].place.node == *node) })
        );
        self.contexts.check(self.live.values().map(|actor| actor.record.context_bytes).sum());
    }
}

impl Index<ActorId> for ActorTable {
    type Output = Actor;

    fn index(&self, id: ActorId) -> &Actor {
        &self.live[&id]
    }
}
