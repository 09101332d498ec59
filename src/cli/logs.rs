//! Logs, and the other set-up that every long-running command needs.

use std::io::{self, IsTerminal};

use clap::{Args, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{Interrupts, output::Output};

#[derive(Args)]
pub struct Logs {
    /// The form of the logs on standard error. RUST_LOG sets their level
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Logs {
    pub fn are_json(&self, output: Output) -> bool {
        output.json || self.log_format == LogFormat::Json
    }

    /// Sets up what every long-running command needs.
    pub fn start(&self, output: Output) -> io::Result<Interrupts> {
        let interrupts = Interrupts::catch()?;
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        if self.are_json(output) {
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
