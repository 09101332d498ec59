//! Owners open handles to actors, and their requests go on to the nodes. Replies come back as reports.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{
        ActorId, FailureKind, HandleId, Location, NodeId, OwnerId, WaitingKind,
        actor_messages::{DirectRoute, FromHandle, Route, RouteState, ToActor},
        limits,
        messages::{ToNode, ToOwner},
    },
    scheduler::{
        Scheduler,
        actors::{Actor, Handle, route_of},
        outbox::NO_WRITE,
    },
};

/// One tick works out this many waiting reasons for handles.
const REASONS_PER_TICK: usize = 8;

impl Scheduler {
    pub(super) fn handle_message(&mut self, owner: OwnerId, id: HandleId, message: FromHandle) {
        let own = self.handles.get(id).filter(|handle| handle.owner == owner);
        match (message, own) {
            (FromHandle::Open { actor, sent_to }, _) => self.open_handle(id, Handle { owner, actor, sent_to }),
            (FromHandle::Requests { route, requests }, Some(Handle { actor, .. })) => {
                for (node, requests) in self.actors.route(actor, route, requests, self.now) {
                    if !requests.is_empty() {
                        let message = ToNode::Actor(actor, ToActor::Requests { handle: id, owner, requests });
                        self.effects.send_after(NO_WRITE, node, message);
                    }
                }
            }
            (FromHandle::Close, Some(_)) => self.close_handle(id),
            (_, None) => {}
        }
    }

    fn open_handle(&mut self, id: HandleId, handle: Handle) {
        let Handle { owner, actor, .. } = handle;
        if self.handles.get(id).is_some_and(|known| (known.owner, known.actor) != (owner, actor)) {
            return self.end_owner(owner, "it opened a handle with the id of another");
        }
        if self.handles.count_of(owner) >= limits::JOBS_PER_OWNER {
            return self.end_owner(owner, "it has too many open handles");
        }
        self.owners.note_opened(owner, id);
        self.handles.insert(id, handle);
        self.send_route(id);
    }

    /// Takes note of a handle that a node knows. Its owner may have closed it, or may have yet to open it again.
    pub(super) fn adopt_handle(&mut self, node: NodeId, id: HandleId, actor: ActorId, owner: OwnerId) {
        match self.handles.get(id) {
            Some(_) => {}
            None if self.owners.is_recovering(owner) => self.handles.insert(id, Handle { owner, actor, sent_to: None }),
            None => self.effects.send(node, ToNode::Actor(actor, ToActor::CloseHandle(id))),
        }
    }

    pub(super) fn close_handle(&mut self, id: HandleId) {
        let Some(Handle { owner, actor, .. }) = self.handles.remove(id) else { return };
        // Nodes then forget which of its calls they have had, so an owner that has ended must not be able to come back.
        let after = if self.owners.contains(owner) { NO_WRITE } else { self.effects.latest_commit() };
        let members = self.actors.live(actor).into_iter().flat_map(|actor| actor.members.values());
        for node in members.map(|member| member.place.node).unique() {
            self.effects.send_after(after, node, ToNode::Actor(actor, ToActor::CloseHandle(id)));
        }
    }

    /// Tells a handle whether it can send. A cutoff must not overtake the results that it says have all come.
    pub(super) fn send_route(&mut self, id: HandleId) {
        let Some(Handle { owner, actor, sent_to }) = self.handles.get(id) else { return };
        let live = self.actors.live(actor);
        let route = match self.actors.find(&actor.into()) {
            Ok(record) => route_of(record, live, id, live.and_then(|actor| self.direct_route(actor))),
            Err(error) => {
                Route { state: RouteState::Ended(FailureKind::ActorEnded.because(error.message)), cutoff: None }
            }
        };
        // After a restart of the server, nodes that have not reported yet may have results for the handle.
        let is_cut_off =
            route.cutoff.as_ref().zip(sent_to).is_some_and(|(cutoff, sent_to)| sent_to <= cutoff.incarnation);
        let is_held = is_cut_off && self.nodes.awaited_count() > 0;
        self.handles.set_waiting(id, is_held || matches!(route.state, RouteState::Closed));
        if !is_held && self.owners.has_resumed(owner) {
            let after = live.map_or(self.effects.latest_commit(), |actor| actor.stored_by_commit);
            self.effects.send_after(after, owner, ToOwner::Route(id, route));
        }
    }

    fn direct_route(&self, actor: &Actor) -> Option<Arc<DirectRoute>> {
        let place = &actor.members.values().exactly_one().ok()?.place;
        let contact = self.values.contact(Location::Node(place.node))?.clone();
        Some(Arc::new(DirectRoute { lease: place.grant.lease, contact }))
    }

    pub(super) fn send_reasons_to_handles(&mut self) {
        for id in self.handles.next_to_explain(REASONS_PER_TICK) {
            if let Some(Handle { owner, actor, .. }) = self.handles.get(id)
                && let Some(reason) = self.actors.live(actor).and_then(|actor| self.actor_reason(actor))
                && self.handles.note_reason(id, &reason.message)
            {
                self.effects.send(owner, ToOwner::Waiting(id, reason));
            }
        }
    }

    pub(super) fn tell_busy(&mut self, id: HandleId, reason: String) {
        if let Some(Handle { owner, .. }) = self.handles.get(id) {
            self.effects.send(owner, ToOwner::Waiting(id, WaitingKind::Busy.because(reason)));
        }
    }
}
