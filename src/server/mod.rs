//! The server: tonic's services, and the loop that drives the scheduler.

mod cluster_service;
mod driver;
mod gate;
mod group_service;
mod health;
mod job_service;
mod leadership;
mod metrics;
mod page;
mod peers;
mod role;
mod streams;
#[cfg(test)]
mod tests;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use axum::routing::get;
use http::StatusCode;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{
    service::Routes,
    transport::{Identity, ServerTlsConfig},
};
use tonic_health::{pb::health_server::HealthServer, server::HealthService};

use self::{
    cluster_service::Cluster,
    gate::Gate,
    group_service::Groups,
    health::Health,
    job_service::Jobs,
    role::{Role, Shared},
    streams::Agents,
};
use crate::{
    model::{Address, VERSION, limits},
    wire::{
        self, Token,
        api::{
            agent_service_server::AgentServiceServer, cluster_service_server::ClusterServiceServer,
            job_service_server::JobServiceServer, placement_group_service_server::PlacementGroupServiceServer,
        },
        dial::Security,
        listener,
    },
};
pub use crate::{scheduler::Config, store::EtcdOptions};

/// How long clients get to hang up by themselves at shutdown.
const GOODBYE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub enum Storage {
    /// A data directory.
    Embedded(PathBuf),
    Etcd(EtcdOptions),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub listen: Address,
    /// A plaintext port with only health and metrics, for the kubelet and Prometheus.
    pub probe_listen: Option<Address>,
    /// Where standbys reach this server when it leads. By default, where it listens.
    pub advertise: Option<Address>,
    pub storage: Storage,
    pub token: Token,
    /// The files of its certificate chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// With TLS, admits only clients that have a certificate from this authority. They still need the token.
    pub tls_client_ca: Option<PathBuf>,
    /// For its own port, and for its connection to a leader.
    pub security: Security,
    pub scheduler: Config,
}

impl Options {
    /// With the defaults of `billet serve` for the rest.
    pub fn new(listen: Address, storage: Storage, token: Token) -> Self {
        let (probe_listen, advertise, tls, tls_client_ca, security, scheduler) = Default::default();
        Self { listen, probe_listen, advertise, storage, token, tls, tls_client_ca, security, scheduler }
    }
}

/// A server that has its ports.
pub struct Server {
    listener: TcpListener,
    probe_listener: Option<TcpListener>,
    local_listener: Option<TcpListener>,
    transport: tonic::transport::Server,
    shared: Arc<Shared>,
}

impl Server {
    pub async fn bind(options: Options) -> anyhow::Result<Self> {
        let uses_tls = options.tls.is_some();
        options.security.check(
            &Address { tls: Some(uses_tls), ..options.listen.clone() },
            "--credentials, or --tls-cert and --tls-key",
        )?;
        let mut transport = listener::transport();
        if let Some((certificate, key)) = &options.tls {
            let identity =
                Identity::from_pem(wire::read_file("certificate", certificate)?, wire::read_file("key", key)?);
            let mut config = ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(10));
            if let Some(authority) = &options.tls_client_ca {
                config = config.client_ca_root(wire::dial::read_authority(authority)?);
            }
            transport = transport
                .tls_config(config)
                .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
        }
        let listener = listener::bind(&options.listen).await?;
        let probe_listener = match &options.probe_listen {
            Some(address) => Some(listener::bind(address).await?),
            None => None,
        };
        let bound = listener.local_addr()?;
        let is_reachable = !bound.ip().is_unspecified() || matches!(options.storage, Storage::Embedded(_));
        let advertise = options
            .advertise
            .clone()
            .or(is_reachable.then(|| Address { port: bound.port(), ..options.listen.clone() }));
        let advertise =
            advertise.context("the other servers cannot reach this one at a wildcard address; pass --advertise")?;
        let shared = Shared {
            advertise: Address { tls: uses_tls.then_some(true), ..advertise },
            options,
            role: watch::Sender::new(Role::Starting),
            health: Health::default(),
            metrics: Default::default(),
            started: SystemTime::now(),
        };
        Ok(Self { listener, probe_listener, local_listener: None, transport, shared: Arc::new(shared) })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Opens a plaintext port on loopback too, for an agent in this process that could not verify the certificate.
    pub async fn listen_locally(&mut self) -> anyhow::Result<SocketAddr> {
        Ok(self.local_listener.insert(listener::bind(&"127.0.0.1:0".parse()?).await?).local_addr()?)
    }

    /// Serves until `shutdown` is cancelled, or the embedded store fails.
    pub async fn run(self, shutdown: CancellationToken) -> anyhow::Result<()> {
        let Self { listener, probe_listener, local_listener, transport, shared } = self;
        tracing::info!(address = %listener.local_addr()?, tls = shared.options.tls.is_some(), version = VERSION, "listening");
        let reporter = shared.health.reporter().await;
        let health = || HealthServer::new(HealthService::from_health_reporter(reporter.clone()));
        let watchdog = tokio::spawn(health::watch(shared.clone(), reporter.clone()));

        let closing = CancellationToken::new();
        let gate = Gate::new(routes(&shared)?.add_service(health()), shared.clone());
        let _local = local_listener.map(|listener| {
            AbortOnDropHandle::new(tokio::spawn(
                listener::transport().serve_with_incoming(gate.clone(), listener::incoming(listener)),
            ))
        });
        let serving = transport.serve_with_incoming_shutdown(
            gate,
            listener::incoming(listener),
            closing.clone().cancelled_owned(),
        );
        let serving = AbortOnDropHandle::new(tokio::spawn(serving));
        let _probes = probe_listener.map(|listener| {
            tracing::info!(address = listener.local_addr().ok().map(display), "listening for probes");
            AbortOnDropHandle::new(tokio::spawn(
                listener::transport()
                    .serve_with_incoming(probe_routes(Routes::new(health()), &shared), listener::incoming(listener)),
            ))
        });

        let outcome = leadership::run(&shared, &shutdown).await;
        shared.role.send_replace(Role::Stopping);
        watchdog.await?;
        closing.cancel();
        _ = tokio::time::timeout(GOODBYE, serving).await;
        outcome
    }
}

fn probe_routes(health: Routes, shared: &Arc<Shared>) -> Routes {
    let shared = shared.clone();
    let router = health.into_axum_router().route("/metrics", get(async move || metrics::scrape(&shared).await));
    // tonic would answer any other path with HTTP's 200, and gRPC's UNIMPLEMENTED.
    router.fallback(async || StatusCode::NOT_FOUND).into()
}

fn routes(shared: &Arc<Shared>) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(ClusterServiceServer::new(Cluster(shared.clone())))
        .add_service(PlacementGroupServiceServer::new(Groups(shared.clone())))
        .add_service(JobServiceServer::new(Jobs(shared.clone())).max_decoding_message_size(limits::SUBMISSION_BYTES))
        .add_service(AgentServiceServer::new(Agents(shared.clone())))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}
