//! What a call to an actor brings back, and how the replies of a gang's ranks become one.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::model::{Channel, Detail, Failure, ValueRef, WaitingReason, limits};

/// What happens to a handle's calls. Each names its call by the number that `submit` returned.
#[derive(Debug)]
pub enum CallEvent {
    /// Each call has exactly one, and nothing follows it.
    Finished(Reply),
    Item {
        call: u64,
        value: Bytes,
    },
    Output {
        call: u64,
        rank: u32,
        channel: Channel,
        data: Bytes,
    },
    /// The call was asked to cancel, and goes on.
    NotCancelled(u64),
    /// The handle's calls cannot start just now.
    Waiting(WaitingReason),
    /// The actor has become ready, so the last reason to wait no longer holds.
    Ready,
}

/// How a call ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub call: u64,
    /// What the method returned: one value, or one for each rank. After a failure, the one value that came with it.
    pub values: Vec<Bytes>,
    /// For a gang, this is that of the first rank to fail. The others may still be running.
    pub failure: Option<Failure>,
    /// The rank that failed, if the call went to several.
    pub failed_rank: Option<u32>,
    /// The name of the node on which it failed, and the attempt of the member there.
    pub failed_on: Option<(String, u32)>,
}

impl Reply {
    pub(super) fn failed(call: u64, failure: Failure, value: Bytes) -> Self {
        Self { call, values: vec![value], failure: Some(failure), failed_rank: None, failed_on: None }
    }

    /// The values, unless the call failed.
    pub fn into_result(self) -> Result<Vec<Bytes>, Failure> {
        self.failure.map_or(Ok(self.values), Err)
    }
}

impl CallEvent {
    /// How many bytes it counts for while it is unread.
    pub fn weight(&self) -> usize {
        limits::TASK_OVERHEAD_BYTES
            + match self {
                Self::Finished(reply) => reply.values.iter().map(|value| ValueRef::size_of(value)).sum(),
                Self::Item { value: data, .. } | Self::Output { data, .. } => data.len(),
                Self::NotCancelled(_) | Self::Waiting(_) | Self::Ready => 0,
            }
    }
}

/// The replies that one call has had so far.
#[derive(Default)]
pub struct Replies {
    /// This is 0 until the call is sent.
    expected: u32,
    received: u32,
    by_rank: BTreeMap<u32, Bytes>,
    has_failed: bool,
}

impl Replies {
    pub fn expect(&mut self, count: u32) {
        self.expected = count;
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    pub fn is_complete(&self) -> bool {
        self.received >= self.expected
    }

    /// Whether a rank's failure has ended the call for its caller.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Returns the call's reply once it is known. A failure does not wait for the other ranks, which may be stuck in a
    /// collective.
    pub fn add(&mut self, call: u64, rank: u32, value: Bytes, detail: Option<&Detail>) -> Option<Reply> {
        let failure = detail.and_then(|detail| detail.failure.clone());
        let failed_on = || detail.map(|detail| (detail.node_name.clone(), detail.attempt));
        self.received += 1;
        let succeeded = |values| Reply { call, values, failure: None, failed_rank: None, failed_on: None };
        match failure {
            _ if self.has_failed => None,
            None if self.expected == 1 => Some(succeeded(vec![value])),
            None => {
                self.by_rank.insert(rank, value);
                self.is_complete().then(|| succeeded(std::mem::take(&mut self.by_rank).into_values().collect()))
            }
            Some(failure) if self.expected == 1 => {
                Some(Reply { failed_on: failed_on(), ..Reply::failed(call, failure, value) })
            }
            Some(failure) => {
                self.has_failed = true;
                self.by_rank.clear();
                let failure = Failure { message: format!("rank {rank}: {failure}"), ..failure };
                Some(Reply { failed_rank: Some(rank), failed_on: failed_on(), ..Reply::failed(call, failure, value) })
            }
        }
    }
}
