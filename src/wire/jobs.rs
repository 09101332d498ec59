//! Jobs on the wire.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;

use super::{
    api::{self, job_spec},
    grace_from, grace_to,
    values::*,
};
use crate::model::{
    Amount, Environment, Error, Gang, Hint, JobSpec, Program, Resource, Resources, Result, TaskResult, limits,
};

impl TryFrom<api::JobSpec> for JobSpec {
    type Error = Error;

    fn try_from(spec: api::JobSpec) -> Result<Self> {
        limits::check("bytes in a job's context", spec.context.len(), limits::PAYLOAD_BYTES)?;

        let hint = match spec.hint() {
            job_spec::Hint::Unspecified => None,
            job_spec::Hint::Spread => Some(Hint::Spread),
            job_spec::Hint::StayWithCaller => Some(Hint::StayWithCaller),
        };
        let mut job = Self::new(program_from(required(spec.program, "the job's command or handler")?)?);
        let given = Resources::new(spec.resources)?;
        // A bundle may have memory alone, and its tasks must still fit.
        let names_only_memory =
            spec.placement_group_id.is_empty() && given.named().all(|(resource, _)| *resource == Resource::Memory);
        if given.is_empty() || names_only_memory {
            job.resources.add(&given, 1);
        } else {
            job.resources = given;
        }
        for (what, name) in
            [("namespace", &spec.namespace), ("job's name", &spec.name), ("user", &spec.user), ("host", &spec.host)]
        {
            limits::check_name(what, name)?;
        }
        let job = Self {
            context: spec.context,
            group: optional_id(&spec.placement_group_id)?,
            bundle_index: spec.bundle_index,
            inherit_placement_group: spec.inherit_placement_group,
            selector: spec.label_selector.parse()?,
            priority: spec.priority,
            retries: spec.retries.unwrap_or(Self::DEFAULT_RETRIES),
            retry_failed: spec.retry_failed,
            max_failures: Some(spec.max_failures).filter(|limit| *limit > 0),
            timeout: duration_from(spec.timeout, "the time-out")?,
            env: spec.env,
            workdir: non_empty(spec.workdir),
            environment: Environment::new(non_empty(spec.upload_id).map(|id| id.parse()).transpose()?, spec.packages)?,
            after: spec.after.iter().map(|id| id.parse()).try_collect()?,
            hint,
            gang: spec
                .gang
                .map(|gang| strategy_from(gang.strategy).map(|strategy| Gang { size: gang.size, strategy }))
                .transpose()?,
            live_output: spec.live_output,
            fail_if_infeasible: spec.fail_if_infeasible,
            namespace: spec.namespace,
            preemptible: grace_from(spec.preemptible, spec.grace)?,
            max_running: Some(spec.max_running).filter(|most| *most > 0),
            name: spec.name,
            user: spec.user,
            host: spec.host,
            expected_tasks: spec.expected_tasks,
            ..job
        };
        check_job(&job)?;
        if job.program.actor().is_none() {
            return Ok(job);
        }
        // A pool's calls run in its members, so the options that place or start work do not apply.
        Ok(Self {
            resources: Resources::of(Resource::Cpu, Amount::ZERO),
            priority: job.priority,
            retries: job.retries,
            retry_failed: job.retry_failed,
            max_failures: job.max_failures,
            namespace: job.namespace,
            max_running: job.max_running,
            name: job.name,
            user: job.user,
            host: job.host,
            ..Self::new(job.program)
        })
    }
}

fn program_from(program: job_spec::Program) -> Result<Program> {
    match program {
        job_spec::Program::Handler(name) if name.is_empty() => Err(Error::invalid("the handler has no name")),
        job_spec::Program::Handler(name) => {
            limits::check_name("handler's name", &name).map(|()| Program::Handler(name))
        }
        job_spec::Program::Method(job_spec::Method { actor_id, name }) => {
            limits::check_name("method's name", &name)?;
            Ok(Program::Method { pool: actor_id.parse()?, name })
        }
        job_spec::Program::Command(job_spec::Command { args, append_item }) => match args.first() {
            Some(program) if !program.is_empty() => Ok(Program::Command { args, append_item }),
            _ => Err(Error::invalid("the command is empty")),
        },
    }
}

fn check_job(job: &JobSpec) -> Result<()> {
    let args = if let Program::Command { args, .. } = &job.program { args.as_slice() } else { &[] };
    let mut texts = args.iter().chain(job.env.iter().flat_map(|(name, value)| [name, value])).chain(&job.workdir);
    // The texts are measured instead of the encoded spec, which grows when defaults are filled in.
    let bytes = texts.clone().map(|text| text.len() + 8).sum();
    limits::check("bytes in a job's command and environment", bytes, limits::COMMAND_BYTES)?;
    limits::check("jobs to wait for", job.after.len(), limits::DEPENDENCIES)?;
    let problem = if texts.any(|text| text.contains('\0')) {
        "no command can be given a NUL byte in its arguments, environment or directory"
    } else if job.env.keys().any(|name| name.is_empty() || name.contains('=')) {
        "the name of an environment variable is empty or has a \"=\""
    } else if job.bundle_index.is_some() && job.group.is_none() {
        "a bundle index needs a placement group"
    } else if job.gang.is_some_and(|gang| gang.size == 0) {
        "a gang needs at least one rank"
    } else if job.gang.is_some() && job.resources.trimmed().is_empty() {
        "a gang's ranks must take some resource"
    } else if job.gang.is_some() && job.max_running.is_some() {
        "a gang's ranks all run at once, so it cannot have max_running"
    } else {
        return limits::check(
            "ranks in a gang",
            job.gang.map_or(0, |gang| gang.size as usize),
            limits::BUNDLES_PER_GROUP,
        );
    };
    Err(Error::invalid(problem))
}

impl From<&JobSpec> for api::JobSpec {
    fn from(spec: &JobSpec) -> Self {
        let program = match spec.program.clone() {
            Program::Command { args, append_item } => {
                job_spec::Program::Command(job_spec::Command { args, append_item })
            }
            Program::Handler(name) => job_spec::Program::Handler(name),
            Program::Method { pool, name } => {
                job_spec::Program::Method(job_spec::Method { actor_id: pool.to_string(), name })
            }
        };
        let hint = match spec.hint {
            None => job_spec::Hint::Unspecified,
            Some(Hint::Spread) => job_spec::Hint::Spread,
            Some(Hint::StayWithCaller) => job_spec::Hint::StayWithCaller,
        };
        Self {
            program: Some(program),
            context: spec.context.clone(),
            resources: resources_to(&spec.resources),
            placement_group_id: id_text(spec.group),
            bundle_index: spec.bundle_index,
            inherit_placement_group: spec.inherit_placement_group,
            label_selector: spec.selector.to_string(),
            priority: spec.priority,
            retries: Some(spec.retries),
            retry_failed: spec.retry_failed,
            max_failures: spec.max_failures.unwrap_or(0),
            timeout: duration_to(spec.timeout),
            env: spec.env.clone(),
            workdir: spec.workdir.clone().unwrap_or_default(),
            upload_id: spec.environment.upload.map(|id| id.to_string()).unwrap_or_default(),
            packages: spec.environment.packages.clone(),
            after: spec.after.iter().map(ToString::to_string).collect(),
            hint: hint.into(),
            gang: spec.gang.map(|gang| job_spec::Gang { size: gang.size, strategy: strategy_to(gang.strategy) }),
            live_output: spec.live_output,
            fail_if_infeasible: spec.fail_if_infeasible,
            namespace: spec.namespace.clone(),
            preemptible: spec.preemptible.is_some(),
            grace: grace_to(spec.preemptible),
            max_running: spec.max_running.unwrap_or(0),
            name: spec.name.clone(),
            user: spec.user.clone(),
            host: spec.host.clone(),
            expected_tasks: spec.expected_tasks,
        }
    }
}

/// A detached job's spec, payloads and request id.
pub fn submission_from(request: api::SubmitRequest) -> Result<(Arc<JobSpec>, Vec<Bytes>, Option<String>)> {
    let spec = required(request.spec, "the job's spec")?;
    let mut payloads = request.payloads;
    limits::check("bytes in a detached job's spec", spec.encoded_len(), limits::STORED_SPEC_BYTES)?;
    limits::check("tasks in a detached job", payloads.len(), limits::DETACHED_TASKS)?;
    let spec = JobSpec::try_from(spec)?;
    if spec.program.actor().is_some() {
        return Err(Error::invalid("a detached job cannot call a pool; use ActorService.Call, or an owned job"));
    }
    let largest = payloads.iter().map(Bytes::len).max().unwrap_or(0);
    limits::check("bytes in a detached task's payload", largest, limits::DETACHED_PAYLOAD_BYTES)?;
    let ranks = spec.gang.map(|gang| gang.size as usize);
    if payloads.is_empty() {
        payloads.resize(ranks.unwrap_or(1), Bytes::new());
    }
    if ranks.is_some_and(|ranks| ranks != payloads.len()) {
        return Err(Error::invalid("a gang takes one payload for each rank, or none"));
    }
    Ok((Arc::new(spec), payloads, request_id(request.request_id)?))
}

pub fn stored_result(payload: Bytes, TaskResult { index, value, detail }: TaskResult) -> api::TaskResult {
    let detail = detail.map(Arc::unwrap_or_clone).unwrap_or_default();
    api::TaskResult {
        index,
        payload,
        failure: detail.failure.map(Into::into),
        value,
        stdout: detail.stdout,
        stderr: detail.stderr,
        output_on_node: detail.kept_in.is_some(),
        node_name: detail.node_name,
        attempt: detail.attempt,
    }
}
