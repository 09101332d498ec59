//! An owner, as a program uses it.

mod actor_handle;
pub(crate) mod connection;
mod credit;
pub(crate) mod direct;
mod followed_calls;
mod future;
pub(crate) mod graph;
mod handles;
mod job;
mod needs;
mod open_handle;
mod open_job;
mod reply;
pub(crate) mod state;
mod unfinished;

use std::{sync::Arc, time::Duration};

pub use actor_handle::{ActorHandle, CallSubmitter};
use bytes::Bytes;
pub use future::{Data, Future};
pub use job::{Job, Submitter};
pub use open_job::Event;
pub use reply::{CallEvent, Reply};

use self::connection::{Lifetime, Shared, Status, VALUE_MEMORY_BYTES};
use super::Client;
use crate::{
    model::{ActorId, ActorRequest, ActorSpec, Error, ErrorKind, Failure, GroupRequest, JobSpec, OwnerId, Result},
    wire::{api, values::random_id},
};

/// A connected client. Its jobs, groups and actors end when it does, and outlast restarts of the server.
#[derive(Clone)]
pub struct Owner {
    id: OwnerId,
    client: Client,
    shared: Arc<Shared>,
    lifetime: Arc<Lifetime>,
}

impl Owner {
    pub(super) async fn connect(client: Client) -> Result<Self> {
        let id = OwnerId(random_id());
        let shared = Shared::new(id, client.settings.caller.parent);
        shared
            .start_value_store(&client.settings)
            .map_err(|error| ErrorKind::Other.because(format!("cannot open a socket for values: {error}")))?;
        tokio::spawn(shared.clone().run(client.settings.clone()));
        let owner = Self { id, client, lifetime: Arc::new(Lifetime(shared.clone())), shared };
        match owner.status_when(|status| !matches!(status, Status::Starting)).await {
            Status::Ended(error) => Err(error),
            _ => Ok(owner),
        }
    }

    async fn status_when(&self, is_wanted: impl Fn(&Status) -> bool) -> Status {
        self.shared.status.subscribe().wait_for(is_wanted).await.expect("the owner holds the sender").clone()
    }

    pub fn id(&self) -> OwnerId {
        self.id
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// As [`Client::create_or_get`], but a group that this creates ends with the owner.
    pub async fn create_or_get(&self, request: GroupRequest, wait: Duration) -> Result<api::CreateOrGetResponse> {
        self.client.create_or_get(GroupRequest { owner: Some(self.id), ..request }, wait).await
    }

    /// Opens a job. If the server refuses it, each of its tasks fails with the reason. For a gang, this also submits a
    /// task for each rank.
    pub fn open(&self, spec: JobSpec) -> Result<Job> {
        Job::open(self.lifetime.clone(), &self.client.settings.place(spec))
    }

    /// As [`Client::create_or_get_actor`], but an actor that this creates ends with the owner.
    pub async fn create_or_get_actor(
        &self,
        spec: ActorSpec,
        wait: Duration,
    ) -> Result<api::ActorServiceCreateOrGetResponse> {
        self.client.create_or_get_actor(ActorRequest { owner: Some(self.id), ..spec.into() }, wait).await
    }

    /// Opens a handle to one object or a gang. A pool takes a job instead, from [`JobSpec::method`].
    pub fn handle(&self, actor: ActorId) -> ActorHandle {
        ActorHandle::open(self.lifetime.clone(), actor)
    }

    /// Returns a finished future, for data that many tasks share. Large data is copied once, and then travels once to
    /// each node that needs it.
    pub fn put(&self, data: &[u8]) -> Result<Future, Failure> {
        let future = self.promise(false);
        future.resolve(Ok(self.store(&[data])?));
        Ok(future)
    }

    /// Returns a future that [`Future::resolve`] settles. With `is_argument`, its result counts toward the backlog.
    #[doc(hidden)]
    pub fn promise(&self, is_argument: bool) -> Future {
        Future::new(self.shared.update(|locked| locked.state.promise(is_argument)), &self.lifetime)
    }

    /// Returns the parts as one piece of data, or if that is large a reference, whose bytes keep the value.
    #[doc(hidden)]
    pub fn store(&self, parts: &[&[u8]]) -> Result<Bytes, Failure> {
        self.shared.store(parts)
    }

    /// Returns the data that the bytes of a reply or an item are or refer to.
    #[doc(hidden)]
    pub async fn open_value(&self, bytes: &Bytes) -> Result<Data, Failure> {
        self.shared.open(bytes).await
    }

    /// Waits until one more value could be fetched at once.
    #[doc(hidden)]
    pub async fn wait_for_fetches(&self) {
        _ = self.shared.fetches.acquire().await;
    }

    /// Waits until the server has been out of reach for this long, and returns the latest error.
    pub async fn outage(&self, longer_than: Duration) -> Error {
        loop {
            self.status_when(|status| matches!(status, Status::Away(_))).await;
            if tokio::time::timeout(longer_than, self.connected()).await.is_err()
                && let Status::Away(error) = &*self.shared.status.borrow()
            {
                return error.clone();
            }
        }
    }

    /// Whether this many bytes of tasks and contexts are queued in this process, because the server's credit is spent.
    /// A caller that can make tasks faster than they run should wait while that is so.
    pub fn has_backlog_of(&self, bytes: usize) -> bool {
        self.shared.update(|locked| locked.state.has_backlog_of(bytes))
    }

    /// Whether the large arguments of unfinished tasks fill the owner's memory for values, so that more would spill.
    #[doc(hidden)]
    pub fn has_backlog_of_arguments(&self) -> bool {
        self.shared.update(|locked| locked.state.argument_bytes()) as u64 >= *VALUE_MEMORY_BYTES
    }

    /// Waits until the owner has ended, and returns why.
    pub async fn ended(&self) -> Error {
        match self.status_when(|status| matches!(status, Status::Ended(_))).await {
            Status::Ended(error) => error,
            _ => unreachable!("that is the status that was waited for"),
        }
    }

    /// Waits until the owner has a stream to the server.
    pub async fn connected(&self) {
        self.status_when(|status| matches!(status, Status::Connected)).await;
    }

    /// Ends the owner's jobs and groups, and waits for the server to confirm. Dropping every handle does the same
    /// without the wait.
    pub async fn close(&self) {
        self.shared.leave();
        self.ended().await;
    }
}
