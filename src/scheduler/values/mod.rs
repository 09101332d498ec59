//! Which owner needs each value, and which value stores have it. None of this is stored: after a restart, owners and
//! stores say it again.

mod copies;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    time::Duration,
};

use self::copies::{Copies, CopyState};
use super::effects::Effects;
use crate::model::{
    Location, OwnerId, Time, ValueId, ValueRef,
    messages::{ToNode, ToOwner},
    value_messages::{Contact, FromValueStore, ToValueStore},
};

/// A store that has been asked to keep a value gets this long, before another is asked too.
const KEEP_TIMEOUT: Duration = Duration::from_secs(5);
const ALL: [ValueId; 2] = [ValueId(0), ValueId(u64::MAX)];

/// What the table must know of the cluster.
pub trait Cluster {
    fn exists(&self, location: Location) -> bool;
    fn is_draining(&self, location: Location) -> bool;
    /// Any node that is in service. Different numbers spread the choice over all of them.
    fn some_open_node(&self, number: u64) -> Option<Location>;
}

/// Who has yet to come back after a restart.
#[derive(Clone, Copy)]
pub struct Awaited {
    /// They may have copies, so no value is lost yet.
    pub nodes: bool,
    /// They may need any value, so none is freed yet.
    pub owners: bool,
}

struct Value {
    reference: ValueRef,
    owner: Option<OwnerId>,
    copies: Copies,
    /// Why the latest copy to go has gone.
    last_loss: Option<String>,
}

pub struct ValueTable {
    values: BTreeMap<ValueId, Value>,
    /// The stores that have a stream.
    contacts: BTreeMap<Location, Contact>,
    by_location: BTreeSet<(Location, ValueId)>,
    /// Each need, and whether the owner has stated it on its present stream.
    needs: BTreeMap<(OwnerId, ValueId), bool>,
    /// When to ask again for each value that no lasting store keeps.
    without_keeper: BTreeMap<ValueId, Time>,
    due: BTreeSet<ValueId>,
    awaited: Awaited,
}

impl Default for ValueTable {
    fn default() -> Self {
        Self {
            values: BTreeMap::new(),
            contacts: BTreeMap::new(),
            by_location: BTreeSet::new(),
            needs: BTreeMap::new(),
            without_keeper: BTreeMap::new(),
            due: BTreeSet::new(),
            awaited: Awaited { nodes: true, owners: true },
        }
    }
}

fn send(effects: &mut Effects, location: Location, message: ToValueStore) {
    match location {
        Location::Node(node) => effects.send(node, ToNode::Values(message)),
        Location::Owner(owner) => effects.send(owner, ToOwner::Values(message)),
    }
}

impl ValueTable {
    pub fn contact(&self, location: Location) -> Option<&Contact> {
        self.contacts.get(&location)
    }

    /// How many values there are, and their bytes.
    pub fn totals(&self) -> (usize, usize) {
        let bytes = self.values.values().fold(0, |sum: u64, value| sum.saturating_add(value.reference.size));
        (self.values.len(), bytes as usize)
    }

    pub fn awaited(&self) -> Awaited {
        self.awaited
    }

    pub fn set_awaited(&mut self, awaited: Awaited) {
        let before = std::mem::replace(&mut self.awaited, awaited);
        if (before.nodes, before.owners) != (awaited.nodes, awaited.owners) {
            self.due.extend(self.values.keys());
        }
    }

    pub fn receive(&mut self, from: Location, message: FromValueStore, cluster: &impl Cluster, effects: &mut Effects) {
        match (message, from) {
            (FromValueStore::Contact(contact), _) => _ = self.contacts.insert(from, contact),
            (FromValueStore::Need(value), Location::Owner(owner)) => self.need(owner, value, cluster),
            (FromValueStore::Release(id), Location::Owner(owner)) => self.release(owner, id),
            (FromValueStore::Need(_) | FromValueStore::Release(_), Location::Node(_)) => {}
            (FromValueStore::Holds { value, is_kept }, _) => {
                self.add(value);
                self.set_copy(from, value.id, if is_kept { CopyState::Kept } else { CopyState::Spare });
            }
            (FromValueStore::Lacks(id), _) => self.remove_copy(from, id),
            (FromValueStore::Want(id), _) => self.find_source(from, id, effects),
            (FromValueStore::CannotReach { value, transfer, offset }, _) => {
                let source = self.values.get(&value).and_then(|value| value.copies.source_of(from));
                if let Some((source, to)) = source.zip(self.contacts.get(&from).cloned()) {
                    send(effects, source, ToValueStore::Send { value, transfer, offset, to });
                }
            }
        }
    }

    fn add(&mut self, reference: ValueRef) -> &mut Value {
        self.due.insert(reference.id);
        let new = || Value { reference, owner: None, copies: Copies::default(), last_loss: None };
        self.values.entry(reference.id).or_insert_with(new)
    }

    fn need(&mut self, owner: OwnerId, reference: ValueRef, cluster: &impl Cluster) {
        let value = self.add(reference);
        let is_new = value.owner.is_none();
        if *value.owner.get_or_insert(owner) == owner {
            self.needs.insert((owner, reference.id), true);
        }
        // The origin does not announce a value while it keeps the report. If it lacks the value, it says so when asked.
        if is_new && cluster.exists(reference.origin) {
            self.set_copy(reference.origin, reference.id, CopyState::Kept);
        }
    }

    fn release(&mut self, owner: OwnerId, id: ValueId) {
        if self.needs.remove(&(owner, id)).is_some() {
            self.values.get_mut(&id).expect("each need has a value").owner = None;
            self.due.insert(id);
        }
    }

    fn set_copy(&mut self, location: Location, id: ValueId, copy: CopyState) {
        self.values.get_mut(&id).expect("the value has been looked up").copies.0.insert(location, copy);
        self.by_location.insert((location, id));
    }

    fn remove_copy(&mut self, location: Location, id: ValueId) {
        if self.by_location.remove(&(location, id)) {
            self.values.get_mut(&id).expect("each copy has a value").copies.0.remove(&location);
            self.due.insert(id);
        }
    }

    /// Sends no answer while no store with the value is connected. The receiver asks again.
    fn find_source(&mut self, receiver: Location, id: ValueId, effects: &mut Effects) {
        self.remove_copy(receiver, id);
        let Some(value) = self.values.get(&id) else {
            if !self.awaited.owners {
                send(effects, receiver, ToValueStore::Lost(id, "its owner has let it go".into()));
            }
            return;
        };
        if let Some(from) = value.copies.choose_source(receiver, |source| self.contacts.contains_key(&source)) {
            send(effects, receiver, ToValueStore::Source { value: id, contact: self.contacts[&from].clone() });
            self.set_copy(receiver, id, CopyState::Arriving { from });
        } else if !value.copies.has_whole() && !self.awaited.nodes {
            send(effects, receiver, value.lost());
        }
    }

    fn at(&self, location: Location) -> Vec<ValueId> {
        self.by_location.range((location, ALL[0])..=(location, ALL[1])).map(|(_, id)| *id).collect()
    }

    pub fn disconnect(&mut self, location: Location) {
        self.contacts.remove(&location);
    }

    pub fn start_drain(&mut self, location: Location) {
        self.due.extend(self.at(location));
    }

    /// Forgets a store and its copies. `why` is what owners are told of the values that this loses.
    pub fn remove_store(&mut self, location: Location, why: &str) {
        self.disconnect(location);
        for id in self.at(location) {
            let value = self.values.get_mut(&id).expect("each copy has a value");
            if value.copies.source_of(location).is_none() {
                value.last_loss = Some(why.into());
            }
            self.remove_copy(location, id);
        }
    }

    /// The owner has a new stream, or has ended. Its needs stand until `release_unconfirmed`.
    pub fn doubt_needs(&mut self, owner: OwnerId) {
        for (_, is_confirmed) in self.needs.range_mut((owner, ALL[0])..=(owner, ALL[1])) {
            *is_confirmed = false;
        }
    }

    pub fn release_unconfirmed(&mut self, owner: OwnerId) {
        let needs = self.needs.range((owner, ALL[0])..=(owner, ALL[1]));
        for id in needs.filter(|(_, is_confirmed)| !**is_confirmed).map(|((_, id), _)| *id).collect::<Vec<_>>() {
            self.release(owner, id);
        }
    }

    pub fn tick(&mut self, now: Time) {
        self.due.extend(self.without_keeper.extract_if(.., |_, again| *again <= now).map(|(id, _)| id));
    }

    /// Frees, hands over or gives up each value that has changed.
    pub fn review(&mut self, now: Time, cluster: &impl Cluster, effects: &mut Effects) {
        while let Some(id) = self.due.pop_first() {
            let Some(value) = self.values.get(&id) else { continue };
            match value.owner {
                None if self.awaited.owners => {}
                None => self.free(id, effects),
                Some(_) if value.copies.has_whole() => self.ensure_kept(id, now, cluster, effects),
                Some(_) if self.awaited.nodes => {}
                Some(owner) => {
                    for location in value.copies.0.keys().copied().chain([Location::Owner(owner)]) {
                        send(effects, location, value.lost());
                    }
                }
            }
        }
    }

    fn free(&mut self, id: ValueId, effects: &mut Effects) {
        self.without_keeper.remove(&id);
        for location in self.values.remove(&id).into_iter().flat_map(|value| value.copies.0.into_keys()) {
            self.by_location.remove(&(location, id));
            send(effects, location, ToValueStore::Drop(id));
        }
    }

    /// Sees to it that a store which is not draining keeps the value, and then lets the draining ones drop it.
    fn ensure_kept(&mut self, id: ValueId, now: Time, cluster: &impl Cluster, effects: &mut Effects) {
        let Value { reference, owner, copies, .. } = &self.values[&id];
        let lasts = |location: &Location| !cluster.is_draining(*location);
        if copies.at(CopyState::Kept).any(|location| lasts(&location)) {
            self.without_keeper.remove(&id);
            for location in copies.at(CopyState::Kept).filter(|location| !lasts(location)).collect::<Vec<_>>() {
                send(effects, location, ToValueStore::Drop(id));
                self.remove_copy(location, id);
            }
        } else if let Entry::Vacant(asked) = self.without_keeper.entry(id) {
            // The choice changes with the time, in case the last store that was asked had no room.
            let other_node = || cluster.some_open_node(id.0.rotate_left(now.as_secs() as u32));
            let keeper = copies.at(CopyState::Spare).find(lasts).or_else(other_node).or(owner.map(Location::Owner));
            send(effects, keeper.expect("the value is needed"), ToValueStore::Keep(*reference));
            asked.insert(now + KEEP_TIMEOUT);
        }
    }

    #[cfg(test)]
    pub fn check(&self, cluster: &impl Cluster) {
        let copies = self.values.iter().flat_map(|(id, value)| value.copies.0.keys().map(|location| (*location, *id)));
        assert_eq!(copies.collect::<BTreeSet<_>>(), self.by_location);
        assert!(self.by_location.iter().all(|(location, _)| cluster.exists(*location)), "a lost store has a copy");
        let needs = self.values.iter().filter_map(|(id, value)| Some((value.owner?, *id)));
        assert_eq!(needs.collect::<BTreeSet<_>>(), self.needs.keys().copied().collect());
        assert!(self.needs.keys().all(|(owner, _)| cluster.exists(Location::Owner(*owner))), "a need has no owner");
    }
}

impl Value {
    fn lost(&self) -> ToValueStore {
        let why = match (&self.last_loss, self.reference.origin) {
            (Some(why), _) => why.clone(),
            (None, Location::Node(node)) => format!("it was on {node}, which no longer has it"),
            (None, Location::Owner(owner)) => format!("it was put by {owner}, which no longer has it"),
        };
        ToValueStore::Lost(self.reference.id, why)
    }
}
