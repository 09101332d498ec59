//! The server: tonic's services, and the loop that drives the scheduler.

mod accept_runtime;
mod actor_service;
mod agent_service;
mod cluster_service;
mod committer;
mod context;
mod driver;
mod gate;
mod group_service;
mod health;
mod inspect;
mod job_service;
mod leadership;
mod local_owner;
mod loop_monitor;
mod metrics;
mod page;
mod peers;
mod questions;
mod role;
mod rotation;
mod streams;
#[cfg(test)]
mod tests;
mod upload_service;
mod value_service;
mod web;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::SystemTime};

use anyhow::bail;
use tokio::{runtime::Handle, sync::watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::service::Routes;

use self::{
    accept_runtime::AcceptRuntime, actor_service::Actors, agent_service::Agents, cluster_service::Cluster,
    context::Shared, gate::Gate, group_service::Groups, job_service::Jobs, role::Role, upload_service::Uploads,
    value_service::Relay,
};
use crate::{
    model::{Address, VERSION, limits},
    system,
    transport::{Token, dial::Security, health::Reporter, listener::Listener},
    wire::{
        self,
        api::{
            actor_service_server::ActorServiceServer, agent_service_server::AgentServiceServer,
            cluster_service_server::ClusterServiceServer, job_service_server::JobServiceServer,
            placement_group_service_server::PlacementGroupServiceServer, upload_service_server::UploadServiceServer,
            value_service_server::ValueServiceServer,
        },
    },
};
pub use crate::{scheduler::Config, store::EtcdOptions};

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
    /// The file that the token came from. The server takes up changes to it, and to the files for TLS.
    pub token_file: Option<PathBuf>,
    /// The files of its certificate chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// With TLS, admits only clients that have a certificate from this authority. They still need the token.
    pub tls_client_ca: Option<PathBuf>,
    /// The security settings for the server's own port, and for its connection to a leader.
    pub security: Security,
    pub scheduler: Config,
}

impl Options {
    /// Uses the defaults of `billet serve` for the other options.
    pub fn new(listen: Address, storage: Storage, token: Token) -> Self {
        Self {
            listen,
            probe_listen: None,
            advertise: None,
            storage,
            token,
            token_file: None,
            tls: None,
            tls_client_ca: None,
            security: Security::default(),
            scheduler: Config::default(),
        }
    }
}

/// A server whose ports are bound.
pub struct Server {
    listener: Listener,
    probe_listener: Option<Listener>,
    local_listener: Option<Listener>,
    credentials: rotation::Files,
    shared: Arc<Shared>,
}

impl Server {
    pub async fn bind(options: Options) -> anyhow::Result<Self> {
        system::raise_descriptor_limit()?;
        let uses_tls = options.tls.is_some();
        options.security.check(
            &Address { tls: Some(uses_tls), ..options.listen.clone() },
            "--credentials, or --tls-cert and --tls-key",
        )?;
        let credentials = rotation::Files::read(&options);
        let listener = Listener::bind(&options.listen, rotation::acceptor(&options)?).await?;
        let probe_listener = match &options.probe_listen {
            Some(address) => Some(Listener::bind(address, None).await?),
            None => None,
        };
        let bound = listener.address;
        if !bound.ip().is_loopback() && options.token.is_short() {
            tracing::warn!("the token is short enough to be guessed; `billet credentials` makes a strong one");
        }
        let advertise = match (&options.advertise, &options.storage) {
            (Some(advertise), _) => advertise.clone(),
            _ if !bound.ip().is_unspecified() => Address { port: bound.port(), ..options.listen.clone() },
            (None, Storage::Embedded(_)) => Address { host: system::host_name(), port: bound.port(), tls: None },
            (None, Storage::Etcd(_)) => {
                bail!("the other servers cannot reach this one at a wildcard address; pass --advertise")
            }
        };
        let shared = Shared {
            advertise: Address { tls: uses_tls.then_some(true), ..advertise },
            token: options.token.clone().into(),
            options,
            role: watch::Sender::new(Role::Starting),
            monitor: Arc::default(),
            latest_totals: Default::default(),
            started: SystemTime::now(),
        };
        Ok(Self { listener, probe_listener, local_listener: None, credentials, shared: Arc::new(shared) })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        Ok(self.listener.address)
    }

    /// Opens a plaintext port on loopback too, for an agent in this process that could not verify the certificate.
    pub async fn listen_locally(&mut self) -> anyhow::Result<SocketAddr> {
        Ok(self.local_listener.insert(Listener::bind(&"127.0.0.1:0".parse()?, None).await?).address)
    }

    /// Serves until `shutdown` is cancelled, or the embedded store fails.
    pub async fn run(self, shutdown: CancellationToken) -> anyhow::Result<()> {
        let Self { listener, probe_listener, local_listener, credentials, shared } = self;
        tracing::info!(address = %listener.address, tls = shared.options.tls.is_some(), version = VERSION, "listening");
        let accepting = AcceptRuntime::start()?;
        let reporter = Reporter::new(&health::SERVICES);
        let watchdog = accepting.spawn(health::watch(shared.clone(), reporter.clone()));

        let controls = [&listener].into_iter().chain(&local_listener).map(|it| it.control.clone()).collect();
        let _rotation = AbortOnDropHandle::new(tokio::spawn(rotation::watch(shared.clone(), controls, credentials)));

        let closing = CancellationToken::new();
        let mut ports = Vec::new();
        let gate = Gate::new(routes(&shared)?.add_service(reporter.service()), shared.clone());
        for listener in [listener].into_iter().chain(local_listener) {
            ports.push(accepting.spawn(listener.serve(gate.clone(), Handle::current(), closing.clone())));
        }
        if let Some(listener) = probe_listener {
            tracing::info!(address = %listener.address, "listening for probes");
            let routes = web::with_metrics(Routes::new(reporter.service()), shared.clone());
            ports.push(accepting.spawn(listener.serve(routes, Handle::current(), closing.clone())));
        }

        let closed = closing.drop_guard();
        let outcome = leadership::run(&shared, &shutdown).await;
        shared.role.send_replace(Role::Stopping);
        watchdog.await?;
        drop(closed);
        for port in ports {
            port.await??;
        }
        outcome
    }
}

fn routes(shared: &Arc<Shared>) -> anyhow::Result<Routes> {
    let open = limits::TOKENLESS_CALL_BYTES;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(ClusterServiceServer::new(Cluster(shared.clone())).max_decoding_message_size(open))
        .add_service(PlacementGroupServiceServer::new(Groups(shared.clone())))
        .add_service(JobServiceServer::new(Jobs(shared.clone())).max_decoding_message_size(limits::SUBMISSION_BYTES))
        .add_service(
            ActorServiceServer::new(Actors::new(shared.clone()))
                .max_decoding_message_size(limits::PAYLOAD_BYTES + limits::FRAME_BYTES),
        )
        .add_service(
            UploadServiceServer::new(Uploads(shared.clone()))
                .max_decoding_message_size(limits::UPLOAD_BYTES + limits::FRAME_BYTES),
        )
        .add_service(AgentServiceServer::new(Agents(shared.clone())))
        .add_service(ValueServiceServer::new(Relay::default()))
        .add_service(reflection().build_v1()?.max_decoding_message_size(open))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(open)))
}
