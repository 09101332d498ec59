//! Groups are created, grown, shrunk and removed.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    model::{
        ActorId, Bundle, ErrorKind, Eviction, Failure, FailureKind, Grace, GroupId, GroupRef, GroupRequest, JobId,
        Outcome, Result, limits,
        records::{GroupRecord, StopMode},
        views::GroupView,
    },
    scheduler::{
        Scheduler,
        capacity::{Subject, Waiter},
        groups::NodeNeeds,
        ids::PoolId,
    },
};

impl Scheduler {
    /// A new group that fits is placed before this returns, so that one call and one commit make it ready.
    pub fn create_or_get(&mut self, request: GroupRequest) -> Result<(Outcome, GroupView)> {
        let (id, outcome) = match self.groups.get_for(&request, self.now)? {
            Some(found) => found,
            None => {
                let id = self.create_group(request, None, NodeNeeds::default())?;
                self.allocate();
                (id, Outcome::Created)
            }
        };
        Ok((outcome, self.group(&id.into())?))
    }

    pub(super) fn create_group(
        &mut self,
        request: GroupRequest,
        gang: Option<JobId>,
        needs: NodeNeeds,
    ) -> Result<GroupId> {
        let GroupRequest { spec, current, owner, request_id, fail_if_infeasible, .. } = request;
        if let Some(owner) = owner.filter(|owner| !self.owners.contains(*owner)) {
            return Err(ErrorKind::OwnerEnded.because(format!("{owner} has ended, so it cannot own a group")));
        }
        self.groups.check_room()?;
        let id = GroupId(self.ids.next());
        let record = GroupRecord {
            id,
            original_bundles: spec.bundles.len(),
            spec,
            reservations: Vec::new(),
            removed_bundles: BTreeSet::new(),
            owner,
            gang,
            request_id,
            additions: Vec::new(),
            removed: false,
        };
        if fail_if_infeasible {
            self.refuse_if_infeasible(&record, &needs)?;
        }
        self.groups.create(record, current, needs, self.now, &mut self.effects);
        self.request_bundles(id);
        Ok(id)
    }

    pub fn add_bundles(
        &mut self,
        reference: &GroupRef,
        bundles: Vec<Bundle>,
        request_id: Option<String>,
        fail_if_infeasible: bool,
    ) -> Result<GroupView> {
        let id = self.groups.live_id(reference)?;
        if let Some(record) = self.groups.with_bundles(id, bundles, request_id)? {
            if fail_if_infeasible {
                self.refuse_if_infeasible(&record, &self.groups[id].node_needs)?;
            }
            self.groups.grow(record, &mut self.effects);
            self.request_bundles(id);
            self.allocate();
        }
        self.group(&id.into())
    }

    pub fn withdraw_bundles(&mut self, reference: &GroupRef) -> Result<GroupView> {
        let id = self.groups.live_id(reference)?;
        if self.groups.withdraw_additions(id, &mut self.effects) {
            self.pools.change_cluster().withdraw(Waiter::Group(id));
            self.request_bundles(id);
            self.end_work_without_room(id);
            self.clean_up();
            self.allocate();
        }
        self.group(&id.into())
    }

    pub fn remove_bundles(&mut self, reference: &GroupRef, indexes: BTreeSet<u32>) -> Result<GroupView> {
        let id = self.groups.live_id(reference)?;
        let before = self.groups[id].record.clone();
        let commit = self.groups.remove_bundles(id, &indexes, &mut self.effects)?;
        let displaced =
            self.free_bundles(&before, before.shares().filter(|it| indexes.contains(&it.0)).collect(), commit);
        self.pools.change_cluster().withdraw(Waiter::Group(id));
        self.request_bundles(id);
        self.end_work_without_room(id);
        for lease in displaced.leases {
            self.evict_lease(lease, &bundle_gone());
        }
        for (actor, index) in displaced.members {
            self.displace_member(actor, index);
        }
        self.clean_up();
        self.allocate();
        self.group(&id.into())
    }

    /// Moves a member whose bundle is gone, unless that would lose state which its actor may not lose.
    pub(super) fn displace_member(&mut self, id: ActorId, index: u32) {
        let spec = &self.actors[id].record.spec;
        let is_preemptible =
            spec.job.group.and_then(|it| self.groups.live(it)).is_some_and(|it| it.record.spec.preemptible.is_some());
        if spec.is_pool() || spec.restarts > 0 || is_preemptible {
            self.evict_member(id, index, &bundle_gone());
        } else {
            self.actors.end(id, FailureKind::GroupRemoved.because("its bundle was removed"), StopMode::Kill);
        }
    }

    fn end_work_without_room(&mut self, group: GroupId) {
        for id in self.actors.in_group(group) {
            let record = &self.actors[id].record;
            if let Err(error) = self.check_fits_group(&record.spec.job, record.owner, &self.groups[group].record) {
                self.actors.end(id, FailureKind::Refused.because(error.message), StopMode::Kill);
            }
        }
        for id in self.jobs.in_group(group).collect_vec() {
            let job = &self.jobs[id];
            if let Err(error) = self.check_fits_group(&job.spec, job.owner(), &self.groups[group].record) {
                self.stop_job(id, FailureKind::Refused.because(error.message), self.effects.latest_commit());
            }
        }
    }

    fn refuse_if_infeasible(&self, record: &GroupRecord, needs: &NodeNeeds) -> Result<()> {
        let unplaced = record.unplaced().collect_vec();
        match self.pools.cluster().refusal(&self.demand_of_group(record, &unplaced, needs), Subject::Group, &unplaced) {
            Some(reason) => Err(ErrorKind::Infeasible.because(format!("the group {reason}"))),
            None => Ok(()),
        }
    }

    pub fn remove_group(&mut self, reference: &GroupRef) -> Result<GroupView> {
        let id = self.groups.find(reference)?.id;
        self.end_group(id);
        self.clean_up();
        self.allocate();
        self.group(&id.into())
    }

    /// Removes the group, frees its bundles and stops its jobs and actors.
    pub(super) fn end_group(&mut self, id: GroupId) {
        let Some((record, commit)) = self.groups.remove(id, &mut self.effects) else { return };
        self.pools.change_cluster().withdraw(Waiter::Group(id));
        self.free_bundles(&record, record.shares().collect(), commit);
        self.pools.remove(PoolId::Group(id));
        self.end_actors_in(id);
        for job in self.jobs.in_group(id).collect_vec() {
            self.stop_job(job, Failure::group_removed(), commit);
        }
    }

    pub(super) fn remove_groups_of_ended_gangs(&mut self, groups: impl IntoIterator<Item = GroupId>) {
        for id in groups {
            if let Some(job) = self.groups.live(id).and_then(|group| group.record.gang)
                && (self.jobs.get(job).is_none() || self.is_finished_gang(job))
                // A crash may have come between the making of the group and the job's start.
                && !self.detached.find(job).is_some_and(|job| job.record.waits_for_others())
            {
                self.end_group(id);
            }
        }
    }

    pub(super) fn remove_idle_groups(&mut self) {
        // A recovering job may have tasks that the server has not heard of yet.
        let has_work = |id| {
            self.leases.has_keys_in(id)
                || !self.actors.in_group(id).is_empty()
                || self.jobs.in_group(id).any(|job| self.jobs[job].is_recovering())
                || self.detached.waiting().any(|job| job.spec.group == Some(id))
        };
        for id in self.groups.take_idle(self.now, has_work) {
            self.end_group(id);
        }
    }
}

/// The order for work whose bundle is no longer there.
pub(super) fn bundle_gone() -> Eviction {
    Eviction { cause: "its bundle was removed or given up".into(), grace: Grace(limits::STOP_GRACE) }
}
