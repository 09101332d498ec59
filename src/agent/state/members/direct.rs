//! The calls that have reached a member without the server.
//!
//! Only a plain result goes back the same way. It is kept until the handle's next direct call shows that it has arrived.
//! Whatever else happens first, the call *falls back*: its result becomes an ordinary report, in its place among the
//! handle's others. So a lost reply is only late, and the owner drops one that it gets twice.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::replies::{Replies, ReplyTo};
use crate::{
    model::{Failure, HandleId, ValueRef, actor_messages::split_reply_index, limits},
    wire::data::{DirectReply, direct_reply::Outcome},
};

#[derive(Default)]
pub struct DirectCalls {
    latest: BTreeMap<HandleId, Stage>,
    unsent: Vec<(HandleId, DirectReply)>,
}

enum Stage {
    Unfinished(u64),
    Answered(ReplyTo, Bytes),
}

impl DirectCalls {
    pub fn begin(&mut self, handle: HandleId, number: u64) {
        self.latest.insert(handle, Stage::Unfinished(number));
    }

    pub fn forget(&mut self, handle: HandleId) {
        self.latest.remove(&handle);
    }

    /// Sends any call's result, directly if it can.
    pub fn finish(&mut self, call: ReplyTo, value: Bytes, failure: Option<Failure>, replies: &mut Replies) {
        let is_plain =
            || failure.is_none() && value.len() <= limits::DIRECT_BYTES && ValueRef::decode(&value).is_none();
        match self.latest.get(&call.job) {
            Some(&Stage::Unfinished(number)) if number == split_reply_index(call.index).0 && is_plain() => {
                self.unsent.push((call.job, DirectReply { number, outcome: Some(Outcome::Value(value.clone())) }));
                self.latest.insert(call.job, Stage::Answered(call, value));
            }
            _ => {
                self.fall_back(call.job, replies);
                replies.result(call, value, failure);
            }
        }
    }

    pub fn fall_back(&mut self, handle: HandleId, replies: &mut Replies) {
        match self.latest.remove(&handle) {
            Some(Stage::Unfinished(number)) => self.unsent.push((handle, DirectReply { number, outcome: None })),
            Some(Stage::Answered(call, value)) => replies.result(call, value, None),
            None => {}
        }
    }

    pub fn fall_back_all(&mut self, replies: &mut Replies) {
        while let Some(&handle) = self.latest.keys().next() {
            self.fall_back(handle, replies);
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_unsent(&mut self) -> Vec<(HandleId, DirectReply)> {
        std::mem::take(&mut self.unsent)
    }
}
