//! A pool's calls. They are tasks in ordinary pipelines, which a member runs in place of a lease's thread.

use std::collections::VecDeque;

use super::{
    calls::send_calls,
    member::Phase,
    replies::{Replies, ReplyTo, outcome_of},
};
use crate::{
    agent::state::{Action, Assignment, NodeState, Outcome},
    model::{Failure, LeaseId, Program, Task, Time, messages::Cause},
    wire::api::{from_worker, to_worker},
};

#[derive(Default)]
pub struct PoolCalls {
    /// The leases with calls for the member. It runs the first one's.
    leases: VecDeque<LeaseId>,
    running: Option<Assignment>,
    is_recalling: bool,
    /// Whether the running call has had output.
    pub has_printed: bool,
}

impl PoolCalls {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn running_lease(&self) -> Option<LeaseId> {
        Some(self.running.as_ref()?.context.grant.lease)
    }

    pub fn running(&self) -> Option<ReplyTo> {
        let Assignment { context, task, run, .. } = self.running.as_ref()?;
        Some(ReplyTo { owner: context.job.recipient.owner()?, job: context.job.job, index: task.index, run: *run })
    }

    #[cfg(test)]
    pub fn has(&self, lease: LeaseId) -> bool {
        self.leases.contains(&lease)
    }
}

/// The calls for some of the tasks of the job that `running` is of.
fn calls_like(running: &Assignment, tasks: Vec<Task>) -> impl Iterator<Item = to_worker::Call> {
    let method = if let Program::Method { name, .. } = &running.context.job.spec.program { name.as_str() } else { "" };
    tasks.into_iter().map(|task| to_worker::Call {
        id: task.index,
        method: method.into(),
        payload: task.payload,
        stream: false,
    })
}

impl NodeState {
    /// Has the member run the lease's calls, or gives them back if it takes no more.
    pub(in crate::agent::state) fn queue_for_member(&mut self, lease: LeaseId, member: LeaseId) {
        match self.members.get_mut(&member).filter(|member| member.phase == Phase::Ready) {
            Some(found) => {
                found.pool.leases.push_back(lease);
                self.actions.push(Action::WakeMember(member));
            }
            None => self.give_back_pool_calls(lease),
        }
    }

    fn give_back_pool_calls(&mut self, lease: LeaseId) {
        self.give_back_waiting(lease, Cause::Requeue);
        if let Some(pipeline) = self.pipelines.get_mut(&lease) {
            pipeline.is_scheduled = false;
        }
    }

    #[cfg(test)]
    pub(in crate::agent::state) fn is_queued_for_member(&self, lease: LeaseId) -> bool {
        self.members.values().any(|member| member.pool.has(lease))
    }

    fn start_pool_call(&mut self, id: LeaseId, now: Time) {
        while let member = self.member_mut(id)
            && let Some(&lease) = member.pool.leases.front().filter(|_| !member.pool.is_running())
            && (member.end.is_none() || self.handed(lease) > 0)
        {
            let started = self.start(lease, now);
            let member = self.member_mut(id);
            match &started {
                Some(running) if running.is_handed_over => {}
                Some(running) => send_calls(calls_like(running, vec![running.task.clone()]), &mut member.unsent),
                None => _ = member.pool.leases.pop_front(),
            }
            member.pool.running = started;
        }
    }

    /// Sends the member's process more of the lease's calls, or recalls them.
    pub(super) fn hand_over_pool_calls(&mut self, id: LeaseId, now: Time) {
        self.start_pool_call(id, now);
        let member = self.member_mut(id);
        let takes_more = member.queues_calls && !member.pool.is_recalling && member.end.is_none();
        let Some(&lease) = member.pool.leases.front().filter(|_| takes_more) else { return };
        let tasks = self.hand_over(lease);
        let wants_recall = self.wants_recall(lease);
        let member = self.member_mut(id);
        if let Some(running) = &member.pool.running {
            send_calls(calls_like(running, tasks), &mut member.unsent);
        }
        if wants_recall {
            member.pool.is_recalling = true;
            member.unsent.push(to_worker::Message::Recall(to_worker::Recall {}));
        }
    }

    pub(super) fn confirm_pool_recall(&mut self, id: LeaseId) {
        let pool = &mut self.member_mut(id).pool;
        if std::mem::take(&mut pool.is_recalling)
            && let Some(&lease) = pool.leases.front()
        {
            self.confirm_recall(lease);
        }
    }

    pub(super) fn finish_pool_call(&mut self, id: LeaseId, result: from_worker::Result, now: Time) {
        let member = self.members.get_mut(&id).expect("a member is kept until its process has exited");
        let (Some(call), Some(assignment)) = (member.pool.running(), member.pool.running.take()) else { return };
        let (whole, failure) = outcome_of(result);
        let value = Replies::new(member, &mut self.reports).send_if_large(call, whole.clone());
        // A result names the run whose output counts only if it says that some has been sent.
        let has_overflowed = std::mem::take(&mut member.pool.has_printed) || value.len() < whole.len();
        self.finish(assignment, Outcome { failure, value, has_overflowed, ..Outcome::default() }, now);
        self.start_pool_call(id, now);
    }

    /// The running call has crashed with its member, and the others go back to the server.
    pub(super) fn end_pool_calls(&mut self, id: LeaseId, failure: Failure, now: Time) {
        let PoolCalls { leases, running, has_printed, .. } = std::mem::take(&mut self.member_mut(id).pool);
        if let Some(assignment) = running {
            self.finish(assignment, Outcome { has_overflowed: has_printed, ..Outcome::failed(failure) }, now);
        }
        for lease in leases {
            self.confirm_recall(lease);
            self.give_back_pool_calls(lease);
        }
    }
}
