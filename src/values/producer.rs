//! Keeps a new value from being freed before its owner has heard of it.
//!
//! The reference in a task's result pins the value. The node keeps that result until the owner has acknowledged it, or
//! until it no longer counts. Only then is the server told of the value, and it frees one that nobody needs.

use std::{fs::File, sync::Arc};

use bytes::Bytes;

use super::{
    contents::Role,
    inputs::Values,
    memory::{self, Mapping},
    store::{ValueStore, failure},
};
use crate::{
    model::{Failure, FailureKind, ValueId, ValueRef},
    wire::values::random_id,
};

struct Pin {
    reference: Bytes,
    id: ValueId,
    store: Arc<ValueStore>,
}

impl AsRef<[u8]> for Pin {
    fn as_ref(&self) -> &[u8] {
        &self.reference
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.store.state.lock().promote(self.id, Role::New);
    }
}

impl Values for Arc<ValueStore> {
    fn open(&self, value: &ValueRef) -> Result<Mapping, Failure> {
        Mapping::private(&*self.memory_of(value, true)?, value.size).map_err(failure)
    }

    /// The reference pins the value.
    fn put(&self, parts: &[&[u8]]) -> Result<Bytes, Failure> {
        self.add(memory::create(parts).map_err(failure)?).map(|value| self.pin(value))
    }
}

impl ValueStore {
    fn pin(self: &Arc<Self>, value: ValueRef) -> Bytes {
        Bytes::from_owner(Pin { reference: value.encode(), id: value.id, store: self.clone() })
    }

    pub fn producer(self: &Arc<Self>) -> Producer {
        let id = random_id();
        self.state.lock().producers.insert(id, Default::default());
        Producer { id, store: self.clone() }
    }

    pub(super) fn add_for(&self, producer: u64, memory: File) -> Result<Bytes, Failure> {
        let value = self.add(memory.into())?;
        let mut state = self.state.lock();
        if state.producers.get_mut(&producer).map(|added| added.insert(value.id)).is_none() {
            state.contents.remove(value.id);
            return Err(FailureKind::Failed.because("the worker has been ended"));
        }
        Ok(value.encode())
    }
}

/// The agent's record of the values that one worker has added. Those that no result has named end with it.
pub struct Producer {
    id: u64,
    store: Arc<ValueStore>,
}

impl Producer {
    /// What the worker needs for its [`ValueAccess`](super::ValueAccess).
    pub fn access(&self) -> Bytes {
        [&self.store.key.0[..], &self.id.to_be_bytes()].concat().into()
    }

    /// If a result of the worker is a reference to a value that it has added, makes the result pin that value.
    pub fn pin(&self, result: &mut Bytes) {
        let Some(value) = ValueRef::decode(result) else { return };
        if self.store.state.lock().producers.get_mut(&self.id).is_some_and(|added| added.remove(&value.id)) {
            *result = self.store.pin(value);
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        for id in state.producers.remove(&self.id).into_iter().flatten() {
            state.contents.remove(id);
        }
    }
}
