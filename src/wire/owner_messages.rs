//! The messages of an owner's stream on the wire.

use std::sync::Arc;

use super::{
    Decode,
    actor_messages::{requests_from, requests_to, route_to},
    api::{self, from_owner as from, to_owner as to},
    check_revision,
    tasks::{tasks_from, tasks_to},
    value_messages::{from_value_store, to_value_store},
    values::*,
};
use crate::model::{
    ActorId, JobId, JobSpec, OutcomeCounts, OwnerId, PROTOCOL_REVISION, Result,
    actor_messages::FromHandle,
    messages::{FromOwner, OwnerHello, ToOwner},
};

impl From<FromOwner> for api::FromOwner {
    fn from(message: FromOwner) -> Self {
        let message = match message {
            FromOwner::Hello(OwnerHello { owner, epoch, parent }) => from::Message::Hello(from::Hello {
                owner: owner.0,
                protocol_revision: PROTOCOL_REVISION,
                membership: epoch.map(Into::into),
                parent: parent.map(Into::into),
            }),
            FromOwner::Open { job, spec, ended } => from::Message::Open(from::Open {
                job: job.0,
                spec: spec.ok().map(|spec| spec.as_ref().into()),
                failures: ended.unsuccessful(),
                cancellations: ended.interrupted,
                successes: ended.succeeded,
            }),
            FromOwner::Submit { job, tasks } => from::Message::Submit(tasks_to(job, tasks)),
            FromOwner::Cancel { job, tasks } => {
                from::Message::Cancel(from::Cancel { job: job.0, indexes: selection_to(tasks) })
            }
            FromOwner::CancelUnstarted { job, indexes } => {
                from::Message::CancelUnstarted(from::CancelUnstarted { job: job.0, indexes })
            }
            FromOwner::Close(job) => from::Message::Close(job.0),
            FromOwner::Handle(JobId(handle), message) => match message {
                FromHandle::Open { actor, sent_to } => from::Message::OpenHandle(from::OpenHandle {
                    handle,
                    actor: actor.0,
                    sent_to: sent_to.unwrap_or(0),
                }),
                FromHandle::Requests { route, requests } => {
                    from::Message::Requests(from::Requests { handle, route, requests: requests_to(requests) })
                }
                FromHandle::Close => from::Message::CloseHandle(handle),
            },
            FromOwner::Values(message) => from::Message::Values(message.into()),
            FromOwner::Resumed => from::Message::Resumed(from::Resumed {}),
            FromOwner::Acknowledge(count) => from::Message::Acknowledge(count),
            FromOwner::Goodbye => from::Message::Goodbye(from::Goodbye {}),
        };
        Self { message: Some(message) }
    }
}

impl Decode<FromOwner> for api::FromOwner {
    fn decode(self) -> Result<Option<FromOwner>> {
        let Some(message) = self.message else { return Ok(None) };
        Ok(Some(match message {
            from::Message::Hello(from::Hello { owner, protocol_revision, membership, parent }) => {
                check_revision("the client", protocol_revision)?;
                let owner = required(OwnerId::new(owner), "the owner's id")?;
                FromOwner::Hello(OwnerHello { owner, epoch: epoch_from(membership), parent: parent.map(Into::into) })
            }
            from::Message::Open(from::Open { job, spec, failures, cancellations, successes }) => {
                // The counts are capped far above any real one, so that adding to them cannot overflow.
                let [succeeded, failed, interrupted] =
                    [successes, failures.saturating_sub(cancellations), cancellations].map(|count| count.min(1 << 60));
                let ended = OutcomeCounts { succeeded, failed, interrupted };
                let spec = required(spec, "the job's spec").and_then(JobSpec::try_from).map(Arc::new);
                FromOwner::Open { job: required(JobId::new(job), "the job's id")?, spec, ended }
            }
            from::Message::Submit(batch) => tasks_from(batch).map(|(job, tasks)| FromOwner::Submit { job, tasks })?,
            from::Message::Cancel(from::Cancel { job, indexes }) => {
                FromOwner::Cancel { job: JobId(job), tasks: selection_from(indexes) }
            }
            from::Message::CancelUnstarted(from::CancelUnstarted { job, indexes }) => {
                FromOwner::CancelUnstarted { job: JobId(job), indexes }
            }
            from::Message::Close(job) => FromOwner::Close(JobId(job)),
            from::Message::OpenHandle(from::OpenHandle { handle, actor, sent_to }) => {
                let sent_to = Some(sent_to).filter(|incarnation| *incarnation > 0);
                FromOwner::Handle(JobId(handle), FromHandle::Open { actor: ActorId(actor), sent_to })
            }
            from::Message::Requests(from::Requests { handle, route, requests }) => {
                FromOwner::Handle(JobId(handle), FromHandle::Requests { route, requests: requests_from(requests)? })
            }
            from::Message::CloseHandle(handle) => FromOwner::Handle(JobId(handle), FromHandle::Close),
            from::Message::Values(message) => return Ok(from_value_store(message)?.map(FromOwner::Values)),
            from::Message::Resumed(_) => FromOwner::Resumed,
            from::Message::Acknowledge(count) => FromOwner::Acknowledge(count),
            from::Message::Goodbye(_) => FromOwner::Goodbye,
        }))
    }
}

impl From<ToOwner> for api::ToOwner {
    fn from(message: ToOwner) -> Self {
        let message = match message {
            ToOwner::Welcome(welcome) => to::Message::Welcome(welcome.into()),
            ToOwner::Report(report) => to::Message::Report(report.into()),
            ToOwner::Credit(bytes) => to::Message::Credit(bytes as u64),
            ToOwner::Waiting(job, reason) => {
                to::Message::Waiting(to::Waiting { job: job.0, reason: Some(reason.into()) })
            }
            ToOwner::NodeAvoided(job, node_name) => to::Message::NodeAvoided(to::NodeAvoided { job: job.0, node_name }),
            ToOwner::Route(handle, route) => to::Message::Route(route_to(handle, route)),
            ToOwner::Values(message) => to::Message::Values(message.into()),
            ToOwner::Dismissed(reason) => to::Message::Dismissed(api::Dismissed { reason }),
        };
        Self { message: Some(message) }
    }
}

impl Decode<ToOwner> for api::ToOwner {
    fn decode(self) -> Result<Option<ToOwner>> {
        let Some(message) = self.message else { return Ok(None) };
        Ok(Some(match message {
            to::Message::Welcome(welcome) => ToOwner::Welcome(welcome.try_into()?),
            to::Message::Report(report) => ToOwner::Report(report.try_into()?),
            to::Message::Credit(bytes) => ToOwner::Credit(bytes as usize),
            to::Message::Waiting(to::Waiting { job, reason }) => {
                ToOwner::Waiting(JobId(job), required(reason, "the reason")?.into())
            }
            to::Message::NodeAvoided(to::NodeAvoided { job, node_name }) => ToOwner::NodeAvoided(JobId(job), node_name),
            to::Message::Route(route) => ToOwner::Route(JobId(route.handle), route.try_into()?),
            to::Message::Values(message) => return Ok(to_value_store(message)?.map(ToOwner::Values)),
            to::Message::Dismissed(dismissed) => ToOwner::Dismissed(dismissed.reason),
        }))
    }
}
