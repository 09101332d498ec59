//! What a member has to tell its callers, on its way into the report buffers.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use smol_str::SmolStr;

use super::Member;
use crate::{
    agent::state::reports::{Batched, ReportBuffers},
    model::{
        Channel, Detail, Failure, FailureKind, JobId, LeaseId, OutputChunk, OwnerId, Recipient, TaskResult,
        failure_kind_of, limits,
        messages::{ReportBody, ValuePiece},
        shorten,
    },
    wire::api::from_worker,
};

/// A larger value is sent in pieces, so that it holds up nothing else on the node's stream.
const WHOLE_VALUE_BYTES: usize = 64 << 10;

/// Names a call in reports.
#[derive(Clone, Copy)]
pub struct ReplyTo {
    pub owner: OwnerId,
    /// The call's handle, or for a pool its job.
    pub job: JobId,
    pub index: u64,
    pub run: u64,
}

pub struct Replies<'a> {
    pub rank: u32,
    lease: LeaseId,
    node_name: SmolStr,
    attempt: u32,
    reports: &'a mut ReportBuffers,
    has_lacked_room: bool,
}

/// Returns a call's value, and its failure if it has one.
pub fn outcome_of(
    from_worker::Result { value, error, cancelled, .. }: from_worker::Result,
) -> (Bytes, Option<Failure>) {
    if let Err(error) = limits::check("bytes in the call's value", value.len(), limits::PAYLOAD_BYTES) {
        return (Bytes::new(), Some(FailureKind::Failed.because(error.message)));
    }
    let failure = error.map(|error| failure_kind_of(&value).because(shorten(&error, limits::MESSAGE_BYTES)));
    (value, failure.or_else(|| cancelled.then(Failure::cancelled)))
}

impl<'a> Replies<'a> {
    pub fn new(member: &Member, reports: &'a mut ReportBuffers) -> Self {
        Self {
            rank: member.index,
            lease: member.grant.lease,
            node_name: member.node_name.clone(),
            attempt: member.attempt,
            reports,
            has_lacked_room: false,
        }
    }

    pub fn has_room(&mut self, owner: OwnerId) -> bool {
        let has_room = self.reports.has_room(Recipient::Owner(owner));
        self.has_lacked_room |= !has_room;
        has_room
    }

    /// Whether `has_room` has ever said no. The member must then be woken once reports have been sent.
    pub fn has_lacked_room(&self) -> bool {
        self.has_lacked_room
    }

    fn append(&mut self, call: ReplyTo, body: ReportBody) {
        self.reports.append_for(Recipient::Owner(call.owner), call.job, self.lease, body, Duration::ZERO);
    }

    pub fn output(&mut self, call: ReplyTo, channel: Channel, data: Bytes) {
        self.append(call, ReportBody::Output(OutputChunk { index: call.index, run: call.run, channel, data }));
    }

    pub fn not_cancelled(&mut self, call: ReplyTo) {
        self.append(call, ReportBody::NotCancelled(call.index));
    }

    /// Sends a large value ahead in pieces. Returns what is left to go with the result.
    pub fn send_if_large(&mut self, call: ReplyTo, value: Bytes) -> Bytes {
        if value.len() <= WHOLE_VALUE_BYTES {
            return value;
        }
        for piece in ValuePiece::split(call.index, call.run, value) {
            self.append(call, ReportBody::Value(piece));
        }
        Bytes::new()
    }

    fn add(&mut self, call: ReplyTo, kind: Batched, value: Bytes, detail: Option<Arc<Detail>>) {
        let result = TaskResult { index: call.index, value: self.send_if_large(call, value), detail };
        self.reports.add_to_batch(Recipient::Owner(call.owner), call.job, self.lease, kind, result);
    }

    pub fn item(&mut self, call: ReplyTo, value: Bytes) {
        self.add(call, Batched::Items, value, None);
    }

    pub fn result(&mut self, call: ReplyTo, value: Bytes, failure: Option<Failure>) {
        let detail = failure.map(|failure| {
            Arc::new(Detail {
                failure: Some(failure),
                node_name: self.node_name.to_string(),
                attempt: self.attempt,
                ..Detail::default()
            })
        });
        self.add(call, Batched::Results, value, detail);
    }
}
