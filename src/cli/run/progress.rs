//! The progress bar and the notes of a run. They have a thread of their own, since writing them can block for as long
//! as a pager is paused, and the run must go on answering its server and signals.

use std::{
    fmt::Display,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::cli::output::note;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// Notes beyond this many are dropped, since nobody is reading them.
const QUEUED_NOTES: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub submitted: u64,
    pub finished: u64,
    pub failed: u64,
}

#[derive(Clone)]
pub struct Progress {
    counts: Arc<Mutex<Counts>>,
    notes: SyncSender<String>,
}

pub fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}{elapsed_precise}, {eta} left")
        .expect("the template is valid");
    ProgressBar::new(0).with_style(style)
}

impl Progress {
    /// The thread ends with the last clone.
    pub fn start(bar: ProgressBar) -> (Self, tokio::task::JoinHandle<()>) {
        let (notes, queued) = mpsc::sync_channel(QUEUED_NOTES);
        let progress = Self { counts: Arc::default(), notes };
        let counts = progress.counts.clone();
        (progress, tokio::task::spawn_blocking(move || draw(&bar, &counts, &queued)))
    }

    pub fn set(&self, counts: Counts) {
        *self.counts.lock() = counts;
    }

    pub fn note(&self, message: impl Display) {
        _ = self.notes.try_send(message.to_string());
    }
}

fn draw(bar: &ProgressBar, counts: &Mutex<Counts>, notes: &Receiver<String>) {
    loop {
        match notes.recv_timeout(REDRAW_INTERVAL) {
            Ok(message) => bar.suspend(|| note(message)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let Counts { submitted, finished, failed } = *counts.lock();
        bar.update(|state| {
            state.set_len(submitted.max(state.len().unwrap_or(0)));
            state.set_pos(finished);
        });
        if failed > 0 {
            bar.set_message(format!("({failed} failed) "));
        }
    }
}
