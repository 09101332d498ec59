//! A worker's way to its node's value store.

use std::{fs::File, io, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    dialer::Dialer,
    inputs::Values,
    memory::{self, Mapping},
};
use crate::{
    model::{Arguments, Failure, FailureKind, StoreKey, ValueId, ValueRef},
    system::shortage,
    wire::data::request,
};

/// Each takes a descriptor.
const KEPT_INPUTS: usize = 8;

/// Opens the values that a worker is sent references to, and stores its large results.
pub struct ValueAccess {
    key: StoreKey,
    producer: u64,
    dialer: Dialer,
    /// The present task's inputs, each with its memory once that has been asked for.
    inputs: Mutex<Vec<(ValueId, Option<Arc<File>>)>>,
}

fn memory_in(inputs: &[(ValueId, Option<Arc<File>>)], wanted: ValueId) -> Option<Arc<File>> {
    inputs.iter().find(|(id, _)| *id == wanted)?.1.clone()
}

fn failure(error: io::Error) -> Failure {
    FailureKind::Failed.because(format!("cannot use the node's value store: {error}"))
}

impl ValueAccess {
    /// `access` comes from [`Producer::access`](super::Producer::access).
    pub(crate) fn new(access: &[u8]) -> Option<Self> {
        let (key, producer) = access.split_first_chunk()?;
        let producer = u64::from_be_bytes(producer.try_into().ok()?);
        Some(Self { key: StoreKey(*key), producer, dialer: Dialer::new(None), inputs: Mutex::default() })
    }

    /// Keeps the memory of the inputs that this task has in common with the last, which saves asking the store again.
    pub fn begin_task(&self, payload: &Bytes) {
        let given = Arguments::decode(payload).map(|arguments| arguments.inputs).unwrap_or_default();
        let ids = given.iter().filter_map(|input| Some(ValueRef::decode(input)?.id)).take(KEPT_INPUTS);
        let mut inputs = self.inputs.lock();
        *inputs = ids.map(|id| (id, memory_in(&inputs, id))).collect();
    }

    pub fn keeps_inputs(&self) -> bool {
        !self.inputs.lock().is_empty()
    }

    /// An idle worker must call this, or else it would keep a freed value's memory.
    pub fn release_inputs(&self) {
        self.inputs.lock().clear();
    }
}

impl Values for ValueAccess {
    fn open(&self, value: &ValueRef) -> Result<Mapping, Failure> {
        let kept = memory_in(&self.inputs.lock(), value.id);
        let memory = match kept {
            Some(memory) => memory,
            None => shortage::wait_out(|| self.dialer.open(self.key, value, true)).map_err(failure)??,
        };
        if let Some((_, kept)) = self.inputs.lock().iter_mut().find(|(id, _)| *id == value.id) {
            *kept = Some(memory.clone());
        }
        Mapping::private(&memory, value.size).map_err(failure)
    }

    /// The worker must send the reference as a result or an item.
    fn put(&self, parts: &[&[u8]]) -> Result<Bytes, Failure> {
        let memory = memory::create(parts).map_err(failure)?;
        let request = || request::Message::Add(request::Add { producer: self.producer });
        let add = || self.dialer.ask_locally(self.key, request(), Some(&memory));
        let (reply, _) = shortage::wait_out(add).map_err(failure)?;
        reply.failure().map_or(Ok(reply.reference), Err)
    }
}
