//! The Rust client: unary calls that outlast a restart of the server, and owners.

mod actors;
mod archive;
mod assembler;
mod detached;
mod groups;
mod health;
mod inspect;
mod lines;
pub(crate) mod owner;
mod quotas;
mod uploads;

use std::{sync::Arc, time::Duration};

pub(crate) use assembler::OutputAssembler;
pub use health::check_alive;
pub use lines::Lines;
pub use owner::{ActorHandle, CallEvent, CallSubmitter, Data, Event, Future, Job, Owner, Reply, Submitter};
use tokio::{sync::Mutex, time::Instant};
use tonic::{Code, Response, Status, service::interceptor::InterceptedService, transport::Channel};

pub use crate::transport::{Caller, Overrides, Settings, TokenSource, credential_files, variables};
use crate::{
    model::{Error, ErrorKind, Id, Reference, Result, limits},
    transport::{Link, Token, session::Backoff},
    wire::{
        api::{self, cluster_service_client::ClusterServiceClient},
        values::{duration_to, random},
    },
};

/// How long a call keeps trying to get back to a server that it has reached before.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on a reply's size. A single group or job can be larger than gRPC's default of 4 MiB.
const REPLY_BYTES: usize = 64 << 20;

type Service = InterceptedService<Channel, Token>;

/// A client of one cluster. It connects with its first call, and clones share the connection.
#[derive(Clone)]
pub struct Client {
    settings: Arc<Settings>,
    link: Arc<Mutex<Option<Arc<Link>>>>,
}

/// Counts the time that a call has spent without a server.
#[derive(Default)]
struct Outage {
    since: Option<Instant>,
    last_error: Option<Instant>,
    backoff: Backoff,
}

impl Outage {
    /// Waits before the next try, or gives the error back if it is final.
    async fn wait_or_fail(&mut self, error: Error) -> Result<()> {
        // If the last error was long ago, the call has had a server since, and this is a new outage.
        if self.last_error.replace(Instant::now()).is_some_and(|last| last.elapsed() > OUTAGE_TIMEOUT / 2) {
            self.since = None;
            self.backoff = Backoff::default();
        }
        if error.kind != ErrorKind::Unavailable
            || self.since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_TIMEOUT
        {
            return Err(error);
        }
        self.backoff.wait().await;
        Ok(())
    }
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        Self { settings: Arc::new(settings), link: Arc::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Makes this client an owner, on a connection of its own.
    pub async fn owner(&self) -> Result<Owner> {
        Owner::connect(self.clone()).await
    }

    /// Repeats the call while the server is away, so it must be safe to repeat.
    async fn call<T, F>(&self, mut call: impl FnMut(Service) -> F) -> Result<T>
    where
        F: std::future::Future<Output = Result<Response<T>, Status>>,
    {
        let mut outage = Outage::default();
        let mut failed = None;
        let mut was_refused = false;
        loop {
            let link = self.link(failed.take(), &mut outage).await?;
            match call(link.service()).await {
                Ok(response) => return Ok(response.into_inner()),
                // The token has been withdrawn since the connection was made. A new connection reads it again.
                Err(status) if status.code() == Code::Unauthenticated && !was_refused => was_refused = true,
                Err(status) => outage.wait_or_fail(status.into()).await?,
            }
            failed = Some(link);
        }
    }

    /// The shared connection, or a new one if there is none or it is the one that `failed`.
    async fn link(&self, failed: Option<Arc<Link>>, outage: &mut Outage) -> Result<Arc<Link>> {
        loop {
            let mut shared = self.link.lock().await;
            if let Some(link) =
                shared.as_ref().filter(|link| failed.as_ref().is_none_or(|failed| !Arc::ptr_eq(link, failed)))
            {
                return Ok(link.clone());
            }
            match self.settings.connect().await {
                Ok(link) => return Ok(shared.insert(Arc::new(link)).clone()),
                // If no server was ever reached, the address is probably wrong, so there is no point in waiting.
                Err(error) if shared.is_none() => return Err(error),
                Err(error) => {
                    drop(shared);
                    outage.wait_or_fail(error).await?;
                }
            }
        }
    }

    /// The id, the name and the namespace for a request.
    fn reference_to(&self, reference: &Reference<impl Id>) -> (String, String, String) {
        match reference {
            Reference::Id(id) => (id.to_string(), String::new(), String::new()),
            Reference::Name { namespace, name } => {
                (String::new(), name.clone(), self.settings.namespace_or_own(namespace))
            }
        }
    }

    /// Follows a paged list to its end. `page` returns the items and the next token.
    async fn all_pages<T, F>(mut page: impl FnMut(String) -> F) -> Result<Vec<T>>
    where
        F: std::future::Future<Output = Result<(Vec<T>, String)>>,
    {
        let (mut all, mut token) = page(String::new()).await?;
        while !token.is_empty() {
            let (items, next) = page(token).await?;
            all.extend(items);
            token = next;
        }
        Ok(all)
    }

    pub async fn metadata(&self) -> Result<api::GetClusterMetadataResponse> {
        self.call(async |service| {
            ClusterServiceClient::new(service).get_cluster_metadata(api::GetClusterMetadataRequest::default()).await
        })
        .await
    }

    pub async fn status(&self) -> Result<api::GetClusterStatusResponse> {
        self.call(async |service| {
            ClusterServiceClient::new(service).get_cluster_status(api::GetClusterStatusRequest {}).await
        })
        .await
    }

    pub async fn nodes(&self) -> Result<Vec<api::Node>> {
        Self::all_pages(async |page_token| {
            let request = api::ListNodesRequest { page_size: 0, page_token };
            let page =
                self.call(async |service| ClusterServiceClient::new(service).list_nodes(request.clone()).await).await?;
            Ok((page.nodes, page.next_page_token))
        })
        .await
    }

    /// Returns the store's records, as they were at one moment.
    pub(crate) async fn backup(&self) -> Result<Vec<bytes::Bytes>> {
        self.call(async |service| {
            let mut stream = ClusterServiceClient::new(service).backup(api::BackupRequest {}).await?.into_inner();
            let mut records = Vec::new();
            while let Some(batch) = stream.message().await? {
                records.extend(batch.records);
            }
            Ok(Response::new(records))
        })
        .await
    }

    /// Takes a node out of service, by its name or id.
    pub async fn drain_node(&self, node: &str) -> Result<api::DrainNodeResponse> {
        self.call(async |service| {
            ClusterServiceClient::new(service).drain_node(api::DrainNodeRequest { node: node.into() }).await
        })
        .await
    }
}

/// Returns a function that gives the time that is left, for each new try of a call.
fn countdown(wait: Duration) -> impl Fn() -> Option<prost_types::Duration> {
    let deadline = Instant::now() + wait.min(limits::LONGEST_DURATION);
    move || duration_to(Some(deadline.saturating_duration_since(Instant::now())))
}

/// A request id makes a call safe to repeat.
fn new_request_id() -> String {
    hex::encode(random::<16>())
}
