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
        let bound = server.address()?;
        let uses_tls = options.tls.is_some();
        let address = hints::local_address(&options, bound);
        let hints = hints::first_steps(&options, &settings, bound);
        let own = if uses_tls { server.listen_locally().await?.into() } else { address };
        let security = Security { tls_ca: None, tls_identity: None, ..settings.security };
        let mut agent = self
            .node
            .agent(Settings { security, token: settings.token, ..Settings::new(own, options.token.clone()) }, python)?;
        agent.data_dir = Some(self.serve.data_dir()?.join("agent"));
        // The agent advertises the public host. Its default would be loopback, which ranks on other nodes cannot reach.
        agent.advertise = Some(hints::public_host(&options, bound));

        let joined = signals.joined.clone();
        let wants_hints = !self.serve.logs.are_json(output);
        tokio::spawn(async move {
            joined.cancelled().await;
            if wants_hints {
                tokio::task::spawn_blocking(move || hint(&hints));
            }
        });
        let shutdown = CancellationToken::new();
        let drain = signals.drain.clone().drop_guard();
        let stop_server = shutdown.clone().drop_guard();
        let serving = async move { (server.run(shutdown).await, drop(drain)).0 };
        let working = async move { (tokio::spawn(agent.run(signals)).await, drop(stop_server)).0 };
        let (served, worked) = tokio::join!(serving, working);
        served.and(worked?).map(|()| SUCCESS)
    }
}
