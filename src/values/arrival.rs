//! A value on its way into a store's memory. One thread fetches it, and others wait for it or pass it on meanwhile.

use std::{
    fs::File,
    io::{self, Read},
    sync::{Arc, mpsc},
};

use parking_lot::{Condvar, Mutex};

use crate::model::{Failure, value_messages::Contact};

/// What the fetching thread is told.
pub enum Notice {
    Source(Contact),
    /// The bytes that the source was asked to send, for the transfer with this number.
    Supplied(u64, Box<dyn Read + Send>),
    Lost(String),
}

pub struct Arrival {
    pub size: u64,
    notices: mpsc::Sender<Notice>,
    progress: Mutex<Progress>,
    changed: Condvar,
}

#[derive(Default)]
struct Progress {
    /// The memory that is being filled, and how far it is.
    filled: Option<(Arc<File>, u64)>,
    outcome: Option<Result<Arc<File>, Failure>>,
}

impl Arrival {
    pub fn new(size: u64) -> (Arc<Self>, mpsc::Receiver<Notice>) {
        let (notices, receiver) = mpsc::channel();
        (Arc::new(Self { size, notices, progress: Mutex::default(), changed: Condvar::new() }), receiver)
    }

    pub fn tell(&self, notice: Notice) {
        // An error means that the fetch is over.
        _ = self.notices.send(notice);
    }

    pub fn advance(&self, memory: &Arc<File>, bytes: u64) {
        self.progress.lock().filled = Some((memory.clone(), bytes));
        self.changed.notify_all();
    }

    pub fn finish(&self, outcome: Result<Arc<File>, Failure>) {
        let filled = outcome.clone().ok().map(|memory| (memory, self.size));
        *self.progress.lock() = Progress { filled, outcome: Some(outcome) };
        self.changed.notify_all();
    }

    pub fn wait(&self) -> Result<Arc<File>, Failure> {
        let mut progress = self.progress.lock();
        self.changed.wait_while(&mut progress, |progress| progress.outcome.is_none());
        progress.outcome.clone().expect("it was waited for")
    }

    /// Waits until this many bytes have come, and returns the memory that they are in.
    pub fn wait_for(&self, wanted: u64) -> io::Result<Arc<File>> {
        let mut progress = self.progress.lock();
        loop {
            match &*progress {
                Progress { filled: Some((memory, bytes)), .. } if *bytes >= wanted => return Ok(memory.clone()),
                Progress { outcome: Some(_), .. } => return Err(io::Error::other("the value did not arrive here")),
                _ => self.changed.wait(&mut progress),
            }
        }
    }
}
