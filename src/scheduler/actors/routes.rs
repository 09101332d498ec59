//! Whether calls can go to one object or a gang, and what its callers are told.
//!
//! The server keeps no call. It passes requests on while a *route* is open, and closes the route whenever one could
//! have been lost. Each new route makes callers send their unfinished calls again, so no call can overtake another.

use std::{collections::BTreeMap, sync::Arc};

use super::{ActorTable, actor::Actor};
use crate::{
    model::{
        ActorId, Failure, FailureKind, HandleId, MethodCall, NodeId, Payloads, Time,
        actor_messages::{Cutoff, DirectRoute, Request, Route, RouteState},
        records::{ActorPhase, ActorRecord, StopMode},
    },
    scheduler::ids::Ids,
};

pub struct OpenRoute {
    id: u64,
    /// The indexes of the members on each node.
    nodes: BTreeMap<NodeId, Vec<u32>>,
}

/// What the calls that wait for an ended actor fail with.
pub fn ended_failure(record: &ActorRecord) -> Failure {
    let cause = record.cause().map_or("", |cause| &cause.message);
    // A pool's call may have been waiting for a retry.
    let fate = if record.spec.is_pool() { "cannot run" } else { "never started" };
    FailureKind::ActorEnded.because(format!("the call {fate}, since {} has ended: {cause}", record.title()))
}

/// What a handle is told. `live` is the record's actor, unless that has been removed.
pub fn route_of(
    record: &ActorRecord,
    live: Option<&Actor>,
    handle: HandleId,
    direct: Option<Arc<DirectRoute>>,
) -> Route {
    let state = match live.and_then(|actor| actor.route.as_ref()) {
        _ if record.spec.is_pool() => RouteState::Ended(
            FailureKind::Refused.because(format!("{} is a pool, which takes its calls as a job", record.title())),
        ),
        _ if record.phase == ActorPhase::Ended => RouteState::Ended(ended_failure(record)),
        Some(route) => RouteState::Open {
            id: route.id,
            incarnation: record.incarnation,
            members: record.spec.form().size(),
            direct,
        },
        None => RouteState::Closed,
    };
    let cutoff = record.last_end.as_ref().map(|end| Cutoff {
        incarnation: end.incarnation,
        first_unstarted: end.first_unstarted.as_ref().map_or(u64::MAX, |all| all.get(&handle).copied().unwrap_or(0)),
        cause: end.cause.clone(),
    });
    Route { state, cutoff }
}

impl Actor {
    fn close_route(&mut self) {
        self.has_route_changed |= self.route.take().is_some();
    }

    fn can_have_route(&self, is_connected: impl Fn(NodeId) -> bool) -> bool {
        // An actor that is closing keeps its route, since its running streams must still hear from their readers.
        let is_closing = self.record.stop_mode() == Some(StopMode::Close);
        (self.record.phase == ActorPhase::Running || is_closing)
            && !self.record.spec.is_pool()
            && self.vacant.is_empty()
            && self.members.values().all(|member| {
                (member.is_ready() || (is_closing && member.has_ended())) && is_connected(member.place.node)
            })
    }
}

impl ActorTable {
    /// Closes the routes to the node's members, since requests may have been lost with its stream.
    pub fn close_routes_to(&mut self, node: NodeId) {
        for (id, _) in self.members_on(node).collect::<Vec<_>>() {
            self.change(id).close_route();
        }
    }

    /// Opens or closes the actor's route. Returns whether its callers must be told.
    pub fn update_route(&mut self, id: ActorId, is_connected: impl Fn(NodeId) -> bool, ids: &mut Ids) -> bool {
        let actor = self.actor_mut(id);
        if !actor.can_have_route(is_connected) {
            actor.close_route();
        } else if actor.route.is_none() {
            let mut nodes = BTreeMap::<_, Vec<_>>::new();
            for (index, member) in &actor.members {
                nodes.entry(member.place.node).or_default().push(*index);
            }
            actor.route = Some(OpenRoute { id: ids.next(), nodes });
            actor.has_route_changed = true;
        }
        std::mem::take(&mut actor.has_route_changed)
    }

    /// Returns the requests for each node. Those that name an old route are dropped.
    pub fn route(
        &mut self,
        id: ActorId,
        route: u64,
        mut requests: Vec<Request>,
        now: Time,
    ) -> Vec<(NodeId, Vec<Request>)> {
        let Some(actor) = self.live.get_mut(&id) else { return Vec::new() };
        let Some(OpenRoute { nodes, .. }) = actor.route.as_ref().filter(|open| open.id == route) else {
            return Vec::new();
        };
        actor.last_used = now;
        if actor.record.phase != ActorPhase::Running {
            requests.retain(|request| !matches!(request, Request::Call(..)));
        }
        match nodes.first_key_value() {
            Some((node, _)) if nodes.len() == 1 => vec![(*node, requests)],
            _ => nodes.iter().map(|(node, ranks)| (*node, requests_for(ranks, &requests))).collect(),
        }
    }
}

/// Leaves out the payloads that are for other ranks.
fn requests_for(ranks: &[u32], requests: &[Request]) -> Vec<Request> {
    let mut wanted = Vec::new();
    for request in requests {
        match request {
            Request::Call(number, call) if !matches!(call.payloads, Payloads::All(_)) => {
                for (rank, payload) in ranks.iter().filter_map(|rank| Some((*rank, call.payload_for(*rank)?))) {
                    let payloads = Payloads::Rank(rank, payload.clone());
                    let call = MethodCall { method: call.method.clone(), payloads, is_stream: call.is_stream };
                    wanted.push(Request::Call(*number, call));
                }
            }
            _ => wanted.push(request.clone()),
        }
    }
    wanted
}
