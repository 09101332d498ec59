//! Everything about one scheduling key.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    Lease, SchedulingKey,
    queue::Queue,
    window::{Estimate, Window},
};
use crate::{
    model::LeaseId,
    scheduler::{Config, placement::Demand, pool::Standing},
};

pub struct SchedulingKeyEntry {
    pub key: Arc<SchedulingKey>,
    pub demand: Arc<Demand>,
    pub queue: Queue,
    pub leases: FxHashMap<LeaseId, Lease>,
    /// The pending lease request.
    pub leases_wanted: usize,
    pub tasks_in_flight: usize,
    pub(super) estimate: Estimate,
    /// Leases whose pipelines have room, emptiest first.
    with_room: BTreeSet<(usize, LeaseId)>,
    /// Leases that have changed since the last pass.
    pub(super) touched: BTreeSet<LeaseId>,
    /// The leases that have it among their askers.
    pub(super) asked: BTreeSet<LeaseId>,
    /// A gang's leases in the order of their ranks, while it waits for its port.
    pub(super) assembling: Vec<LeaseId>,
}

impl SchedulingKeyEntry {
    pub(super) fn new(key: Arc<SchedulingKey>, demand: Demand) -> Self {
        Self {
            key,
            demand: Arc::new(demand),
            queue: Queue::default(),
            leases: FxHashMap::default(),
            leases_wanted: 0,
            tasks_in_flight: 0,
            estimate: Estimate::default(),
            with_room: BTreeSet::new(),
            touched: BTreeSet::new(),
            asked: BTreeSet::new(),
            assembling: Vec::new(),
        }
    }

    pub fn can_delete(&self) -> bool {
        self.queue.is_empty() && self.leases.is_empty() && self.leases_wanted == 0
    }

    pub fn all_pipelines_full(&self) -> bool {
        self.with_room.is_empty()
    }

    pub fn task_length(&self) -> Option<Duration> {
        self.estimate.length()
    }

    pub fn window(&self, round_trip: Duration, config: &Config) -> Window {
        match self.key.is_at_most_once {
            true => Window { tasks: 1, recall_after: None },
            false => self.estimate.window(round_trip, config),
        }
    }

    pub(super) fn standing(&self) -> Standing {
        Standing { is_new: true, priority: Reverse(self.key.priority), leases: self.leases.len() }
    }

    /// The lease with room that has the fewest tasks, and an even share of the queue for it.
    pub(super) fn emptiest(&self) -> Option<(LeaseId, usize)> {
        self.with_room.first().map(|(_, id)| (*id, self.queue.len().div_ceil(self.with_room.len())))
    }

    /// Files the lease as having room or not.
    pub(super) fn list(&mut self, id: LeaseId, has_room: bool) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        let listing = has_room.then_some(lease.pipeline.len());
        if let Some(length) = std::mem::replace(&mut lease.listed_at, listing) {
            self.with_room.remove(&(length, id));
        }
        self.with_room.extend(listing.map(|length| (length, id)));
    }
}
