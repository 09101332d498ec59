//! `billet up`: a server and an agent in one process.

use std::{
    io::{self},
    net::SocketAddr,
};

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::output::Output;
use super::{
    ExitCode, SUCCESS,
    agent::{Node, stop_on},
    serve::Serve,
};
use crate::{
    agent::{Agent, Python},
    client::Settings,
    model::Address,
    server::{self, Server},
    wire::dial::Security,
};

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    serve: Serve,
}

impl Up {
    pub async fn run(self, settings: Settings, python: Option<Python>, output: Output) -> anyhow::Result<ExitCode> {
        let (signals, options) = (stop_on(self.serve.logs.start(output)?), self.serve.options(&settings)?);
        let mut server = Server::bind(options.clone()).await?;
        let (bound, uses_tls) = (server.address()?, options.tls.is_some());
        let address = local_address(&options, bound);
        let own = if uses_tls { server.listen_locally().await?.into() } else { address.clone() };
        let security = Security { tls_ca: None, ..settings.security };
        let mut agent = self.node.agent(Settings { security, ..Settings::new(own, options.token) }, python)?;
        agent.data_dir = Some(self.serve.data_dir()?.join("agent"));
        // Its address toward the server is on loopback, where other nodes' ranks could not reach it.
        let public_host = if bound.ip().is_unspecified() { Agent::host_name() } else { options.listen.host };
        agent.advertise = Some(options.advertise.map_or(public_host, |address| address.host));

        let (joined, wants_hints) = (signals.joined.clone(), !self.serve.logs.are_json(output));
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
        served.and(worked?).map(|()| SUCCESS)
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
