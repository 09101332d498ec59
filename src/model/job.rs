//! Jobs: what to run, with which resources and where.

use std::{collections::BTreeMap, fmt, str::FromStr, time::Duration};

use bytes::Bytes;
use itertools::Itertools;

use super::{
    ActorId, Amount, ClusterId, Environment, Error, FailureKind, Grace, GroupId, JobId, LeaseId, NodeId, OwnerId,
    Resource, Resources, Result, Selector, Strategy, shorten,
};

/// What a job's tasks run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    /// An argument list, run with no shell. A task's payload replaces `{}` and the other replacement strings.
    Command {
        args: Vec<String>,
        /// Add the payload as the last argument, unless an argument has a replacement string.
        append_item: bool,
    },
    /// A function that nodes advertise by this name.
    Handler(String),
    /// A method of a pool of actors. Each task is a call, which goes to whichever member is free.
    Method { pool: ActorId, name: String },
}

impl Program {
    pub fn handler(&self) -> Option<&str> {
        match self {
            Self::Command { .. } | Self::Method { .. } => None,
            Self::Handler(name) => Some(name),
        }
    }

    pub(crate) fn actor(&self) -> Option<ActorId> {
        if let Self::Method { pool, .. } = self { Some(*pool) } else { None }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Command { args, .. } => write!(f, "{}", args.iter().format(" ")),
            Self::Handler(name) => write!(f, "handler {name}"),
            Self::Method { pool, name } => write!(f, "method {name} of {pool}"),
        }
    }
}

/// Where a job outside any group would like to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hint {
    Spread,
    /// On the node of the task that submits it.
    StayWithCaller,
}

/// Tasks that get all their leases at once in one group, and stop and are retried together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gang {
    pub size: u32,
    /// This is used for the group that is made for the gang when the job names none.
    pub strategy: Strategy,
}

/// A job. Its tasks differ only in their payload.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    pub program: Program,
    /// Data that all tasks of a handler share. It travels to each node once.
    pub context: Bytes,
    /// What each task takes.
    pub resources: Resources,
    pub group: Option<GroupId>,
    /// `None` means any bundle of the group.
    pub bundle_index: Option<u32>,
    /// Whether the tasks' own groups and jobs go into this job's group.
    pub inherit_placement_group: bool,
    pub selector: Selector,
    /// Higher goes first.
    pub priority: i32,
    /// How many times a task runs again after a crash or the loss of its node. With 0, a task never runs twice.
    pub retries: u32,
    /// Spend retries on a task's own failures and time-outs too.
    pub retry_failed: bool,
    /// End the other tasks once this many have failed.
    pub max_failures: Option<u64>,
    /// How long each attempt may run.
    pub timeout: Option<Duration>,
    /// Added to the agent's environment.
    pub env: BTreeMap<String, String>,
    /// `None` means the agent's own directory. With an upload, a relative path starts at that.
    pub workdir: Option<String>,
    /// What is missing here, a client takes from its settings.
    pub environment: Environment,
    /// For a detached job, the detached jobs that must succeed before it starts.
    pub after: Vec<JobId>,
    pub hint: Option<Hint>,
    pub gang: Option<Gang>,
    /// Send output to the owner as it is written, and not only in large pieces.
    pub live_output: bool,
    /// Refuse the job if its tasks fit no present node.
    pub fail_if_infeasible: bool,
    /// Whose share and quota it uses. If this is empty, a client puts in its own.
    pub namespace: String,
    /// Lets more urgent work evict its tasks, which then run again.
    pub preemptible: Option<Grace>,
    /// How many of its tasks may run at once.
    pub max_running: Option<u32>,
    /// What lists call it. If this is empty, they show its program.
    pub name: String,
    /// Who has submitted it, and from which machine. If these are empty, a client puts in its own.
    pub user: String,
    pub host: String,
    /// For an owner that submits its tasks bit by bit, how many there will be. It is only for showing progress.
    pub expected_tasks: u64,
}

impl JobSpec {
    pub const DEFAULT_RETRIES: u32 = 3;

    /// A job whose tasks take one CPU anywhere.
    pub fn new(program: Program) -> Self {
        Self {
            program,
            context: Bytes::new(),
            resources: Resources::of(Resource::Cpu, Amount::ONE),
            group: None,
            bundle_index: None,
            inherit_placement_group: false,
            selector: Selector::default(),
            priority: 0,
            retries: Self::DEFAULT_RETRIES,
            retry_failed: false,
            max_failures: None,
            timeout: None,
            env: BTreeMap::new(),
            workdir: None,
            environment: Environment::default(),
            after: Vec::new(),
            hint: None,
            gang: None,
            live_output: false,
            fail_if_infeasible: false,
            namespace: String::new(),
            preemptible: None,
            max_running: None,
            name: String::new(),
            user: String::new(),
            host: String::new(),
            expected_tasks: 0,
        }
    }

    /// A job that calls the handler of this name with each payload.
    pub fn handler(name: impl Into<String>) -> Self {
        Self::new(Program::Handler(name.into()))
    }

    /// A job that calls this method of a pool with each payload.
    pub fn method(pool: ActorId, name: impl Into<String>) -> Self {
        Self::new(Program::Method { pool, name: name.into() })
    }

    /// A job that runs this command, with each payload in place of `{}`.
    pub fn command(args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Program::Command { args: args.into_iter().map_into().collect(), append_item: false })
    }

    /// Its name, or else the start of its program.
    pub fn display_name(&self) -> String {
        if self.name.is_empty() { shorten(&self.program.to_string(), 200) } else { self.name.clone() }
    }

    pub fn is_at_most_once(&self) -> bool {
        self.retries == 0
    }

    /// Whether a task runs again after this attempt has failed in this way. The first is attempt 1.
    pub fn retries_after(&self, failure: FailureKind, attempt: u32) -> bool {
        let is_retried = match failure {
            FailureKind::Crashed | FailureKind::NodeLost | FailureKind::OutOfMemory | FailureKind::Preempted => true,
            FailureKind::Failed | FailureKind::TimedOut => self.retry_failed,
            FailureKind::Cancelled
            | FailureKind::GroupRemoved
            | FailureKind::CannotStart
            | FailureKind::Refused
            | FailureKind::ActorEnded
            | FailureKind::ValueLost => false,
        };
        is_retried && attempt <= self.retries
    }
}

/// Who gets a job's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Recipient {
    /// The job is detached, and the server stores its results.
    Store,
    Owner(OwnerId),
}

impl Recipient {
    /// The protocol and the store have the owner's id, or 0 for a detached job.
    pub fn from_number(number: u64) -> Self {
        OwnerId::new(number).map_or(Self::Store, Self::Owner)
    }

    pub fn number(self) -> u64 {
        self.owner().map_or(0, |owner| owner.0)
    }

    pub fn owner(self) -> Option<OwnerId> {
        match self {
            Self::Store => None,
            Self::Owner(id) => Some(id),
        }
    }
}

/// A running task, as the parent of what it submits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Parent {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub lease: LeaseId,
    pub job: JobId,
    pub index: u64,
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}/{}/{}/{}", self.cluster, self.node, self.lease, self.job, self.index)
    }
}

impl FromStr for Parent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || Error::invalid(format!("{text:?} does not name a task"));
        let (cluster, node, lease, job, index) = text.split('/').collect_tuple().ok_or_else(malformed)?;
        Ok(Self {
            cluster: cluster.parse()?,
            node: node.parse()?,
            lease: lease.parse()?,
            job: job.parse()?,
            index: index.parse().map_err(|_| malformed())?,
        })
    }
}
