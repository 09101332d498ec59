//! The lease manager. It keeps one entry for each scheduling key, with its queue, its leases and its request for more.
//!
//! 1. A task goes at once to a lease whose pipeline has room.
//! 2. Another lease is requested only when all of the key's pipelines are full. Requesting never sends a task.
//! 3. A request is withdrawn when the queue empties, and a lease is returned when its pipeline is empty too.
//! 4. An entry with no queue, lease or request is deleted.
//!
//! Events only mark a key as due, and the next pass applies the rules to it. The manager books nothing and
//! sends nothing itself. It queues an [`Action`] for each such step, and its caller carries that out.
//!
//! | File | Job |
//! | --- | --- |
//! | `entry`, `queue`, `backlog`, `lease` | The data of one key |
//! | `window` | How many tasks a pipeline may hold |
//! | `dispatch` | The four rules |
//! | `grants` | The start and the end of a lease |
//! | `pipelines` | Tasks that leave a pipeline |
//! | `nesting`, `loans` | Tasks that submit tasks, and CPU that one lease lends to another |
//! | `gang` | Tasks that start and end together |
//! | `caps` | How many leases a job may have |

mod backlog;
mod caps;
mod dispatch;
mod entry;
mod gang;
mod grants;
mod invariants;
mod lease;
mod loans;
mod nesting;
mod pipelines;
mod queue;
mod window;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

pub use entry::SchedulingKeyEntry;
pub use gang::{GangStep, Round};
pub use lease::{Lease, Place};
pub use loans::LoanRequest;
pub use pipelines::Progress;
use rustc_hash::{FxHashMap, FxHashSet};

use self::{caps::Caps, loans::Loans, window::RoundTrip};
use super::{
    Config,
    capacity::Demand,
    ids::{KeyId, PoolId},
    key::SchedulingKey,
};
use crate::model::{
    GroupId, JobId, LeaseId, NodeId, OwnerId, Selection, Task,
    messages::{Grant, Rank},
};

pub struct LeaseManager {
    config: Config,
    entries: BTreeMap<KeyId, SchedulingKeyEntry>,
    ids: FxHashMap<Arc<SchedulingKey>, KeyId>,
    last_id: u64,
    key_of_lease: FxHashMap<LeaseId, KeyId>,
    nodes: FxHashMap<NodeId, NodeLeases>,
    jobs: FxHashMap<JobId, JobTasks>,
    keys_in_group: FxHashMap<GroupId, usize>,
    /// The lease of the task that each nested owner runs in.
    parents: FxHashMap<OwnerId, LeaseId>,
    loans: Loans,
    caps: Caps,
    /// The keys that have changed since they were last scheduled.
    due: BTreeSet<KeyId>,
    actions: VecDeque<Action>,
}

#[derive(Default)]
struct NodeLeases {
    leases: BTreeSet<LeaseId>,
    takes_tasks: bool,
    round_trip: RoundTrip,
}

/// Where one job's tasks are.
#[derive(Default)]
struct JobTasks {
    /// The key that it last queued tasks under. That entry may have been deleted since.
    key: Option<KeyId>,
    /// How many of its tasks each lease has.
    in_flight: FxHashMap<LeaseId, usize>,
}

pub enum Action {
    /// Tell the node of a new lease.
    Grant {
        node: NodeId,
        pool: PoolId,
        grant: Grant,
    },
    Send(Batch),
    /// Free the lease's booking, and tell its node.
    Return {
        lease: LeaseId,
        place: Place,
    },
}

/// Tasks that have been added to a pipeline.
pub struct Batch {
    pub node: NodeId,
    pub lease: LeaseId,
    pub job: JobId,
    pub tasks: Vec<Task>,
    pub recall_after: Option<Duration>,
    pub rank: Option<Box<Rank>>,
}

impl LeaseManager {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            entries: BTreeMap::new(),
            ids: FxHashMap::default(),
            last_id: 0,
            key_of_lease: FxHashMap::default(),
            nodes: FxHashMap::default(),
            jobs: FxHashMap::default(),
            keys_in_group: FxHashMap::default(),
            parents: FxHashMap::default(),
            loans: Loans::default(),
            caps: Caps::default(),
            due: BTreeSet::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn next_due(&mut self) -> Option<KeyId> {
        self.due.pop_first()
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn entries(&self) -> impl Iterator<Item = &SchedulingKeyEntry> {
        self.entries.values()
    }

    pub fn entry(&self, key: KeyId) -> Option<&SchedulingKeyEntry> {
        self.entries.get(&key)
    }

    fn entry_mut(&mut self, key: KeyId) -> &mut SchedulingKeyEntry {
        self.entries.get_mut(&key).expect("an entry outlives its leases and its request")
    }

    pub fn entry_of(&self, lease: LeaseId) -> Option<&SchedulingKeyEntry> {
        self.entries.get(self.key_of_lease.get(&lease)?)
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.entry_of(id)?.leases.get(&id)
    }

    fn lease_mut(&mut self, id: LeaseId) -> Option<&mut Lease> {
        self.entries.get_mut(self.key_of_lease.get(&id)?)?.leases.get_mut(&id)
    }

    /// Finds the entry of a lease that a node has named. A node can speak only of its own leases.
    fn entry_on(&mut self, node: NodeId, lease: LeaseId) -> Option<&mut SchedulingKeyEntry> {
        self.entries.get_mut(self.key_of_lease.get(&lease)?).filter(|entry| entry.leases[&lease].place.node == node)
    }

    /// Has the next pass review the lease.
    fn mark_changed(&mut self, lease: LeaseId) {
        if let Some(&key) = self.key_of_lease.get(&lease) {
            self.entry_mut(key).changed.insert(lease);
            self.due.insert(key);
        }
    }

    pub fn has_keys_in(&self, group: GroupId) -> bool {
        self.keys_in_group.contains_key(&group)
    }

    /// The key that the job has queued tasks under, if that still has an entry.
    pub fn key_of(&self, job: JobId) -> Option<KeyId> {
        self.jobs.get(&job)?.key.filter(|key| self.entries.contains_key(key))
    }

    /// Has the job share the key's entry, if there is one.
    pub fn join_key(&mut self, job: JobId, key: &SchedulingKey) -> Option<KeyId> {
        let id = *self.ids.get(key)?;
        self.jobs.entry(job).or_default().key = Some(id);
        Some(id)
    }

    /// Makes an entry for the job's key. `demand` is what the key asks of its pool with each request.
    pub fn add_key(&mut self, job: JobId, key: Arc<SchedulingKey>, demand: Demand) -> KeyId {
        self.last_id += 1;
        let id = KeyId(self.last_id);
        if let PoolId::Group(group) = key.pool {
            *self.keys_in_group.entry(group).or_default() += 1;
        }
        self.caps.add(id, &key);
        let tenant = key.tenant(self.root_owner(key.owner));
        self.entries.insert(id, SchedulingKeyEntry::new(key.clone(), tenant, demand));
        self.ids.insert(key, id);
        self.jobs.entry(job).or_default().key = Some(id);
        self.due.insert(id);
        id
    }

    /// Returns the job's queued tasks, for a job whose key is about to change.
    pub fn leave_key(&mut self, job: JobId) -> Vec<Task> {
        let queued = self.take_queued(job, Selection::All);
        if let Some(tasks) = self.jobs.get_mut(&job) {
            tasks.key = None;
        }
        queued
    }

    /// The job must have no task in flight.
    pub fn forget_job(&mut self, job: JobId) {
        // Tasks can still be queued here if a node has reported results for tasks that it never had.
        self.take_queued(job, Selection::All);
        self.jobs.remove(&job);
    }

    pub fn enqueue(&mut self, key: KeyId, job: JobId, tasks: Vec<Task>) {
        self.entry_mut(key).queue.push(job, tasks);
        self.due.insert(key);
    }

    pub fn queued_count(&self, job: JobId) -> usize {
        self.key_of(job).map_or(0, |key| self.entries[&key].queue.len_of(job))
    }

    pub fn take_queued(&mut self, job: JobId, tasks: Selection<&FxHashSet<u64>>) -> Vec<Task> {
        let Some(key) = self.key_of(job) else { return Vec::new() };
        self.due.insert(key);
        self.entry_mut(key).queue.remove(job, tasks)
    }

    pub fn add_node(&mut self, node: NodeId) {
        self.nodes.insert(node, NodeLeases::default());
    }

    /// The node must have no lease.
    pub fn remove_node(&mut self, node: NodeId) {
        self.nodes.remove(&node);
    }

    fn node_mut(&mut self, node: NodeId) -> &mut NodeLeases {
        self.nodes.get_mut(&node).expect("leases are only on live nodes")
    }

    /// Lists the node's leases, oldest first.
    pub fn on_node(&self, node: NodeId) -> impl DoubleEndedIterator<Item = LeaseId> + ExactSizeIterator {
        self.nodes[&node].leases.iter().copied()
    }

    /// The leases of a node that takes no tasks are returned as they become idle.
    pub fn set_takes_tasks(&mut self, node: NodeId, takes_tasks: bool) {
        self.node_mut(node).takes_tasks = takes_tasks;
        for lease in self.nodes[&node].leases.clone() {
            self.mark_changed(lease);
        }
    }
}
