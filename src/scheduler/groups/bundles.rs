//! Changes to a group's bundles: adding and withdrawing them, placing them, and losing their nodes.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use super::{GroupTable, NodeNeeds, removed_error};
use crate::{
    model::{Bundle, Error, GroupId, GroupRef, GroupSpec, NodeId, Reservation, Result, Time, records::GroupRecord},
    scheduler::{capacity::Share, effects::Effects, outbox::Commit},
};

/// A group remembers the request ids of this many additions.
const REMEMBERED_ADDITIONS: usize = 64;

impl GroupRecord {
    /// Lists each placed bundle with its index and its node.
    pub(in crate::scheduler) fn shares(&self) -> impl Iterator<Item = (u32, NodeId, Share)> {
        (0..).zip(&self.reservations).zip(&self.spec.bundles).filter_map(|((index, reservation), bundle)| {
            let Reservation { node, devices } = reservation.clone()?;
            Some((index, node, Share { resources: bundle.resources.clone(), devices }))
        })
    }
}

impl GroupTable {
    /// Lists the node's bundles as groups and indexes.
    pub fn bundles_on(&self, node: NodeId) -> impl Iterator<Item = (GroupId, u32)> {
        self.bundles_by_node.get(&node).into_iter().flatten().copied()
    }

    /// The node of a live group's bundle, if that is placed.
    pub fn node_of(&self, id: GroupId, index: u32) -> Option<NodeId> {
        Some(self.live(id)?.record.reservation(index as usize)?.node)
    }

    pub fn live_id(&self, reference: &GroupRef) -> Result<GroupId> {
        let record = self.get(reference)?;
        if record.removed { Err(removed_error(record.id)) } else { Ok(record.id) }
    }

    /// Returns the record that the group would have with more bundles, or `None` for a request that it has had before.
    pub fn with_bundles(
        &self,
        id: GroupId,
        bundles: Vec<Bundle>,
        request_id: Option<String>,
    ) -> Result<Option<GroupRecord>> {
        let mut record = GroupRecord::clone(&self[id].record);
        if request_id.as_ref().is_some_and(|request| record.additions.contains(request)) {
            return Ok(None);
        }
        record.spec.bundles.extend(bundles);
        GroupSpec::check_size(record.spec.bundles.iter())?;
        record.additions.extend(request_id);
        record.additions.drain(..record.additions.len().saturating_sub(REMEMBERED_ADDITIONS));
        Ok(Some(record))
    }

    /// Stores a record from `with_bundles`.
    pub fn grow(&mut self, record: GroupRecord, effects: &mut Effects) {
        let id = record.id;
        self.group_mut(id).record = Arc::new(record);
        self.store(id, effects);
    }

    /// Drops the added bundles that were never placed. Returns whether there were any.
    pub fn withdraw_additions(&mut self, id: GroupId, effects: &mut Effects) -> bool {
        let record = &self[id].record;
        // A group whose other bundles have all been removed must keep these.
        let has_any = record.has_waiting_additions() && record.removed_bundles.len() < record.permanent_bundles();
        if has_any {
            let record = Arc::make_mut(&mut self.group_mut(id).record);
            record.spec.bundles.truncate(record.permanent_bundles());
            self.store(id, effects);
        }
        has_any
    }

    /// Has the group wait for its lost bundles, or else for its new ones. Returns whether any are lost.
    pub fn update_wanted(&mut self, id: GroupId) -> bool {
        let group = self.group_mut(id);
        let (lost, new): (Vec<_>, _) =
            group.record.unplaced().partition(|index| *index < group.record.reservations.len());
        let has_lost_any = !lost.is_empty();
        group.wanted = if has_lost_any { lost } else { new };
        has_lost_any
    }

    /// Gives the wanted bundles these places, in order. Returns their indexes.
    pub fn reserve(&mut self, id: GroupId, places: Vec<Reservation>, now: Time, effects: &mut Effects) -> Vec<usize> {
        let group = self.live.get_mut(&id).expect("a removed group leaves the queue");
        let wanted = std::mem::take(&mut group.wanted);
        let reservations = &mut Arc::make_mut(&mut group.record).reservations;
        for (index, place) in wanted.iter().zip(places) {
            self.bundles_by_node.entry(place.node).or_default().insert((id, *index as u32));
            reservations.resize(reservations.len().max(index + 1), None);
            reservations[*index] = Some(place);
        }
        group.last_used = now;
        group.eviction = None;
        self.store(id, effects);
        wanted
    }

    /// Unplaces the bundles on these nodes, and returns each group with the bundles that it has lost. It takes several
    /// nodes at once, so that a large group is stored only once.
    pub fn lose_bundles_on(&mut self, nodes: &[NodeId], effects: &mut Effects) -> Vec<(GroupId, Vec<u32>)> {
        let bundles = nodes.iter().filter_map(|node| self.bundles_by_node.remove(node)).flatten();
        let lost = bundles.into_group_map().into_iter().sorted().collect_vec();
        for (id, indexes) in &lost {
            let record = Arc::make_mut(&mut self.group_mut(*id).record);
            for index in indexes {
                record.reservations[*index as usize] = None;
            }
            self.store(*id, effects);
        }
        lost
    }

    /// Returns whether the group's needs have changed.
    pub fn set_node_needs(&mut self, id: GroupId, needs: NodeNeeds) -> bool {
        let group = self.group_mut(id);
        std::mem::replace(&mut group.node_needs, needs) != group.node_needs
    }

    /// Gives up the places of all of the group's bundles.
    pub fn unplace(&mut self, id: GroupId, effects: &mut Effects) -> Commit {
        self.unlist_bundles(&self[id].record.clone());
        Arc::make_mut(&mut self.group_mut(id).record).reservations.fill(None);
        self.store(id, effects)
    }

    /// Has an evicted group wait for all of its bundles, as a new one does.
    pub fn start_over(&mut self, id: GroupId, cause: String, effects: &mut Effects) -> Commit {
        self.unlist_bundles(&self[id].record.clone());
        let group = self.group_mut(id);
        group.eviction = Some(cause);
        Arc::make_mut(&mut group.record).reservations.clear();
        self.store(id, effects)
    }

    pub fn remove_bundles(&mut self, id: GroupId, indexes: &BTreeSet<u32>, effects: &mut Effects) -> Result<Commit> {
        let record = &self[id].record;
        let count = record.spec.bundles.len();
        if let Some(index) = indexes.last().filter(|index| **index as usize >= count) {
            return Err(Error::invalid(format!("there is no bundle {index}: the group's last is {}", count - 1)));
        } else if record.gang.is_some() {
            return Err(Error::invalid("the group was made for a gang, which needs all of its bundles"));
        } else if record.removed_bundles.union(indexes).count() == count {
            return Err(Error::invalid("that would leave the group no bundle; remove the group instead"));
        }
        let record = Arc::make_mut(&mut self.live.get_mut(&id).expect("only live groups are changed").record);
        record.removed_bundles.extend(indexes);
        for index in indexes {
            let place = record.reservations.get_mut(*index as usize).and_then(Option::take);
            if let Some(bundles) = place.and_then(|place| self.bundles_by_node.get_mut(&place.node)) {
                bundles.remove(&(id, *index));
            }
        }
        Ok(self.store(id, effects))
    }

    pub(super) fn unlist_bundles(&mut self, record: &GroupRecord) {
        for (index, reservation) in (0..).zip(&record.reservations) {
            if let Some(bundles) = reservation.as_ref().and_then(|it| self.bundles_by_node.get_mut(&it.node)) {
                bundles.remove(&(record.id, index));
            }
        }
    }
}
