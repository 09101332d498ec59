//! A placement group as the server keeps and stores it.

use std::collections::BTreeSet;

use itertools::{EitherOrBoth, Itertools};

use super::{GroupId, GroupSpec, GroupState, JobId, OwnerId, Reservation};

#[derive(Clone, Debug, PartialEq)]
pub struct GroupRecord {
    pub id: GroupId,
    /// This includes any bundles that were added later.
    pub spec: GroupSpec,
    /// How many bundles it was created with.
    pub original_bundles: usize,
    /// Where each bundle is, for those that have been placed before. An entry is `None` while its bundle waits to be
    /// placed again, because its node was lost or its gang is being moved, and once the bundle has been removed.
    pub reservations: Vec<Option<Reservation>>,
    pub removed_bundles: BTreeSet<u32>,
    pub owner: Option<OwnerId>,
    /// The gang that it was made for, and ends with.
    pub gang: Option<JobId>,
    pub request_id: Option<String>,
    /// The request ids of the latest additions.
    pub additions: Vec<String>,
    pub removed: bool,
}

impl GroupRecord {
    pub fn state(&self) -> GroupState {
        match self.unplaced().next() {
            _ if self.removed => GroupState::Removed,
            Some(first) if first < self.reservations.len() => GroupState::Repairing,
            Some(_) => GroupState::Pending,
            None => GroupState::Ready,
        }
    }

    /// Whether the group has a bundle with this index, placed or not.
    pub fn has_bundle(&self, index: usize) -> bool {
        index < self.spec.bundles.len() && !self.removed_bundles.contains(&(index as u32))
    }

    /// Lists the indexes of the bundles that need a place.
    pub fn unplaced(&self) -> impl Iterator<Item = usize> {
        (0..self.spec.bundles.len()).filter(|index| self.reservation(*index).is_none() && self.has_bundle(*index))
    }

    /// How many of its bundles can no longer be withdrawn.
    pub fn permanent_bundles(&self) -> usize {
        let after_removed = self.removed_bundles.last().map_or(0, |index| *index as usize + 1);
        self.original_bundles.max(self.reservations.len()).max(after_removed)
    }

    pub fn has_waiting_additions(&self) -> bool {
        self.permanent_bundles() < self.spec.bundles.len()
    }

    pub fn title(&self) -> String {
        match self.gang {
            Some(job) => job.to_string(),
            None if self.spec.name.is_empty() => self.id.to_string(),
            None => format!("group {:?}", self.spec.name),
        }
    }

    pub fn reservation(&self, index: usize) -> Option<&Reservation> {
        self.reservations.get(index)?.as_ref()
    }

    /// How a request differs from both the shape that the group was created with and the one that it has now.
    pub fn difference(&self, asked: &GroupSpec) -> Option<String> {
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
