//! Single actors, pages of them, and why they wait.

use std::sync::Arc;

use super::{records::page, waiting::after_eviction};
use crate::{
    model::{
        ActorId, ActorRef, ActorState, FailureKind, JobId, Result, WaitingKind, WaitingReason,
        actor_messages::MemberState,
        limits,
        records::{ActorPhase, ActorRecord},
        views::{ActorView, Page},
    },
    scheduler::{
        Scheduler,
        actors::{Actor, Member, Status},
        capacity::{Subject, Waiter},
    },
};

impl Scheduler {
    pub fn actor(&self, reference: &ActorRef) -> Result<ActorView> {
        Ok(self.actor_view(self.actors.get(reference)?))
    }

    pub(super) fn actor_view(&self, record: &Arc<ActorRecord>) -> ActorView {
        let waiting = self.actors.live(record.id).and_then(|actor| self.actor_reason(actor));
        ActorView { waiting, ..self.members_view(record) }
    }

    /// Leaves out the waiting reason, which is costly to work out.
    pub(super) fn members_view(&self, record: &Arc<ActorRecord>) -> ActorView {
        let live = self.actors.live(record.id);
        let members = live.into_iter().flat_map(|actor| actor.members.values()).filter(|member| !member.has_ended());
        ActorView {
            record: record.clone(),
            state: live.map_or(ActorState::Ended, Actor::state),
            members: members.map(|it| (it.place.clone(), self.nodes[it.place.node].spec.clone(), it.pid)).collect(),
            waiting: None,
        }
    }

    pub fn actors(&self, namespace: Option<&str>, first: u64, size: usize) -> Page<ActorView> {
        page(self.actors.starting_at(ActorId(first)).map(|actor| (actor.record.id.0, actor)), size, |actor| {
            let spec = &actor.record.spec;
            if namespace.is_some_and(|namespace| namespace != spec.job.namespace) {
                return (None, 16);
            }
            let texts = spec.methods.iter().chain(spec.job.env.iter().flat_map(|(name, value)| [name, value]));
            let cost = texts.map(String::len).sum::<usize>()
                + 2 * limits::NAME_BYTES * (1 + actor.members.len())
                + if actor.members_wanted() > 0 { self.reason_cost() } else { 0 };
            (Some(self.actor_view(&actor.record)), cost)
        })
    }

    /// Why the actor takes no calls just now, or why a pool lacks a member.
    pub(in crate::scheduler) fn actor_reason(&self, actor: &Actor) -> Option<WaitingReason> {
        let record = &actor.record;
        if let ActorPhase::Restarting(cause, _) | ActorPhase::Ending(cause, _) = &record.phase {
            return Some(
                WaitingKind::Busy.because(format!("waiting for the actor's processes to end: {}", cause.headline())),
            );
        }
        let of_members = || actor.members.values().find_map(|member| self.member_reason(member));
        if let Some(reason) = self.preparation_reason(JobId(record.id.0)).or_else(of_members) {
            return Some(reason);
        }
        let subject = if record.spec.job.group.is_some() { Subject::MemberInBundle } else { Subject::MemberOnNode };
        let waiter = Waiter::Actor(record.id);
        let reason = self.pools.get(actor.pool())?.explain(waiter, subject, &[])?;
        let eviction = record
            .cause()
            .filter(|cause| cause.kind == FailureKind::Preempted && record.spec.job.preemptible.is_some());
        let reason = self.complete_reason(reason, waiter, &record.spec.job, record.owner);
        Some(after_eviction(reason, eviction.map(|cause| cause.message.as_str())))
    }

    fn member_reason(&self, member: &Member) -> Option<WaitingReason> {
        let node = self.nodes.get(member.place.node)?;
        let (kind, what) = match member.status {
            _ if !node.is_reconciled => (WaitingKind::Recovering, "its agent to reconnect"),
            Status::Started(MemberState::Constructing) => (WaitingKind::Constructing, "its constructor to return"),
            _ if member.is_ready() => return None,
            _ => (WaitingKind::Starting, "its process to start"),
        };
        Some(kind.because(format!("the actor is on node {}, waiting for {what}", node.spec.name)))
    }
}
