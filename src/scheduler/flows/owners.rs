//! Owners connect, send messages and fall silent.

use itertools::Itertools;

use super::peers::silent_for;
use crate::{
    model::{
        JobId, Location, OwnerId, Parent, Result, limits,
        messages::{FromOwner, OwnerHello, ToOwner},
        records::Record,
    },
    scheduler::Scheduler,
};

/// One tick looks at this many jobs, and works out a waiting reason for this many of those.
const JOBS_PER_TICK: usize = 1024;
const REASONS_PER_TICK: usize = 8;
/// Each reason looks at every node, so a large cluster gets fewer of them.
const NODES_SEEN_PER_TICK: usize = 20_000;

impl Scheduler {
    /// Starts an owner's stream, in place of any other. An error fails the stream, and the client tries again.
    pub fn owner_hello(&mut self, OwnerHello { owner: id, epoch, parent }: OwnerHello) -> Result<()> {
        let rejection = self.rejection_reason(epoch, self.owners.contains(id))?;
        self.effects.owners.discard(id);
        if let Some(reason) = rejection {
            self.effects.send(id, ToOwner::Dismissed(reason));
            return Ok(());
        }
        if !self.owners.contains(id) {
            // A parent task in another cluster is ignored.
            let parent = parent.filter(|parent| parent.cluster == self.epoch.cluster);
            self.effects.put(Record::Owner(id, parent));
            self.add_owner(id, parent, false);
            self.attach_to_parent(id);
        }
        // `attach_to_parent` has ended the owner if its parent task is no longer running.
        if self.owners.contains(id) {
            self.values.doubt_needs(id);
            self.owners.welcome(id, self.welcome(self.config.owner_timeout), &mut self.effects);
        }
        self.clean_up();
        Ok(())
    }

    pub(super) fn add_owner(&mut self, id: OwnerId, parent: Option<Parent>, is_recovering: bool) {
        self.owners.insert(id, parent, is_recovering);
        if let Some(parent) = parent {
            self.leases.set_parent(id, parent);
        }
    }

    /// Ties an owner's life to its parent task's, or ends it if that task is not running.
    pub(super) fn attach_to_parent(&mut self, owner: OwnerId) {
        let Some(parent) = self.owners.parent_of(owner) else { return };
        if self.leases.attach_child(owner, parent) {
            let keys = self.jobs.of_owner(owner).ids.iter().filter_map(|job| self.leases.key_of(*job));
            self.leases.add_loan_candidates(keys.collect_vec());
        } else if self.actors.attach_child(owner, parent.lease, |child| self.owners.contains(child)) {
            // It lasts as long as the member that it runs in.
        } else if self.nodes.get(parent.node).is_some_and(|node| !node.is_reconciled) {
            self.nodes.add_unconfirmed_child(parent.node, owner);
        } else {
            self.end_owner(
                owner,
                "the task that started it has ended; to outlive a task, detach or unset BILLET_PARENT",
            );
        }
    }

    pub fn heard_from_owner(&mut self, id: OwnerId) {
        self.owners.heard_from(id);
    }

    /// Takes a message from the owner's present stream.
    pub fn owner_message(&mut self, id: OwnerId, message: FromOwner) {
        if !self.owners.contains(id) {
            return;
        }
        let jobs = self.jobs.of_owner(id);
        let has_credit = jobs.task_bytes <= limits::OWNER_CREDIT_BYTES + limits::PAYLOAD_BYTES;
        let has_room_for_jobs = jobs.ids.len() < limits::JOBS_PER_OWNER;
        let owns = |job: JobId| jobs.ids.contains(&job);
        match message {
            FromOwner::Submit { .. } if !has_credit => self.end_owner(id, "it submitted far more than its credit"),
            FromOwner::Open { .. } if !has_room_for_jobs => self.end_owner(id, "it has too many open jobs"),
            FromOwner::Open { job, spec, ended } => self.open_job(id, job, spec, ended),
            FromOwner::Submit { job, tasks } if owns(job) => self.submit_tasks(job, tasks),
            FromOwner::Cancel { job, tasks } if owns(job) => self.cancel_tasks(job, tasks),
            FromOwner::CancelUnstarted { job, indexes } if owns(job) => self.cancel_unstarted(job, indexes),
            FromOwner::Close(job) if owns(job) => self.close_job(job),
            FromOwner::Handle(handle, message) => self.handle_message(id, handle, message),
            FromOwner::Values(message) => self.value_message(Location::Owner(id), message),
            FromOwner::Resumed => self.resume_owner(id),
            FromOwner::Acknowledge(count) => self.take_acknowledgement(id, count),
            FromOwner::Goodbye => self.end_owner(id, "it said goodbye"),
            FromOwner::Hello(_)
            | FromOwner::Submit { .. }
            | FromOwner::Cancel { .. }
            | FromOwner::CancelUnstarted { .. }
            | FromOwner::Close(_) => {}
        }
        self.clean_up();
    }

    /// Closes the jobs and handles that the owner has not opened again on its new stream, and resumes the rest.
    fn resume_owner(&mut self, id: OwnerId) {
        let Some(reopened) = self.owners.resume(id, &mut self.effects) else { return };
        self.values.release_unconfirmed(id);
        for job in self.jobs.of_owner(id).ids.clone() {
            if reopened.contains(&job) { self.try_finish_recovery(job) } else { self.close_job(job) }
        }
        for handle in self.handles.of_owner(id) {
            if reopened.contains(&handle) { self.send_route(handle) } else { self.close_handle(handle) }
        }
        self.remove_groups_of_ended_gangs(self.groups.owned_by(id));
    }

    pub(super) fn lose_silent_owners(&mut self) {
        for id in self.owners.count_silence(self.config.tick(), self.config.owner_timeout) {
            self.end_owner(id, &silent_for(self.config.owner_timeout));
        }
    }

    /// Tells the owners of some waiting jobs why they wait. Successive ticks go round all jobs.
    pub(super) fn send_waiting_reasons(&mut self) {
        let mut reasons = Vec::new();
        let mut next = None;
        let most = (NODES_SEEN_PER_TICK / self.nodes.len().max(1)).clamp(1, REASONS_PER_TICK);
        for (seen, (id, job)) in self.jobs.to_explain().enumerate() {
            if seen == JOBS_PER_TICK || reasons.len() == most {
                next = Some(id);
                break;
            }
            if let Some(owner) = job.owner()
                && self.now >= job.submitted + self.config.tick()
                && let Some(reason) = self.job_reason(id)
            {
                reasons.push((owner, id, reason));
            }
        }
        self.jobs.set_next_to_explain(next);
        for (owner, id, reason) in reasons {
            if self.jobs.note_reason(id, &reason.message) {
                self.effects.send(owner, ToOwner::Waiting(id, reason));
            }
        }
    }
}
