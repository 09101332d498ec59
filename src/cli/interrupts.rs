//! SIGINT and SIGTERM.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals are caught from the moment that this is made.
pub struct Interrupts([(Signal, u8); 2]);

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([(signal(SignalKind::interrupt())?, 130), (signal(SignalKind::terminate())?, 143)]))
    }

    /// Waits for a signal, and returns the exit status that a shell would report for it.
    pub async fn next(&mut self) -> u8 {
        let [(interrupt, interrupted), (terminate, terminated)] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => *interrupted, _ = terminate.recv() => *terminated }
    }
}
