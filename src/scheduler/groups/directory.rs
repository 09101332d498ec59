//! Finds groups by name and by request id, and keeps the records of the latest removed ones.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;

use crate::model::{GroupId, GroupRef, Outcome, limits, records::GroupRecord};

/// Removed groups are forgotten this many at a time, which makes most commits cheaper.
const FORGOTTEN_AT_ONCE: usize = 100;

#[derive(Default)]
pub struct Directory {
    /// The latest group of each namespace and name, live or removed.
    names: FxHashMap<(String, String), GroupId>,
    removed: FxHashMap<GroupId, Arc<GroupRecord>>,
    removal_order: VecDeque<GroupId>,
    /// The answer to each request, to give again if it is repeated. A creation is kept as long as the group's record.
    outcomes: FxHashMap<String, (GroupId, Outcome)>,
    /// The requests that created nothing, oldest first. Only the latest are kept.
    other_requests: VecDeque<String>,
}

impl Directory {
    pub fn id_of(&self, reference: &GroupRef) -> Option<GroupId> {
        match reference {
            GroupRef::Id(id) => Some(*id),
            GroupRef::Name { namespace, name } => self.names.get(&(namespace.clone(), name.clone())).copied(),
        }
    }

    pub fn removed(&self, id: GroupId) -> Option<&Arc<GroupRecord>> {
        self.removed.get(&id)
    }

    pub fn outcome_of(&self, request_id: &str) -> Option<(GroupId, Outcome)> {
        self.outcomes.get(request_id).copied()
    }

    pub fn add(&mut self, record: &Arc<GroupRecord>) {
        if let Some(name) = record.name() {
            self.names.insert(name, record.id);
        }
        if let Some(request_id) = &record.request_id {
            self.outcomes.insert(request_id.clone(), (record.id, Outcome::Created));
        }
        if record.removed {
            self.removed.insert(record.id, record.clone());
            self.removal_order.push_back(record.id);
        }
    }

    pub fn remember(&mut self, request_id: String, id: GroupId, outcome: Outcome) {
        self.outcomes.insert(request_id.clone(), (id, outcome));
        self.other_requests.push_back(request_id);
        if self.other_requests.len() > limits::REMOVED_GROUPS
            && let Some(oldest) = self.other_requests.pop_front()
        {
            self.outcomes.remove(&oldest);
        }
    }

    /// Returns the older groups that are forgotten to make room.
    pub fn record_removed(&mut self, record: Arc<GroupRecord>) -> Vec<GroupId> {
        self.removal_order.push_back(record.id);
        self.removed.insert(record.id, record);
        let excess = self.removal_order.len().saturating_sub(limits::REMOVED_GROUPS);
        if excess < FORGOTTEN_AT_ONCE {
            return Vec::new();
        }
        let forgotten: Vec<_> = self.removal_order.drain(..excess).collect();
        for record in forgotten.iter().filter_map(|id| self.removed.remove(id)) {
            if let Some(request_id) = &record.request_id {
                self.outcomes.remove(request_id);
            }
            if let Some(name) = record.name().filter(|name| self.names.get(name) == Some(&record.id)) {
                self.names.remove(&name);
            }
        }
        forgotten
    }
}
