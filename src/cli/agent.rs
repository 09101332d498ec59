//! `billet agent`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use clap::Args;

use super::{ExitCode, Interrupts, SUCCESS, Usage, duration::parse_duration, key_value, logging::Logs, output::Output};
use crate::{
    agent::{Agent, Python, Signals},
    client::Settings,
    model::{Address, Resources, limits},
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  billet agent --address head:7380 --credentials secrets/client
  billet agent --name gpu-3 --resources CPU=16,GPU=4 --label zone=a --python /opt/env/bin/python")]
pub struct AgentCommand {
    #[command(flatten)]
    node: Node,
    /// Where to keep the agent's identity and long output [default: ~/.local/state/billet/agents/NAME]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The host at which a gang's other ranks reach this node [default: its address toward the server]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// Where other nodes fetch values from this one [default: a free port of its address toward the server]
    #[arg(long, value_name = "IP:PORT")]
    data_listen: Option<SocketAddr>,
    /// A plaintext port that serves grpc.health.v1
    #[arg(long, value_name = "ADDR")]
    probe_listen: Option<Address>,
    /// After `billet node drain`, wait for a signal and do not exit, so that a supervisor starts no new agent
    #[arg(long)]
    stay_after_drain: bool,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
pub struct Node {
    /// The node's name [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// What to offer, such as CPU=4,GPU=2,memory=16Gi. CPUs, GPUs and memory that are not named are detected
    #[arg(long)]
    resources: Option<Resources>,
    /// A label for selectors to match. Can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// A Python with the billet package, for Python functions. Can be repeated, for several versions [default: the one
    /// that this command was installed in, or else that of the active virtual environment]
    #[arg(long, value_name = "PATH", env = "BILLET_PYTHON")]
    python: Vec<PathBuf>,
    /// A program that speaks the worker protocol, for jobs to name as their handler. Can be repeated
    #[arg(long, value_name = "NAME=COMMAND", value_parser = parse_worker)]
    worker: Vec<(String, Vec<String>)>,
    /// How long running tasks may go on after SIGTERM or a drain. A second signal ends them at once
    #[arg(long, default_value = "25s", value_parser = parse_duration, value_name = "DURATION")]
    drain_timeout: Duration,
    /// A detached task that prints more than this is ended
    #[arg(long, default_value_t = ByteSize(limits::TASK_OUTPUT_BYTES), value_name = "SIZE")]
    max_task_output: ByteSize,
    /// How much of detached tasks' output the data directory keeps in all
    #[arg(long, default_value_t = ByteSize(limits::KEPT_OUTPUT_BYTES), value_name = "SIZE")]
    max_kept_output: ByteSize,
    /// How much memory large arguments and results may take, before they move to disk [default: 30% of `memory`]
    #[arg(long, value_name = "SIZE")]
    max_value_memory: Option<ByteSize>,
    /// How much of the data directory they may take [default: until 1 GiB of the disk is left]
    #[arg(long, value_name = "SIZE")]
    max_value_disk: Option<ByteSize>,
    /// How much of the data directory uploads and packages may take, before unused ones are removed
    #[arg(long, default_value_t = ByteSize(limits::ENVIRONMENT_DISK_BYTES), value_name = "SIZE")]
    max_environment_disk: ByteSize,
}

fn parse_worker(text: &str) -> anyhow::Result<(String, Vec<String>)> {
    let (name, command) = text.split_once('=').unwrap_or_default();
    let args = shell_words::split(command)?;
    anyhow::ensure!(!name.is_empty() && !args.is_empty(), "write it as NAME=COMMAND, as in 'resize=node resize.js'");
    Ok((name.into(), args))
}

fn python_of_virtual_environment() -> Option<Python> {
    let program = PathBuf::from(std::env::var_os("VIRTUAL_ENV")?).join("bin/python");
    Python::examine(&program).inspect_err(|error| tracing::info!("not offering Python: {error:#}")).ok()
}

impl Node {
    /// `own_python` is the interpreter that this command runs in, if it came with the Python package.
    pub fn agent(self, settings: Settings, own_python: Option<Python>) -> Result<Agent, Usage> {
        if own_python.is_none() {
            // This allows huge pages again. The binary's allocator has turned them off, and tasks would inherit that.
            _ = rustix::thread::disable_transparent_huge_pages(false);
        }
        let mut agent = Agent::new(settings);
        let default = self.python.is_empty().then(|| own_python.or_else(python_of_virtual_environment)).flatten();
        for python in self.python.iter().map(|program| Python::examine(program)).chain(default.map(Ok)) {
            agent.python(python.map_err(|error| Usage(format!("--python: {error:#}")))?);
        }
        for (name, args) in self.worker {
            agent.worker(&name, args);
        }
        agent.name = self.name.unwrap_or(agent.name);
        agent.resources = self.resources.unwrap_or_default();
        agent.drain_timeout = self.drain_timeout.min(limits::LONGEST_DURATION);
        agent.max_task_output = self.max_task_output.as_u64();
        agent.max_kept_output = self.max_kept_output.as_u64();
        agent.max_value_memory = self.max_value_memory.map(|size| size.as_u64());
        agent.max_value_disk = self.max_value_disk.map(|size| size.as_u64());
        agent.max_environment_disk = self.max_environment_disk.as_u64();
        agent.labels = self.label.into_iter().collect();
        Ok(agent)
    }
}

/// The first signal drains the agent, and the second ends its running tasks at once.
pub fn stop_on(mut interrupts: Interrupts) -> Signals {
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
    pub async fn run(self, settings: Settings, python: Option<Python>, output: Output) -> anyhow::Result<ExitCode> {
        let signals = stop_on(Interrupts::catch()?);
        self.logs.start(output)?;
        let mut agent = self.node.agent(settings, python)?;
        agent.data_dir = self.data_dir;
        agent.advertise = self.advertise;
        agent.data_listen = self.data_listen;
        agent.probe_listen = self.probe_listen;
        agent.stay_after_drain = self.stay_after_drain;
        agent.run(signals).await.map(|()| SUCCESS)
    }
}
