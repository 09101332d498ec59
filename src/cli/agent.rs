//! `billet agent`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Args;
use humantime::parse_duration;

use super::{Interrupts, key_value, logs::Logs, output::Output};
use crate::{
    agent::{Agent, Signals},
    client::Settings,
    model::{Resources, limits},
};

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
    /// How long running tasks may go on after SIGTERM or a drain. A second signal ends them at once
    #[arg(long, default_value = "25s", value_parser = parse_duration, value_name = "DURATION")]
    drain_timeout: Duration,
}

impl Node {
    pub fn agent(self, settings: Settings) -> Agent {
        let mut agent = Agent::new(settings);
        agent.name = self.name.unwrap_or(agent.name);
        agent.resources = self.resources.unwrap_or_default();
        agent.drain_timeout = self.drain_timeout.min(limits::LONGEST_DURATION);
        agent.labels = self.label.into_iter().collect();
        agent
    }
}

/// The first signal drains the agent, and the second hurries it.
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
    pub async fn run(self, settings: Settings, output: Output) -> anyhow::Result<ExitCode> {
        let signals = stop_on(self.logs.start(output)?);
        let mut agent = self.node.agent(settings);
        (agent.data_dir, agent.advertise) = (self.data_dir, self.advertise);
        agent.run(signals).await.map(|()| ExitCode::SUCCESS)
    }
}
