//! The messages between value stores and the server, on the wire.

use super::{
    api::{self, from_value_store as from, to_value_store as to},
    values::{non_empty, required},
};
use crate::model::{
    Error, Result, StoreKey, ValueId, ValueRef, limits,
    value_messages::{Contact, FromValueStore, ToValueStore},
};

/// The server keeps each store's contact. A certificate of Billet's own takes a tenth of this.
const CONTACT_BYTES: usize = 4096;

fn reference_from(bytes: &[u8]) -> Result<ValueRef> {
    ValueRef::decode(bytes).ok_or_else(|| Error::invalid("a value's reference is malformed"))
}

pub fn contact_to(Contact { key, address, certificate }: Contact) -> api::ValueContact {
    api::ValueContact {
        key: key.0.to_vec().into(),
        address: address.unwrap_or_default(),
        certificate: certificate.unwrap_or_default(),
    }
}

pub fn contact_from(contact: Option<api::ValueContact>) -> Result<Contact> {
    let api::ValueContact { key, address, certificate } = required(contact, "a value store's contact")?;
    limits::check("bytes in a value store's contact", address.len() + certificate.len(), CONTACT_BYTES)?;
    Ok(Contact {
        key: StoreKey(key[..].try_into().map_err(|_| Error::invalid("a value store's key must have 16 bytes"))?),
        address: non_empty(address),
        // The bytes are copied, so that the frame that they came in is not kept.
        certificate: (!certificate.is_empty()).then(|| certificate.to_vec().into()),
    })
}

impl From<FromValueStore> for api::FromValueStore {
    fn from(message: FromValueStore) -> Self {
        let message = match message {
            FromValueStore::Contact(contact) => from::Message::Contact(contact_to(contact)),
            FromValueStore::Need(value) => from::Message::Need(value.encode()),
            FromValueStore::Release(value) => from::Message::Release(value.0),
            FromValueStore::Holds { value, is_kept } => {
                from::Message::Holds(from::Holds { reference: value.encode(), is_kept })
            }
            FromValueStore::Lacks(value) => from::Message::Lacks(value.0),
            FromValueStore::Want(value) => from::Message::Want(value.0),
            FromValueStore::CannotReach { value, transfer, offset } => {
                from::Message::CannotReach(from::CannotReach { value: value.0, transfer, offset })
            }
        };
        Self { message: Some(message) }
    }
}

pub fn from_value_store(message: api::FromValueStore) -> Result<Option<FromValueStore>> {
    let Some(message) = message.message else { return Ok(None) };
    Ok(Some(match message {
        from::Message::Contact(contact) => FromValueStore::Contact(contact_from(Some(contact))?),
        from::Message::Need(reference) => FromValueStore::Need(reference_from(&reference)?),
        from::Message::Release(value) => FromValueStore::Release(ValueId(value)),
        from::Message::Holds(from::Holds { reference, is_kept }) => {
            FromValueStore::Holds { value: reference_from(&reference)?, is_kept }
        }
        from::Message::Lacks(value) => FromValueStore::Lacks(ValueId(value)),
        from::Message::Want(value) => FromValueStore::Want(ValueId(value)),
        from::Message::CannotReach(from::CannotReach { value, transfer, offset }) => {
            FromValueStore::CannotReach { value: ValueId(value), transfer, offset }
        }
    }))
}

impl From<ToValueStore> for api::ToValueStore {
    fn from(message: ToValueStore) -> Self {
        let message = match message {
            ToValueStore::Source { value, contact } => {
                to::Message::Source(to::Source { value: value.0, contact: Some(contact_to(contact)) })
            }
            ToValueStore::Send { value, transfer, offset, to } => {
                to::Message::Send(to::Send { value: value.0, transfer, offset, to: Some(contact_to(to)) })
            }
            ToValueStore::Keep(value) => to::Message::Keep(value.encode()),
            ToValueStore::Drop(value) => to::Message::Drop(value.0),
            ToValueStore::Lost(value, reason) => to::Message::Lost(to::Lost { value: value.0, reason }),
        };
        Self { message: Some(message) }
    }
}

pub fn to_value_store(message: api::ToValueStore) -> Result<Option<ToValueStore>> {
    let Some(message) = message.message else { return Ok(None) };
    Ok(Some(match message {
        to::Message::Source(to::Source { value, contact }) => {
            ToValueStore::Source { value: ValueId(value), contact: contact_from(contact)? }
        }
        to::Message::Send(to::Send { value, transfer, offset, to }) => {
            ToValueStore::Send { value: ValueId(value), transfer, offset, to: contact_from(to)? }
        }
        to::Message::Keep(reference) => ToValueStore::Keep(reference_from(&reference)?),
        to::Message::Drop(value) => ToValueStore::Drop(ValueId(value)),
        to::Message::Lost(to::Lost { value, reason }) => ToValueStore::Lost(ValueId(value), reason),
    }))
}
