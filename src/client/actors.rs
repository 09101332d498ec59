//! Unary calls about actors.

use std::time::Duration;

use tonic::Response;

use super::{Client, Outage, REPLY_BYTES, Service, countdown, new_request_id};
use crate::{
    model::{ActorId, ActorRef, ActorRequest, ActorSpec, Error, ErrorKind, Result},
    wire::{
        api::{self, actor_service_client::ActorServiceClient},
        values::id_text,
    },
};

fn stub(service: Service) -> ActorServiceClient<Service> {
    ActorServiceClient::new(service).max_decoding_message_size(REPLY_BYTES)
}

impl api::Actor {
    /// The id, for [`Owner::handle`](crate::Owner::handle) or an [`ActorRef`].
    pub fn actor_id(&self) -> Result<ActorId> {
        self.id.parse()
    }
}

impl Client {
    /// Finds the actor of that name, or creates a detached one. Then waits up to `wait` for it to be ready or to end.
    pub async fn create_or_get_actor(
        &self,
        request: impl Into<ActorRequest>,
        wait: Duration,
    ) -> Result<api::ActorServiceCreateOrGetResponse> {
        let ActorRequest { spec, owner, request_id } = request.into();
        let spec = api::ActorSpec::from(&ActorSpec { job: self.settings.place(spec.job), ..spec });
        // The server's checks run here too, so that arguments past the limit are refused before they are sent.
        ActorSpec::try_from(spec.clone())?;
        let request = api::ActorServiceCreateOrGetRequest {
            spec: Some(spec),
            wait: None,
            request_id: request_id.unwrap_or_else(new_request_id),
            owner_id: id_text(owner),
        };
        let left = countdown(wait);
        self.call(|service| {
            let request = api::ActorServiceCreateOrGetRequest { wait: left(), ..request.clone() };
            async { stub(service).create_or_get(request).await }
        })
        .await
    }

    /// The actor, after waiting up to `wait` for it to be ready or to end.
    pub async fn actor(&self, actor: &ActorRef, wait: Duration) -> Result<api::Actor> {
        self.get_actor(actor, wait, false).await
    }

    /// The actor, after waiting up to `wait` for it to end.
    pub async fn actor_when_ended(&self, actor: &ActorRef, wait: Duration) -> Result<api::Actor> {
        self.get_actor(actor, wait, true).await
    }

    async fn get_actor(&self, actor: &ActorRef, wait: Duration, until_ended: bool) -> Result<api::Actor> {
        let left = countdown(wait);
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(actor);
            let request = api::ActorServiceGetRequest { id, name, namespace, wait: left(), until_ended };
            async { stub(service).get(request).await }
        });
        Ok(response.await?.actor.unwrap_or_default())
    }

    /// The actors of one namespace, or of all, that have not ended.
    pub async fn actors(&self, namespace: Option<&str>) -> Result<Vec<api::Actor>> {
        Self::all_pages(|page_token| async move {
            let request =
                &api::ActorServiceListRequest { page_size: 0, page_token, namespace: namespace.map(Into::into) };
            let page = self.call(|service| async move { stub(service).list(request.clone()).await }).await?;
            Ok((page.actors, page.next_page_token))
        })
        .await
    }

    /// Makes one call without an owner. It is not repeated if the server goes away, since it may have run.
    pub async fn call_actor(&self, request: api::ActorServiceCallRequest) -> Result<api::ActorServiceCallResponse> {
        let link = self.link(None, &mut Outage::default()).await?;
        let reply = stub(link.service()).max_decoding_message_size(usize::MAX).call(request).await;
        reply.map(Response::into_inner).map_err(|status| match Error::from(status) {
            error if error.kind == ErrorKind::Unavailable => error.within("the call may have run"),
            error => error,
        })
    }

    /// Lets the actor finish the calls that it has accepted, and close its object. Waits up to `wait` for its end.
    pub async fn close_actor(&self, actor: &ActorRef, wait: Duration) -> Result<api::Actor> {
        self.remove_actor(actor, false, wait).await
    }

    /// Ends the actor now, and waits up to `wait` for its processes to be gone.
    pub async fn kill_actor(&self, actor: &ActorRef, wait: Duration) -> Result<api::Actor> {
        self.remove_actor(actor, true, wait).await
    }

    async fn remove_actor(&self, actor: &ActorRef, kill: bool, wait: Duration) -> Result<api::Actor> {
        let left = countdown(wait);
        // The actor is removed by its id, since a repeat after a lost reply could find the name on a new actor.
        let actor = &match actor {
            ActorRef::Id(_) => actor.clone(),
            ActorRef::Name { .. } => match self.actor(actor, Duration::ZERO).await {
                Err(error) if error.kind == ErrorKind::NotFound => actor.clone(),
                live => live?.actor_id()?.into(),
            },
        };
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(actor);
            let request = api::ActorServiceRemoveRequest { id, name, namespace, kill, wait: left() };
            async { stub(service).remove(request).await }
        });
        Ok(response.await?.actor.unwrap_or_default())
    }
}
