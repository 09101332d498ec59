//! The placement groups: their records, their names, and which bundles each node has.

mod bundles;
mod demand;
mod fit;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    sync::Arc,
};

pub use demand::{NodeNeeds, demand_of};
pub use fit::check_fits;
use rustc_hash::FxHashMap;

use super::{
    directory::{Directory, Entry},
    effects::Effects,
    outbox::{Commit, NO_WRITE},
};
use crate::model::{
    Error, ErrorKind, GroupId, GroupRef, GroupRequest, NodeId, Outcome, OwnerId, Result, Time, limits,
    records::{GroupRecord, Key, Record},
};

/// A group that has not been removed.
pub struct Group {
    pub record: Arc<GroupRecord>,
    /// The indexes of the bundles that it waits for.
    pub wanted: Vec<usize>,
    /// The group that its creator ran in.
    pub outer: Option<GroupId>,
    pub node_needs: NodeNeeds,
    /// Why it was evicted, until it has been placed again.
    pub eviction: Option<String>,
    /// The commit that last changed its record. No lease starts in it before that is durable.
    pub stored_by_commit: Commit,
    last_used: Time,
}

#[derive(Default)]
pub struct GroupTable {
    live: BTreeMap<GroupId, Group>,
    directory: Directory<GroupRecord>,
    by_owner: BTreeSet<(OwnerId, GroupId)>,
    bundles_by_node: FxHashMap<NodeId, BTreeSet<(GroupId, u32)>>,
    /// When to look next at each group that has an idle time-out.
    idle_checks: BTreeSet<(Time, GroupId)>,
}

pub fn removed_error(id: GroupId) -> Error {
    ErrorKind::GroupRemoved.because(format!("group removed: {id} is gone"))
}

impl Entry for GroupRecord {
    type Id = GroupId;

    fn id(&self) -> GroupId {
        self.id
    }

    fn name(&self) -> (&str, &str) {
        (&self.spec.namespace, &self.spec.name)
    }

    fn request_id(&self) -> Option<&str> {
        self.request_id.as_deref()
    }

    fn has_freed_name(&self) -> bool {
        self.removed
    }
}

impl GroupTable {
    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn live(&self, id: GroupId) -> Option<&Group> {
        self.live.get(&id)
    }

    /// Lists the live groups in the order of their ids, from `first` on.
    pub fn starting_at(&self, first: GroupId) -> impl DoubleEndedIterator<Item = &Group> {
        self.live.range(first..).map(|(_, group)| group)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Group> {
        self.live.values()
    }

    pub fn owned_by(&self, owner: OwnerId) -> Vec<GroupId> {
        self.by_owner.range((owner, GroupId(0))..=(owner, GroupId(u64::MAX))).map(|(_, id)| *id).collect()
    }

    fn live_record(&self, id: GroupId) -> Option<&Arc<GroupRecord>> {
        self.live(id).map(|group| &group.record)
    }

    /// Finds removed groups too. A name gives the latest group that had it.
    pub fn find(&self, reference: &GroupRef) -> Result<&Arc<GroupRecord>> {
        self.directory.find(reference, |id| self.live_record(id))
    }

    /// Finds a removed group only by its id, since its name is free again.
    pub fn get(&self, reference: &GroupRef) -> Result<&Arc<GroupRecord>> {
        self.directory.get(reference, |id| self.live_record(id))
    }

    pub fn created_by(&self, request_id: &str) -> Option<GroupId> {
        self.directory.outcome_of(request_id).map(|(id, _)| id)
    }

    /// The "get" of create-or-get. Returns `None` if the request needs a new group.
    pub fn get_for(&mut self, request: &GroupRequest, now: Time) -> Result<Option<(GroupId, Outcome)>> {
        let found = self.inherited_or_named(request);
        let answer = self.directory.answer(request.request_id.as_deref(), found)?;
        if let Some((id, _)) = answer {
            self.note_use(id, now);
        }
        Ok(answer)
    }

    fn inherited_or_named(&self, request: &GroupRequest) -> Result<Option<(GroupId, Outcome)>> {
        if let Some(current) = request.current.filter(|_| request.inherit) {
            return self
                .live(current)
                .map(|_| Some((current, Outcome::Inherited)))
                .ok_or_else(|| removed_error(current));
        }
        let spec = &request.spec;
        self.directory.existing((&spec.namespace, &spec.name), |id| self.live_record(id), |it| it.difference(spec))
    }

    pub fn check_room(&self) -> Result<()> {
        if self.live.len() >= limits::GROUPS {
            return Err(
                ErrorKind::Exhausted.because(format!("there are {} groups already; remove some", limits::GROUPS))
            );
        }
        Ok(())
    }

    /// Adds a record that is in the store already. Records must come in the order of their ids.
    pub fn restore(&mut self, record: Arc<GroupRecord>, now: Time) {
        let id = record.id;
        self.directory.add(&record);
        if record.removed {
            return self.directory.keep_removed(record);
        }
        if let Some(timeout) = record.spec.idle_timeout {
            self.idle_checks.insert((now + timeout, id));
        }
        if let Some(owner) = record.owner {
            self.by_owner.insert((owner, id));
        }
        for (index, node, _) in record.shares() {
            self.bundles_by_node.entry(node).or_default().insert((id, index));
        }
        let node_needs = NodeNeeds::default();
        self.live.insert(
            id,
            Group {
                record,
                wanted: Vec::new(),
                outer: None,
                node_needs,
                eviction: None,
                stored_by_commit: NO_WRITE,
                last_used: now,
            },
        );
    }

    pub fn create(
        &mut self,
        record: GroupRecord,
        outer: Option<GroupId>,
        needs: NodeNeeds,
        now: Time,
        effects: &mut Effects,
    ) {
        let id = record.id;
        self.restore(Arc::new(record), now);
        let group = self.group_mut(id);
        group.outer = outer;
        group.node_needs = needs;
        self.store(id, effects);
    }

    fn group_mut(&mut self, id: GroupId) -> &mut Group {
        self.live.get_mut(&id).expect("only live groups are changed")
    }

    fn store(&mut self, id: GroupId, effects: &mut Effects) -> Commit {
        let group = self.group_mut(id);
        effects.changed_groups.push(id);
        group.stored_by_commit = effects.put(Record::Group(group.record.clone()));
        group.stored_by_commit
    }

    /// Returns the group's last record and the commit that removes it, unless it was removed before.
    pub fn remove(&mut self, id: GroupId, effects: &mut Effects) -> Option<(Arc<GroupRecord>, Commit)> {
        let mut record = self.live.remove(&id)?.record;
        if let Some(owner) = record.owner {
            self.by_owner.remove(&(owner, id));
        }
        self.unlist_bundles(&record);
        Arc::make_mut(&mut record).removed = true;
        let commit = effects.put(Record::Group(record.clone()));
        effects.changed_groups.push(id);
        self.directory.keep_removed(record.clone());
        for forgotten in self.directory.forget_excess() {
            effects.delete(Key::Group(forgotten));
        }
        Some((record, commit))
    }

    /// Restarts the group's idle time-out.
    pub fn note_use(&mut self, id: GroupId, now: Time) {
        if let Some(group) = self.live.get_mut(&id) {
            group.last_used = now;
        }
    }

    /// Returns the groups whose idle time-out has passed, for the caller to remove.
    pub fn take_idle(&mut self, now: Time, has_work: impl Fn(GroupId) -> bool) -> Vec<GroupId> {
        let later = self.idle_checks.split_off(&(now, GroupId(0)));
        let mut idle = Vec::new();
        for (_, id) in std::mem::replace(&mut self.idle_checks, later) {
            let Some(group) = self.live.get(&id) else { continue };
            let is_idle = group.wanted.is_empty() && !has_work(id);
            let end = if is_idle { group.last_used } else { now } + group.record.spec.idle_timeout.unwrap_or_default();
            if is_idle && end <= now {
                idle.push(id);
            } else {
                self.idle_checks.insert((end, id));
            }
        }
        idle
    }

    #[cfg(test)]
    pub fn check(&self) {
        let records = || self.iter().map(|group| &group.record);
        assert_eq!(records().filter_map(|it| Some((it.owner?, it.id))).collect::<BTreeSet<_>>(), self.by_owner);
        let placed = records().flat_map(|record| record.shares().map(|(index, node, _)| (node, record.id, index)));
        let listed =
            self.bundles_by_node.iter().flat_map(|(node, all)| all.iter().map(|(id, index)| (*node, *id, *index)));
        assert_eq!(placed.collect::<BTreeSet<_>>(), listed.collect());
    }
}

impl Index<GroupId> for GroupTable {
    type Output = Group;

    fn index(&self, id: GroupId) -> &Group {
        &self.live[&id]
    }
}
