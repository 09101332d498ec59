//! `billet up`: a server and an agent in one process.

use std::path::PathBuf;

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::{
    ExitCode, Interrupts, SUCCESS,
    agent::{Node, stop_on},
    hints,
    output::{Output, hint},
    serve::Serve,
};
use crate::{agent::Python, client::Settings, server::Server, transport::dial::Security};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  billet up\n  billet up --resources CPU=4 --listen 0.0.0.0:7380 --credentials secrets/server"
)]
pub struct Up {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    serve: Serve,
}

impl Up {
    pub async fn run(
        self,
        settings: Settings,
        credentials: Option<PathBuf>,
        python: Option<Python>,
        output: Output,
    ) -> anyhow::Result<ExitCode> {
        let signals = stop_on(Interrupts::catch()?);
        self.serve.logs.start(output)?;
        let options = self.serve.options(&settings, credentials)?;
        let mut server = Server::bind(options.clone()).await?;
        let (bound, uses_tls) = (server.address()?, options.tls.is_some());
        let (address, hints) = (hints::local_address(&options, bound), hints::first_steps(&options, &settings, bound));
        let own = if uses_tls { server.listen_locally().await?.into() } else { address };
        let security = Security { tls_ca: None, tls_identity: None, ..settings.security };
        let mut agent = self.node.agent(Settings { security, ..Settings::new(own, options.token.clone()) }, python)?;
        agent.data_dir = Some(self.serve.data_dir()?.join("agent"));
        // Its address toward the server is on loopback, where other nodes' ranks could not reach it.
        agent.advertise = Some(hints::public_host(&options, bound));

        let (joined, wants_hints) = (signals.joined.clone(), !self.serve.logs.are_json(output));
        tokio::spawn(async move {
            joined.cancelled().await;
            if wants_hints {
                tokio::task::spawn_blocking(move || hint(&hints));
            }
        });
        let shutdown = CancellationToken::new();
        let (drain, stop_server) = (signals.drain.clone().drop_guard(), shutdown.clone().drop_guard());
        let serving = async move { (server.run(shutdown).await, drop(drain)).0 };
        let working = async move { (tokio::spawn(agent.run(signals)).await, drop(stop_server)).0 };
        let (served, worked) = tokio::join!(serving, working);
        served.and(worked?).map(|()| SUCCESS)
    }
}
