//! The values that an owner needs. A need lasts as long as the bytes of its reference do, so whatever holds those keeps
//! the value: a future, an unfinished task, a job's context or an unread event.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{ValueId, ValueRef, value_messages::FromValueStore};

/// It has a lock of its own, since references are dropped both with and without the owner's.
#[derive(Default)]
pub struct Needs {
    table: Mutex<Table>,
    has_outgoing: AtomicBool,
    pub wake_stream: Arc<Notify>,
}

#[derive(Default)]
struct Table {
    needed: BTreeMap<ValueId, ValueRef>,
    outgoing: Vec<FromValueStore>,
}

struct Need {
    reference: Bytes,
    id: ValueId,
    needs: Arc<Needs>,
}

impl AsRef<[u8]> for Need {
    fn as_ref(&self) -> &[u8] {
        &self.reference
    }
}

impl Drop for Need {
    fn drop(&mut self) {
        self.needs.change(|table| {
            table.needed.remove(&self.id);
            table.outgoing.push(FromValueStore::Release(self.id));
        });
    }
}

impl Needs {
    fn change(&self, change: impl FnOnce(&mut Table)) {
        let mut table = self.table.lock();
        change(&mut table);
        if !table.outgoing.is_empty() {
            self.has_outgoing.store(true, Ordering::Release);
            self.wake_stream.notify_one();
        }
    }

    /// Returns the same bytes, which count as a need if they are a reference. Each value reaches its owner only once.
    pub fn add(self: &Arc<Self>, reference: Bytes) -> Bytes {
        let Some(value) = ValueRef::decode(&reference) else { return reference };
        self.change(|table| {
            table.needed.insert(value.id, value);
            table.outgoing.push(FromValueStore::Need(value));
        });
        Bytes::from_owner(Need { reference, id: value.id, needs: self.clone() })
    }

    /// States all needs again, for a new stream.
    pub fn restate(&self) {
        self.change(|table| table.outgoing = table.needed.values().copied().map(FromValueStore::Need).collect());
    }

    pub fn has_outgoing(&self) -> bool {
        self.has_outgoing.load(Ordering::Acquire)
    }

    pub fn take_outgoing(&self) -> Vec<FromValueStore> {
        let mut table = self.table.lock();
        self.has_outgoing.store(false, Ordering::Release);
        std::mem::take(&mut table.outgoing)
    }
}
