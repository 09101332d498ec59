//! The node's actors: its members, and the conversation with each one's process.
//!
//! The caller starts a process for each [`Action::StartMember`]. It passes on what that process says and prints, and
//! sends it what [`NodeState::member_orders`] returns. The messages are those of `worker.proto`.

mod calls;
mod direct;
mod member;
mod pool_calls;
mod replies;

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
pub use member::{Member, Patience};

use self::replies::Replies;
use super::{Action, Assignment, Context, NodeState};
use crate::{
    model::{
        ActorId, ActorSpec, Channel, Failure, HandleId, JobId, JobSpec, LeaseId, Recipient, Task, Time,
        actor_messages::{HeldActors, NewMember, ToActor},
        messages::{FromNode, JobDefinition},
    },
    wire::{
        api::{from_worker, to_worker},
        data::{
            DirectCall, DirectReply,
            direct_reply::{Outcome, Refused},
        },
    },
};

/// What to do next with a member's process.
pub struct Orders {
    pub messages: Vec<to_worker::Message>,
    /// Each goes on its handle's direct connection, if that is still open.
    pub direct_replies: Vec<(HandleId, DirectReply)>,
    /// While a caller is behind with reading, the process's results stay in its socket, which pauses it.
    pub may_read: bool,
    /// This is set once the process must be ended.
    pub end: Option<Patience>,
}

impl NodeState {
    pub(super) fn receive_for_actor(&mut self, actor: ActorId, message: ToActor, now: Time) {
        match message {
            ToActor::Start { spec, attempt, members } => self.start_members(actor, &spec, attempt, members, now),
            ToActor::Requests { handle, owner, requests } => {
                self.change_members_of(actor, |member, replies| member.take_requests(handle, owner, &requests, replies))
            }
            ToActor::CloseHandle(handle) => self.change_members_of(actor, |member, _| member.close_handle(handle)),
            ToActor::Close(lease) => self.change_member(lease, Member::close),
            ToActor::Kill(lease) => self.change_member(lease, |member| member.kill(None)),
            ToActor::Evict(lease, eviction) => self.change_member(lease, |member| member.evict(&eviction)),
            ToActor::Forget(lease) => {
                self.change_member(lease, |member| {
                    member.is_forgotten = true;
                    member.kill(None);
                });
                self.remove_member_if_done(lease);
            }
        }
    }

    fn start_members(&mut self, actor: ActorId, spec: &Arc<ActorSpec>, attempt: u32, new: Vec<NewMember>, now: Time) {
        // A member gets its variables and its directory as a task would, in a job that has the actor's number.
        let mut job = JobSpec::clone(&spec.job);
        job.env.insert("BILLET_ACTOR".into(), actor.to_string());
        let job =
            JobDefinition { job: JobId(actor.0), recipient: Recipient::Store, root_owner: None, spec: job.into() };
        let job = Arc::new(job);
        for NewMember { index, grant, rank } in new {
            let lease = grant.lease;
            let context = Arc::new(Context { job: job.clone(), grant: Arc::new(grant), rank });
            self.members.insert(
                lease,
                Member::new(actor, index, attempt, &self.spec.name, spec.clone(), context.grant.clone(), now),
            );
            self.members_by_actor.entry(actor).or_default().push(lease);
            let task = Task { attempt, ..Task::new(index.into(), Bytes::new()) };
            let assignment = Assignment { context, task, run: 0, is_store_short_of_room: false, is_handed_over: false };
            self.actions.push(Action::StartMember(assignment));
        }
    }

    /// The error is the refusal to send back. A node without a server refuses all, since the actor may be starting
    /// again elsewhere.
    pub fn take_direct_call(&mut self, lease: LeaseId, handle: HandleId, call: DirectCall) -> Result<(), DirectReply> {
        let refusal = DirectReply { number: call.number, outcome: Some(Outcome::Refused(Refused {})) };
        if self.heartbeat.is_some()
            && self.members.contains_key(&lease)
            && let (member, mut replies) = self.member_with_replies(lease)
            && member.take_direct_call(handle, call, &mut replies)
        {
            self.actions.push(Action::WakeMember(lease));
            return Ok(());
        }
        Err(refusal)
    }

    fn fall_back_from_direct_calls(&mut self, lease: LeaseId) {
        let (member, mut replies) = self.member_with_replies(lease);
        member.direct.fall_back_all(&mut replies);
    }

    fn change_member(&mut self, lease: LeaseId, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.members.get_mut(&lease) {
            change(member);
            self.actions.push(Action::WakeMember(lease));
        }
    }

    fn change_members_of(&mut self, actor: ActorId, change: impl Fn(&mut Member, &mut Replies)) {
        for lease in self.members_by_actor.get(&actor).into_iter().flatten() {
            let member = self.members.get_mut(lease).expect("the member is listed");
            let mut replies = Replies::new(member, &mut self.reports);
            change(member, &mut replies);
            self.actions.push(Action::WakeMember(*lease));
        }
    }

    fn remove_member_if_done(&mut self, lease: LeaseId) {
        if self.members.get(&lease).is_some_and(|member| member.is_forgotten && member.has_ended())
            && let Some(Member { actor, .. }) = self.members.remove(&lease)
            && let Some(leases) = self.members_by_actor.get_mut(&actor)
        {
            leases.retain(|other| *other != lease);
            if leases.is_empty() {
                self.members_by_actor.remove(&actor);
            }
        }
    }

    fn member_mut(&mut self, lease: LeaseId) -> &mut Member {
        self.members.get_mut(&lease).expect("a member is kept until its process has exited")
    }

    fn member_with_replies(&mut self, lease: LeaseId) -> (&mut Member, Replies<'_>) {
        let member = self.members.get_mut(&lease).expect("a member is kept until its process has exited");
        let replies = Replies::new(member, &mut self.reports);
        (member, replies)
    }

    fn report_member(&mut self, lease: LeaseId) {
        if let Some(report) = self.member_mut(lease).take_changed_report() {
            self.send(FromNode::Member(report));
        }
    }

    pub(super) fn has_live_members(&self) -> bool {
        self.members.values().any(|member| !member.has_ended())
    }

    pub(super) fn kill_members(&mut self, failure: &Failure) {
        for lease in self.members.keys().copied().collect_vec() {
            self.change_member(lease, |member| member.kill(Some(failure.clone())));
        }
    }

    pub(super) fn held_actors(&self) -> HeldActors {
        let members = || self.members.values().filter(|member| !member.is_forgotten);
        let handles = members().flat_map(|member| member.calls.handles().map(|(id, owner)| (id, member.actor, owner)));
        HeldActors { members: members().map(Member::report).collect(), handles: handles.unique().collect() }
    }

    /// Wakes the members that have waited for room for their reports.
    pub(super) fn wake_stalled_members(&mut self) {
        self.actions.extend(std::mem::take(&mut self.stalled_members).into_iter().map(Action::WakeMember));
    }

    /// Tells callers what they wait behind and the server what is idle, and gives up on processes that do not start.
    pub(super) fn watch_members(&mut self, now: Time) {
        for lease in self.members.keys().copied().collect_vec() {
            self.fall_back_from_direct_calls(lease);
            let member = self.member_mut(lease);
            let notices = member.calls.take_busy_notices(now);
            member.note_idleness();
            if member.give_up_if_silent(now) || member.direct.has_unsent() {
                self.actions.push(Action::WakeMember(lease));
            }
            for (handle, reason) in notices {
                self.send(FromNode::Busy(handle, reason));
            }
            self.report_member(lease);
        }
    }

    pub fn is_member_ending(&self, lease: LeaseId) -> bool {
        self.members.get(&lease).is_some_and(|member| member.end.is_some())
    }

    pub fn member_started(&mut self, lease: LeaseId, pid: u32, now: Time) {
        self.member_mut(lease).note_start(pid, now);
    }

    pub fn member_orders(&mut self, lease: LeaseId, now: Time) -> Orders {
        self.hand_over_pool_calls(lease, now);
        let (member, mut replies) = self.member_with_replies(lease);
        let messages = member.take_messages(&mut replies, now);
        let may_read = member.callers().all(|owner| replies.has_room(owner));
        let (end, direct_replies) = (member.end, member.direct.take_unsent());
        if replies.has_lacked_room() {
            self.stalled_members.insert(lease);
        }
        self.report_member(lease);
        Orders { messages, direct_replies, may_read, end }
    }

    pub fn member_said(&mut self, lease: LeaseId, message: from_worker::Message, now: Time) {
        let (member, mut replies) = self.member_with_replies(lease);
        match message {
            from_worker::Message::Result(result) if member.pool.is_running() => {
                self.finish_pool_call(lease, result, now)
            }
            from_worker::Message::Recalled(_) => self.confirm_pool_recall(lease),
            message => member.take_message(message, &mut replies, now),
        }
    }

    /// Some of the process's results may have been lost, so any call that it was sent may have run.
    pub fn member_was_not_understood(&mut self, lease: LeaseId) {
        self.member_mut(lease).queues_calls = false;
    }

    /// Returns false if the output belongs to no call, and so goes to the log.
    pub fn member_printed(&mut self, lease: LeaseId, channel: Channel, data: Bytes) -> bool {
        let (member, mut replies) = self.member_with_replies(lease);
        member.take_output(channel, data, &mut replies)
    }

    /// The process's tree is gone, and all that it said has been passed on. `exit` says how it ended.
    pub fn member_exited(&mut self, lease: LeaseId, exit: Failure, now: Time) {
        self.fall_back_from_direct_calls(lease);
        let failure = self.member_mut(lease).note_exit(exit);
        self.end_pool_calls(lease, failure, now);
        self.send_results_of_ended_members();
        self.report_member(lease);
        self.remove_member_if_done(lease);
    }

    /// A caller takes a call that has no result by its member's end as cut off. So those results go before any word of
    /// that end, and cannot wait for credit.
    pub(super) fn send_results_of_ended_members(&mut self) {
        let ended = self.members.values().filter(|member| member.has_ended());
        for (_, owner) in ended.flat_map(|member| member.calls.handles()) {
            self.reports.waive_credit(owner);
        }
        self.send_reports();
    }

    /// Finds the pool's member with this index, if it takes calls.
    pub(super) fn pool_member(&self, actor: ActorId, index: Option<u32>) -> Option<LeaseId> {
        let is_wanted = |member: &Member| Some(member.index) == index && member.takes_calls();
        self.members_by_actor.get(&actor)?.iter().copied().find(|lease| is_wanted(&self.members[lease]))
    }
}
