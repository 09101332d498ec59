//! The values that an owner needs. A claim lasts as long as the bytes of its reference do, so whatever holds those keeps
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
pub struct Claims {
    table: Mutex<Table>,
    has_outgoing: AtomicBool,
    pub wake_stream: Arc<Notify>,
}

#[derive(Default)]
struct Table {
    claimed: BTreeMap<ValueId, ValueRef>,
    outgoing: Vec<FromValueStore>,
}

struct Claim {
    reference: Bytes,
    id: ValueId,
    claims: Arc<Claims>,
}

impl AsRef<[u8]> for Claim {
    fn as_ref(&self) -> &[u8] {
        &self.reference
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.change(|table| {
            table.claimed.remove(&self.id);
            table.outgoing.push(FromValueStore::Release(self.id));
        });
    }
}

impl Claims {
    fn change(&self, change: impl FnOnce(&mut Table)) {
        let mut table = self.table.lock();
        change(&mut table);
        if !table.outgoing.is_empty() {
            self.has_outgoing.store(true, Ordering::Release);
            self.wake_stream.notify_one();
        }
    }

    /// Returns the same bytes, with a claim if they are a reference. Each value reaches its owner only once.
    pub fn claim(self: &Arc<Self>, reference: Bytes) -> Bytes {
        let Some(value) = ValueRef::decode(&reference) else { return reference };
        self.change(|table| {
            table.claimed.insert(value.id, value);
            table.outgoing.push(FromValueStore::Claim(value));
        });
        Bytes::from_owner(Claim { reference, id: value.id, claims: self.clone() })
    }

    /// Makes all claims again, for a new stream.
    pub fn restate(&self) {
        self.change(|table| table.outgoing = table.claimed.values().copied().map(FromValueStore::Claim).collect());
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
