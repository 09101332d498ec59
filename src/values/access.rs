//! A worker's way to its node's value store.

use std::io;

use bytes::Bytes;

use super::{
    dialer::Dialer,
    inputs::Values,
    memory::{self, Mapping},
};
use crate::{
    model::{Failure, FailureKind, StoreKey, ValueRef},
    system::shortage,
    wire::data::request,
};

/// Opens the values that a worker is sent references to, and stores its large results.
pub struct ValueAccess {
    key: StoreKey,
    producer: u64,
    dialer: Dialer,
}

fn failure(error: io::Error) -> Failure {
    FailureKind::Failed.because(format!("cannot use the node's value store: {error}"))
}

impl ValueAccess {
    /// `access` comes from [`Producer::access`](super::Producer::access).
    pub(crate) fn new(access: &[u8]) -> Option<Self> {
        let (key, producer) = access.split_first_chunk()?;
        let producer = u64::from_be_bytes(producer.try_into().ok()?);
        Some(Self { key: StoreKey(*key), producer, dialer: Dialer::new(None) })
    }
}

impl Values for ValueAccess {
    fn open(&self, value: &ValueRef) -> Result<Mapping, Failure> {
        let memory = shortage::wait_out(|| self.dialer.open(self.key, value, true)).map_err(failure)??;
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
