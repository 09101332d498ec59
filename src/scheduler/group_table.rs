//! Finds groups by id, name and request id, and keeps a bounded history of removed ones.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Commit;
use crate::model::{
    Error, ErrorKind, GroupId, GroupRef, JobId, NodeId, NodeSpec, Outcome, Result, Time, limits, records::GroupRecord,
};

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
    pub node_needs: NodeNeeds,
    /// The commit that last changed its record. No lease starts in it before that is durable.
    pub stored_in: Commit,
}

/// What the ranks of a gang need of a node beside its resources, for the group that was made for it.
#[derive(Clone, Default, PartialEq)]
pub struct NodeNeeds {
    pub handler: Option<String>,
    pub avoided: BTreeSet<NodeId>,
}

impl NodeNeeds {
    pub fn are_met_by(&self, id: NodeId, node: &NodeSpec) -> bool {
        !self.avoided.contains(&id) && self.handler.as_ref().is_none_or(|handler| node.handlers.contains(handler))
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
    pub replays: FxHashMap<String, (GroupId, Outcome)>,
    replay_order: VecDeque<String>,
    pub idle_checks: BTreeSet<(Time, GroupId)>,
}

impl Groups {
    pub fn record(&self, id: GroupId) -> Option<&Arc<GroupRecord>> {
        self.live.get(&id).map(|group| &group.record).or_else(|| self.removed.get(&id))
    }

    /// Finds removed groups too.
    pub fn find(&self, reference: &GroupRef) -> Result<&Arc<GroupRecord>> {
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
            self.live.insert(
                id,
                Group {
                    record,
                    wanted: Vec::new(),
                    outer,
                    jobs: BTreeSet::new(),
                    keys: 0,
                    used_at: now,
                    node_needs: NodeNeeds::default(),
                    stored_in: 0,
                },
            );
        }
    }

    pub fn remember(&mut self, request_id: String, id: GroupId, outcome: Outcome) {
        self.replays.insert(request_id.clone(), (id, outcome));
        self.replay_order.push_back(request_id);
        if self.replay_order.len() > limits::REMOVED_GROUPS
            && let Some(oldest) = self.replay_order.pop_front()
        {
            self.replays.remove(&oldest);
        }
    }

    /// Adds to the history, and returns the groups that leave it. They go many at a time, which makes commits cheaper.
    pub fn bury(&mut self, record: Arc<GroupRecord>) -> Vec<GroupId> {
        self.removal_order.push_back(record.id);
        self.removed.insert(record.id, record);
        let excess = self.removal_order.len().saturating_sub(limits::REMOVED_GROUPS);
        let forgotten = self.removal_order.drain(..if excess >= FORGOTTEN_AT_ONCE { excess } else { 0 }).collect_vec();
        for oldest in forgotten.iter().filter_map(|id| self.removed.remove(id)) {
            if let Some(request) = oldest.request_id.as_ref() {
                self.replays.remove(request);
            }
            if let Some(name) = oldest.name().filter(|name| self.names.get(name) == Some(&oldest.id)) {
                self.names.remove(&name);
            }
        }
        forgotten
    }
}

fn not_found(reference: &GroupRef) -> Error {
    ErrorKind::NotFound.because(format!("there is no {reference}"))
}
