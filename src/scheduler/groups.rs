//! The life of placement groups: create-or-get, growing and removal.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use itertools::{EitherOrBoth, Itertools};
use rustc_hash::FxHashMap;

use super::{
    Commit, Scheduler,
    jobs::Job,
    pool::{Subject, Waiter},
};
use crate::model::{
    Bundle, Error, ErrorKind, Failure, GroupId, GroupRef, GroupRequest, GroupSpec, GroupState, JobId, Outcome, Result,
    Time, limits,
    records::{GroupRecord, Key, Record},
    views::GroupView,
};

/// How many request ids of `AddBundles` a group remembers.
const REMEMBERED_ADDITIONS: usize = 64;
const FORGOTTEN_AT_ONCE: usize = 100;

pub struct Group {
    pub record: Arc<GroupRecord>,
    /// The bundles that it waits for.
    pub wanted: Vec<usize>,
    /// The group that its creator ran in.
    pub outer: Option<GroupId>,
    pub jobs: BTreeSet<JobId>,
    /// How many scheduling keys have work in it, and when it was last in use.
    pub keys: usize,
    pub used_at: Time,
}

impl GroupRecord {
    pub(super) fn state(&self) -> GroupState {
        match self.reservations.len() {
            _ if self.removed => GroupState::Removed,
            _ if self.reservations.contains(&None) => GroupState::Repairing,
            placed if placed < self.spec.bundles.len() => GroupState::Pending,
            _ => GroupState::Ready,
        }
    }

    fn name(&self) -> Option<(String, String)> {
        (!self.spec.name.is_empty()).then(|| (self.spec.namespace.clone(), self.spec.name.clone()))
    }

    /// How a request differs from both the shape that the group was created with and the one that it has now.
    fn difference(&self, asked: &GroupSpec) -> Option<String> {
        let spec = &self.spec;
        if spec.strategy != asked.strategy {
            return Some(format!("its strategy is {}, and the request's is {}", spec.strategy, asked.strategy));
        }
        if spec.same_label != asked.same_label {
            let label = |spec: &GroupSpec| spec.same_label.clone().unwrap_or_default();
            return Some(format!("its same_label is {:?}, and the request's is {:?}", label(spec), label(asked)));
        }
        if asked.bundles == spec.bundles[..self.original_bundles] {
            return None;
        }
        spec.bundles.iter().zip_longest(&asked.bundles).enumerate().find_map(|(index, pair)| match pair {
            EitherOrBoth::Both(has, wants) if has == wants => None,
            EitherOrBoth::Both(has, wants) => {
                Some(format!("its bundle {index} is {has}, and the request's is {wants}"))
            }
            _ => Some(format!("it has {} bundles, and the request has {}", spec.bundles.len(), asked.bundles.len())),
        })
    }
}

#[derive(Default)]
pub struct Groups {
    pub live: BTreeMap<GroupId, Group>,
    /// The latest group of each name, live or removed.
    names: FxHashMap<(String, String), GroupId>,
    removed: FxHashMap<GroupId, Arc<GroupRecord>>,
    removal_order: VecDeque<GroupId>,
    /// The outcomes of requests. A creation lasts as long as its group's record, and others as `replay_order` allows.
    replays: FxHashMap<String, (GroupId, Outcome)>,
    replay_order: VecDeque<String>,
    idle_checks: BTreeSet<(Time, GroupId)>,
}

impl Groups {
    pub fn record(&self, id: GroupId) -> Option<&Arc<GroupRecord>> {
        self.live.get(&id).map(|group| &group.record).or_else(|| self.removed.get(&id))
    }

    /// Finds removed groups too.
    fn find(&self, reference: &GroupRef) -> Result<&Arc<GroupRecord>> {
        let id = match reference {
            GroupRef::Id(id) => Some(id),
            GroupRef::Name { namespace, name } => self.names.get(&(namespace.clone(), name.clone())),
        };
        id.and_then(|id| self.record(*id)).ok_or_else(|| not_found(reference))
    }

    /// Finds a removed group only by its id, since its name is free.
    pub fn get(&self, reference: &GroupRef) -> Result<&Arc<GroupRecord>> {
        let record = self.find(reference)?;
        if record.removed && matches!(reference, GroupRef::Name { .. }) {
            Err(not_found(reference))
        } else {
            Ok(record)
        }
    }

    pub fn created_by(&self, request_id: &str) -> Option<GroupId> {
        self.replays.get(request_id).map(|(id, _)| *id)
    }

    /// Must be called in the order of the ids.
    pub fn insert(&mut self, record: Arc<GroupRecord>, outer: Option<GroupId>, now: Time) {
        let id = record.id;
        self.names.extend(record.name().map(|name| (name, id)));
        self.replays.extend(record.request_id.clone().map(|request| (request, (id, Outcome::Created))));
        if record.removed {
            self.removed.insert(id, record);
            self.removal_order.push_back(id);
        } else {
            self.idle_checks.extend(record.spec.idle_timeout.map(|timeout| (now + timeout, id)));
            self.live
                .insert(id, Group { record, wanted: Vec::new(), outer, jobs: BTreeSet::new(), keys: 0, used_at: now });
        }
    }

    fn remember(&mut self, request_id: String, id: GroupId, outcome: Outcome) {
        self.replays.insert(request_id.clone(), (id, outcome));
        self.replay_order.push_back(request_id);
        if self.replay_order.len() > limits::REMOVED_GROUPS {
            self.replay_order.pop_front().map(|oldest| self.replays.remove(&oldest));
        }
    }

    /// Adds to the history, and returns the groups that leave it. They go many at a time, which makes commits cheaper.
    fn bury(&mut self, record: Arc<GroupRecord>) -> Vec<GroupId> {
        self.removal_order.push_back(record.id);
        self.removed.insert(record.id, record);
        let excess = self.removal_order.len().saturating_sub(limits::REMOVED_GROUPS);
        let forgotten = self.removal_order.drain(..if excess >= FORGOTTEN_AT_ONCE { excess } else { 0 }).collect_vec();
        for oldest in forgotten.iter().filter_map(|id| self.removed.remove(id)) {
            oldest.request_id.as_ref().map(|request| self.replays.remove(request));
            oldest.name().filter(|name| self.names.get(name) == Some(&oldest.id)).map(|name| self.names.remove(&name));
        }
        forgotten
    }
}

fn not_found(reference: &GroupRef) -> Error {
    ErrorKind::NotFound.because(format!("there is no {reference}"))
}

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
                    self.groups.live.entry(id).and_modify(|group| group.used_at = self.now);
                    request.request_id.into_iter().for_each(|request| self.groups.remember(request, id, outcome));
                    (id, outcome)
                }
                None => {
                    let id = self.create_group(request, None)?;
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

    pub(super) fn create_group(&mut self, request: GroupRequest, gang: Option<JobId>) -> Result<GroupId> {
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
            self.refuse_if_infeasible(&record)?;
        }
        let id = record.id;
        self.groups.insert(Arc::new(record), current, self.now);
        owner.and_then(|owner| self.owners.get_mut(&owner)).map(|owner| owner.groups.insert(id));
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
                self.refuse_if_infeasible(&record)?;
            }
            self.groups.live.entry(id).and_modify(|group| group.record = Arc::new(record));
            self.store_group(id);
            self.request_bundles(id);
            self.allot();
        }
        self.group(&id.into())
    }

    fn refuse_if_infeasible(&self, record: &GroupRecord) -> Result<()> {
        let unplaced =
            (0..record.spec.bundles.len()).filter(|index| record.reservation(*index).is_none()).collect_vec();
        match self.pools.cluster().refusal(&self.demand_of(record, &unplaced), Subject::Group, &unplaced) {
            Some(reason) => Err(ErrorKind::Infeasible.because(format!("the group {reason}"))),
            None => Ok(()),
        }
    }

    pub fn remove_group(&mut self, reference: &GroupRef) -> Result<GroupView> {
        let id = self.groups.find(reference)?.id;
        self.dissolve_group(id);
        self.group(&id.into())
    }

    pub(super) fn dissolve_group(&mut self, id: GroupId) {
        let Some(Group { mut record, jobs, .. }) = self.groups.live.remove(&id) else { return };
        self.pools.change_cluster().withdraw(Waiter::Group(id));
        record.owner.and_then(|owner| self.owners.get_mut(&owner)).map(|owner| owner.groups.remove(&id));
        Arc::make_mut(&mut record).removed = true;
        let commit = self.effects.put(Record::Group(record.clone()));
        self.effects.changed_groups.push(id);
        self.release_bundles(&record, commit);
        for forgotten in self.groups.bury(record) {
            self.effects.delete(Key::Group(forgotten));
        }
        jobs.into_iter().for_each(|job| self.stop_job(job, Failure::group_removed()));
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
        self.effects.put(Record::Group(self.groups.live[&id].record.clone()))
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
