//! What such agents and owners say about actors.

use std::sync::Arc;

use super::Rogues;
use crate::{
    model::{
        ActorId, ActorRequest, ActorSpec, JobId, JobSpec, LeaseId, MethodCall, NodeId, OwnerId, Payloads, Task,
        actor_messages::*,
        messages::{FromNode, FromOwner, ToOwner},
        records::StopMode,
    },
    wire::api,
};

/// What the peers have been told.
#[derive(Default)]
pub struct Known {
    members: Vec<(NodeId, ActorId, LeaseId)>,
    route: u64,
    /// How many batches of requests have reached a node.
    pub requests: usize,
}

impl Known {
    pub fn hear(&mut self, node: NodeId, actor: ActorId, message: ToActor) {
        match message {
            ToActor::Start { members, .. } => {
                self.members.extend(members.iter().map(|it| (node, actor, it.grant.lease)))
            }
            ToActor::Requests { .. } => self.requests += 1,
            _ => {}
        }
    }

    pub fn hear_route(&mut self, message: &ToOwner) {
        if let ToOwner::Route(_, Route { state: RouteState::Open { id, .. }, .. }) = message {
            self.route = *id;
        }
    }
}

impl Rogues {
    fn member(&mut self) -> (NodeId, ActorId, LeaseId) {
        let recent = &self.actors.members[self.actors.members.len().saturating_sub(4)..];
        self.random.choice(recent).copied().unwrap_or((NodeId(1), ActorId(1), LeaseId(1)))
    }

    fn member_report(&mut self) -> (NodeId, MemberReport) {
        let (node, actor, lease) = self.member();
        let state = match self.random.u8(..10) {
            0 => MemberState::Starting,
            1 => MemberState::Constructing,
            2 => MemberState::Busy,
            3 => MemberState::Ended(Box::default()),
            4 => MemberState::Ended(MemberEnd { failure: Some(self.failure()), ..MemberEnd::default() }.into()),
            _ => MemberState::Ready,
        };
        (
            if self.random.u8(..10) == 0 { NodeId(self.small()) } else { node },
            MemberReport { actor, lease, pid: 1, state },
        )
    }

    pub(super) fn held_actors(&mut self) -> HeldActors {
        let members = (0..self.random.u8(..3)).map(|_| self.member_report().1).collect();
        HeldActors { members, handles: vec![(JobId(100 + self.small()), self.member().1, OwnerId(self.small()))] }
    }

    fn create_actor(&mut self) {
        let job = JobSpec::clone(&self.spec());
        let pool_size = (job.gang.is_none() && self.random.bool()).then_some(2);
        let spec = ActorSpec { job, pool_size, restarts: self.random.u32(..3), ..ActorSpec::new("work", "") };
        let request = ActorRequest { owner: OwnerId::new(self.random.u64(..4)), ..spec.into() };
        _ = self.scheduler.create_or_get_actor(request);
    }

    fn about_actor(&mut self, owner: OwnerId) -> FromOwner {
        let actor = self.member().1;
        let (handle, job) = (JobId(100 + owner.0), JobId(owner.0 * 10 + 4));
        let payloads = [Payloads::All("".into()), Payloads::Rank(7, "".into()), Payloads::Each(vec!["".into(); 2])];
        let call = MethodCall { payloads: self.random.choice(payloads).unwrap(), ..MethodCall::new("", "") };
        match self.random.u8(..9) {
            0..2 => FromOwner::Handle(
                handle,
                FromHandle::Open { actor, sent_to: self.random.choice([None, Some(1)]).flatten() },
            ),
            2 => FromOwner::Handle(handle, FromHandle::Close),
            3 => FromOwner::Open { job, spec: Ok(Arc::new(JobSpec::method(actor, "run"))), ended: Default::default() },
            4 => FromOwner::Submit { job, tasks: vec![Task::new(self.now.as_millis() as u64, "".into())] },
            _ => {
                let requests = vec![Request::Call(self.small(), call), Request::Cancel(self.small())];
                FromOwner::Handle(handle, FromHandle::Requests { route: self.actors.route, requests })
            }
        }
    }

    pub(super) fn act_on_actor(&mut self) {
        match self.random.u8(..30) {
            0..2 => self.create_actor(),
            2 => {
                let (actor, mode) = (self.member().1, self.random.choice([StopMode::Close, StopMode::Kill]).unwrap());
                _ = self.scheduler.remove_actor(&actor.into(), mode);
            }
            3..14 => {
                let (node, report) = self.member_report();
                if let Some(message) = self.transmit::<api::FromNode, _>(FromNode::Member(report)) {
                    self.scheduler.node_message(node, message);
                }
            }
            _ => {
                let owner = OwnerId(self.small());
                let message = self.about_actor(owner);
                if let Some(message) = self.transmit::<api::FromOwner, _>(message) {
                    self.scheduler.owner_message(owner, message);
                }
            }
        }
    }
}
