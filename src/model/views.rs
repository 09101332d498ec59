//! What reads return.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;

use super::{
    ActorState, GroupId, GroupState, JobId, NodeId, NodeSpec, OutcomeCounts, OwnerId, Quota, Resource, Resources,
    TaskResult, Time, WaitingReason,
    history::{Event, JobStats},
    records::{ActorRecord, GroupRecord, MemberPlace},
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
pub struct ActorView {
    pub record: Arc<ActorRecord>,
    pub state: ActorState,
    /// Each member that is on a node, with that node and its process id.
    pub members: Vec<(MemberPlace, Arc<NodeSpec>, u32)>,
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

#[derive(Clone, Debug)]
pub struct QuotaView {
    pub namespace: String,
    pub quota: Quota,
    pub used: BTreeMap<Resource, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub namespace: String,
    pub user: String,
    pub host: String,
    pub state: JobState,
    pub program: String,
    pub owner: Option<OwnerId>,
    pub group: Option<GroupId>,
    pub tasks: u64,
    pub ended: OutcomeCounts,
    pub in_flight: usize,
    pub waiting: Option<WaitingReason>,
    pub stopped: Option<String>,
    pub avoided_nodes: Vec<String>,
    pub submitted: Time,
    pub finished: Option<Time>,
    pub stats: JobStats,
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
pub struct Totals {
    pub nodes: usize,
    pub away_nodes: usize,
    pub draining_nodes: usize,
    pub total: BTreeMap<Resource, f64>,
    pub free: BTreeMap<Resource, f64>,
    /// What waiting groups, and queued tasks outside groups, would book if it were free.
    pub unmet: BTreeMap<Resource, f64>,
    pub ready_groups: usize,
    pub pending_groups: usize,
    pub repairing_groups: usize,
    pub actors: usize,
    pub values: usize,
    pub value_bytes: usize,
    pub owners: usize,
    pub jobs: usize,
    pub scheduling_keys: usize,
    pub leases: usize,
    /// The sum of all leases' windows.
    pub windows: usize,
    pub queued_tasks: usize,
    pub tasks_in_flight: usize,
    /// The groups, actors and scheduling keys that a quota holds back.
    pub over_quota: usize,
    pub counts: Counts,
}

/// What has happened since the server began to lead. The first four count tasks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub submitted: u64,
    pub ended: OutcomeCounts,
    pub retried: u64,
    pub recalled: u64,
    pub leases_granted: u64,
    pub nodes_lost: u64,
    /// Each lease, group, actor or member of a pool that is evicted counts once.
    pub evictions: u64,
    /// The tasks and members that were ended for lack of memory.
    pub out_of_memory: u64,
}

#[derive(Debug)]
pub struct ClusterStatus {
    pub totals: Totals,
    pub waiting: Vec<Waiting>,
    /// The latest few losses of nodes that have not come back.
    pub losses: Vec<Event>,
}

/// The work that an id or a name stands for, and where to ask about it.
#[derive(Debug)]
pub struct Whereabouts {
    /// `None` means all work. An actor is named by a job id with its number.
    pub ids: Option<Vec<JobId>>,
    pub nodes: Vec<(NodeId, Arc<NodeSpec>)>,
    pub has_ended: bool,
    /// Whether it has only one task or member.
    pub is_single: bool,
}

#[derive(Clone, Debug)]
pub struct Waiting {
    pub id: String,
    pub name: String,
    pub reason: WaitingReason,
}
