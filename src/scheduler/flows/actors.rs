//! Actors are created, reviewed and ended.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{
        ActorId, ActorRef, ActorRequest, ErrorKind, Failure, FailureKind, GroupId, NodeId, Outcome, Result,
        records::{ActorPhase, ActorRecord, StopMode},
        views::ActorView,
    },
    scheduler::{
        Scheduler,
        actors::ended_failure,
        capacity::{Subject, Waiter},
        ids::PoolId,
    },
};

impl Scheduler {
    /// A new actor that fits is placed before this returns, so that one commit stores it with its members.
    pub fn create_or_get_actor(&mut self, request: ActorRequest) -> Result<(Outcome, ActorView)> {
        let (id, outcome) = match self.actors.get_for(&request, self.now)? {
            Some(found) => found,
            None => (self.create_actor(request)?, Outcome::Created),
        };
        self.allocate();
        Ok((outcome, self.actor(&id.into())?))
    }

    fn create_actor(&mut self, request: ActorRequest) -> Result<ActorId> {
        let ActorRequest { spec, owner, .. } = &request;
        if let Some(owner) = owner.filter(|owner| !self.owners.contains(*owner)) {
            return Err(ErrorKind::OwnerEnded.because(format!("{owner} has ended, so it cannot own an actor")));
        }
        if let Some(group) = spec.job.group {
            let group = self.groups.live_id(&group.into())?;
            self.check_fits_group(&spec.job, *owner, &self.groups[group].record)?;
        } else if spec.job.fail_if_infeasible
            && let Some(reason) =
                self.pools.cluster().refusal(&self.demand_of_actor(spec, *owner), Subject::MemberOnNode, &[])
        {
            return Err(ErrorKind::Infeasible.because(format!("the actor {reason}")));
        }
        let id = ActorId(self.ids.next());
        self.actors.create(id, request, self.now, &mut self.effects)?;
        self.open_pools_of(id);
        Ok(id)
    }

    pub(super) fn restore_actor(&mut self, record: Arc<ActorRecord>) {
        self.actors.restore(record.clone(), self.now);
        if record.phase == ActorPhase::Ended {
            return;
        }
        self.open_pools_of(record.id);
        for place in &record.members {
            self.restore_member(&record, place.clone());
        }
        // A crash can have come between the end of its bundle, its group or its owner, and its own.
        if let Some(group) = record.spec.job.group.filter(|group| self.groups.live(*group).is_none()) {
            self.actors.end(record.id, group_removed(group), StopMode::Kill);
        } else if record.owner.is_some_and(|owner| !self.owners.contains(owner)) {
            self.end_with_owner(record.id);
        } else if record.spec.job.group.is_some() {
            let members = self.actors[record.id].members.values();
            let without_bundle = members.filter(|it| matches!(it.booked_on, Some((PoolId::Cluster, _))));
            for index in without_bundle.map(|member| member.place.index).collect_vec() {
                self.displace_member(record.id, index);
            }
        }
    }

    /// Makes the pool that the actor is placed in, and for a pool of actors the one whose hosts are its members.
    fn open_pools_of(&mut self, id: ActorId) {
        if self.actors[id].record.spec.is_pool() {
            self.pools.create(PoolId::Actor(id));
        }
        if let PoolId::Group(group) = self.actors[id].pool() {
            self.open_pool(group);
        }
    }

    pub fn remove_actor(&mut self, reference: &ActorRef, mode: StopMode) -> Result<ActorView> {
        let id = self.actors.find(reference)?.id;
        let cause = if mode == StopMode::Kill { "it was killed" } else { "it was closed" };
        self.actors.end(id, FailureKind::Cancelled.because(cause), mode);
        self.allocate();
        self.actor(&id.into())
    }

    pub(super) fn end_with_owner(&mut self, id: ActorId) {
        self.actors.end(id, FailureKind::Cancelled.because("its owner ended"), StopMode::Kill);
    }

    /// Ends the actors of a group whose bundles have been freed.
    pub(super) fn end_actors_in(&mut self, group: GroupId) {
        for id in self.actors.in_group(group) {
            self.actors.end(id, group_removed(group), StopMode::Kill);
        }
    }

    pub(super) fn close_idle_actors(&mut self) {
        for id in self.actors.find_idle(self.now) {
            self.actors.end(id, FailureKind::Cancelled.because("it was idle for too long"), StopMode::Close);
        }
    }

    /// Moves the actor on and stores it. Then tells its nodes and its callers, who so hear nothing before the commit.
    pub(super) fn review_actor(&mut self, id: ActorId) {
        let draining = |node: NodeId| {
            let node = self.nodes.get(node).filter(|node| node.is_draining)?;
            Some(drained(&node.spec.name))
        };
        for member in self.actors.review(id, draining, &mut self.effects) {
            self.release_member(id, member);
        }
        self.request_members(id);
        self.send_orders(id);
        self.update_hosts_of_pool(id);
        let is_connected = |node| self.nodes.get(node).is_some_and(|node| node.is_reconciled);
        if self.actors.update_route(id, is_connected, &mut self.ids) {
            for handle in self.handles.to_actor(id) {
                self.send_route(handle);
            }
        }
        if self.actors[id].record.phase == ActorPhase::Ended {
            self.remove_ended_actor(id);
        }
    }

    fn remove_ended_actor(&mut self, id: ActorId) {
        let record = self.actors[id].record.clone();
        if let Some(group) = record.spec.job.group {
            self.groups.note_use(group, self.now);
        }
        self.actors.remove(id, &mut self.effects);
        if self.pools.remove(PoolId::Actor(id)) {
            let jobs = self.jobs.iter().filter(|(_, job)| job.key.pool == PoolId::Actor(id));
            for job in jobs.map(|(job, _)| job).collect_vec() {
                self.stop_job(job, ended_failure(&record), self.effects.latest_commit());
            }
        }
    }

    /// Why a job cannot call this actor as a pool, if it cannot.
    pub(super) fn pool_refusal(&self, id: ActorId) -> Option<Failure> {
        match self.actors.find(&id.into()) {
            Err(error) => Some(FailureKind::ActorEnded.because(error.message)),
            Ok(record) if record.phase == ActorPhase::Ended => Some(ended_failure(record)),
            Ok(record) if record.spec.is_pool() => None,
            Ok(record) => Some(FailureKind::Refused.because(format!("{} is not a pool", record.title()))),
        }
    }

    /// Keeps the actor in its pool's queue for as long as it lacks members.
    pub(super) fn request_members(&mut self, id: ActorId) {
        let actor = &self.actors[id];
        let waiter = Waiter::Actor(id);
        self.pools.set_wanted(actor.pool(), waiter, actor.bookings_wanted());
        let is_queued = self.pools.get(actor.pool()).is_some_and(|pool| pool.precedence(waiter).is_some());
        if is_queued == (actor.members_wanted() > 0) {
            return;
        }
        let demand = Arc::new(self.demand_of_actor(&actor.record.spec, actor.record.owner));
        match self.pools.change(actor.pool()) {
            Some(pool) if is_queued => pool.withdraw(waiter),
            Some(pool) => pool.request(waiter, actor.tenant(), demand, actor.precedence()),
            None => {}
        }
    }
}

fn group_removed(group: GroupId) -> Failure {
    FailureKind::GroupRemoved.because(format!("its group, {group}, was removed"))
}

fn drained(node: &str) -> Failure {
    FailureKind::NodeLost.because(format!("node {node} was drained"))
}
