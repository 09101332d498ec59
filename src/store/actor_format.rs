//! An actor's record as bytes.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{
        ActorId, NodeId, OwnerId, Result,
        records::{ActorPhase, ActorRecord, IncarnationEnd, MemberPlace, StopMode},
    },
    wire::{
        by_handle_from, by_handle_to, spec_without_context,
        stored::{self, actor::Phase},
        values::{non_empty, required},
    },
};

pub fn actor_to(actor: &ActorRecord) -> stored::Actor {
    let (phase, cause) = match &actor.phase {
        ActorPhase::Running => (Phase::Unspecified, None),
        ActorPhase::Restarting(cause, _) => (Phase::Restarting, Some(cause.clone().into())),
        ActorPhase::Ending(cause, _) => (Phase::Ending, Some(cause.clone().into())),
        ActorPhase::Ended => (Phase::Ended, None),
    };
    let members = actor.members.iter().map(|member| stored::actor::Member {
        index: member.index,
        node: member.node.0,
        lease: Some(member.grant.clone().into()),
    });
    let last_end = actor.last_end.as_ref().map(|end| stored::actor::LastEnd {
        incarnation: end.incarnation,
        cause: Some(end.cause.clone().into()),
        knows_unstarted: end.first_unstarted.is_some(),
        first_unstarted: end.first_unstarted.as_ref().map(by_handle_to).unwrap_or_default(),
    });
    stored::Actor {
        id: actor.id.0,
        spec: Some(spec_without_context(&actor.spec)),
        context_bytes: actor.context_bytes as u64,
        owner: actor.owner.map_or(0, |owner| owner.0),
        request_id: actor.request_id.clone().unwrap_or_default(),
        restarts: actor.restarts,
        incarnation: actor.incarnation,
        master_port: actor.master_port,
        members: members.collect(),
        phase: phase.into(),
        cause,
        kill: actor.stop_mode() == Some(StopMode::Kill),
        last_end,
        constructor_value: actor.constructor_value.clone(),
    }
}

pub fn actor_from(actor: stored::Actor) -> Result<ActorRecord> {
    let cause = actor.cause.clone().unwrap_or_default().into();
    let mode = if actor.kill { StopMode::Kill } else { StopMode::Close };
    let phase = match actor.phase() {
        Phase::Unspecified => ActorPhase::Running,
        Phase::Restarting => ActorPhase::Restarting(cause, mode),
        Phase::Ending => ActorPhase::Ending(cause, mode),
        Phase::Ended => ActorPhase::Ended,
    };
    let members = actor.members.into_iter().map(|stored::actor::Member { index, node, lease }| -> Result<_> {
        Ok(MemberPlace { index, node: NodeId(node), grant: required(lease, "a member's lease")?.try_into()? })
    });
    let last_end = actor.last_end.map(|end| IncarnationEnd {
        incarnation: end.incarnation,
        cause: end.cause.unwrap_or_default().into(),
        first_unstarted: end.knows_unstarted.then(|| by_handle_from(end.first_unstarted)),
    });
    Ok(ActorRecord {
        id: ActorId(actor.id),
        spec: Arc::new(required(actor.spec, "an actor's spec")?.try_into()?),
        context_bytes: actor.context_bytes as usize,
        owner: OwnerId::new(actor.owner),
        request_id: non_empty(actor.request_id),
        restarts: actor.restarts,
        incarnation: actor.incarnation,
        master_port: actor.master_port,
        members: members.try_collect()?,
        phase,
        last_end,
        constructor_value: actor.constructor_value,
    })
}
