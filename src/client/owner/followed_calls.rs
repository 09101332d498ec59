//! The calls of one handle that have inputs, or whose futures are inputs of other work.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::reply::Reply;
use crate::model::{Arguments, FailureKind, TaskResult, ValueRef};

#[derive(Default)]
pub struct FollowedCalls {
    /// The calls that wait for inputs, with how many each payload takes.
    held: BTreeMap<u64, Vec<usize>>,
    unfinished: BTreeMap<u64, Interest>,
    ended: VecDeque<TaskResult>,
}

/// Who takes the result of a task or a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    Event,
    Future,
    Both,
}

impl FollowedCalls {
    pub fn first_held(&self) -> Option<u64> {
        self.held.keys().next().copied()
    }

    pub fn hold(&mut self, number: u64, input_counts: Vec<usize>, interest: Interest) {
        self.held.insert(number, input_counts);
        self.unfinished.insert(number, interest);
    }

    pub fn arguments(&self, number: u64, payloads: &[Bytes], inputs: Vec<Bytes>) -> Option<Vec<Arguments>> {
        let mut inputs = inputs.into_iter();
        let of_payload = |(payload, count): (&Bytes, &usize)| Arguments {
            payload: payload.clone(),
            inputs: inputs.by_ref().take(*count).collect(),
        };
        Some(payloads.iter().zip(self.held.get(&number)?).map(of_payload).collect())
    }

    pub fn release(&mut self, number: u64) {
        self.held.remove(&number);
    }

    pub fn pass_on(&mut self, number: u64) {
        self.unfinished.insert(number, Interest::Both);
    }

    /// Returns whether the reply is an event. A value that other work needs stays on its node, and the reply is left
    /// with empty bytes in its place.
    pub fn finish(&mut self, reply: &mut Reply) -> bool {
        let Some(interest) = self.unfinished.remove(&reply.call) else { return true };
        self.held.remove(&reply.call);
        let value = reply.values.first().cloned().unwrap_or_default();
        if interest == Interest::Both && reply.failure.is_none() && ValueRef::decode(&value).is_some() {
            reply.values[0] = Bytes::new();
        }
        let result = match reply.failure.clone() {
            None if interest == Interest::Future && reply.values.len() > 1 => {
                let why = "the call went to several ranks, and a future has one result; call one rank";
                TaskResult::failed(FailureKind::Refused.because(why), Bytes::new())
            }
            Some(failure) => TaskResult::failed(failure, value),
            None => TaskResult { index: 0, value, detail: None },
        };
        self.ended.push_back(TaskResult { index: reply.call, ..result });
        interest != Interest::Future
    }

    pub fn next_ended(&mut self) -> Option<TaskResult> {
        self.ended.pop_front()
    }
}
