//! What value stores and the server say to each other. `proto/billet/v1/value.proto` documents each message.

use bytes::Bytes;

use super::{StoreKey, ValueId, ValueRef};

/// How to reach a value store.
#[derive(Clone, Debug, PartialEq)]
pub struct Contact {
    pub key: StoreKey,
    /// Its data port, as a host and a port. An owner has none.
    pub address: Option<String>,
    /// The certificate of that port, if it uses TLS.
    pub certificate: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FromValueStore {
    Contact(Contact),
    Need(ValueRef),
    Release(ValueId),
    Holds { value: ValueRef, is_kept: bool },
    Lacks(ValueId),
    Want(ValueId),
    CannotReach { value: ValueId, transfer: u64, offset: u64 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToValueStore {
    Source { value: ValueId, contact: Contact },
    Send { value: ValueId, transfer: u64, offset: u64, to: Contact },
    Keep(ValueRef),
    Drop(ValueId),
    Lost(ValueId, String),
}
