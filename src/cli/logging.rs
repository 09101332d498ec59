//! The logs of long-running commands.

use std::io::{self, IsTerminal};

use clap::{Args, ValueEnum};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{log_queue::LogQueue, output::Output};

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

    pub fn start(&self, output: Output) -> io::Result<()> {
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
        let queue = LogQueue::start()?;
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(move || queue.clone())
            .with_target(false)
            .log_internal_errors(false);
        if self.are_json(output) {
            logs.json().flatten_event(true).init();
        } else {
            logs.with_ansi(io::stderr().is_terminal()).init();
        }
        Ok(())
    }
}
