//! Actors between Rust and Python: what is asked for, and what is known of one.

use billet::{
    ActorSpec, JobSpec, api,
    model::{ActorRequest, Failure, Gang},
};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    conversions::{failure_name, parse, seconds},
    pickles::{Pickle, shared},
};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct ActorArguments {
    context: PyBackedBytes,
    class_name: String,
    methods: Vec<String>,
    arguments_digest: String,
    pool_size: Option<u32>,
    /// The size and the strategy.
    gang: Option<(u32, String)>,
    books_nothing: bool,
    name: String,
    restarts: u32,
    concurrency: u32,
    idle_timeout: Option<f64>,
    owner: Option<String>,
}

impl ActorArguments {
    pub fn into_request(self, options: &JobSpec) -> PyResult<ActorRequest> {
        let Self { name, pool_size, restarts, concurrency, class_name, methods, arguments_digest, .. } = self;
        let gang = self.gang.map(|(size, strategy)| parse(&strategy).map(|strategy| Gang { size, strategy }));
        let mut job = JobSpec { context: shared(self.context), gang: gang.transpose()?, ..options.clone() };
        if self.books_nothing {
            job.resources = ActorSpec::new("", "").job.resources;
        }
        let idle_timeout = self.idle_timeout.map(seconds).transpose()?;
        let spec = ActorSpec {
            name,
            job,
            pool_size,
            restarts,
            concurrency,
            idle_timeout,
            class_name,
            methods,
            arguments_digest,
        };
        Ok(ActorRequest { owner: self.owner.as_deref().map(parse).transpose()?, ..spec.into() })
    }
}

/// The index, the node, its address, the GPUs and the process id.
type Member = (u32, String, String, Vec<String>, u32);

#[derive(IntoPyObject)]
pub struct Actor {
    id: String,
    name: String,
    state: &'static str,
    restarts: u32,
    members: Vec<Member>,
    waiting_reason: Option<String>,
    /// The kind and the message.
    cause: Option<(&'static str, String)>,
    constructor_value: Pickle,
    handler: String,
    class_name: String,
    methods: Vec<String>,
    pool_size: Option<u32>,
    gang_size: Option<u32>,
    timeout: Option<f64>,
    retries: u32,
    retry_failed: bool,
    is_owned: bool,
}

impl TryFrom<api::Actor> for Actor {
    type Error = billet::Error;

    fn try_from(actor: api::Actor) -> Result<Self, billet::Error> {
        let state = actor.state().as_str_name().trim_start_matches("STATE_");
        let ActorSpec { name, job, pool_size, class_name, methods, .. } = actor.spec.unwrap_or_default().try_into()?;
        Ok(Self {
            id: actor.id,
            name,
            state,
            restarts: actor.restarts,
            members: actor
                .members
                .into_iter()
                .map(|it| (it.index, it.node_name, it.address, it.gpus, it.pid))
                .collect(),
            waiting_reason: actor.waiting_reason.map(|reason| reason.message),
            cause: actor.cause.map(Failure::from).map(|cause| (failure_name(cause.kind), cause.message)),
            constructor_value: Pickle::from(actor.constructor_value),
            handler: job.program.handler().unwrap_or_default().into(),
            class_name,
            methods,
            pool_size,
            gang_size: job.gang.map(|gang| gang.size),
            timeout: job.timeout.map(|timeout| timeout.as_secs_f64()),
            retries: job.retries,
            retry_failed: job.retry_failed,
            is_owned: !actor.owner_id.is_empty(),
        })
    }
}
