//! `billet serve`, `billet agent` and `billet up`.

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use humantime::parse_duration;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{Interrupts, Usage, key_value, output::Output};
use crate::{
    agent::{Agent, Signals},
    client::{Settings, TokenSource},
    model::{Address, Resources, limits},
    server::{self, Config, EtcdOptions, Server, Storage},
    wire::{self, dial::Security},
};

#[derive(Args)]
pub struct Serve {
    /// Where to listen
    #[arg(long, default_value = Address::DEFAULT, value_name = "ADDR")]
    listen: Address,
    /// Where to keep the store [default: ~/.local/state/billet/server]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A second, plaintext port that serves only grpc.health.v1
    #[arg(long, value_name = "ADDR")]
    probe_listen: Option<Address>,
    /// Serve TLS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long a node may be silent before it is lost
    #[arg(long, default_value = "10s", value_parser = parse_timeout, value_name = "DURATION")]
    node_timeout: Duration,
    /// How long an owner may be silent before its jobs and groups end
    #[arg(long, default_value = "30s", value_parser = parse_timeout, value_name = "DURATION")]
    owner_timeout: Duration,
    /// The cap on every pipeline. 1 turns pipelining off
    #[arg(long, value_name = "N", default_value_t = Config::default().max_tasks_in_flight_per_worker,
          value_parser = RangedU64ValueParser::<usize>::new().range(1..=65_536))]
    max_tasks_in_flight_per_worker: usize,
    /// Fill every pipeline to the cap, however long the tasks are, and recall none
    #[arg(long)]
    fixed_window: bool,
    /// Keep the store in etcd, and elect a leader with the other servers there
    #[arg(long, value_delimiter = ',', value_name = "URL", help_heading = "etcd")]
    etcd: Vec<Address>,
    /// Where the other servers reach this one [default: where it listens]
    #[arg(long, value_name = "ADDR", help_heading = "etcd")]
    advertise: Option<Address>,
    /// Clusters with different prefixes can share one etcd
    #[arg(long, default_value = "/billet", value_name = "PREFIX", help_heading = "etcd")]
    etcd_prefix: String,
    /// The authority that signed etcd's certificates
    #[arg(long, value_name = "FILE", requires = "etcd", help_heading = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"], help_heading = "etcd")]
    etcd_cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "etcd_cert", help_heading = "etcd")]
    etcd_key: Option<PathBuf>,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
pub struct AgentCommand {
    #[command(flatten)]
    node: Node,
    /// Where to keep the agent's identity and long output [default: ~/.local/state/billet/agents/NAME]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The host at which a gang's other ranks reach this node [default: its address toward the server]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    serve: Serve,
}

#[derive(Args)]
struct Node {
    /// The node's name [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// What to offer, such as CPU=4,GPU=2,memory=16Gi. CPUs, GPUs and memory that are not named are detected
    #[arg(long)]
    resources: Option<Resources>,
    /// A label for selectors to match. Can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// How long running tasks may go on after SIGTERM or a drain. A second signal ends them at once
    #[arg(long, default_value = "25s", value_parser = parse_duration, value_name = "DURATION")]
    drain_timeout: Duration,
}

#[derive(Args)]
struct Logs {
    /// The form of the logs on standard error. RUST_LOG sets their level
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = parse_duration(text)?;
    anyhow::ensure!(timeout >= Duration::from_millis(100), "it must be at least 100ms");
    Ok(timeout.min(limits::LONGEST_DURATION))
}

impl Logs {
    /// Sets up what every long-running command needs.
    fn start(&self, output: Output) -> io::Result<Interrupts> {
        let interrupts = Interrupts::catch()?;
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        if output.json || self.log_format == LogFormat::Json {
            logs.json().flatten_event(true).init();
        } else {
            logs.with_ansi(io::stderr().is_terminal()).init();
        }
        // Each node and each running command takes descriptors. Tasks inherit the limit, and some are slow with a huge one.
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.unwrap_or(u64::MAX).min(1 << 16);
        setrlimit(Resource::Nofile, Rlimit { current: current.map(|current| current.max(wanted)), maximum })?;
        Ok(interrupts)
    }
}

impl Serve {
    pub async fn run(self, settings: Settings, output: Output) -> anyhow::Result<ExitCode> {
        let (mut interrupts, shutdown) = (self.logs.start(output)?, CancellationToken::new());
        let server = Server::bind(self.options(&settings)?).await?;
        tokio::spawn({
            let shutdown = shutdown.clone();
            async move {
                interrupts.next().await;
                tracing::info!("shutting down");
                shutdown.cancel();
            }
        });
        server.run(shutdown).await.map(|()| ExitCode::SUCCESS)
    }

    fn data_dir(&self) -> crate::model::Result<PathBuf> {
        self.data_dir.clone().map_or_else(|| Ok(wire::state_directory()?.join("server")), Ok)
    }

    fn options(&self, settings: &Settings) -> anyhow::Result<server::Options> {
        let (storage, token) = if self.etcd.is_empty() {
            (Storage::Embedded(self.data_dir()?), settings.token.read_or_create()?)
        } else if matches!(settings.token, TokenSource::Local) {
            return Err(Usage(
                "with --etcd all servers need the same token; give it with BILLET_TOKEN or --token-file".into(),
            )
            .into());
        } else {
            let security = Security { tls_ca: self.etcd_ca.clone(), ..settings.security.clone() };
            let identity = self.etcd_cert.clone().zip(self.etcd_key.clone());
            (
                Storage::Etcd(EtcdOptions {
                    members: self.etcd.clone(),
                    prefix: self.etcd_prefix.clone(),
                    security,
                    identity,
                }),
                settings.token.read()?,
            )
        };
        let Self { node_timeout, owner_timeout, max_tasks_in_flight_per_worker, fixed_window, .. } = *self;
        Ok(server::Options {
            listen: self.listen.clone(),
            probe_listen: self.probe_listen.clone(),
            advertise: self.advertise.clone(),
            storage,
            token,
            tls: self.tls_cert.clone().zip(self.tls_key.clone()),
            security: settings.security.clone(),
            scheduler: Config { node_timeout, owner_timeout, max_tasks_in_flight_per_worker, fixed_window },
        })
    }
}

impl Node {
    fn agent(self, settings: Settings) -> Agent {
        let mut agent = Agent::new(settings);
        agent.name = self.name.unwrap_or(agent.name);
        agent.resources = self.resources.unwrap_or_default();
        agent.drain_timeout = self.drain_timeout.min(limits::LONGEST_DURATION);
        agent.labels = self.label.into_iter().collect();
        agent
    }
}

/// The first signal drains the agent, and the second hurries it.
fn stop_on(mut interrupts: Interrupts) -> Signals {
    let signals = Signals::default();
    let stages = [
        ("draining; a second signal ends the running tasks now", signals.drain.clone()),
        ("ending the running tasks", signals.hurry.clone()),
    ];
    tokio::spawn(async move {
        for (stage, token) in stages {
            interrupts.next().await;
            tracing::info!("{stage}");
            token.cancel();
        }
    });
    signals
}

impl AgentCommand {
    pub async fn run(self, settings: Settings, output: Output) -> anyhow::Result<ExitCode> {
        let signals = stop_on(self.logs.start(output)?);
        let mut agent = self.node.agent(settings);
        (agent.data_dir, agent.advertise) = (self.data_dir, self.advertise);
        agent.run(signals).await.map(|()| ExitCode::SUCCESS)
    }
}

impl Up {
    pub async fn run(self, settings: Settings, output: Output) -> anyhow::Result<ExitCode> {
        let (signals, options) = (stop_on(self.serve.logs.start(output)?), self.serve.options(&settings)?);
        let mut server = Server::bind(options.clone()).await?;
        let (bound, uses_tls) = (server.address()?, options.tls.is_some());
        let address = local_address(&options, bound);
        let own = if uses_tls { server.listen_locally().await?.into() } else { address.clone() };
        let security = Security { tls_ca: None, ..settings.security };
        let mut agent = self.node.agent(Settings { security, ..Settings::new(own, options.token) });
        agent.data_dir = Some(self.serve.data_dir()?.join("agent"));
        // Its address toward the server is on loopback, where other nodes' ranks could not reach it.
        let public_host = if bound.ip().is_unspecified() { Agent::host_name() } else { options.listen.host };
        agent.advertise = Some(options.advertise.map_or(public_host, |address| address.host));

        let (joined, wants_hints) =
            (signals.joined.clone(), !output.json && self.serve.logs.log_format == LogFormat::Text);
        tokio::spawn(async move {
            joined.cancelled().await;
            if wants_hints {
                print_hints(&address);
            }
        });
        let shutdown = CancellationToken::new();
        let (drain, stop_server) = (signals.drain.clone().drop_guard(), shutdown.clone().drop_guard());
        let serving = async move { (server.run(shutdown).await, drop(drain)).0 };
        let working = async move { (tokio::spawn(agent.run(signals)).await, drop(stop_server)).0 };
        let (served, worked) = tokio::join!(serving, working);
        served.and(worked?).map(|()| ExitCode::SUCCESS)
    }
}

/// Where a client on this machine finds the server.
fn local_address(options: &server::Options, bound: SocketAddr) -> Address {
    let host = match (&options.advertise, bound.ip()) {
        (Some(advertised), _) if options.tls.is_some() => return Address { tls: Some(true), ..advertised.clone() },
        (_, ip) if !ip.is_unspecified() => options.listen.host.clone(),
        _ if options.tls.is_some() => "localhost".into(),
        (_, ip) => if ip.is_ipv4() { "127.0.0.1" } else { "::1" }.into(),
    };
    Address { host, port: bound.port(), tls: options.tls.as_ref().map(|_| true) }
}

fn print_hints(address: &Address) {
    let billet = std::env::args().next().unwrap_or("billet".into());
    let export = if address.to_string() == Address::DEFAULT {
        String::new()
    } else {
        format!("  export BILLET_ADDRESS={address}\n")
    };
    let export = export
        + if address.tls == Some(true) {
            "  export BILLET_TLS_CA=FILE   # the authority that signed the certificate\n"
        } else {
            ""
        };
    let hints = format!(
        "\nBillet is up at {address}. In another terminal, try:\n\n{export}  \
         {billet} run --array 1-10 -- echo task {{}}\n  \
         {billet} group create-or-get demo --bundle CPU=1\n  \
         {billet} run --group demo -- hostname\n  \
         {billet} status\n\nCtrl-C stops it.\n\n"
    );
    _ = io::Write::write_all(&mut io::stdout(), hints.as_bytes());
}
