//! Keeps an owner's stream going, and its state behind a lock that the owner's handles share.

use std::{
    sync::{Arc, LazyLock, OnceLock},
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::Instant,
};

use super::{direct::DirectConnections, needs::Needs, open_handle::OpenHandle, state::OwnerState};
use crate::{
    model::{
        Error, ErrorKind, HandleId, JobId, Location, OwnerId, Parent, Result,
        messages::{FromOwner, ToOwner},
    },
    system,
    transport::{
        Link, Settings,
        session::{self, Backoff, Session},
    },
    values::{Budget, ValueStore, Values},
    wire::api,
};

/// How long an owner that is leaving tries to say so. After that, the server's time-out ends it.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server that is reached but not ready gets to welcome a new owner.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How many values an owner fetches at once.
const FETCHES: usize = 8;
/// What an owner keeps of values in memory.
pub static VALUE_MEMORY_BYTES: LazyLock<u64> = LazyLock::new(|| system::usable_memory() / 4);

#[derive(Clone)]
pub enum Status {
    Starting,
    Connected,
    /// The owner is reconnecting after this error.
    Away(Error),
    Ended(Error),
}

pub struct Locked {
    pub state: OwnerState,
    pub readers: FxHashMap<JobId, Waker>,
    /// Whether any server has been reached.
    has_begun: bool,
    pub end: Option<Error>,
}

impl Locked {
    /// Returns the event, or the owner's end. With neither, the reader is woken by the next event of this job or handle.
    pub fn ready_or_wait<T>(&mut self, id: JobId, event: Option<T>, reader: &Context) -> Poll<Result<T>> {
        let outcome = event.map(Ok).or_else(|| self.end.clone().map(Err));
        if outcome.is_none() {
            self.readers.insert(id, reader.waker().clone());
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

pub struct Shared {
    id: OwnerId,
    locked: Mutex<Locked>,
    wake: Arc<Notify>,
    pub status: watch::Sender<Status>,
    leaving: Notify,
    pub(super) needs: Arc<Needs>,
    /// The server's own owner has no value store.
    pub(super) values: OnceLock<Arc<ValueStore>>,
    pub(super) fetches: Semaphore,
    pub(super) direct: DirectConnections,
}

impl Shared {
    /// The caller must connect it to a server, as `run` does.
    pub fn new(id: OwnerId, parent: Option<Parent>) -> Arc<Self> {
        let state = OwnerState::new(id, parent);
        let needs = state.needs.clone();
        let locked = Mutex::new(Locked { state, readers: FxHashMap::default(), has_begun: false, end: None });
        Arc::new(Self {
            id,
            locked,
            wake: needs.wake_stream.clone(),
            status: watch::Sender::new(Status::Starting),
            leaving: Notify::new(),
            needs,
            values: OnceLock::new(),
            fetches: Semaphore::new(FETCHES),
            direct: DirectConnections::default(),
        })
    }

    pub fn start_value_store(&self, settings: &Settings) -> std::io::Result<()> {
        let budget = Budget {
            memory_bytes: *VALUE_MEMORY_BYTES,
            disk_bytes: u64::MAX,
            folder: std::env::temp_dir(),
            title: "this program".into(),
            remedy: "set TMPDIR to a larger disk",
        };
        let values = ValueStore::start(budget, settings.clone(), self.wake.clone())?;
        self.values.get_or_init(|| values.clone());
        self.locked.lock().state.put = Some(Box::new(move |parts| values.put(parts)));
        Ok(())
    }

    /// Changes the state, and wakes whoever has something to do about it.
    pub fn update<T>(&self, change: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked);
        let Locked { state, readers, .. } = &mut *locked;
        state.take_jobs_with_events().filter_map(|job| readers.remove(&job)).for_each(Waker::wake);
        if state.has_urgent() {
            self.wake.notify_one();
        }
        outcome
    }

    /// Returns `None` if the handle has been closed.
    pub(super) fn change_handle<T>(&self, id: HandleId, change: impl FnOnce(&mut OpenHandle) -> T) -> Option<T> {
        self.update(|locked| locked.state.change_handle(id, change))
    }

    /// Reconnects for as long as it takes: the tasks are safe here, and agents keep their results.
    async fn keep_connected(self: &Arc<Self>, settings: &Settings) -> Error {
        let started = Instant::now();
        let mut backoff = Backoff::default();
        loop {
            let outcome = session::run(self, settings).await;
            let (dismissal, was_welcomed, has_begun) = self.update(|locked| {
                (locked.state.dismissal().map(str::to_owned), locked.state.was_ever_welcomed(), locked.has_begun)
            });
            let error = match (dismissal, outcome) {
                (None, Err(error)) => error,
                (reason, _) => {
                    return ErrorKind::OwnerEnded
                        .because(format!("the server has ended this client's work: {}", reason.unwrap_or_default()));
                }
            };
            let is_starting = has_begun && error.kind == ErrorKind::Unavailable && started.elapsed() < START_TIMEOUT;
            if !(was_welcomed || is_starting) || matches!(error.kind, ErrorKind::Invalid | ErrorKind::Incompatible) {
                return error;
            }
            if was_welcomed && matches!(self.status.send_replace(Status::Away(error)), Status::Connected) {
                backoff = Backoff::default();
            }
            backoff.wait().await;
        }
    }

    /// Keeps the stream going until the owner has ended.
    pub async fn run(self: Arc<Self>, settings: Arc<Settings>) {
        let given_up = async {
            self.leaving.notified().await;
            tokio::time::sleep(GOODBYE_TIMEOUT).await;
            ErrorKind::OwnerEnded.because("the owner is closed")
        };
        let error = tokio::select! { error = self.keep_connected(&settings) => error, error = given_up => error };
        self.finish(error);
    }

    /// Tells all who wait that the owner has ended.
    pub fn finish(&self, error: Error) {
        self.update(|locked| {
            locked.end = Some(error.clone());
            locked.readers.drain().for_each(|(_, reader)| reader.wake());
            locked.state.wake_readers_of_futures();
        });
        self.values.get().inspect(|values| values.close());
        self.status.send_replace(Status::Ended(error));
    }

    pub fn leave(&self) {
        self.update(|locked| locked.state.leave());
        self.leaving.notify_one();
    }
}

impl Session for Shared {
    type Outgoing = FromOwner;
    type Incoming = ToOwner;
    type Request = api::OwnRequest;
    type Response = api::OwnResponse;
    const PATH: &str = "/billet.v1.JobService/Own";

    fn wake(&self) -> &Arc<Notify> {
        &self.wake
    }

    fn begin(&self, _: &Link) -> Result<()> {
        self.update(|locked| {
            locked.has_begun = true;
            locked.state.connect();
        });
        Ok(())
    }

    fn take_outgoing(&self) -> Vec<FromOwner> {
        // The store's messages are taken first and sent last, so that the server knows a value before it is asked for it.
        let of_store = self.values.get().map_or(Vec::new(), |values| values.take_outgoing());
        let mut messages = self.update(|locked| locked.state.take_outgoing());
        messages.extend(of_store.into_iter().map(FromOwner::Values));
        messages
    }

    fn receive(&self, messages: Vec<ToOwner>) -> bool {
        let is_welcome = messages.iter().any(|message| matches!(message, ToOwner::Welcome(_)));
        let goes_on = self.update(|locked| {
            for message in messages {
                match (&message, self.values.get()) {
                    (ToOwner::Welcome(_), Some(values)) => values.welcome(Location::Owner(self.id)),
                    (ToOwner::Values(message), Some(values)) => values.receive(message.clone()),
                    _ => {}
                }
                locked.state.receive(message);
            }
            locked.state.dismissal().is_none()
        });
        if is_welcome {
            self.status.send_replace(Status::Connected);
        }
        goes_on
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.locked.lock().state.heartbeat()
    }

    fn end(&self) {
        self.locked.lock().state.disconnect();
        self.values.get().inspect(|values| values.disconnect());
    }
}

/// Ends the owner when its last handle is dropped, by sending the server a Goodbye.
pub struct Lifetime(pub Arc<Shared>);

impl Drop for Lifetime {
    fn drop(&mut self) {
        self.0.leave();
    }
}
