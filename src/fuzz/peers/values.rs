//! What such agents and owners say about values.

use super::Rogues;
use crate::{
    model::{
        Location, NodeId, OwnerId, StoreKey, ValueId, ValueRef,
        messages::{FromNode, FromOwner},
        value_messages::{Contact, FromValueStore},
    },
    wire::api,
};

impl Rogues {
    pub(super) fn talk_of_values(&mut self) {
        let (id, key) = (ValueId(self.small()), StoreKey([0; 16]));
        let origins = [Location::Node(NodeId(self.small())), Location::Owner(OwnerId(self.small()))];
        let value = ValueRef { id, size: self.random.u64(..), origin: self.random.choice(origins).unwrap(), key };
        let messages = [
            FromValueStore::Contact(Contact { key, address: Some("host:1".into()), certificate: None }),
            FromValueStore::Need(value),
            FromValueStore::Release(id),
            FromValueStore::Holds { value, is_kept: self.random.bool() },
            FromValueStore::Lacks(id),
            FromValueStore::Want(id),
            FromValueStore::CannotReach { value: id, transfer: 1, offset: 0 },
        ];
        let (message, peer) = (self.random.choice(messages).unwrap(), self.small());
        if self.random.bool() {
            let message = self.transmit::<api::FromNode, _>(FromNode::Values(message));
            message.into_iter().for_each(|message| self.scheduler.node_message(NodeId(peer), message));
        } else {
            let message = self.transmit::<api::FromOwner, _>(FromOwner::Values(message));
            message.into_iter().for_each(|message| self.scheduler.owner_message(OwnerId(peer), message));
        }
    }
}
