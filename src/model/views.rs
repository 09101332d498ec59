//! What reads return.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{
    GroupId, GroupState, JobId, NodeId, NodeSpec, OwnerId, Resource, Resources, TaskResult, Time, WaitingReason,
    records::GroupRecord,
};

#[derive(Clone, Debug)]
pub struct GroupView {
    pub record: Arc<GroupRecord>,
    pub state: GroupState,
    /// The node of each bundle, where it has one.
    pub nodes: Vec<Option<Arc<NodeSpec>>>,
    pub waiting: Option<WaitingReason>,
}

#[derive(Clone, Debug)]
pub struct NodeView {
    pub id: NodeId,
    pub spec: Arc<NodeSpec>,
    pub free: Resources,
    pub connected: bool,
    pub draining: bool,
    pub leases: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug)]
pub struct JobView {
    pub id: JobId,
    pub state: JobState,
    pub program: String,
    pub owner: Option<OwnerId>,
    pub group: Option<GroupId>,
    pub tasks: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub in_flight: usize,
    pub waiting: Option<WaitingReason>,
    pub avoided_nodes: Vec<String>,
    pub submitted: Time,
}

/// Some of a detached job's results, each with its payload.
#[derive(Debug)]
pub struct ResultsPage {
    pub results: Vec<(Bytes, TaskResult)>,
    pub cursor: u64,
    /// No more will come.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemFilter {
    All,
    Failed,
    Unfinished,
}

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct ClusterStatus {
    pub nodes: usize,
    pub total: BTreeMap<Resource, f64>,
    pub free: BTreeMap<Resource, f64>,
    pub ready_groups: usize,
    pub waiting_groups: usize,
    pub owners: usize,
    pub jobs: usize,
    pub scheduling_keys: usize,
    pub leases: usize,
    pub queued_tasks: usize,
    pub tasks_in_flight: usize,
    pub waiting: Vec<Waiting>,
}

#[derive(Clone, Debug)]
pub struct Waiting {
    pub id: String,
    pub name: String,
    pub reason: WaitingReason,
}
