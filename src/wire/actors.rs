//! Actors' specs and states on the wire.

use bytes::Bytes;
use prost::Message;

use super::{api, values::*};
use crate::model::{
    ActorRef, ActorRequest, ActorSpec, ActorState, Error, JobSpec, Resource, Result, limits, records::MemberPlace,
    views::ActorView,
};

impl TryFrom<api::ActorSpec> for ActorSpec {
    type Error = Error;

    fn try_from(spec: api::ActorSpec) -> Result<Self> {
        ActorRef::check_name(&spec.name, &spec.namespace)?;
        let context_bytes = spec.job.as_ref().map_or(0, |job| job.context.len());
        limits::check("bytes in an actor's arguments and code", context_bytes, limits::ACTOR_CONTEXT_BYTES)
            .map_err(|error| Error::invalid(format!("{error}; pass large data in a call")))?;
        limits::check("members of a pool", spec.pool_size as usize, limits::MEMBERS_PER_ACTOR)?;
        limits::check_name("class's name", &spec.class_name)?;
        let mut job = required(spec.job, "the actor's job")?;
        if !spec.namespace.is_empty() {
            job.namespace = spec.namespace;
        }
        let names_at_most_memory = job.resources.keys().all(|name| name.parse() == Ok(Resource::Memory));
        if names_at_most_memory && job.gang.is_none() && spec.pool_size == 0 {
            job.resources.insert("CPU".into(), 0.0);
        }
        let spec = Self {
            name: spec.name,
            job: JobSpec::try_from(job)?,
            pool_size: Some(spec.pool_size).filter(|size| *size > 0),
            restarts: spec.restarts,
            concurrency: spec.concurrency.max(1),
            idle_timeout: duration_from(spec.idle_timeout, "idle_timeout")?,
            class_name: spec.class_name,
            methods: spec.methods,
            arguments_digest: spec.arguments_digest,
        };
        let bytes = spec_without_context(&spec).encoded_len();
        limits::check("bytes in an actor's options and methods", bytes, limits::ACTOR_FIELD_BYTES)?;
        let problem = if spec.job.program.handler().is_none() {
            "an actor needs a handler, and cannot be a command"
        } else if spec.is_pool() && spec.job.gang.is_some() {
            "an actor cannot be both a pool and a gang"
        } else if spec.is_pool() && spec.concurrency > 1 {
            "a pool's members run one call at a time; make the pool larger instead of setting concurrency"
        } else {
            return Ok(spec);
        };
        Err(Error::invalid(problem))
    }
}

impl From<&ActorSpec> for api::ActorSpec {
    fn from(spec: &ActorSpec) -> Self {
        Self {
            name: spec.name.clone(),
            namespace: spec.job.namespace.clone(),
            job: Some((&spec.job).into()),
            pool_size: spec.pool_size.unwrap_or(0),
            restarts: spec.restarts,
            concurrency: spec.concurrency,
            idle_timeout: duration_to(spec.idle_timeout),
            class_name: spec.class_name.clone(),
            methods: spec.methods.clone(),
            arguments_digest: spec.arguments_digest.clone(),
        }
    }
}

pub fn spec_without_context(spec: &ActorSpec) -> api::ActorSpec {
    (&spec.with_context(Bytes::new())).into()
}

impl TryFrom<api::ActorServiceCreateOrGetRequest> for ActorRequest {
    type Error = Error;

    fn try_from(request: api::ActorServiceCreateOrGetRequest) -> Result<Self> {
        Ok(Self {
            spec: required(request.spec, "the actor's spec")?.try_into()?,
            owner: optional_id(&request.owner_id)?,
            request_id: request_id(request.request_id)?,
        })
    }
}

impl From<ActorView> for api::Actor {
    fn from(ActorView { record, state, members, waiting }: ActorView) -> Self {
        use api::actor::State;
        let state = match state {
            ActorState::Pending => State::Pending,
            ActorState::Ready => State::Ready,
            ActorState::Restarting => State::Restarting,
            ActorState::Ending => State::Ending,
            ActorState::Ended => State::Ended,
        };
        let members = members.into_iter().map(|(MemberPlace { index, node, grant }, spec, pid)| api::actor::Member {
            index,
            node_id: node.to_string(),
            node_name: spec.name.clone(),
            address: spec.advertise.clone(),
            gpus: spec.gpu_names(&grant.devices),
            pid,
            bundle_index: grant.bundle_index,
        });
        Self {
            id: record.id.to_string(),
            state: state.into(),
            spec: Some(spec_without_context(&record.spec)),
            members: members.collect(),
            restarts: record.restarts,
            waiting_reason: waiting.map(Into::into),
            cause: record.cause().cloned().map(Into::into),
            constructor_value: record.constructor_value.clone(),
            owner_id: id_text(record.owner),
        }
    }
}
