//! One actor with its members, and the rules of its life.
//!
//! One object or a gang lives in *incarnations*. When any member ends, the others are stopped, and only once all are
//! gone does the next incarnation start. A pool replaces each member by itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::routes::OpenRoute;
use crate::{
    model::{
        ActorState, Eviction, Failure, FailureKind, Form, HandleId, NodeId, OwnerId, Time,
        actor_messages::MemberState,
        records::{ActorPhase, ActorRecord, IncarnationEnd, MemberPlace, StopMode},
    },
    scheduler::{
        capacity::{Occupant, Precedence, Purpose, Share, Slot, Tenant},
        ids::PoolId,
        outbox::{Commit, NO_WRITE},
    },
};

/// A pool ends once this many members in a row have died before they were ready, since more would die too.
const FAILED_STARTS: u32 = 3;
/// An incarnation's end names at most this many handles, so that the actor's record stays small.
const HANDLES_IN_RECORD: usize = 10_000;

pub struct Actor {
    /// Its `members` are brought up to date when it is stored.
    pub record: Arc<ActorRecord>,
    pub members: BTreeMap<u32, Member>,
    /// The commit that last changed its record.
    pub stored_by_commit: Commit,
    /// The indexes that have no member.
    pub(super) vacant: BTreeSet<u32>,
    pub(super) route: Option<OpenRoute>,
    /// Whether its callers have yet to hear of a change to its route.
    pub(super) has_route_changed: bool,
    pub(super) failed_starts: u32,
    pub(super) last_used: Time,
    has_record_changed: bool,
}

pub struct Member {
    pub place: MemberPlace,
    /// The host on which its share is booked, unless that has gone with its node.
    pub booked_on: Option<(PoolId, Slot)>,
    pub status: Status,
    pub pid: u32,
    /// The owners that run inside it.
    pub children: Vec<OwnerId>,
    pub(super) eviction: Option<Box<Eviction>>,
    /// The order to stop that its node has been sent.
    pub(super) told_to_stop: Option<StopMode>,
}

#[derive(PartialEq)]
pub enum Status {
    /// Its node has not been told of it.
    Placed,
    /// It is rank 0, and its node has been asked for a port.
    FindingPort,
    /// Its node has been told to start it, and this is the latest that is known of it.
    Started(MemberState),
    Lost(Failure),
}

impl Member {
    pub fn is_ready(&self) -> bool {
        matches!(self.status, Status::Started(MemberState::Ready | MemberState::Busy))
    }

    /// Whether a pool's calls may go to it.
    pub fn takes_calls(&self) -> bool {
        self.is_ready() && self.told_to_stop.is_none()
    }

    pub fn is_unstarted(&self) -> bool {
        matches!(self.status, Status::Placed | Status::FindingPort)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status, Status::Started(MemberState::Ended(_)) | Status::Lost(_))
    }

    pub fn failure(&self) -> Option<&Failure> {
        match &self.status {
            Status::Started(MemberState::Ended(end)) => end.failure.as_ref(),
            Status::Lost(failure) => Some(failure),
            _ => None,
        }
    }
}

/// Whether another start would fail in the same way.
fn is_permanent(failure: &Failure) -> bool {
    matches!(failure.kind, FailureKind::Failed | FailureKind::CannotStart)
}

impl Actor {
    pub(super) fn new(record: ActorRecord, now: Time) -> Self {
        Self {
            vacant: (0..record.spec.form().size()).collect(),
            record: Arc::new(record),
            members: BTreeMap::new(),
            stored_by_commit: NO_WRITE,
            route: None,
            has_route_changed: false,
            failed_starts: 0,
            last_used: now,
            has_record_changed: false,
        }
    }

    /// Returns the record, and has the next review store it.
    pub(super) fn record_mut(&mut self) -> &mut ActorRecord {
        self.has_record_changed = true;
        Arc::make_mut(&mut self.record)
    }

    pub(super) fn take_changed_record(&mut self) -> Option<Arc<ActorRecord>> {
        std::mem::take(&mut self.has_record_changed).then(|| {
            Arc::make_mut(&mut self.record).members = self.members.values().map(|it| it.place.clone()).collect();
            self.record.clone()
        })
    }

    pub fn share_of(&self, member: &Member) -> Share {
        Share { resources: self.record.spec.job.resources.trimmed(), devices: member.place.grant.devices.clone() }
    }

    /// The pool that its members are placed in.
    pub fn pool(&self) -> PoolId {
        PoolId::of(self.record.spec.job.group)
    }

    pub fn precedence(&self) -> Precedence {
        Precedence::new(Purpose::Ordinary, self.record.spec.job.priority, 0)
    }

    pub fn tenant(&self) -> Tenant {
        Tenant::of_job(&self.record.spec.job, self.record.owner)
    }

    pub fn occupant(&self, index: u32) -> Occupant {
        let kind = if self.record.spec.is_pool() { Occupant::PoolMember } else { Occupant::Member };
        kind(self.record.id, index)
    }

    /// A gang's members are all in one booking.
    pub fn bookings_wanted(&self) -> usize {
        self.members_wanted().min(if self.record.spec.is_pool() { usize::MAX } else { 1 })
    }

    /// How many members it waits to have placed.
    pub fn members_wanted(&self) -> usize {
        if self.record.phase == ActorPhase::Running { self.vacant.len() } else { 0 }
    }

    pub fn state(&self) -> ActorState {
        let is_ready = match self.record.spec.form() {
            Form::Pool(_) => self.members.values().any(Member::is_ready),
            Form::One | Form::Gang(_) => self.vacant.is_empty() && self.members.values().all(Member::is_ready),
        };
        match self.record.phase {
            ActorPhase::Running if is_ready => ActorState::Ready,
            ActorPhase::Running if self.record.incarnation == 1 => ActorState::Pending,
            ActorPhase::Running | ActorPhase::Restarting(..) => ActorState::Restarting,
            ActorPhase::Ending(..) => ActorState::Ending,
            ActorPhase::Ended => ActorState::Ended,
        }
    }

    pub(super) fn has_been_idle_too_long(&mut self, now: Time) -> bool {
        let is_busy = self.members.values().any(|member| member.status == Status::Started(MemberState::Busy));
        if is_busy || self.state() != ActorState::Ready {
            self.last_used = now;
        }
        self.record.spec.idle_timeout.is_some_and(|timeout| now >= self.last_used + timeout)
    }

    /// An actor that is ending already keeps its cause, unless this turns its closing into a kill.
    pub(super) fn end(&mut self, cause: Failure, mode: StopMode) {
        let present_mode = self.record.stop_mode();
        if !self.record.is_ending_or_ended() || present_mode < Some(mode) {
            self.record_mut().phase = ActorPhase::Ending(cause, mode.max(present_mode.unwrap_or(mode)));
        }
        // A kill does not wait for an eviction's grace time.
        for member in self.members.values_mut().filter(|it| it.eviction.is_some() && mode == StopMode::Kill) {
            (member.eviction, member.told_to_stop) = (None, None);
        }
    }

    /// Has the member start again, at no cost to the actor's restarts. Returns it and the ranks that go with it.
    pub(super) fn evict(&mut self, index: u32, eviction: &Eviction) -> Vec<u32> {
        if self.members[&index].eviction.is_some() {
            return Vec::new();
        }
        let is_pool = self.record.spec.is_pool();
        match self.record.phase {
            _ if is_pool => {}
            ActorPhase::Running | ActorPhase::Restarting(_, StopMode::Close) => {
                self.record_mut().phase = ActorPhase::Restarting(eviction.failure(), StopMode::Kill);
            }
            ActorPhase::Ending(..) => self.end(eviction.failure(), StopMode::Kill),
            ActorPhase::Restarting(..) | ActorPhase::Ended => {}
        }
        let evicted = self.members.range_mut(if is_pool { index..=index } else { 0..=u32::MAX });
        evicted
            .map(|(index, member)| {
                member.eviction = Some(eviction.clone().into());
                *index
            })
            .collect()
    }

    /// Acts on the members that have ended or must move, and returns those that it drops. For a node that is draining,
    /// `draining` gives the cause.
    pub(super) fn advance(&mut self, draining: impl Fn(NodeId) -> Option<Failure>) -> Vec<Member> {
        let mut dropped = Vec::new();
        self.end_if_start_failed();
        if self.record.spec.is_pool() {
            dropped = self.drop_members_of_pool(|node| draining(node).is_some());
        } else if let Some(cause) = self.members.values().find_map(|member| self.cause_from(member)) {
            self.stop_after_failure(cause);
        } else if let Some(cause) = self.members.values().find_map(|member| draining(member.place.node)) {
            self.leave_draining_node(cause);
        }
        let are_all_gone = self.members.values().all(|member| member.is_unstarted() || member.has_ended());
        if self.record.stop_mode().is_some() && are_all_gone {
            dropped.extend(self.end_incarnation());
        }
        dropped
    }

    /// What the member's end means for its actor, if it has failed.
    fn cause_from(&self, member: &Member) -> Option<Failure> {
        let failure = member.failure()?.clone();
        Some(match self.record.spec.form() {
            Form::Gang(_) => Failure { message: format!("rank {}: {failure}", member.place.index), ..failure },
            Form::One | Form::Pool(_) => failure,
        })
    }

    fn end_if_start_failed(&mut self) {
        let has_given_up = self.record.spec.is_pool() && self.failed_starts >= FAILED_STARTS;
        let is_final = |member: &&Member| member.failure().is_some_and(|it| has_given_up || is_permanent(it));
        let is_being_killed = self.record.stop_mode() == Some(StopMode::Kill);
        let Some(member) = self.members.values().find(is_final).filter(|_| !is_being_killed) else { return };
        let cause = self.cause_from(member).expect("the member has failed");
        if let Status::Started(MemberState::Ended(end)) = &member.status {
            self.record_mut().constructor_value = end.constructor_value.clone();
        }
        self.end(cause, StopMode::Kill);
    }

    fn drop_members_of_pool(&mut self, is_draining: impl Fn(NodeId) -> bool) -> Vec<Member> {
        let is_gone = |member: &Member| {
            member.has_ended()
                || (member.is_unstarted() && (member.eviction.is_some() || is_draining(member.place.node)))
        };
        let dropped: Vec<_> = self.members.extract_if(.., |_, member| is_gone(member)).map(|(_, it)| it).collect();
        for member in &dropped {
            let is_counted = member.failure().is_some() && self.record.phase == ActorPhase::Running;
            self.record_mut().restarts = self.record.restarts.saturating_add(is_counted.into());
            self.vacant.insert(member.place.index);
        }
        dropped
    }

    /// Kills the other ranks, which could be waiting for the failed one in a collective.
    fn stop_after_failure(&mut self, cause: Failure) {
        match self.record.phase {
            ActorPhase::Running if self.record.restarts < self.record.spec.restarts => {
                self.record_mut().restarts += 1;
                self.record_mut().phase = ActorPhase::Restarting(cause, StopMode::Kill);
            }
            ActorPhase::Restarting(_, StopMode::Close) => {
                self.record_mut().phase = ActorPhase::Restarting(cause, StopMode::Kill);
            }
            ActorPhase::Running | ActorPhase::Ending(..) => self.end(cause, StopMode::Kill),
            ActorPhase::Restarting(..) | ActorPhase::Ended => {}
        }
    }

    fn leave_draining_node(&mut self, cause: Failure) {
        if self.record.phase != ActorPhase::Running {
            return;
        }
        // An actor that has not started has no state to lose.
        let may_move = self.record.spec.restarts > 0 || self.members.values().all(Member::is_unstarted);
        let stop = if may_move { ActorPhase::Restarting } else { ActorPhase::Ending };
        self.record_mut().phase = stop(cause, StopMode::Close);
    }

    fn end_incarnation(&mut self) -> Vec<Member> {
        let members: Vec<_> = std::mem::take(&mut self.members).into_values().collect();
        self.vacant.extend(members.iter().map(|member| member.place.index));
        self.route = None;
        self.has_route_changed = true;
        let record = self.record_mut();
        let cause = record.cause().expect("its members were stopped").clone();
        let first_unstarted = first_unstarted(&members);
        record.last_end = Some(IncarnationEnd { incarnation: record.incarnation, cause, first_unstarted });
        record.master_port = None;
        if record.is_ending_or_ended() {
            record.phase = ActorPhase::Ended;
        } else {
            record.phase = ActorPhase::Running;
            record.incarnation += 1;
        }
        members
    }
}

/// For each handle, the number from which no member has started a call. Returns `None` if that is not known.
fn first_unstarted(members: &[Member]) -> Option<BTreeMap<HandleId, u64>> {
    let mut numbers = BTreeMap::new();
    for member in members {
        match &member.status {
            Status::Lost(_) => return None,
            Status::Started(MemberState::Ended(end)) => {
                for (handle, number) in &end.first_unstarted {
                    let highest = numbers.entry(*handle).or_default();
                    *highest = *number.max(highest);
                }
            }
            _ => {}
        }
    }
    Some(numbers).filter(|numbers| numbers.len() <= HANDLES_IN_RECORD)
}
