//! Keeps an owner's stream going, and its book behind a lock that the owner's handles share.

use std::{sync::Arc, task::Waker, time::Duration};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    Client, Link,
    book::Book,
    session::{self, Backoff, Session},
};
use crate::{
    model::{
        Error, ErrorKind, JobId, OwnerId, Result,
        messages::{FromOwner, ToOwner},
    },
    wire::api,
};

/// How long an owner that is leaving tries to say so. After that, the server's time-out ends it.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server that is reached but not ready gets to welcome a new owner.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Status {
    Starting,
    Connected,
    /// Trying to get back, after this error.
    Away(Error),
    Ended(Error),
}

pub struct State {
    pub book: Book,
    pub readers: FxHashMap<JobId, Waker>,
    /// Whether any server has been reached.
    has_begun: bool,
    pub end: Option<Error>,
}

pub struct Shared {
    state: Mutex<State>,
    wake: Arc<Notify>,
    pub status: watch::Sender<Status>,
    leaving: Notify,
}

impl Shared {
    /// Starts the task that keeps the stream going.
    pub fn start(id: OwnerId, client: Client) -> Arc<Self> {
        let book = Book::new(id, client.settings.caller.parent);
        let state = Mutex::new(State { book, readers: FxHashMap::default(), has_begun: false, end: None });
        let shared = Arc::new(Self {
            state,
            wake: Arc::default(),
            status: watch::Sender::new(Status::Starting),
            leaving: Notify::new(),
        });
        tokio::spawn(shared.clone().run(client));
        shared
    }

    /// Changes the state, and wakes whoever has something to do about it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        let State { book, readers, .. } = &mut *state;
        book.stirred.drain(..).filter_map(|job| readers.remove(&job)).for_each(Waker::wake);
        if book.has_urgent() {
            self.wake.notify_one();
        }
        outcome
    }

    /// Reconnects for as long as it takes: the tasks are safe here, and agents keep their results.
    async fn keep_connected(self: &Arc<Self>, client: &Client) -> Error {
        let (started, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let outcome = session::run(self, client.settings()).await;
            let (dismissal, was_welcomed, has_begun) =
                self.update(|state| (state.book.dismissal.clone(), state.book.was_ever_welcomed(), state.has_begun));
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

    async fn run(self: Arc<Self>, client: Client) {
        let given_up = async {
            self.leaving.notified().await;
            tokio::time::sleep(GOODBYE_TIMEOUT).await;
            ErrorKind::OwnerEnded.because("the owner is closed")
        };
        let error = tokio::select! { error = self.keep_connected(&client) => error, error = given_up => error };
        self.update(|state| {
            state.end = Some(error.clone());
            state.readers.drain().for_each(|(_, reader)| reader.wake());
        });
        self.status.send_replace(Status::Ended(error));
    }

    pub fn leave(&self) {
        self.update(|state| state.book.leave());
        self.leaving.notify_one();
    }
}

impl Session for Shared {
    type Said = FromOwner;
    type Heard = ToOwner;
    type Request = api::OwnRequest;
    type Response = api::OwnResponse;
    const PATH: &str = "/billet.v1.JobService/Own";

    fn wake(&self) -> &Arc<Notify> {
        &self.wake
    }

    fn begin(&self, _: &Link) -> Result<()> {
        self.update(|state| {
            state.has_begun = true;
            state.book.connect();
        });
        Ok(())
    }

    fn pull(&self) -> Vec<FromOwner> {
        self.state.lock().book.pull()
    }

    fn hear(&self, messages: Vec<ToOwner>) -> bool {
        let is_welcome = messages.iter().any(|message| matches!(message, ToOwner::Welcome(_)));
        let goes_on = self.update(|state| {
            for message in messages {
                state.book.hear(message);
            }
            state.book.dismissal.is_none()
        });
        if is_welcome {
            self.status.send_replace(Status::Connected);
        }
        goes_on
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.state.lock().book.heartbeat
    }

    fn end(&self) {
        self.state.lock().book.disconnect();
    }
}

/// Says goodbye when the last handle goes.
pub struct Lifetime(pub Arc<Shared>);

impl Drop for Lifetime {
    fn drop(&mut self) {
        self.0.leave();
    }
}
