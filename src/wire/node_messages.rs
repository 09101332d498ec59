//! The messages of a node's stream on the wire.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;

use super::{
    Decode,
    actor_messages::to_actor,
    api::{self, from_node as from, from_node::gave_back, to_node as to},
    check_release, check_revision,
    sharing::{eviction_from, eviction_to},
    tasks::{tasks_from, tasks_to},
    value_messages::{from_value_store, to_value_store},
    values::*,
};
use crate::model::{
    ActorId, Error, JobId, LeaseId, NodeId, OwnerId, PROTOCOL_REVISION, Recipient, Result, VERSION,
    actor_messages::HeldActors,
    limits,
    messages::{
        Cause, FromNode, Grant, HeldPipeline, JobDefinition, MemoryNeed, NodeHello, OutputRange, Rank, ToNode, Verdict,
    },
    shorten,
};

impl From<FromNode> for api::FromNode {
    fn from(message: FromNode) -> Self {
        let message = match message {
            FromNode::Hello(NodeHello { node, epoch, spec }) => from::Message::Hello(from::Hello {
                node: node.0,
                protocol_revision: PROTOCOL_REVISION,
                membership: epoch.map(Into::into),
                spec: Some(spec.as_ref().into()),
                version: VERSION.into(),
            }),
            FromNode::Knows(definition) => from::Message::Knows(definition.into()),
            FromNode::Holdings { pipelines, kept_jobs, actors } => from::Message::Holdings(from::Holdings {
                pipelines: pipelines.into_iter().map_into().collect(),
                kept_jobs: kept_jobs.into_iter().map(|job| job.0).collect(),
                members: actors.members.into_iter().map_into().collect(),
                handles: actors
                    .handles
                    .into_iter()
                    .map(|(id, actor, owner)| api::ActorHandle { id: id.0, actor: actor.0, owner: owner.0 })
                    .collect(),
            }),
            FromNode::Member(report) => from::Message::Member(report.into()),
            FromNode::Busy(handle, reason) => from::Message::Busy(from::Busy { handle: handle.0, reason }),
            FromNode::Reported { recipient, lease, report, busy } => from::Message::Reported(from::Reported {
                owner: recipient.number(),
                lease: lease.0,
                report: Some(report.into()),
                busy_nanos: busy.as_nanos() as u64,
            }),
            FromNode::GaveBack { lease, job, indexes, cause } => {
                let tasks = Some(api::TaskSet { job: job.0, indexes });
                from::Message::GaveBack(from::GaveBack { lease: lease.0, tasks, ..cause.into() })
            }
            FromNode::Blocked(lease) => from::Message::Blocked(lease.0),
            FromNode::RankEnded { lease, failure, has_started } => from::Message::RankEnded(from::RankEnded {
                lease: lease.0,
                failure: failure.map(Into::into),
                never_started: !has_started,
            }),
            FromNode::Port { lease, port } => from::Message::Port(from::Port { lease: lease.0, port }),
            FromNode::Data { read, data } => from::Message::Data(from::Data {
                read,
                data: data.clone().unwrap_or_default(),
                error: data.err().unwrap_or_default(),
            }),
            FromNode::PeakMemory(job, bytes) => from::Message::PeakMemory(from::PeakMemory { job: job.0, bytes }),
            FromNode::Preparing(job, activity) => {
                from::Message::Preparing(from::Preparing { job: job.0, activity: activity.unwrap_or_default() })
            }
            FromNode::HasWorkers(owner) => from::Message::HasWorkers(owner.0),
            FromNode::WorkersEnded(owner) => from::Message::WorkersEnded(owner.0),
            FromNode::StartUp { lease, cost } => {
                from::Message::StartUp(from::StartUp { lease: lease.0, cost: duration_to(Some(cost)) })
            }
            FromNode::Values(message) => from::Message::Values(message.into()),
            FromNode::Draining => from::Message::Draining(from::Draining {}),
            FromNode::Goodbye => from::Message::Goodbye(from::Goodbye {}),
        };
        Self { message: Some(message) }
    }
}

impl From<Cause> for from::GaveBack {
    fn from(cause: Cause) -> Self {
        let because = |cause: gave_back::Cause| Self { cause: cause.into(), ..Self::default() };
        match cause {
            Cause::Requeue => because(gave_back::Cause::Unspecified),
            Cause::Recalled => because(gave_back::Cause::Recalled),
            Cause::Retry => because(gave_back::Cause::Retry),
            Cause::CannotStart(failure) => {
                Self { failure: Some(failure.into()), ..because(gave_back::Cause::CannotStart) }
            }
            Cause::Shortage(shortage) => Self { shortage, ..because(gave_back::Cause::Shortage) },
            Cause::OutOfMemory(failure, MemoryNeed { bytes, had_neighbours }) => Self {
                failure: Some(failure.into()),
                memory_needed: bytes,
                had_neighbours,
                ..because(gave_back::Cause::OutOfMemory)
            },
        }
    }
}

impl Decode<FromNode> for api::FromNode {
    fn decode(self) -> Result<Option<FromNode>> {
        let Some(message) = self.message else { return Ok(None) };
        Ok(Some(match message {
            from::Message::Hello(from::Hello { node, protocol_revision, membership, spec, version }) => {
                check_revision("the agent", protocol_revision)?;
                check_release("the agent", &version)?;
                let (node, spec) = (required(NodeId::new(node), "the node's id")?, required(spec, "the node's spec")?);
                FromNode::Hello(NodeHello { node, epoch: epoch_from(membership), spec: Arc::new(spec.try_into()?) })
            }
            from::Message::Knows(definition) => FromNode::Knows(definition.try_into()?),
            from::Message::Holdings(from::Holdings { pipelines, kept_jobs, members, handles }) => FromNode::Holdings {
                pipelines: pipelines.into_iter().map(TryInto::try_into).try_collect()?,
                kept_jobs: kept_jobs.into_iter().map(JobId).collect(),
                actors: HeldActors {
                    members: members.into_iter().map_into().collect(),
                    handles: handles.iter().map(|it| (JobId(it.id), ActorId(it.actor), OwnerId(it.owner))).collect(),
                },
            },
            from::Message::Member(report) => FromNode::Member(report.into()),
            from::Message::Busy(from::Busy { handle, reason }) => FromNode::Busy(JobId(handle), reason),
            from::Message::Reported(from::Reported { owner, lease, report, busy_nanos }) => FromNode::Reported {
                recipient: Recipient::from_number(owner),
                lease: LeaseId(lease),
                report: required(report, "the report")?.try_into()?,
                busy: Duration::from_nanos(busy_nanos),
            },
            from::Message::GaveBack(given) => {
                let cause = match given.cause() {
                    gave_back::Cause::Unspecified => Cause::Requeue,
                    gave_back::Cause::Recalled => Cause::Recalled,
                    gave_back::Cause::Retry => Cause::Retry,
                    gave_back::Cause::CannotStart => Cause::CannotStart(required(given.failure, "the failure")?.into()),
                    gave_back::Cause::OutOfMemory => Cause::OutOfMemory(
                        required(given.failure, "the failure")?.into(),
                        MemoryNeed { bytes: given.memory_needed, had_neighbours: given.had_neighbours },
                    ),
                    gave_back::Cause::Shortage => Cause::Shortage(shorten(&given.shortage, limits::NAME_BYTES)),
                };
                let api::TaskSet { job, indexes } = required(given.tasks, "the set of tasks")?;
                FromNode::GaveBack { lease: LeaseId(given.lease), job: JobId(job), indexes, cause }
            }
            from::Message::Blocked(lease) => FromNode::Blocked(LeaseId(lease)),
            from::Message::RankEnded(from::RankEnded { lease, failure, never_started }) => FromNode::RankEnded {
                lease: LeaseId(lease),
                failure: failure.map(Into::into),
                has_started: !never_started,
            },
            from::Message::Port(from::Port { lease, port }) => FromNode::Port { lease: LeaseId(lease), port },
            from::Message::Data(from::Data { read, data, error }) => {
                FromNode::Data { read, data: non_empty(error).map_or(Ok(data), Err) }
            }
            from::Message::PeakMemory(from::PeakMemory { job, bytes }) => FromNode::PeakMemory(JobId(job), bytes),
            from::Message::Preparing(from::Preparing { job, activity }) => {
                FromNode::Preparing(JobId(job), non_empty(shorten(&activity, 300)))
            }
            from::Message::HasWorkers(owner) => FromNode::HasWorkers(OwnerId(owner)),
            from::Message::WorkersEnded(owner) => FromNode::WorkersEnded(OwnerId(owner)),
            from::Message::StartUp(from::StartUp { lease, cost }) => {
                FromNode::StartUp { lease: LeaseId(lease), cost: duration_from(cost, "cost")?.unwrap_or_default() }
            }
            from::Message::Values(message) => return Ok(from_value_store(message)?.map(FromNode::Values)),
            from::Message::Draining(_) => FromNode::Draining,
            from::Message::Goodbye(_) => FromNode::Goodbye,
        }))
    }
}

impl From<ToNode> for api::ToNode {
    fn from(message: ToNode) -> Self {
        let message = match message {
            ToNode::Welcome(welcome) => to::Message::Welcome(welcome.into()),
            ToNode::Define(definition) => to::Message::Define(definition.into()),
            ToNode::ForgetJob(job) => to::Message::ForgetJob(job.0),
            ToNode::Grant(grant) => to::Message::Grant(grant.into()),
            ToNode::Run { lease, job, tasks, recall_after, rank } => to::Message::Run(to::Run {
                lease: lease.0,
                tasks: Some(tasks_to(job, tasks)),
                recall_after: duration_to(recall_after),
                rank: rank.map(|rank| (*rank).into()),
            }),
            ToNode::Stop { job, tasks, failure } => to::Message::Stop(to::Stop {
                tasks: Some(api::TaskSet { job: job.0, indexes: selection_to(tasks) }),
                failure: Some(failure.into()),
            }),
            ToNode::Return(lease) => to::Message::ReturnLease(lease.0),
            ToNode::Acknowledge { recipient, sequence, credit, is_store_short_of_room: keep_output } => {
                to::Message::Acknowledge(to::Acknowledge {
                    owner: recipient.number(),
                    sequence,
                    credit: credit as u64,
                    keep_output,
                })
            }
            ToNode::FindPort(lease) => to::Message::FindPort(lease.0),
            ToNode::Verdict(lease, verdict) => to::Message::Verdict(to::Verdict {
                lease: lease.0,
                retry: verdict != Verdict::Final,
                charged: verdict == Verdict::Retry { charged: true },
            }),
            ToNode::Read { read, range: OutputRange { job, run, channel, offset } } => {
                to::Message::Read(to::Read { read, job: job.0, run, channel: channel_to(channel), offset })
            }
            ToNode::Inspect(inspection) => to::Message::Inspect(inspection.into()),
            ToNode::DeleteOutput(job) => to::Message::DeleteOutput(job.0),
            ToNode::EndWorkers(owner) => to::Message::EndWorkers(owner.0),
            ToNode::Recall(lease) => to::Message::Recall(lease.0),
            ToNode::Evict(lease, eviction) => to::Message::Evict(eviction_to(lease, eviction)),
            ToNode::Actor(actor, message) => to::Message::Actor(to_actor(actor, message)),
            ToNode::Values(message) => to::Message::Values(message.into()),
            ToNode::Drain => to::Message::Drain(to::Drain {}),
            ToNode::Dismissed(reason) => to::Message::Dismissed(api::Dismissed { reason }),
        };
        Self { message: Some(message) }
    }
}

impl Decode<ToNode> for api::ToNode {
    fn decode(self) -> Result<Option<ToNode>> {
        let Some(message) = self.message else { return Ok(None) };
        Ok(Some(match message {
            to::Message::Welcome(welcome) => ToNode::Welcome(welcome.try_into()?),
            to::Message::Define(definition) => ToNode::Define(definition.try_into()?),
            to::Message::ForgetJob(job) => ToNode::ForgetJob(JobId(job)),
            to::Message::Grant(lease) => ToNode::Grant(lease.try_into()?),
            to::Message::Run(to::Run { lease, tasks, recall_after, rank }) => {
                let (job, tasks) = tasks_from(required(tasks, "the batch of tasks")?)?;
                let rank = rank.map(|rank| rank.try_into().map(Box::new)).transpose()?;
                ToNode::Run {
                    lease: LeaseId(lease),
                    job,
                    tasks,
                    recall_after: duration_from(recall_after, "recall_after")?,
                    rank,
                }
            }
            to::Message::Stop(to::Stop { tasks, failure }) => {
                let api::TaskSet { job, indexes } = required(tasks, "the set of tasks")?;
                ToNode::Stop {
                    job: JobId(job),
                    tasks: selection_from(indexes),
                    failure: required(failure, "the failure")?.into(),
                }
            }
            to::Message::ReturnLease(lease) => ToNode::Return(LeaseId(lease)),
            to::Message::Acknowledge(to::Acknowledge { owner, sequence, credit, keep_output }) => ToNode::Acknowledge {
                recipient: Recipient::from_number(owner),
                sequence,
                credit: credit as usize,
                is_store_short_of_room: keep_output,
            },
            to::Message::FindPort(lease) => ToNode::FindPort(LeaseId(lease)),
            to::Message::Verdict(to::Verdict { lease, retry, charged }) => {
                ToNode::Verdict(LeaseId(lease), if retry { Verdict::Retry { charged } } else { Verdict::Final })
            }
            to::Message::Read(read) => {
                let range = OutputRange {
                    job: JobId(read.job),
                    run: read.run,
                    channel: channel_from(read.channel()),
                    offset: read.offset,
                };
                ToNode::Read { read: read.read, range }
            }
            to::Message::Inspect(inspection) => ToNode::Inspect(inspection.try_into()?),
            to::Message::DeleteOutput(job) => ToNode::DeleteOutput(JobId(job)),
            to::Message::EndWorkers(owner) => ToNode::EndWorkers(OwnerId(owner)),
            to::Message::Recall(lease) => ToNode::Recall(LeaseId(lease)),
            to::Message::Evict(order) => eviction_from(order).map(|(lease, it)| ToNode::Evict(lease, it))?,
            to::Message::Actor(message) => {
                let actor = ActorId(message.actor);
                return Ok(message.decode()?.map(|message| ToNode::Actor(actor, message)));
            }
            to::Message::Values(message) => return Ok(to_value_store(message)?.map(ToNode::Values)),
            to::Message::Drain(_) => ToNode::Drain,
            to::Message::Dismissed(dismissed) => ToNode::Dismissed(dismissed.reason),
        }))
    }
}

impl From<JobDefinition> for api::JobDefinition {
    fn from(JobDefinition { job, recipient, root_owner, spec }: JobDefinition) -> Self {
        Self {
            job: job.0,
            owner: recipient.number(),
            root_owner: root_owner.map_or(0, |owner| owner.0),
            spec: Some(spec.as_ref().into()),
        }
    }
}

impl TryFrom<api::JobDefinition> for JobDefinition {
    type Error = Error;

    fn try_from(api::JobDefinition { job, owner, root_owner, spec }: api::JobDefinition) -> Result<Self> {
        Ok(Self {
            job: JobId(job),
            recipient: Recipient::from_number(owner),
            root_owner: OwnerId::new(root_owner),
            spec: Arc::new(required(spec, "the job's spec")?.try_into()?),
        })
    }
}

impl From<Grant> for api::Lease {
    fn from(Grant { lease, bundle_index, devices, lender, memory_bytes }: Grant) -> Self {
        Self {
            id: lease.0,
            bundle_index,
            devices: devices_to(&devices),
            lender: lender.map_or(0, |lender| lender.0),
            memory: memory_bytes,
        }
    }
}

impl TryFrom<api::Lease> for Grant {
    type Error = Error;

    fn try_from(api::Lease { id, bundle_index, devices, lender, memory }: api::Lease) -> Result<Self> {
        Ok(Self {
            lease: LeaseId(id),
            bundle_index,
            devices: devices_from(devices)?,
            lender: LeaseId::new(lender),
            memory_bytes: memory,
        })
    }
}

impl From<HeldPipeline> for from::holdings::Pipeline {
    fn from(HeldPipeline { grant, tasks }: HeldPipeline) -> Self {
        let runs = tasks.chunk_by(|a, b| a.0 == b.0);
        let tasks = runs.map(|run| tasks_to(run[0].0, run.iter().map(|(_, task)| task.clone()).collect()));
        Self { lease: Some(grant.into()), tasks: tasks.collect() }
    }
}

impl TryFrom<from::holdings::Pipeline> for HeldPipeline {
    type Error = Error;

    fn try_from(from::holdings::Pipeline { lease, tasks }: from::holdings::Pipeline) -> Result<Self> {
        let tasks =
            tasks.into_iter().map(tasks_from).map_ok(|(job, tasks)| tasks.into_iter().map(move |task| (job, task)));
        Ok(Self { grant: required(lease, "the lease")?.try_into()?, tasks: tasks.flatten_ok().try_collect()? })
    }
}

impl From<Rank> for to::Rank {
    fn from(Rank { local_rank, local_world_size, group_rank, master_address, master_port, devices }: Rank) -> Self {
        Self { local_rank, local_world_size, group_rank, master_address, master_port, devices: devices_to(&devices) }
    }
}

impl TryFrom<to::Rank> for Rank {
    type Error = Error;

    fn try_from(
        to::Rank { local_rank, local_world_size, group_rank, master_address, master_port, devices }: to::Rank,
    ) -> Result<Self> {
        Ok(Self {
            local_rank,
            local_world_size,
            group_rank,
            master_address,
            master_port,
            devices: devices_from(devices)?,
        })
    }
}
