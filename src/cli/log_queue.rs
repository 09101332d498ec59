//! Carries log lines to standard error on a thread of its own, so that a reader who stalls holds up nothing else.

use std::{
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

/// Lines beyond this many are dropped and counted.
const QUEUED_LINES: usize = 4096;
/// How long an exit waits for the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static UNWRITTEN: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes one whole line in each write, which is how `tracing_subscriber` writes.
#[derive(Clone)]
pub struct LogQueue(SyncSender<Vec<u8>>);

impl LogQueue {
    pub fn start() -> io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel(QUEUED_LINES);
        thread::Builder::new().name("logs".into()).spawn(move || write_all(&lines))?;
        Ok(Self(QUEUE.get_or_init(|| sender).clone()))
    }

    /// `None` in a command that does not log.
    pub fn running() -> Option<Self> {
        QUEUE.get().cloned().map(Self)
    }

    pub fn push(&self, line: Vec<u8>) {
        UNWRITTEN.fetch_add(1, Relaxed);
        if self.0.try_send(line).is_err() {
            UNWRITTEN.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
    }

    pub fn wait_until_written(&self) {
        let started = Instant::now();
        while UNWRITTEN.load(Relaxed) > 0 && started.elapsed() < FLUSH_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_all(lines: &Receiver<Vec<u8>>) {
    for line in lines {
        // If standard error is closed, there is nowhere to say so.
        _ = io::stderr().write_all(&line);
        if UNWRITTEN.fetch_sub(1, Relaxed) == 1
            && let lines @ 1.. = DROPPED.swap(0, Relaxed)
        {
            tracing::error!(lines, "log lines were dropped while nobody read standard error");
        }
    }
}
