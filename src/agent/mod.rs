//! The agent offers a node to the server, and runs its tasks.

// Each of these imports only those above it.
pub(crate) mod state;

mod os;

mod storage;

mod environment;

mod task;

mod exec;

mod runtime;

mod python;

use std::{
    collections::BTreeMap, ffi::OsString, fmt::Display, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration,
};

use bytes::Bytes;
pub use python::Python;
pub use task::Call;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{
    environment::Environments,
    exec::{Handler, process::Launch},
    os::{detect, guardian::Guardian, spawn},
    runtime::{Node, Options, probes},
    storage::{Directory, KeptOutput, directory},
    task::NodeSetup,
};
use crate::{
    model::{Address, Labels, NodeSpec, Resource, Resources, limits},
    system,
    transport::{Settings, listener::Listener},
    values::{Budget, ValueStore},
    wire::api,
    worker::{self, Actor},
};

/// The rest of a node's memory is for its tasks.
const VALUE_MEMORY_SHARE: f64 = 0.3;

/// An agent that has not started. A program that embeds one can add handlers.
///
/// ```no_run
/// # async fn run() -> anyhow::Result<()> {
/// let mut agent = billet::Agent::new(billet::Settings::from_env()?);
/// agent.handle("shout", |call| Ok::<_, std::io::Error>(call.payload().to_ascii_uppercase()));
/// agent.run(Default::default()).await
/// # }
/// ```
pub struct Agent {
    pub settings: Settings,
    /// By default the host's name.
    pub name: String,
    /// The amounts given here are offered. CPUs, memory and GPUs are detected unless they are given.
    pub resources: Resources,
    pub labels: Labels,
    /// By default this is a directory named after the agent, under `~/.local/state/billet`.
    pub data_dir: Option<PathBuf>,
    /// The host at which other nodes reach this one. By default its address toward the server.
    pub advertise: Option<String>,
    /// How long running tasks may go on once the agent is told to stop.
    pub drain_timeout: Duration,
    /// The bytes of output that the data directory keeps for one detached task, and for all of them.
    pub max_task_output: u64,
    pub max_kept_output: u64,
    /// The bytes of values that the node keeps in memory, by default 30% of its `memory`, and in the data directory.
    pub max_value_memory: Option<u64>,
    pub max_value_disk: Option<u64>,
    /// The bytes of uploads and packages that the data directory keeps, unless more than that is in use.
    pub max_environment_disk: u64,
    /// After a drain that the server has asked for, wait to be stopped. Kubernetes would start an agent that exits again.
    pub stay_after_drain: bool,
    /// Where other nodes fetch values from this one. By default any free port of its address toward the server.
    pub data_listen: Option<SocketAddr>,
    /// A plaintext port for `grpc.health.v1`.
    pub probe_listen: Option<Address>,
    handlers: BTreeMap<String, Handler>,
    pythons: BTreeMap<String, PathBuf>,
}

/// Stops an agent from outside, and tells when it has joined.
#[derive(Clone, Debug, Default)]
pub struct Signals {
    /// Cancel it to start nothing more, and to leave when the running tasks have ended or their time is up.
    pub drain: CancellationToken,
    /// Cancel it to end the running tasks now, and leave.
    pub hurry: CancellationToken,
    /// The agent cancels it when a server has first welcomed it.
    pub joined: CancellationToken,
}

impl Agent {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            name: system::host_name(),
            resources: Resources::default(),
            labels: Labels::new(),
            data_dir: None,
            advertise: None,
            drain_timeout: Duration::from_secs(25),
            max_task_output: limits::TASK_OUTPUT_BYTES,
            max_kept_output: limits::KEPT_OUTPUT_BYTES,
            max_value_memory: None,
            max_value_disk: None,
            max_environment_disk: limits::ENVIRONMENT_DISK_BYTES,
            stay_after_drain: false,
            data_listen: None,
            probe_listen: None,
            handlers: BTreeMap::new(),
            pythons: BTreeMap::new(),
        }
    }

    /// Offers a function for jobs to name. It runs on a thread of its own, and may block. An error is the task's own
    /// failure, and a panic is a crash. A thread cannot be killed, so a long one should ask [`Call::is_cancelled`].
    pub fn handle<T: Into<Bytes>, E: Display>(
        &mut self,
        name: &str,
        function: impl Fn(&Call) -> Result<T, E> + Send + Sync + 'static,
    ) -> &mut Self {
        let function = move |call: &Call| function(call).map(Into::into).map_err(|error| format!("{error:#}"));
        self.handlers.insert(name.into(), Handler::Function(Box::new(function)));
        self
    }

    /// Offers a kind of actor under a handler's name. `construct` makes each member from [`Call::context`], on the thread
    /// that then runs its calls. An error ends the actor, and a panic is a crash.
    pub fn actor<A: Actor, E: Display>(
        &mut self,
        name: &str,
        construct: impl Fn(&Call) -> Result<A, E> + Send + Sync + 'static,
    ) -> &mut Self {
        // An error on the socket means that the agent has ended the member.
        let serve = move |call: &Call, socket| _ = worker::host(socket, |_| construct(call));
        self.handlers.insert(name.into(), Handler::Actor(Box::new(serve)));
        self
    }

    /// Offers a program for jobs to name as their handler. It must speak the protocol of
    /// `proto/billet/v1/worker.proto`, as [`Worker`](crate::worker::Worker) does.
    pub fn worker(&mut self, name: &str, args: impl IntoIterator<Item = impl Into<OsString>>) -> &mut Self {
        self.handlers
            .insert(name.into(), Handler::Process(Launch::new(args.into_iter().map(Into::into).collect(), false)));
        self
    }

    /// Runs the agent until it has been drained. It keeps trying while no server can be reached. A server's refusal is
    /// an error only if the agent has never joined.
    pub async fn run(self, signals: Signals) -> anyhow::Result<()> {
        spawn::check_system()?;
        system::raise_descriptor_limit()?;
        let default_directory =
            || anyhow::Ok(system::state_directory()?.join("agents").join(directory::file_name(&self.name)));
        let directory = Directory::open(self.data_dir.clone().map_or_else(default_directory, Ok)?)?;
        let kept_output = KeptOutput::open(directory.path("output"), self.max_task_output, self.max_kept_output);
        let (resources, gpus) = detect::offer(&self.resources)?;
        let spec = NodeSpec {
            name: self.name,
            resources,
            labels: self.labels,
            gpus: gpus.names,
            handlers: self.handlers.keys().cloned().collect(),
            advertise: self.advertise.unwrap_or_default(),
            directory: directory.id,
        };
        let spec: NodeSpec = api::NodeSpec::from(&spec).try_into()?;
        tracing::info!(name = spec.name, resources = %spec.resources, handlers = ?spec.handlers, "offering");
        let table = directory.path("running");
        let guardian = tokio::task::spawn_blocking(move || Guardian::start(&table)).await??;
        let memory = spec.resources.get(&Resource::Memory).to_f64();
        let budget = Budget {
            memory_bytes: self.max_value_memory.unwrap_or((memory * VALUE_MEMORY_SHARE) as u64),
            disk_bytes: self.max_value_disk.unwrap_or(u64::MAX),
            folder: directory.path(""),
            title: format!("node {}", spec.name),
            remedy: "give its agent a larger --max-value-memory, --max-value-disk or disk",
        };
        let wake_stream = Arc::<Notify>::default();
        let setup = NodeSetup {
            values: ValueStore::start(budget, self.settings.clone(), wake_stream.clone())?,
            environments: Environments::new(
                directory.path("environments"),
                self.max_environment_disk,
                self.pythons,
                self.settings.clone(),
            ),
            spec: Arc::new(spec),
            settings: self.settings,
            has_gpus_in_bus_order: gpus.are_in_bus_order,
            directory,
            kept_output,
            logs: Default::default(),
            guardian,
        };
        let options = Options {
            handlers: self.handlers,
            drain_timeout: self.drain_timeout,
            data_listen: self.data_listen,
            wake_stream,
            joined: signals.joined,
        };
        let node = Node::new(setup, options);
        let _probes = match &self.probe_listen {
            Some(address) => {
                let listener = Listener::bind(address, None).await?;
                Some(AbortOnDropHandle::new(tokio::spawn(probes::serve(listener, node.clone()))))
            }
            None => None,
        };
        // The node is spawned so that it shares a thread with its connection. On the caller's thread, each message
        // would cost a wake-up.
        AbortOnDropHandle::new(tokio::spawn(node.run(signals.drain.clone(), signals.hurry.clone()))).await??;
        if self.stay_after_drain {
            tokio::select! { () = signals.drain.cancelled() => {}, () = signals.hurry.cancelled() => {} }
        }
        Ok(())
    }
}
