//! Events and the states of jobs, on the wire and in the store.

use itertools::Itertools;

use super::{
    api::{self, event::Kind, job::State},
    values::*,
};
use crate::model::{
    Error, OutcomeCounts, Result, Time,
    history::{Event, EventKind, FailedTask, JobStats},
    views::{JobState, JobView},
};

const STATES: [(JobState, State); 5] = [
    (JobState::Waiting, State::Waiting),
    (JobState::Running, State::Running),
    (JobState::Succeeded, State::Succeeded),
    (JobState::Failed, State::Failed),
    (JobState::Cancelled, State::Cancelled),
];

const KINDS: [(EventKind, Kind); 5] = [
    (EventKind::NodeLost, Kind::NodeLost),
    (EventKind::GroupRepaired, Kind::GroupRepaired),
    (EventKind::Evicted, Kind::Evicted),
    (EventKind::OutOfMemory, Kind::OutOfMemory),
    (EventKind::ActorFailed, Kind::ActorFailed),
];

fn time_from(time: prost_types::Timestamp) -> Time {
    Time::from_secs(time.seconds.try_into().unwrap_or(0))
}

impl From<JobView> for api::Job {
    fn from(job: JobView) -> Self {
        let failures = job.stats.first_failures.into_iter().map(|FailedTask { index, node_name, attempt, failure }| {
            api::FailedTask { index, node_name, attempt, failure: Some(failure.into()) }
        });
        Self {
            id: job.id.to_string(),
            state: to_theirs(&STATES, job.state),
            program: job.program,
            owner_id: id_text(job.owner),
            tasks: job.tasks,
            succeeded: job.ended.succeeded,
            failed: job.ended.unsuccessful(),
            cancelled: job.ended.interrupted,
            in_flight: job.in_flight as u64,
            waiting_reason: job.waiting.map(Into::into),
            stop_reason: job.stopped.unwrap_or_default(),
            avoided_nodes: job.avoided_nodes,
            submit_time: Some(timestamp(job.submitted)),
            placement_group_id: id_text(job.group),
            name: job.name,
            namespace: job.namespace,
            user: job.user,
            host: job.host,
            end_time: job.finished.map(timestamp),
            retried: job.stats.retried,
            peak_memory_bytes: job.stats.peak_memory_bytes,
            first_failures: failures.collect(),
        }
    }
}

impl TryFrom<api::Job> for JobView {
    type Error = Error;

    fn try_from(job: api::Job) -> Result<Self> {
        let state = required(to_ours(&STATES, job.state()), "a job's state")?;
        let failures = job.first_failures.into_iter().map(|api::FailedTask { index, node_name, attempt, failure }| {
            FailedTask { index, node_name, attempt, failure: failure.unwrap_or_default().into() }
        });
        Ok(Self {
            id: job.id.parse()?,
            name: job.name,
            namespace: job.namespace,
            user: job.user,
            host: job.host,
            state,
            program: job.program,
            owner: optional_id(&job.owner_id)?,
            group: optional_id(&job.placement_group_id)?,
            tasks: job.tasks,
            ended: OutcomeCounts {
                succeeded: job.succeeded,
                failed: job.failed.saturating_sub(job.cancelled),
                interrupted: job.cancelled,
            },
            in_flight: job.in_flight as usize,
            waiting: job.waiting_reason.map(Into::into),
            stopped: non_empty(job.stop_reason),
            avoided_nodes: job.avoided_nodes,
            submitted: time_from(job.submit_time.unwrap_or_default()),
            finished: job.end_time.map(time_from),
            stats: JobStats {
                retried: job.retried,
                peak_memory_bytes: job.peak_memory_bytes,
                first_failures: failures.collect_vec(),
            },
        })
    }
}

impl From<Event> for api::Event {
    fn from(Event { time, kind, message, node, affected }: Event) -> Self {
        let (node_id, node_name) = node.map(|(id, name)| (id.to_string(), name)).unwrap_or_default();
        Self { time: Some(timestamp(time)), kind: to_theirs(&KINDS, kind), message, node_id, node_name, affected }
    }
}

impl TryFrom<api::Event> for Event {
    type Error = Error;

    fn try_from(event: api::Event) -> Result<Self> {
        Ok(Self {
            time: time_from(event.time.unwrap_or_default()),
            kind: required(to_ours(&KINDS, event.kind()), "an event's kind")?,
            message: event.message,
            node: optional_id(&event.node_id)?.map(|id| (id, event.node_name)),
            affected: event.affected,
        })
    }
}
