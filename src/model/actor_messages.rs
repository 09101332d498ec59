//! What owners, the server and agents say about actors. `proto/` documents each message.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{
    ActorId, ActorSpec, Failure, HandleId, LeaseId, MethodCall, OwnerId,
    messages::{Grant, Rank},
    value_messages::Contact,
};

/// A reply's index has the rank in this many low bits, and the call's number above them.
const RANK_BITS: u32 = 20;
pub const CALL_NUMBERS: u64 = 1 << (u64::BITS - RANK_BITS);

pub fn reply_index(number: u64, rank: u32) -> u64 {
    number << RANK_BITS | u64::from(rank)
}

/// Returns the call's number and the rank.
pub fn split_reply_index(index: u64) -> (u64, u32) {
    (index >> RANK_BITS, (index % (1 << RANK_BITS)) as u32)
}

/// Each request has the number of its call.
#[derive(Clone, Debug)]
pub enum Request {
    Call(u64, MethodCall),
    Cancel(u64),
    Consumed { number: u64, bytes: u64 },
}

#[derive(Clone, Debug)]
pub enum FromHandle {
    Open { actor: ActorId, sent_to: Option<u64> },
    Requests { route: u64, requests: Vec<Request> },
    Close,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub state: RouteState,
    pub cutoff: Option<Cutoff>,
}

#[derive(Clone, Debug)]
pub enum RouteState {
    Closed,
    Open { id: u64, incarnation: u64, members: u32, direct: Option<Arc<DirectRoute>> },
    Ended(Failure),
}

/// Where an actor's only member can be called without the server.
#[derive(Debug)]
pub struct DirectRoute {
    pub lease: LeaseId,
    pub contact: Contact,
}

#[derive(Clone, Debug)]
pub struct Cutoff {
    pub incarnation: u64,
    pub first_unstarted: u64,
    pub cause: Failure,
}

#[derive(Clone, Debug)]
pub enum ToActor {
    Start { spec: Arc<ActorSpec>, attempt: u32, members: Vec<NewMember> },
    Requests { handle: HandleId, owner: OwnerId, requests: Vec<Request> },
    CloseHandle(HandleId),
    Close(LeaseId),
    Kill(LeaseId),
    Evict(LeaseId, super::Eviction),
    Forget(LeaseId),
}

#[derive(Clone, Debug)]
pub struct NewMember {
    pub index: u32,
    pub grant: Grant,
    pub rank: Option<Box<Rank>>,
}

#[derive(Clone, Debug)]
pub struct MemberReport {
    pub actor: ActorId,
    pub lease: LeaseId,
    pub pid: u32,
    pub state: MemberState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MemberState {
    Starting,
    Constructing,
    Ready,
    Busy,
    Ended(Box<MemberEnd>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemberEnd {
    /// `None` if the member was told to stop, and did so cleanly.
    pub failure: Option<Failure>,
    pub constructor_value: Bytes,
    pub first_unstarted: BTreeMap<HandleId, u64>,
}

/// What a node has of actors, which it says on each new stream.
#[derive(Clone, Debug, Default)]
pub struct HeldActors {
    pub members: Vec<MemberReport>,
    pub handles: Vec<(HandleId, ActorId, OwnerId)>,
}
