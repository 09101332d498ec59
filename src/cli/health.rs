//! `billet health-check`.

use std::time::Duration;

use clap::Args;
use semver::{Version, VersionReq};

use super::{
    ExitCode, SUCCESS,
    duration::parse_duration,
    output::{Output, note, printable},
};
use crate::client::{Settings, check_alive};

const WRONG_VERSION: u8 = 3;

#[derive(Args)]
#[command(
    after_help = "Exits with 0 if healthy, 1 if unreachable or unhealthy, 2 for bad arguments, and 3 if alive with the \
                        wrong version. Needs no token.\n\nExample:\n  billet health-check --address head:7380 --require-version 0.1"
)]
pub struct HealthCheck {
    /// The deadline for the whole check
    #[arg(long, default_value = "3s", value_parser = parse_duration)]
    timeout: Duration,
    /// The releases to accept, as Cargo writes them: "0.1", "=0.1.0" or ">=0.1, <0.3"
    #[arg(long, value_name = "REQ", conflicts_with = "skip_version_check")]
    require_version: Option<VersionReq>,
    /// Accept a server that speaks another revision of the protocol
    #[arg(long)]
    skip_version_check: bool,
}

impl HealthCheck {
    pub async fn run(self, settings: &Settings, output: Output) -> anyhow::Result<ExitCode> {
        let reply = check_alive(settings, self.timeout).await?;
        let unmet = self
            .require_version
            .filter(|wanted| !Version::parse(&reply.version).is_ok_and(|version| wanted.matches(&version)));
        let incompatible =
            reply.check_compatible().err().filter(|_| !self.skip_version_check).map(|error| error.message);
        if let Some(problem) = incompatible
            .or(unmet.map(|wanted| format!("the server is version {}, and {wanted} is required", reply.version)))
        {
            note(problem);
            return Ok(WRONG_VERSION);
        }
        output.print(&reply, |reply| format!("healthy: Billet {}", printable(&reply.version)))?;
        Ok(SUCCESS)
    }
}
