//! The streams' messages about actors on the wire.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{
    Decode,
    api::{self, actor_request, actor_route, member_report::State, to_actor},
    sharing::{eviction_from, eviction_to},
    value_messages::{contact_from, contact_to},
    values::*,
};
use crate::model::{
    ActorId, Error, HandleId, JobId, LeaseId, MethodCall, OwnerId, Payloads, Result,
    actor_messages::{
        CALL_NUMBERS, Cutoff, DirectRoute, MemberEnd, MemberReport, MemberState, NewMember, Request, Route, RouteState,
        ToActor,
    },
};

pub fn requests_to(requests: Vec<Request>) -> Vec<api::ActorRequest> {
    let to = |request| {
        let (number, request) = match request {
            Request::Call(number, MethodCall { method, payloads, is_stream: stream }) => {
                let (payloads, rank) = match payloads {
                    Payloads::All(payload) => (vec![payload], None),
                    Payloads::Rank(rank, payload) => (vec![payload], Some(rank)),
                    Payloads::Each(payloads) => (payloads, None),
                };
                (number, actor_request::Request::Call(actor_request::Call { method, payloads, rank, stream }))
            }
            Request::Cancel(number) => (number, actor_request::Request::Cancel(actor_request::Cancel {})),
            Request::Consumed { number, bytes } => (number, actor_request::Request::Consumed(bytes)),
        };
        api::ActorRequest { number, request: Some(request) }
    };
    requests.into_iter().map(to).collect()
}

pub fn requests_from(requests: Vec<api::ActorRequest>) -> Result<Vec<Request>> {
    let from = |api::ActorRequest { number, request }| {
        if number >= CALL_NUMBERS {
            return Err(Error::invalid("a call's number is too high"));
        }
        Ok(match required(request, "an actor's request")? {
            actor_request::Request::Call(actor_request::Call { method, mut payloads, rank, stream }) => {
                let payloads = match (payloads.len(), rank) {
                    (1, None) => Payloads::All(payloads.remove(0)),
                    (1, Some(rank)) => Payloads::Rank(rank, payloads.remove(0)),
                    (2.., None) => Payloads::Each(payloads),
                    _ => return Err(Error::invalid("a call has one payload, or one for each rank")),
                };
                Request::Call(number, MethodCall { method, payloads, is_stream: stream })
            }
            actor_request::Request::Cancel(_) => Request::Cancel(number),
            actor_request::Request::Consumed(bytes) => Request::Consumed { number, bytes },
        })
    };
    requests.into_iter().map(from).collect()
}

pub fn route_to(handle: HandleId, Route { state, cutoff }: Route) -> api::ActorRoute {
    let cutoff = cutoff.map(|Cutoff { incarnation, first_unstarted, cause }| actor_route::Cutoff {
        incarnation,
        first_unstarted,
        cause: Some(cause.into()),
    });
    let state = match state {
        RouteState::Closed => None,
        RouteState::Open { id, incarnation, members, direct } => {
            let direct = direct
                .map(|it| actor_route::Direct { lease: it.lease.0, contact: Some(contact_to(it.contact.clone())) });
            Some(actor_route::State::Open(actor_route::Open { id, incarnation, members, direct }))
        }
        RouteState::Ended(failure) => Some(actor_route::State::Ended(failure.into())),
    };
    api::ActorRoute { handle: handle.0, cutoff, state }
}

fn direct_route_from(actor_route::Direct { lease, contact }: actor_route::Direct) -> Result<Arc<DirectRoute>> {
    Ok(Arc::new(DirectRoute { lease: LeaseId(lease), contact: contact_from(contact)? }))
}

impl TryFrom<api::ActorRoute> for Route {
    type Error = Error;

    fn try_from(route: api::ActorRoute) -> Result<Self> {
        let cutoff = route.cutoff.map(|actor_route::Cutoff { incarnation, first_unstarted, cause }| Cutoff {
            incarnation,
            first_unstarted,
            cause: cause.unwrap_or_default().into(),
        });
        let state = match route.state {
            None => RouteState::Closed,
            Some(actor_route::State::Open(actor_route::Open { id, incarnation, members, direct })) => {
                RouteState::Open { id, incarnation, members, direct: direct.map(direct_route_from).transpose()? }
            }
            Some(actor_route::State::Ended(failure)) => RouteState::Ended(failure.into()),
        };
        Ok(Self { state, cutoff })
    }
}

pub fn to_actor(actor: ActorId, message: ToActor) -> api::ToActor {
    let message = match message {
        ToActor::Start { spec, attempt, members } => {
            let members = members.into_iter().map(|NewMember { index, grant, rank }| to_actor::start::Member {
                index,
                lease: Some(grant.into()),
                rank: rank.map(|rank| (*rank).into()),
            });
            let spec = Some(spec.as_ref().into());
            to_actor::Message::Start(to_actor::Start { spec, attempt, members: members.collect() }.into())
        }
        ToActor::Requests { handle, owner, requests } => to_actor::Message::Requests(to_actor::Requests {
            handle: handle.0,
            owner: owner.0,
            requests: requests_to(requests),
        }),
        ToActor::CloseHandle(handle) => to_actor::Message::CloseHandle(handle.0),
        ToActor::Close(lease) => to_actor::Message::Close(lease.0),
        ToActor::Kill(lease) => to_actor::Message::Kill(lease.0),
        ToActor::Evict(lease, eviction) => to_actor::Message::Evict(eviction_to(lease, eviction)),
        ToActor::Forget(lease) => to_actor::Message::Forget(lease.0),
    };
    api::ToActor { actor: actor.0, message: Some(message) }
}

impl Decode<ToActor> for api::ToActor {
    fn decode(self) -> Result<Option<ToActor>> {
        let Some(message) = self.message else { return Ok(None) };
        Ok(Some(match message {
            to_actor::Message::Start(start) => {
                let to_actor::Start { spec, attempt, members } = *start;
                let members = members.into_iter().map(|to_actor::start::Member { index, lease, rank }| {
                    let rank = rank.map(|rank| rank.try_into().map(Box::new)).transpose()?;
                    Result::<_>::Ok(NewMember { index, grant: required(lease, "the lease")?.try_into()?, rank })
                });
                let spec = Arc::new(required(spec, "the actor's spec")?.try_into()?);
                ToActor::Start { spec, attempt, members: members.try_collect()? }
            }
            to_actor::Message::Requests(to_actor::Requests { handle, owner, requests }) => {
                ToActor::Requests { handle: JobId(handle), owner: OwnerId(owner), requests: requests_from(requests)? }
            }
            to_actor::Message::CloseHandle(handle) => ToActor::CloseHandle(JobId(handle)),
            to_actor::Message::Close(lease) => ToActor::Close(LeaseId(lease)),
            to_actor::Message::Kill(lease) => ToActor::Kill(LeaseId(lease)),
            to_actor::Message::Evict(order) => eviction_from(order).map(|(lease, it)| ToActor::Evict(lease, it))?,
            to_actor::Message::Forget(lease) => ToActor::Forget(LeaseId(lease)),
        }))
    }
}

pub fn by_handle_to(numbers: &BTreeMap<HandleId, u64>) -> BTreeMap<u64, u64> {
    numbers.iter().map(|(handle, number)| (handle.0, *number)).collect()
}

pub fn by_handle_from(numbers: BTreeMap<u64, u64>) -> BTreeMap<HandleId, u64> {
    numbers.into_iter().map(|(handle, number)| (JobId(handle), number)).collect()
}

impl From<MemberReport> for api::MemberReport {
    fn from(MemberReport { actor, lease, pid, state }: MemberReport) -> Self {
        let (state, end) = match state {
            MemberState::Starting => (State::Unspecified, MemberEnd::default()),
            MemberState::Constructing => (State::Constructing, MemberEnd::default()),
            MemberState::Ready => (State::Ready, MemberEnd::default()),
            MemberState::Busy => (State::Busy, MemberEnd::default()),
            MemberState::Ended(end) => (State::Ended, *end),
        };
        Self {
            actor: actor.0,
            lease: lease.0,
            state: state.into(),
            pid,
            failure: end.failure.map(Into::into),
            constructor_value: end.constructor_value,
            first_unstarted: by_handle_to(&end.first_unstarted),
        }
    }
}

impl From<api::MemberReport> for MemberReport {
    fn from(report: api::MemberReport) -> Self {
        let state = match report.state() {
            State::Unspecified => MemberState::Starting,
            State::Constructing => MemberState::Constructing,
            State::Ready => MemberState::Ready,
            State::Busy => MemberState::Busy,
            State::Ended => MemberState::Ended(Box::new(MemberEnd {
                failure: report.failure.map(Into::into),
                constructor_value: report.constructor_value,
                first_unstarted: by_handle_from(report.first_unstarted),
            })),
        };
        Self { actor: ActorId(report.actor), lease: LeaseId(report.lease), pid: report.pid, state }
    }
}
