//! Value stores that hold only numbers, and say to the server what real ones do.

use std::{collections::BTreeMap, sync::Arc};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::{World, ms};
use crate::model::{
    Failure, Location, NodeId, OwnerId, StoreKey, Time, ValueId, ValueRef,
    value_messages::{Contact, FromValueStore, ToValueStore},
};

/// What each value claims to weigh.
const SIZE: u64 = 1 << 20;

#[derive(Default)]
pub struct Store {
    location: Option<Location>,
    pub held: BTreeMap<ValueId, Held>,
    fetches: BTreeMap<ValueId, Fetch>,
    lost: BTreeMap<ValueId, String>,
    /// The new values whose references have been dropped.
    unpinned: Arc<Mutex<Vec<ValueId>>>,
    outgoing: Option<Vec<FromValueStore>>,
}

pub struct Held {
    value: ValueRef,
    number: u64,
    /// Whether it is kept or spare. This is `None` while it is pinned.
    is_kept: Option<bool>,
}

struct Fetch {
    value: ValueRef,
    is_kept: bool,
    ask_at: Time,
    source: Option<StoreKey>,
}

struct Pin(Bytes, ValueId, Arc<Mutex<Vec<ValueId>>>);

impl AsRef<[u8]> for Pin {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.2.lock().push(self.1);
    }
}

fn key_of(location: Location) -> StoreKey {
    let (Location::Node(NodeId(id)) | Location::Owner(OwnerId(id))) = location;
    StoreKey(u128::from(id).to_be_bytes())
}

impl Store {
    fn send(&mut self, message: FromValueStore) {
        self.outgoing.iter_mut().for_each(|outgoing| outgoing.push(message.clone()));
    }

    fn announce(&mut self, id: ValueId) {
        match self.held.get(&id) {
            Some(&Held { value, is_kept: Some(is_kept), .. }) => self.send(FromValueStore::Holds { value, is_kept }),
            Some(_) => {}
            None => self.send(FromValueStore::Lacks(id)),
        }
    }

    pub fn welcome(&mut self, location: Location) {
        self.location = Some(location);
        let contact = Contact { key: key_of(location), address: None, certificate: None };
        self.outgoing = Some(vec![FromValueStore::Contact(contact)]);
        self.held.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.announce(id));
    }

    pub fn disconnect(&mut self) {
        self.outgoing = None;
    }

    pub fn has_outgoing(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|outgoing| !outgoing.is_empty())
    }

    pub fn take_outgoing(&mut self) -> Vec<FromValueStore> {
        self.outgoing.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn keeps_any(&self) -> bool {
        self.held.values().any(|held| held.is_kept != Some(false))
    }

    /// Returns the new value's reference, which pins it.
    pub fn put(&mut self, id: u64, number: u64) -> Option<Bytes> {
        let origin = self.location?;
        let value = ValueRef { id: ValueId(id), size: SIZE, origin, key: key_of(origin) };
        self.held.insert(value.id, Held { value, number, is_kept: None });
        Some(Bytes::from_owner(Pin(value.encode(), value.id, self.unpinned.clone())))
    }

    /// Returns the number that the bytes are or refer to, or `None` while it is being fetched.
    pub fn open(&mut self, mut bytes: &[u8]) -> Option<Result<u64, Failure>> {
        let Some(value) = ValueRef::decode(bytes) else { return Some(Ok(bytes.get_u64())) };
        let lost = self.lost.get(&value.id).map(|why| Err(value.lost(why)));
        let outcome = self.held.get(&value.id).map(|held| Ok(held.number)).or(lost);
        if outcome.is_none() {
            self.fetch(value);
        }
        outcome
    }

    fn fetch(&mut self, value: ValueRef) -> &mut Fetch {
        self.fetches.entry(value.id).or_insert(Fetch { value, is_kept: false, ask_at: Time::ZERO, source: None })
    }

    pub fn receive(&mut self, message: ToValueStore) {
        match message {
            ToValueStore::Source { value, contact } => {
                self.fetches.entry(value).and_modify(|fetch| fetch.source = Some(contact.key));
            }
            ToValueStore::Lost(id, why) if self.fetches.remove(&id).is_some() => {
                self.lost.insert(id, why);
                self.announce(id);
            }
            ToValueStore::Keep(value) => match self.held.get_mut(&value.id) {
                Some(Held { is_kept: is_kept @ Some(false), .. }) => {
                    *is_kept = Some(true);
                    self.announce(value.id);
                }
                Some(_) => {}
                None => self.fetch(value).is_kept = true,
            },
            ToValueStore::Drop(id) => _ = self.held.remove(&id),
            ToValueStore::Lost(..) | ToValueStore::Send { .. } => {}
        }
    }
}

impl World {
    /// The stores whose processes are alive.
    pub(super) fn stores(&mut self) -> impl Iterator<Item = &mut Store> {
        let of_nodes = self.nodes.iter_mut().filter(|node| !node.is_dead).map(|node| &mut node.values);
        of_nodes.chain(self.owners.iter_mut().filter(|owner| !owner.has_ended()).map(|owner| &mut owner.values))
    }

    pub(super) fn step_value_stores(&mut self) {
        if !self.has_values {
            return;
        }
        let (now, mut random) = (self.now, self.random.fork());
        let mut stores: Vec<_> = self.stores().collect();
        for at in 0..stores.len() {
            let store = &mut *stores[at];
            for id in std::mem::take(&mut *store.unpinned.clone().lock()) {
                if let Some(held) = store.held.get_mut(&id) {
                    held.is_kept = Some(true);
                    store.announce(id);
                }
            }
            let spare = store.held.iter().find(|(_, held)| held.is_kept == Some(false)).map(|(id, _)| *id);
            if let Some(id) = spare.filter(|_| random.u8(..100) == 0) {
                store.held.remove(&id);
                store.announce(id);
            }
            for id in store.fetches.keys().copied().collect::<Vec<_>>() {
                step_fetch(&mut stores, at, id, now, random.u8(..3) == 0);
            }
        }
    }
}

fn step_fetch(stores: &mut [&mut Store], at: usize, id: ValueId, now: Time, may_end: bool) {
    let fetch = stores[at].fetches.get_mut(&id).unwrap();
    let Some(key) = fetch.source else {
        if now >= fetch.ask_at {
            fetch.ask_at = now + ms(100);
            stores[at].send(FromValueStore::Want(id));
        }
        return;
    };
    let source = stores.iter_mut().find(|store| store.location.map(key_of) == Some(key));
    let number = match source {
        _ if !may_end => return,
        Some(source) if source.held.contains_key(&id) => Some(source.held[&id].number),
        Some(source) if !source.fetches.contains_key(&id) => {
            source.announce(id);
            None
        }
        _ => None,
    };
    let store = &mut *stores[at];
    let Some(number) = number else { return store.fetches.get_mut(&id).unwrap().source = None };
    let Fetch { value, is_kept, .. } = store.fetches.remove(&id).unwrap();
    store.held.insert(id, Held { value, number, is_kept: Some(is_kept) });
    store.announce(id);
}
