//! `billet serve`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::RangedU64ValueParser};
use tokio_util::sync::CancellationToken;

use super::{
    ExitCode, Interrupts, SUCCESS, Usage,
    duration::parse_duration,
    hints,
    logging::Logs,
    output::{Output, hint},
};
use crate::{
    client::{Settings, TokenSource, credential_files},
    model::{Address, limits},
    server::{self, Config, EtcdOptions, Server, Storage},
    system,
    transport::dial::Security,
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  billet serve
  billet serve --listen 0.0.0.0:7380 --credentials secrets/server --probe-listen 0.0.0.0:7381")]
pub struct Serve {
    /// Where to listen
    #[arg(long, default_value = Address::DEFAULT, value_name = "ADDR")]
    listen: Address,
    /// Where to keep the store [default: ~/.local/state/billet/server]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A second, plaintext port that serves only grpc.health.v1 and /metrics
    #[arg(long, value_name = "ADDR")]
    probe_listen: Option<Address>,
    /// Serve TLS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from this authority. They still need the token
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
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
    pub logs: Logs,
}

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = parse_duration(text)?;
    anyhow::ensure!(timeout >= Duration::from_millis(100), "it must be at least 100ms");
    Ok(timeout.min(limits::LONGEST_DURATION))
}

impl Serve {
    pub async fn run(
        self,
        settings: Settings,
        credentials: Option<PathBuf>,
        output: Output,
    ) -> anyhow::Result<ExitCode> {
        let mut interrupts = Interrupts::catch()?;
        let shutdown = CancellationToken::new();
        self.logs.start(output)?;
        let options = self.options(&settings, credentials)?;
        let server = Server::bind(options.clone()).await?;
        if !self.logs.are_json(output) {
            let hints = hints::how_to_join(&options, &settings, server.address()?);
            tokio::task::spawn_blocking(move || hint(&hints));
        }
        tokio::spawn({
            let shutdown = shutdown.clone();
            async move {
                interrupts.next().await;
                tracing::info!("shutting down");
                shutdown.cancel();
            }
        });
        server.run(shutdown).await.map(|()| SUCCESS)
    }

    pub fn data_dir(&self) -> anyhow::Result<PathBuf> {
        self.data_dir.clone().map_or_else(|| Ok(system::state_directory()?.join("server")), Ok)
    }

    pub fn options(&self, settings: &Settings, credentials: Option<PathBuf>) -> anyhow::Result<server::Options> {
        let in_folder = credentials.map(|folder| {
            (folder.join(credential_files::SERVER_CERTIFICATE), folder.join(credential_files::SERVER_KEY))
        });
        let tls = self.tls_cert.clone().zip(self.tls_key.clone());
        if let Some((certificate, _)) =
            in_folder.as_ref().filter(|(certificate, _)| tls.is_none() && !certificate.exists())
        {
            let missing = certificate.display();
            return Err(
                Usage(format!("there is no {missing}; a server needs the `server` folder of its credentials")).into()
            );
        }
        let tls = tls.or(in_folder);
        if tls.is_none() && self.tls_client_ca.is_some() {
            return Err(Usage("--tls-client-ca needs TLS: --credentials, or --tls-cert and --tls-key".into()).into());
        }
        let (storage, token) = if self.etcd.is_empty() {
            (Storage::Embedded(self.data_dir()?), settings.token.read_or_create()?)
        } else if matches!(settings.token, TokenSource::Local) {
            return Err(Usage(
                "with --etcd all servers need the same token; give it with BILLET_TOKEN or --token-file".into(),
            )
            .into());
        } else {
            let security = Security { tls_ca: self.etcd_ca.clone(), tls_identity: None, ..settings.security.clone() };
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
            token_file: settings.token.file(),
            tls,
            tls_client_ca: self.tls_client_ca.clone(),
            security: settings.security.clone(),
            scheduler: Config { node_timeout, owner_timeout, max_tasks_in_flight_per_worker, fixed_window },
        })
    }
}
