//! `ActorService`.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use super::{context::Shared, local_owner::LocalOwner, streams::Replies};
use crate::{
    client::{ActorHandle, Event, Job},
    model::{
        ActorId, ActorRef, ActorState, Channel, Error, Failure, JobSpec, MethodCall, Payloads, Result, limits,
        records::{ActorRecord, StopMode},
        views::ActorView,
    },
    scheduler::Config,
    wire::{
        api::{self, actor_service_server::ActorService},
        reference_from,
        values::{duration_from, id_text, page_start},
    },
};

pub struct Actors {
    shared: Arc<Shared>,
    caller: LocalOwner,
}

/// The states that end a wait.
const READY_OR_ENDED: &[ActorState] = &[ActorState::Ready, ActorState::Ended];
const ENDED: &[ActorState] = &[ActorState::Ended];

/// The actor as it is, and a future that ends when it may next have changed, unless it has ended.
async fn observe(shared: &Shared, id: ActorId) -> Result<(ActorView, Option<impl Future<Output = ()> + use<>>)> {
    shared
        .call(move |driver| {
            let actor = driver.scheduler.actor(&id.into())?;
            let change = (actor.state != ActorState::Ended).then(|| driver.actor_watchers.next_change(id));
            Ok((actor, change))
        })
        .await
}

/// The start of what a call has printed.
#[derive(Default)]
struct Printed([Vec<u8>; 2]);

impl Printed {
    fn add(&mut self, channel: Channel, data: &[u8]) {
        let kept = &mut self.0[usize::from(channel == Channel::Stderr)];
        kept.extend_from_slice(&data[..data.len().min(limits::FRAME_BYTES - kept.len())]);
    }
}

impl Actors {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, caller: LocalOwner::default() }
    }

    /// The actor, once it is in one of the states or the time is up.
    async fn after_waiting(
        &self,
        actor: ActorView,
        wait: Option<Duration>,
        states: &[ActorState],
    ) -> Result<Option<api::Actor>> {
        let Some(deadline) = wait.filter(|_| !states.contains(&actor.state)).map(|wait| Instant::now() + wait) else {
            return Ok(Some(actor.into()));
        };
        loop {
            match observe(&self.shared, actor.record.id).await? {
                (actor, Some(change)) if !states.contains(&actor.state) && Instant::now() < deadline => {
                    _ = timeout_at(deadline, change).await
                }
                (actor, _) => return Ok(Some(actor.into())),
            }
        }
    }

    async fn find(&self, reference: ActorRef) -> Result<ActorView> {
        self.shared.call(move |driver| driver.scheduler.actor(&reference)).await
    }

    async fn call_method(&self, actor: &ActorRecord, call: MethodCall) -> Result<api::ActorServiceCallResponse> {
        let heartbeat = Config::heartbeat(self.shared.options.scheduler.owner_timeout);
        let owner = self.caller.get(self.shared.handle()?, heartbeat);
        let mut printed = Printed::default();
        let (values, failure) = match call.payloads {
            Payloads::All(payload) if actor.spec.is_pool() => {
                let JobSpec { retries, retry_failed, .. } = actor.spec.job;
                let mut job =
                    Job::open(owner, &JobSpec { retries, retry_failed, ..JobSpec::method(actor.id, call.method) })?;
                job.submit(payload)?;
                loop {
                    match job.next().await? {
                        Event::Finished(result) => break (vec![result.value.clone()], result.failure().cloned()),
                        Event::Output(chunk) => printed.add(chunk.channel, &chunk.data),
                        Event::Waiting(_) | Event::NodeAvoided(_) => {}
                    }
                }
            }
            _ if actor.spec.is_pool() => return Err(Error::invalid("a pool has no ranks")),
            _ => {
                let mut handle = ActorHandle::open(owner, actor.id);
                let reply = handle.call_with_output(call, |channel, data| printed.add(channel, data)).await?;
                (reply.values, reply.failure)
            }
        };
        let [stdout, stderr] = printed.0.map(Into::into);
        Ok(api::ActorServiceCallResponse { values, failure: failure.map(Into::into), stdout, stderr })
    }
}

#[tonic::async_trait]
impl ActorService for Actors {
    type WatchStream = Replies<api::ActorServiceWatchResponse>;

    async fn create_or_get(
        &self,
        request: Request<api::ActorServiceCreateOrGetRequest>,
    ) -> Result<Response<api::ActorServiceCreateOrGetResponse>, Status> {
        let wait = duration_from(request.get_ref().wait, "wait")?;
        let request = request.into_inner().try_into()?;
        let (outcome, actor) = self.shared.call(|driver| driver.scheduler.create_or_get_actor(request)).await?;
        let actor = self.after_waiting(actor, wait, READY_OR_ENDED).await?;
        Ok(Response::new(api::ActorServiceCreateOrGetResponse { outcome: api::Outcome::from(outcome).into(), actor }))
    }

    async fn get(
        &self,
        request: Request<api::ActorServiceGetRequest>,
    ) -> Result<Response<api::ActorServiceGetResponse>, Status> {
        let api::ActorServiceGetRequest { id, name, namespace, wait, until_ended } = request.into_inner();
        let actor = self.find(reference_from(&id, name, namespace)?).await?;
        let states = if until_ended { ENDED } else { READY_OR_ENDED };
        let actor = self.after_waiting(actor, duration_from(wait, "wait")?, states).await?;
        Ok(Response::new(api::ActorServiceGetResponse { actor }))
    }

    async fn list(
        &self,
        request: Request<api::ActorServiceListRequest>,
    ) -> Result<Response<api::ActorServiceListResponse>, Status> {
        let api::ActorServiceListRequest { page_size, page_token, namespace } = request.into_inner();
        let first = page_start(&page_token)?;
        let page = self
            .shared
            .call(move |driver| Ok(driver.scheduler.actors(namespace.as_deref(), first, page_size as usize)))
            .await?;
        let actors = page.items.into_iter().map_into().collect();
        Ok(Response::new(api::ActorServiceListResponse { actors, next_page_token: id_text(page.next) }))
    }

    async fn watch(
        &self,
        request: Request<api::ActorServiceWatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let api::ActorServiceWatchRequest { id, name, namespace } = request.into_inner();
        let id = self.find(reference_from(&id, name, namespace)?).await?.record.id;
        let shared = self.shared.clone();
        let changes = async_stream::try_stream! {
            let mut last = None;
            loop {
                let (actor, change) = observe(&shared, id).await?;
                let actor = Some(api::Actor::from(actor));
                if actor != last {
                    last.clone_from(&actor);
                    yield api::ActorServiceWatchResponse { actor };
                }
                let Some(change) = change else { break };
                change.await;
            }
        };
        Ok(Response::new(changes.boxed()))
    }

    async fn remove(
        &self,
        request: Request<api::ActorServiceRemoveRequest>,
    ) -> Result<Response<api::ActorServiceRemoveResponse>, Status> {
        let api::ActorServiceRemoveRequest { id, name, namespace, kill, wait } = request.into_inner();
        let reference = reference_from(&id, name, namespace)?;
        let wait = duration_from(wait, "wait")?;
        let mode = if kill { StopMode::Kill } else { StopMode::Close };
        let actor = self.shared.call(move |driver| driver.scheduler.remove_actor(&reference, mode)).await?;
        Ok(Response::new(api::ActorServiceRemoveResponse { actor: self.after_waiting(actor, wait, ENDED).await? }))
    }

    async fn call(
        &self,
        request: Request<api::ActorServiceCallRequest>,
    ) -> Result<Response<api::ActorServiceCallResponse>, Status> {
        let api::ActorServiceCallRequest { id, name, namespace, method, payload, rank } = request.into_inner();
        let actor = self.find(reference_from(&id, name, namespace)?).await?.record;
        let payloads = if let Some(rank) = rank { Payloads::Rank(rank, payload) } else { Payloads::All(payload) };
        let reply = self.call_method(&actor, MethodCall { method, payloads, is_stream: false });
        let Some(timeout) = actor.spec.job.timeout else { return Ok(Response::new(reply.await?)) };
        let timed_out = || api::ActorServiceCallResponse {
            failure: Some(Failure::timed_out(timeout).into()),
            ..Default::default()
        };
        Ok(Response::new(tokio::time::timeout(timeout, reply).await.unwrap_or_else(|_| Ok(timed_out()))?))
    }
}
