//! What the server says to agents and owners on their streams, and they to it. `proto/` documents each message.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    ActorId, Channel, ClusterId, Devices, Error, Eviction, Failure, HandleId, JobId, JobSpec, LeaseId, NodeId,
    NodeSpec, OutcomeCounts, OutputChunk, OwnerId, Parent, Recipient, Selection, Task, TaskResult, WaitingReason,
    actor_messages::{FromHandle, HeldActors, MemberReport, Route, ToActor},
    inspection::Inspection,
    limits,
    value_messages::{FromValueStore, ToValueStore},
};

/// Identifies one run of a leading server. A peer remembers the epoch of the last server that welcomed it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClusterEpoch {
    pub cluster: ClusterId,
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Welcome {
    pub epoch: ClusterEpoch,
    pub heartbeat: Duration,
}

#[derive(Clone, Debug)]
pub struct NodeHello {
    pub node: NodeId,
    pub epoch: Option<ClusterEpoch>,
    pub spec: Arc<NodeSpec>,
}

#[derive(Clone, Debug)]
pub struct OwnerHello {
    pub owner: OwnerId,
    pub epoch: Option<ClusterEpoch>,
    pub parent: Option<Parent>,
}

#[derive(Clone, Debug)]
pub struct JobDefinition {
    pub job: JobId,
    pub recipient: Recipient,
    /// The outermost owner that the job's owner is nested under. It stands for the whole program.
    pub root_owner: Option<OwnerId>,
    pub spec: Arc<JobSpec>,
}

impl JobDefinition {
    /// The owner that stands for the user's whole program. A detached job has none.
    pub fn program(&self) -> Option<OwnerId> {
        self.root_owner.or(self.recipient.owner())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub lease: LeaseId,
    pub bundle_index: Option<u32>,
    pub devices: Devices,
    pub lender: Option<LeaseId>,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Rank {
    pub local_rank: u32,
    pub local_world_size: u32,
    pub group_rank: u32,
    pub master_address: String,
    pub master_port: u32,
    pub devices: Devices,
}

impl Rank {
    /// Works out each rank's variables from the nodes and the GPUs of all ranks, in order.
    pub fn of_gang(places: &[(NodeId, Devices)], master_address: &str, master_port: u32) -> Vec<Self> {
        let nodes = || places.iter().map(|(node, _)| *node);
        let ranks_by_node = nodes().zip(0..).into_group_map();
        let group_ranks: FxHashMap<_, _> = nodes().unique().zip(0..).collect();
        let rank_on = |(rank, node)| {
            let local_ranks: &Vec<usize> = &ranks_by_node[&node];
            Self {
                local_rank: local_ranks.partition_point(|other| *other < rank) as u32,
                local_world_size: local_ranks.len() as u32,
                group_rank: group_ranks[&node],
                master_address: master_address.into(),
                master_port,
                devices: local_ranks.iter().flat_map(|rank| places[*rank].1.clone()).unique().collect(),
            }
        };
        nodes().enumerate().map(rank_on).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Report {
    pub job: JobId,
    /// `None` if the server itself ended the tasks.
    pub node: Option<NodeId>,
    /// The node numbers its reports, so that they can be acknowledged and repeats be dropped. The server's have 0.
    pub sequence: u64,
    pub acknowledge_now: bool,
    pub body: ReportBody,
}

#[derive(Clone, Debug)]
pub enum ReportBody {
    /// The results are shared, since the agent and the server each keep a report until it is acknowledged.
    Results(Arc<Vec<TaskResult>>),
    Output(OutputChunk),
    Value(ValuePiece),
    Items(Arc<Vec<TaskResult>>),
    NotCancelled(u64),
}

/// A piece of a large value. A node sends each owner one such value at a time, and then the task's result.
#[derive(Clone, Debug)]
pub struct ValuePiece {
    pub index: u64,
    pub run: u64,
    pub data: Bytes,
    /// How many bytes follow. If the task is stopped in the middle, an empty piece ends the value.
    pub remaining: usize,
}

impl ValuePiece {
    pub fn split(index: u64, run: u64, mut value: Bytes) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let data = value.split_to(value.len().min(limits::BATCH_BYTES));
            (!data.is_empty()).then(|| Self { index, run, data, remaining: value.len() })
        })
    }
}

impl ReportBody {
    pub fn weight(&self) -> usize {
        match self {
            Self::Results(results) | Self::Items(results) => results.iter().map(TaskResult::weight).sum(),
            Self::NotCancelled(_) => limits::TASK_OVERHEAD_BYTES,
            Self::Output(OutputChunk { data, .. }) | Self::Value(ValuePiece { data, .. }) => {
                data.len() + limits::TASK_OVERHEAD_BYTES
            }
        }
    }

    pub fn results(&self) -> &[TaskResult] {
        match self {
            Self::Results(results) => results,
            Self::Output(_) | Self::Value(_) | Self::Items(_) | Self::NotCancelled(_) => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The tasks are to be queued again, as in a drain.
    Requeue,
    /// The tasks have waited too long behind a slow task.
    Recalled,
    /// The task has failed, and spends a retry.
    Retry,
    CannotStart(Failure),
    /// The node is short of what is named, such as "file descriptors", so none of the tasks has started.
    Shortage(String),
    /// The task was ended for lack of memory. The server decides whether it runs again.
    OutOfMemory(Failure, MemoryNeed),
}

/// What a node has learnt about a task that ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryNeed {
    /// What its retry should book.
    pub bytes: u64,
    pub had_neighbours: bool,
}

#[derive(Clone, Debug)]
pub struct HeldPipeline {
    pub grant: Grant,
    pub tasks: Vec<(JobId, Task)>,
}

#[derive(Clone, Debug)]
pub enum FromNode {
    Hello(NodeHello),
    Knows(JobDefinition),
    Holdings {
        pipelines: Vec<HeldPipeline>,
        kept_jobs: Vec<JobId>,
        actors: HeldActors,
    },
    Reported {
        recipient: Recipient,
        lease: LeaseId,
        report: Report,
        busy: Duration,
    },
    GaveBack {
        lease: LeaseId,
        job: JobId,
        indexes: Vec<u64>,
        cause: Cause,
    },
    Blocked(LeaseId),
    RankEnded {
        lease: LeaseId,
        failure: Option<Failure>,
        has_started: bool,
    },
    Port {
        lease: LeaseId,
        port: u32,
    },
    Data {
        read: u64,
        data: Result<Bytes, String>,
    },
    HasWorkers(OwnerId),
    WorkersEnded(OwnerId),
    StartUp {
        lease: LeaseId,
        cost: Duration,
    },
    Member(MemberReport),
    Busy(HandleId, String),
    Values(FromValueStore),
    PeakMemory(JobId, u64),
    /// What the node is doing before it can start the job's tasks, or `None` once it has finished.
    Preparing(JobId, Option<String>),
    Draining,
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Final,
    Retry { charged: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct OutputRange {
    pub job: JobId,
    pub run: u64,
    pub channel: Channel,
    pub offset: u64,
}

#[derive(Clone, Debug)]
pub enum ToNode {
    Welcome(Welcome),
    Define(JobDefinition),
    ForgetJob(JobId),
    Grant(Grant),
    Run { lease: LeaseId, job: JobId, tasks: Vec<Task>, recall_after: Option<Duration>, rank: Option<Box<Rank>> },
    Stop { job: JobId, tasks: Selection, failure: Failure },
    Return(LeaseId),
    Acknowledge { recipient: Recipient, sequence: u64, credit: usize, is_store_short_of_room: bool },
    FindPort(LeaseId),
    Verdict(LeaseId, Verdict),
    Read { read: u64, range: OutputRange },
    Inspect(Inspection),
    DeleteOutput(JobId),
    EndWorkers(OwnerId),
    Recall(LeaseId),
    Evict(LeaseId, Eviction),
    Actor(ActorId, ToActor),
    Values(ToValueStore),
    Drain,
    Dismissed(String),
}

#[derive(Clone, Debug)]
pub enum FromOwner {
    Hello(OwnerHello),
    /// If the spec did not pass validation, only that job is refused, and the stream goes on.
    Open {
        job: JobId,
        spec: Result<Arc<JobSpec>, Error>,
        ended: OutcomeCounts,
    },
    Submit {
        job: JobId,
        tasks: Vec<Task>,
    },
    Cancel {
        job: JobId,
        tasks: Selection,
    },
    CancelUnstarted {
        job: JobId,
        indexes: Vec<u64>,
    },
    Close(JobId),
    Handle(HandleId, FromHandle),
    Values(FromValueStore),
    Resumed,
    Acknowledge(u64),
    Goodbye,
}

#[derive(Clone, Debug)]
pub enum ToOwner {
    Welcome(Welcome),
    Report(Report),
    Credit(usize),
    Waiting(JobId, WaitingReason),
    NodeAvoided(JobId, String),
    Route(HandleId, Route),
    Values(ToValueStore),
    Dismissed(String),
}

/// How soon a message must leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// The message goes with the next frame that is sent anyway, which is at the latest the next heartbeat.
    Later,
    Now,
}

/// Takes a batch off the front of a queue: one task, and more up to `count` while they fit in `bytes`.
pub fn take_batch(queue: &mut VecDeque<Task>, count: usize, bytes: usize) -> Vec<Task> {
    let mut weight = 0;
    let fitting = queue.iter().take(count).take_while(|task| {
        weight += task.weight();
        weight <= bytes.min(limits::BATCH_BYTES) && !task.must_run_alone()
    });
    queue.drain(..fitting.count().max(1).min(queue.len())).collect()
}

/// Takes one task out of a queue that is in the order of the indexes.
pub fn take_task(queue: &mut VecDeque<Task>, index: u64) -> Option<Task> {
    queue.remove(queue.binary_search_by_key(&index, |task| task.index).ok()?)
}

/// Cuts `items` into batches of about [`limits::BATCH_BYTES`]. A larger item travels alone.
pub fn batches<T>(items: impl IntoIterator<Item = T>, weight: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter().peekable();
    std::iter::from_fn(move || {
        let most = limits::BATCH_BYTES / limits::TASK_OVERHEAD_BYTES;
        let mut batch = Vec::with_capacity(items.size_hint().0.min(most));
        let mut bytes = 0;
        while let Some(item) = items.next_if(|item| bytes == 0 || bytes + weight(item) <= limits::BATCH_BYTES) {
            bytes += weight(&item);
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    })
}
