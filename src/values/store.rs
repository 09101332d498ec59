//! One value store: adding and opening values, staying within its budget, and doing what the server says.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use bytesize::ByteSize;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{
    arrival::{Arrival, Notice},
    connection::{STALL_TIMEOUT, spawn_thread},
    contents::{Contents, Entry, Role},
    dialer::Dialer,
    direct::DirectCaller,
    disk::Disk,
    fetch::Fetch,
    memory::Mapping,
    relay::Relay,
};
use crate::{
    model::{
        Failure, FailureKind, Location, StoreKey, ValueId, ValueRef,
        value_messages::{Contact, FromValueStore, ToValueStore},
    },
    transport::Settings,
    wire::values::{random, random_id},
};

/// How many threads get the values that a draining node hands over.
const KEEPERS: usize = 4;

pub struct Budget {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Where values go that do not fit the memory.
    pub folder: PathBuf,
    /// The store's name in errors, and what to do when it is full.
    pub title: String,
    pub remedy: &'static str,
}

pub struct ValueStore {
    pub(super) key: StoreKey,
    budget: Budget,
    pub(super) state: Mutex<State>,
    /// This is held while room is made, and is never taken under `state`.
    disk: Mutex<Disk>,
    pub(super) dialer: Dialer,
    pub(super) relay: Arc<Relay>,
    pub(super) direct_callers: OnceLock<mpsc::Sender<DirectCaller>>,
}

pub(super) struct State {
    /// This is `None` until the store is first welcomed, and once it is closed.
    location: Option<Location>,
    pub contact: Contact,
    pub contents: Contents,
    pub arrivals: FxHashMap<ValueId, Arc<Arrival>>,
    /// The values that each live producer has added, and whose results the agent has not read yet.
    pub producers: FxHashMap<u64, FxHashSet<ValueId>>,
    to_keep: VecDeque<ValueRef>,
    keepers: usize,
    to_free: Vec<Entry>,
    is_freeing: bool,
    /// This is `None` while there is no stream. The next one starts with all that the store holds.
    outgoing: Option<Vec<FromValueStore>>,
    wake_stream: Arc<Notify>,
    pub listeners: Vec<AbortOnDropHandle<()>>,
}

impl State {
    fn send(&mut self, message: FromValueStore) {
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.push(message);
            self.wake_stream.notify_one();
        }
    }

    pub fn report_lack(&mut self, id: ValueId) {
        self.send(FromValueStore::Lacks(id));
    }

    fn announce(&mut self, id: ValueId) {
        self.send(self.contents.get(id).and_then(Entry::announcement).unwrap_or(FromValueStore::Lacks(id)));
    }

    /// Makes the value a kept one, if it has this role now.
    pub fn promote(&mut self, id: ValueId, role: Role) {
        if self.contents.get(id).is_some_and(|entry| entry.role == role) {
            self.contents.change(id, |entry| entry.role = Role::Kept);
            self.announce(id);
        }
    }
}

pub fn failure(error: io::Error) -> Failure {
    FailureKind::Failed.because(format!("cannot get memory for a value: {error}"))
}

impl ValueStore {
    /// `wake_stream` is notified when `take_outgoing` has something. The store lives until it is closed.
    pub fn start(budget: Budget, settings: Settings, wake_stream: Arc<Notify>) -> io::Result<Arc<Self>> {
        let key = StoreKey(random());
        let state = State {
            location: None,
            contact: Contact { key, address: None, certificate: None },
            contents: Contents::default(),
            arrivals: FxHashMap::default(),
            producers: FxHashMap::default(),
            to_keep: VecDeque::new(),
            keepers: 0,
            to_free: Vec::new(),
            is_freeing: false,
            outgoing: None,
            wake_stream,
            listeners: Vec::new(),
        };
        let store = Arc::new(Self {
            key,
            disk: Mutex::new(Disk::new(budget.folder.clone(), budget.disk_bytes)),
            budget,
            state: Mutex::new(state),
            dialer: Dialer::new(Some(STALL_TIMEOUT)),
            relay: Relay::new(settings),
            direct_callers: OnceLock::new(),
        });
        let listener = store.listen_locally()?;
        store.state.lock().listeners.push(listener);
        Ok(store)
    }

    /// Tells the server, on a new stream, all that the store holds.
    pub fn welcome(&self, location: Location) {
        let state = &mut *self.state.lock();
        state.location = Some(location);
        let copies = state.contents.iter().filter_map(Entry::announcement);
        state.outgoing = Some(std::iter::once(FromValueStore::Contact(state.contact.clone())).chain(copies).collect());
    }

    pub fn disconnect(&self) {
        self.state.lock().outgoing = None;
    }

    /// Drops every value and ends every fetch, since the server has forgotten the store.
    pub fn clear(&self) {
        let state = &mut *self.state.lock();
        (state.location, state.outgoing, state.contents) = (None, None, Contents::default());
        state.to_keep.clear();
    }

    pub fn close(&self) {
        self.clear();
        self.state.lock().listeners.clear();
        self.dialer.close_idle();
    }

    pub fn take_outgoing(&self) -> Vec<FromValueStore> {
        self.state.lock().outgoing.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Returns false if the store has been cleared, so that no answer can come.
    pub(super) fn ask_server(&self, message: FromValueStore) -> bool {
        let mut state = self.state.lock();
        state.send(message);
        state.location.is_some()
    }

    /// Whether a value could be lost if the store closed now.
    pub fn keeps_any(&self) -> bool {
        self.state.lock().contents.keeps_any()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.state.lock().contents.memory_bytes()
    }

    /// Frees the memory of the values that another store keeps.
    pub fn drop_spare_copies(&self) {
        let mut state = self.state.lock();
        while let Some(id) = state.contents.victim().filter(|it| it.role == Role::Spare).map(|it| it.value.id) {
            state.contents.remove(id);
            state.report_lack(id);
        }
    }

    pub fn receive(self: &Arc<Self>, message: ToValueStore) {
        match message {
            ToValueStore::Source { value, contact } => self.tell_arrival(value, Notice::Source(contact)),
            ToValueStore::Lost(value, why) => self.tell_arrival(value, Notice::Lost(why)),
            ToValueStore::Send { value, transfer, offset, to } => {
                self.spawn(move |store| _ = store.supply(value, transfer, offset, &to));
            }
            ToValueStore::Keep(value) => {
                let state = &mut *self.state.lock();
                state.to_keep.push_back(value);
                if state.keepers < KEEPERS && self.spawn(Self::keep_all) {
                    state.keepers += 1;
                }
            }
            ToValueStore::Drop(value) => {
                let state = &mut *self.state.lock();
                let Some(entry) = state.contents.remove(value) else { return };
                // Freeing a spilled or a large value takes milliseconds, which the stream's thread does not have.
                if entry.extent.is_some() || entry.value.size > 16 << 20 {
                    state.to_free.push(entry);
                    state.is_freeing = state.is_freeing || self.spawn(Self::free_all);
                }
            }
        }
    }

    fn free_all(&self) {
        let mut state = self.state.lock();
        while let Some(entry) = state.to_free.pop() {
            MutexGuard::unlocked(&mut state, || drop(entry));
        }
        state.is_freeing = false;
    }

    /// Returns false if the process is short of threads. Whoever asked for the work asks again.
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> bool {
        let store = self.clone();
        spawn_thread(move || work(&store)).is_ok()
    }

    pub(super) fn tell_arrival(&self, id: ValueId, notice: Notice) {
        self.state.lock().arrivals.get(&id).inspect(|arrival| arrival.tell(notice));
    }

    fn keep_all(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(value) = state.to_keep.pop_front() else {
                state.keepers -= 1;
                return;
            };
            let has_it = state.contents.get(value.id).is_some();
            drop(state);
            let memory = if has_it { None } else { self.memory_of(&value, true).ok() };
            let mut state = self.state.lock();
            // Another value that has arrived since may have pushed this one out.
            let is_gone = state.contents.get(value.id).is_none();
            state.promote(value.id, Role::Spare);
            drop(state);
            if let Some(memory) = memory.filter(|_| is_gone) {
                _ = self.admit(value, Role::Kept, memory);
            }
        }
    }

    /// Takes in the memory of a value that has just been made.
    pub(super) fn add(&self, memory: Arc<File>) -> Result<ValueRef, Failure> {
        let origin = self.state.lock().location.ok_or(FailureKind::Failed.because("the value store is closed"))?;
        let size = memory.metadata().map_err(failure)?.len();
        let value = ValueRef { id: ValueId(random_id()), size, origin, key: self.key };
        self.admit(value, Role::New, memory).map(|()| value)
    }

    pub(super) fn memory_of(&self, value: &ValueRef, may_fetch: bool) -> Result<Arc<File>, Failure> {
        let mut state = self.state.lock();
        let (memory, extent) = state.contents.change(value.id, |it| (it.memory.clone(), it.extent.clone())).unzip();
        if let Some(memory) = memory.flatten() {
            return Ok(memory);
        }
        if let Some(arrival) = state.arrivals.get(&value.id).cloned() {
            drop(state);
            return arrival.wait();
        }
        if extent.is_none() && !may_fetch {
            state.report_lack(value.id);
            return Err(value.lost("it is gone"));
        }
        let (arrival, notices) = Arrival::new(value.size);
        state.arrivals.insert(value.id, arrival.clone());
        drop(state);

        let outcome = match extent.flatten() {
            Some(extent) => extent
                .restore()
                .map_err(|error| value.lost(&format!("{} cannot read it back: {error}", self.budget.title))),
            None => Fetch::new(self, value, &arrival, notices).run(),
        };
        match &outcome {
            // Without room for a copy, the value still serves those who wait for it.
            Ok(memory) => _ = self.admit(*value, Role::Spare, memory.clone()),
            Err(_) => self.state.lock().announce(value.id),
        }
        self.state.lock().arrivals.remove(&value.id);
        arrival.finish(outcome.clone());
        outcome
    }

    /// Puts a value into the store's memory, and moves others out to make room. `role` is for a value that is new here.
    fn admit(&self, value: ValueRef, role: Role, memory: Arc<File>) -> Result<(), Failure> {
        let mut disk = self.disk.lock();
        let made_room = self.make_room(value.size, &mut disk);
        let mut state = self.state.lock();
        if made_room.is_ok() && state.location.is_some() {
            let (role, extent) = state.contents.get(value.id).map_or((role, None), |it| (it.role, it.extent.clone()));
            state.contents.insert(Entry { value, role, memory: Some(memory), extent });
        }
        if state.contents.get(value.id).map_or(role, |entry| entry.role) != Role::New {
            state.announce(value.id);
        }
        made_room.map_err(|why| {
            let Budget { title, remedy, memory_bytes, .. } = &self.budget;
            let sizes = [value.size, state.contents.memory_bytes(), *memory_bytes, disk.used()];
            let [size, in_memory, budget, on_disk] = sizes.map(ByteSize);
            FailureKind::Failed.because(format!(
                "{title} has no room for a value of {size}: it holds {in_memory} in memory, where its budget is {budget}, \
                 and {on_disk} on disk, and {why}; drop futures that are no longer needed, or {remedy}"
            ))
        })
    }

    /// A value that is larger than the whole budget gets the memory to itself.
    fn make_room(&self, size: u64, disk: &mut Disk) -> anyhow::Result<()> {
        // Each value in memory takes a descriptor.
        let most_values = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
        loop {
            let mut state = self.state.lock();
            let contents = &state.contents;
            let fits =
                contents.memory_bytes() + size <= self.budget.memory_bytes && contents.count_in_memory() < most_values;
            let Some(Entry { value, role, memory, extent }) = contents.victim().filter(|_| !fits).cloned() else {
                return Ok(());
            };
            if role == Role::Spare {
                state.contents.remove(value.id);
                state.report_lack(value.id);
                continue;
            }
            drop(state);
            let extent = match (extent, memory) {
                (None, Some(memory)) => Some(disk.write(Mapping::private(&memory, value.size)?.as_ref())?.into()),
                (extent, _) => extent,
            };
            self.state.lock().contents.change(value.id, |entry| (entry.memory, entry.extent) = (None, extent));
        }
    }
}
