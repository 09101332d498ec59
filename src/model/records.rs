//! What the server stores, and finds again after a crash.

use std::sync::Arc;

use bytes::Bytes;
use smol_str::SmolStr;

use super::{
    ActorId, ClusterId, Failure, GroupId, JobId, JobSpec, NodeId, NodeSpec, OwnerId, Parent, Quota, Recipient,
    TaskResult, Time, UploadId,
    history::{Chunk, Event},
    views::JobView,
};
pub use super::{
    actor_record::{ActorPhase, ActorRecord, IncarnationEnd, MemberPlace, StopMode},
    group_record::GroupRecord,
};

/// A detached job. Its payloads are stored first, and are valid only once this record is stored too.
#[derive(Clone, Debug, PartialEq)]
pub struct JobRecord {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub tasks: u64,
    pub request_id: Option<String>,
    pub submitted: Time,
    /// Why its unfinished tasks are being ended, if they are.
    pub stopped: Option<Failure>,
    pub finished: Option<Time>,
    /// When its results were first read to the end.
    pub read: Option<Time>,
}

/// An upload. Its pieces are stored first, and are valid only once this record is stored too.
#[derive(Clone, Debug, PartialEq)]
pub struct UploadRecord {
    pub id: UploadId,
    pub bytes: usize,
    /// It is kept while one of these lives.
    pub owners: Vec<OwnerId>,
    /// When it was last known to be in use.
    pub used: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Cluster {
        id: ClusterId,
        epoch: u64,
    },
    Node(NodeId, Arc<NodeSpec>),
    Owner(OwnerId, Option<Parent>),
    Group(Arc<GroupRecord>),
    Job(JobRecord),
    Payloads {
        job: JobId,
        first_index: u64,
        payloads: Arc<Vec<Bytes>>,
    },
    /// `cursor` counts the job's results before these.
    Results {
        job: JobId,
        cursor: u64,
        results: Arc<Vec<TaskResult>>,
    },
    /// A task that runs at most once was sent to this node.
    Dispatch {
        job: JobId,
        index: u64,
        node: NodeId,
        recipient: Recipient,
    },
    /// A piece of an actor's context. The pieces are stored before the actor's record, and deleted once it has ended.
    ActorContext {
        actor: ActorId,
        offset: usize,
        data: Bytes,
    },
    Actor(Arc<ActorRecord>),
    Quota(SmolStr, Box<Quota>),
    /// Some request waits for work that it has evicted.
    Evicting,
    FinishedJobs(Chunk<JobView>),
    Events(Chunk<Event>),
    UploadPiece {
        upload: UploadId,
        position: usize,
        data: Bytes,
    },
    Upload(UploadRecord),
}

/// Records are loaded in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Cluster,
    Node(NodeId),
    Owner(OwnerId),
    Group(GroupId),
    Job(JobId),
    Payloads(JobId, u64),
    Results(JobId, u64),
    Dispatch(JobId, u64),
    ActorContext(ActorId, usize),
    Actor(ActorId),
    Quota(SmolStr),
    Evicting,
    FinishedJobs(u64),
    Events(u64),
    UploadPiece(UploadId, usize),
    Upload(UploadId),
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Cluster { .. } => Key::Cluster,
            Self::Node(id, _) => Key::Node(*id),
            Self::Owner(id, _) => Key::Owner(*id),
            Self::Group(group) => Key::Group(group.id),
            Self::Job(job) => Key::Job(job.id),
            Self::Payloads { job, first_index, .. } => Key::Payloads(*job, *first_index),
            Self::Results { job, cursor, .. } => Key::Results(*job, *cursor),
            Self::Dispatch { job, index, .. } => Key::Dispatch(*job, *index),
            Self::ActorContext { actor, offset, .. } => Key::ActorContext(*actor, *offset),
            Self::Actor(actor) => Key::Actor(actor.id),
            Self::Quota(namespace, _) => Key::Quota(namespace.clone()),
            Self::Evicting => Key::Evicting,
            Self::FinishedJobs(chunk) => Key::FinishedJobs(chunk.place()),
            Self::Events(chunk) => Key::Events(chunk.place()),
            Self::UploadPiece { upload, position, .. } => Key::UploadPiece(*upload, *position),
            Self::Upload(upload) => Key::Upload(upload.id),
        }
    }
}

/// One change to the store. A crash may keep any prefix of a commit's writes, so each prefix must make sense.
#[derive(Clone, Debug)]
pub enum Write {
    Put(Record),
    Delete(Key),
}

impl Write {
    pub fn key(&self) -> Key {
        match self {
            Self::Put(record) => record.key(),
            Self::Delete(key) => key.clone(),
        }
    }
}

impl JobRecord {
    /// Such a job is only stored. It is not among the open jobs, and books nothing.
    pub fn waits_for_others(&self) -> bool {
        !self.spec.after.is_empty()
    }
}
