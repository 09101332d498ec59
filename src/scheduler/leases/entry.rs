//! Everything about one scheduling key.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    gang::Ranks,
    lease::Lease,
    queue::Queue,
    window::{TaskLengthEstimate, Window},
};
use crate::{
    model::LeaseId,
    scheduler::{
        Config,
        capacity::{Demand, Precedence, Purpose, Tenant},
        key::{Delivery, SchedulingKey},
    },
};

pub struct SchedulingKeyEntry {
    pub key: Arc<SchedulingKey>,
    pub tenant: Tenant,
    pub demand: Arc<Demand>,
    pub queue: Queue,
    pub leases: FxHashMap<LeaseId, Lease>,
    /// How many more leases the key has asked its pool for.
    pub leases_wanted: usize,
    pub tasks_in_flight: usize,
    pub(super) estimate: TaskLengthEstimate,
    /// The leases that have changed since the last pass.
    pub(super) changed: BTreeSet<LeaseId>,
    /// This stays empty unless the key is a gang's.
    pub(super) ranks: Ranks,
    /// The leases whose pipelines have room, by how many tasks they hold.
    with_room: BTreeSet<(usize, LeaseId)>,
}

impl SchedulingKeyEntry {
    pub(super) fn new(key: Arc<SchedulingKey>, tenant: Tenant, demand: Demand) -> Self {
        Self {
            key,
            tenant,
            demand: Arc::new(demand),
            queue: Queue::default(),
            leases: FxHashMap::default(),
            leases_wanted: 0,
            tasks_in_flight: 0,
            estimate: TaskLengthEstimate::default(),
            changed: BTreeSet::new(),
            ranks: Ranks::default(),
            with_room: BTreeSet::new(),
        }
    }

    pub(super) fn can_delete(&self) -> bool {
        self.queue.is_empty() && self.leases.is_empty() && self.leases_wanted == 0
    }

    pub(super) fn all_pipelines_full(&self) -> bool {
        self.with_room.is_empty()
    }

    pub(super) fn window(&self, round_trip: Duration, config: &Config) -> Window {
        match self.key.delivery {
            Delivery::AtMostOnce => Window { tasks: 1, recall_after: None },
            Delivery::Retryable => self.estimate.window(round_trip, config),
        }
    }

    pub fn precedence(&self) -> Precedence {
        Precedence::new(Purpose::Ordinary, self.key.priority, self.leases.len())
    }

    /// Of the leases with room, returns the one that holds the fewest tasks.
    pub(super) fn emptiest(&self) -> Option<LeaseId> {
        self.with_room.first().map(|(_, id)| *id)
    }

    /// How many of the queued tasks each lease with room would get, if they were divided evenly.
    pub(super) fn even_share(&self) -> usize {
        self.queue.len().div_ceil(self.with_room.len())
    }

    pub(super) fn set_has_room(&mut self, id: LeaseId, has_room: bool) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        if let Some(length) = lease.listed_length.take() {
            self.with_room.remove(&(length, id));
        }
        if has_room {
            lease.listed_length = Some(lease.pipeline.len());
            self.with_room.insert((lease.pipeline.len(), id));
        }
    }
}
