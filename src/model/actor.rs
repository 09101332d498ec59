//! Actors: what is asked for, and the calls that they take.

use std::{fmt, time::Duration};

use bytes::Bytes;

use super::{ActorId, Amount, Gang, JobSpec, OwnerId, Reference, Resource, Resources, limits};

/// An actor's id or name.
pub type ActorRef = Reference<ActorId>;

/// An actor, as it is asked for. Each of its objects is a *member*.
#[derive(Clone, Debug, PartialEq)]
pub struct ActorSpec {
    /// Empty for an actor that is known only by its id.
    pub name: String,
    /// What each member runs, and where. Its context is the constructor's argument, its `gang` makes a gang, and its
    /// namespace is the scope of the name.
    pub job: JobSpec,
    /// Makes it a pool of this many members.
    pub pool_size: Option<u32>,
    /// How often one object or a gang starts again after a crash or a lost node. A pool's members always do.
    pub restarts: u32,
    /// How many calls a member may run at once.
    pub concurrency: u32,
    /// Closes the actor once it has been ready and without calls for this long.
    pub idle_timeout: Option<Duration>,
    /// These two are for display, and for clients that make handles. They may be empty.
    pub class_name: String,
    pub methods: Vec<String>,
    /// Create-or-get compares this in place of the context, unless it is empty.
    pub arguments_digest: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    One,
    /// Interchangeable members, which take calls as workers take tasks.
    Pool(u32),
    /// Ranks that start and end together.
    Gang(Gang),
}

impl Form {
    pub fn size(self) -> u32 {
        match self {
            Self::One => 1,
            Self::Pool(size) | Self::Gang(Gang { size, .. }) => size,
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::One => f.write_str("one object"),
            Self::Pool(size) => write!(f, "a pool of {size}"),
            Self::Gang(Gang { size, strategy }) => write!(f, "a {strategy} gang of {size}"),
        }
    }
}

impl ActorSpec {
    /// One object of the handler with this name. It books nothing.
    pub fn new(handler: impl Into<String>, arguments: impl Into<Bytes>) -> Self {
        let resources = Resources::of(Resource::Cpu, Amount::ZERO);
        Self {
            name: String::new(),
            job: JobSpec { context: arguments.into(), resources, ..JobSpec::handler(handler) },
            pool_size: None,
            restarts: 0,
            concurrency: 1,
            idle_timeout: None,
            class_name: String::new(),
            methods: Vec::new(),
            arguments_digest: String::new(),
        }
    }

    pub fn form(&self) -> Form {
        self.pool_size.map(Form::Pool).or(self.job.gang.map(Form::Gang)).unwrap_or(Form::One)
    }

    pub(crate) fn is_pool(&self) -> bool {
        self.pool_size.is_some()
    }

    pub(crate) fn with_context(&self, context: Bytes) -> Self {
        Self { job: JobSpec { context, ..self.job.clone() }, ..self.clone() }
    }

    /// The first way in which a request differs from this actor.
    pub(crate) fn difference(&self, asked: &Self) -> Option<String> {
        let mut pairs = self.options().into_iter().zip(asked.options());
        if let Some(((name, has), (_, wants))) = pairs.find(|(has, wants)| has != wants) {
            return Some(format!("its {name} is {has}, and the request's is {wants}"));
        }
        // The values are not shown, since they can be secrets.
        if self.job.env != asked.job.env {
            return Some("its variables are not the request's".into());
        }
        if self.job.environment.packages != asked.job.environment.packages {
            return Some("its packages are not the request's".into());
        }
        let has_same_arguments = self.arguments_digest == asked.arguments_digest
            && (!self.arguments_digest.is_empty() || self.job.context == asked.job.context);
        (!has_same_arguments).then(|| "its constructor was given other arguments".into())
    }

    /// Its name, or else that of its class or its handler.
    pub(crate) fn display_name(&self) -> String {
        [&self.name, &self.class_name]
            .into_iter()
            .find(|name| !name.is_empty())
            .cloned()
            .unwrap_or_else(|| self.job.display_name())
    }

    fn options(&self) -> [(&'static str, String); 12] {
        fn or_none(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| "none".into())
        }
        let job = &self.job;
        let resources = job.resources.trimmed();
        [
            ("handler", or_none(job.program.handler())),
            ("class", or_none(Some(&self.class_name))),
            ("form", self.form().to_string()),
            ("booking", or_none((!resources.is_empty()).then_some(resources))),
            ("group", or_none(job.group)),
            ("bundle", or_none(job.bundle_index)),
            ("selector", or_none(Some(&job.selector))),
            ("directory", or_none(job.workdir.as_ref())),
            ("number of restarts", self.restarts.to_string()),
            ("concurrency", self.concurrency.to_string()),
            ("time-out", or_none(job.timeout.map(humantime::format_duration))),
            ("idle time-out", or_none(self.idle_timeout.map(humantime::format_duration))),
        ]
    }
}

/// The arguments of create-or-get.
#[derive(Clone, Debug)]
pub struct ActorRequest {
    pub spec: ActorSpec,
    /// `None` makes a detached actor.
    pub owner: Option<OwnerId>,
    /// A repeated request with the same id gets the outcome of the first.
    pub request_id: Option<String>,
}

impl From<ActorSpec> for ActorRequest {
    fn from(spec: ActorSpec) -> Self {
        Self { spec, owner: None, request_id: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActorState {
    Pending,
    Ready,
    Restarting,
    Ending,
    Ended,
}

/// A call to one object or a gang.
#[derive(Clone, Debug, PartialEq)]
pub struct MethodCall {
    pub method: String,
    pub payloads: Payloads,
    /// The method sends items before its result. Such a call must go to one member.
    pub is_stream: bool,
}

/// Which members a call goes to, and what each gets.
#[derive(Clone, Debug, PartialEq)]
pub enum Payloads {
    /// It travels once to each node.
    All(Bytes),
    Rank(u32, Bytes),
    /// One for each rank.
    Each(Vec<Bytes>),
}

impl Payloads {
    pub(crate) fn as_slice(&self) -> &[Bytes] {
        match self {
            Self::All(payload) | Self::Rank(_, payload) => std::slice::from_ref(payload),
            Self::Each(payloads) => payloads,
        }
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [Bytes] {
        match self {
            Self::All(payload) | Self::Rank(_, payload) => std::slice::from_mut(payload),
            Self::Each(payloads) => payloads,
        }
    }
}

impl MethodCall {
    /// A call to every member.
    pub fn new(method: impl Into<String>, payload: impl Into<Bytes>) -> Self {
        Self { method: method.into(), payloads: Payloads::All(payload.into()), is_stream: false }
    }

    pub(crate) fn payload_for(&self, member: u32) -> Option<&Bytes> {
        match &self.payloads {
            Payloads::All(payload) => Some(payload),
            Payloads::Rank(rank, payload) => (*rank == member).then_some(payload),
            Payloads::Each(payloads) => payloads.get(member as usize),
        }
    }

    pub(crate) fn payload_bytes(&self) -> usize {
        match &self.payloads {
            Payloads::All(payload) | Payloads::Rank(_, payload) => payload.len(),
            Payloads::Each(payloads) => payloads.iter().map(Bytes::len).sum(),
        }
    }

    /// How many bytes it counts for in batches and against credit.
    pub(crate) fn weight(&self) -> usize {
        self.method.len() + self.payload_bytes() + limits::TASK_OVERHEAD_BYTES
    }
}
