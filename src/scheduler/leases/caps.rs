//! `max_running`. A job's tasks can be under several keys for a while, so a cap counts the leases of all of them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::LeaseManager;
use crate::scheduler::{ids::KeyId, key::SchedulingKey};

/// The keys that share each cap.
#[derive(Default)]
pub struct Caps(FxHashMap<SchedulingKey, BTreeSet<KeyId>>);

impl Caps {
    pub fn add(&mut self, id: KeyId, key: &SchedulingKey) {
        if key.cap.is_some() {
            self.0.entry(key.without_adjustments()).or_default().insert(id);
        }
    }

    pub fn remove(&mut self, id: KeyId, key: &SchedulingKey) {
        let Some(shared) = key.cap.map(|_| key.without_adjustments()) else { return };
        let keys = self.0.get_mut(&shared).expect("the key was added");
        keys.remove(&id);
        if keys.is_empty() {
            self.0.remove(&shared);
        }
    }

    pub fn sharing_with(&self, key: &SchedulingKey) -> impl Iterator<Item = KeyId> {
        key.cap.and_then(|_| self.0.get(&key.without_adjustments())).into_iter().flatten().copied()
    }
}

impl LeaseManager {
    /// How many more leases the key's cap allows, if it has one.
    pub fn room_under_cap(&self, key: KeyId) -> Option<usize> {
        let key = &self.entries[&key].key;
        let most = key.cap?.leases;
        Some(most.saturating_sub(self.caps.sharing_with(key).map(|id| self.entries[&id].leases.len()).sum()))
    }

    /// Has the next pass look at the keys that share this one's cap, since it has gained or lost a lease.
    pub(super) fn mark_cap_changed(&mut self, key: KeyId) {
        self.due.extend(self.caps.sharing_with(&self.entries[&key].key));
    }
}
