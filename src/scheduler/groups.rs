//! The life of placement groups: create-or-get, growing and removal.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    Commit, Scheduler,
    group_table::{Group, NodeNeeds},
    jobs::Job,
    pool::{Subject, Waiter},
};
use crate::model::{
    Bundle, Error, ErrorKind, Failure, GroupId, GroupRef, GroupRequest, GroupSpec, JobId, Outcome, Result, limits,
    records::{GroupRecord, Key, Record},
    views::GroupView,
};

/// How many request ids of `AddBundles` a group remembers.
const REMEMBERED_ADDITIONS: usize = 64;

pub fn removed_error(id: GroupId) -> Error {
    ErrorKind::GroupRemoved.because(format!("group removed: {id} is gone"))
}

impl Scheduler {
    pub fn create_or_get(&mut self, request: GroupRequest) -> Result<(Outcome, GroupView)> {
        let replay = request.request_id.as_ref().and_then(|request| self.groups.replays.get(request));
        let (id, outcome) = match replay {
            Some(first) => *first,
            None => match self.find_for(&request)? {
                Some((id, outcome)) => {
                    if let Some(group) = self.groups.live.get_mut(&id) {
                        group.used_at = self.now;
                    }
                    if let Some(request) = request.request_id {
                        self.groups.remember(request, id, outcome);
                    }
                    (id, outcome)
                }
                None => {
                    let id = self.create_group(request, None, NodeNeeds::default())?;
                    self.allot();
                    (id, Outcome::Created)
                }
            },
        };
        Ok((outcome, self.group(&id.into())?))
    }

    fn find_for(&self, request: &GroupRequest) -> Result<Option<(GroupId, Outcome)>> {
        if let Some(current) = request.current.filter(|_| request.inherit) {
            let is_live = self.groups.live.contains_key(&current);
            return if is_live { Ok(Some((current, Outcome::Inherited))) } else { Err(removed_error(current)) };
        }
        let name = GroupRef::Name { namespace: request.spec.namespace.clone(), name: request.spec.name.clone() };
        let Some(existing) = (!request.spec.name.is_empty()).then(|| self.groups.get(&name).ok()).flatten() else {
            return Ok(None);
        };
        match existing.difference(&request.spec) {
            None => Ok(Some((existing.id, Outcome::Existing))),
            Some(difference) => Err(ErrorKind::ShapeMismatch
                .because(format!("{name} exists with another shape: {difference}; remove it or use another name"))),
        }
    }

    pub(super) fn create_group(
        &mut self,
        request: GroupRequest,
        gang: Option<JobId>,
        needs: NodeNeeds,
    ) -> Result<GroupId> {
        let GroupRequest { spec, current, owner, request_id, fail_if_infeasible, .. } = request;
        if let Some(owner) = owner.filter(|owner| !self.owners.contains_key(owner)) {
            return Err(ErrorKind::OwnerEnded.because(format!("{owner} has ended, so it cannot own a group")));
        }
        if self.groups.live.len() >= limits::GROUPS {
            return Err(
                ErrorKind::Exhausted.because(format!("there are {} groups already; remove some", limits::GROUPS))
            );
        }
        let record = GroupRecord {
            id: GroupId(self.next_id()),
            original_bundles: spec.bundles.len(),
            spec,
            reservations: Vec::new(),
            owner,
            gang,
            request_id,
            additions: Vec::new(),
            removed: false,
        };
        if fail_if_infeasible {
            self.refuse_if_infeasible(&record, &needs)?;
        }
        let id = record.id;
        self.groups.insert(Arc::new(record), current, self.now);
        self.groups.live.get_mut(&id).expect("it has just been added").node_needs = needs;
        if let Some(owner) = owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.groups.insert(id);
        }
        self.store_group(id);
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
        let mut record = GroupRecord::clone(self.groups.get(reference)?);
        let id = record.id;
        if record.removed {
            return Err(removed_error(id));
        }
        if !request_id.as_ref().is_some_and(|request| record.additions.contains(request)) {
            record.spec.bundles.extend(bundles);
            GroupSpec::check_size(record.spec.bundles.iter())?;
            record.additions.extend(request_id);
            record.additions.drain(..record.additions.len().saturating_sub(REMEMBERED_ADDITIONS));
            if fail_if_infeasible {
                self.refuse_if_infeasible(&record, &self.groups.live[&id].node_needs)?;
            }
            if let Some(group) = self.groups.live.get_mut(&id) {
                group.record = Arc::new(record);
            }
            self.store_group(id);
            self.request_bundles(id);
            self.allot();
        }
        self.group(&id.into())
    }

    pub fn withdraw_bundles(&mut self, reference: &GroupRef) -> Result<GroupView> {
        let id = self.groups.get(reference)?.id;
        let group = self.groups.live.get_mut(&id).ok_or_else(|| removed_error(id))?;
        if group.record.has_waiting_additions() {
            let record = Arc::make_mut(&mut group.record);
            record.spec.bundles.truncate(record.settled_bundles());
            self.store_group(id);
            self.pools.change_cluster().withdraw(Waiter::Group(id));
            self.request_bundles(id);
            self.refuse_jobs_without_room(id);
            self.clean_up();
            self.allot();
        }
        self.group(&id.into())
    }

    fn refuse_if_infeasible(&self, record: &GroupRecord, needs: &NodeNeeds) -> Result<()> {
        let unplaced =
            (0..record.spec.bundles.len()).filter(|index| record.reservation(*index).is_none()).collect_vec();
        match self.pools.cluster().refusal(&self.demand_of(record, &unplaced, needs), Subject::Group, &unplaced) {
            Some(reason) => Err(ErrorKind::Infeasible.because(format!("the group {reason}"))),
            None => Ok(()),
        }
    }

    pub fn remove_group(&mut self, reference: &GroupRef) -> Result<GroupView> {
        let id = self.groups.find(reference)?.id;
        self.dissolve_group(id);
        self.clean_up();
        self.group(&id.into())
    }

    pub(super) fn dissolve_group(&mut self, id: GroupId) {
        let Some(Group { mut record, jobs, .. }) = self.groups.live.remove(&id) else { return };
        self.pools.change_cluster().withdraw(Waiter::Group(id));
        if let Some(owner) = record.owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.groups.remove(&id);
        }
        Arc::make_mut(&mut record).removed = true;
        let commit = self.effects.put(Record::Group(record.clone()));
        self.effects.changed_groups.push(id);
        self.release_bundles(&record, commit);
        for forgotten in self.groups.bury(record) {
            self.effects.delete(Key::Group(forgotten));
        }
        for job in jobs {
            self.stop_job(job, Failure::group_removed(), commit);
        }
    }

    pub(super) fn remove_groups_of_ended_gangs(&mut self, groups: impl IntoIterator<Item = GroupId>) {
        for id in groups {
            if self
                .groups
                .record(id)
                .and_then(|record| record.gang)
                .is_some_and(|job| self.jobs.get(&job).is_none_or(Job::is_finished_gang))
            {
                self.dissolve_group(id);
            }
        }
    }

    pub(super) fn store_group(&mut self, id: GroupId) -> Commit {
        self.effects.changed_groups.push(id);
        let group = self.groups.live.get_mut(&id).expect("only live groups change");
        group.stored_in = self.effects.put(Record::Group(group.record.clone()));
        group.stored_in
    }

    pub(super) fn remove_idle_groups(&mut self) {
        let later = self.groups.idle_checks.split_off(&(self.now, GroupId(0)));
        for (_, id) in std::mem::replace(&mut self.groups.idle_checks, later) {
            let Some(group) = self.groups.live.get(&id) else { continue };
            let is_idle = group.keys == 0 && group.wanted.is_empty() && group.jobs.is_disjoint(&self.unsettled);
            let end =
                if is_idle { group.used_at } else { self.now } + group.record.spec.idle_timeout.unwrap_or_default();
            if is_idle && end <= self.now {
                self.dissolve_group(id);
            } else {
                self.groups.idle_checks.insert((end, id));
            }
        }
    }
}
