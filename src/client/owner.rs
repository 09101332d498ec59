//! Owners and their jobs: the handles that programs use, and the task that keeps the stream going.

use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    Client, Link,
    book::{Book, Event},
    session::{self, Backoff, Session},
};
use crate::{
    model::{
        Channel, Detail, Error, ErrorKind, GroupRequest, JobId, JobSpec, OutputChunk, OwnerId, Result, TaskResult,
        limits,
        messages::{FromOwner, ToOwner},
    },
    wire::{api, values::random_id},
};

/// How long an owner that is leaving tries to say so. After that, the server's time-out ends it.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server that is reached but not ready gets to welcome a new owner.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
enum Status {
    Starting,
    Connected,
    /// Trying to get back, after this error.
    Away(Error),
    Ended(Error),
}

struct State {
    book: Book,
    readers: FxHashMap<JobId, Waker>,
    /// Whether any server has been reached.
    has_begun: bool,
    end: Option<Error>,
}

struct Shared {
    state: Mutex<State>,
    wake: Arc<Notify>,
    status: watch::Sender<Status>,
    leaving: Notify,
}

impl Shared {
    /// Changes the state, and wakes whoever has something to do about it.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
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

    fn leave(&self) {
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
            messages.into_iter().for_each(|message| state.book.hear(message));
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
struct Lifetime(Arc<Shared>);

impl Drop for Lifetime {
    fn drop(&mut self) {
        self.0.leave();
    }
}

/// A connected client. Its jobs and groups end when it does, and outlast restarts of the server.
#[derive(Clone)]
pub struct Owner {
    id: OwnerId,
    client: Client,
    shared: Arc<Shared>,
    _lifetime: Arc<Lifetime>,
}

impl Owner {
    pub(super) async fn connect(client: Client) -> Result<Self> {
        let id = OwnerId(random_id());
        let state = State {
            book: Book::new(id, client.settings.caller.parent),
            readers: FxHashMap::default(),
            has_begun: false,
            end: None,
        };
        let (status, wake, leaving) = (watch::Sender::new(Status::Starting), Arc::default(), Notify::new());
        let shared = Arc::new(Shared { state: Mutex::new(state), wake, status, leaving });
        tokio::spawn(shared.clone().run(client.clone()));
        let owner = Self { id, client, _lifetime: Arc::new(Lifetime(shared.clone())), shared };
        match owner.status_when(|status| !matches!(status, Status::Starting)).await {
            Status::Ended(error) => Err(error),
            _ => Ok(owner),
        }
    }

    async fn status_when(&self, is_wanted: impl Fn(&Status) -> bool) -> Status {
        self.shared.status.subscribe().wait_for(is_wanted).await.expect("the owner holds the sender").clone()
    }

    pub fn id(&self) -> OwnerId {
        self.id
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// As [`Client::create_or_get`], but a group that this creates ends with the owner.
    pub async fn create_or_get(&self, request: GroupRequest, wait: Duration) -> Result<api::CreateOrGetResponse> {
        self.client.create_or_get(GroupRequest { owner: Some(self.id), ..request }, wait).await
    }

    /// Opens a job. If the server refuses it, each of its tasks fails with the reason. A gang comes with its tasks.
    pub fn open(&self, spec: JobSpec) -> Result<Job> {
        let spec: JobSpec = api::JobSpec::from(&self.client.settings.caller.place(spec)).try_into()?;
        let id = JobId(random_id());
        self.shared.update(|state| state.book.open(id, Arc::new(spec)));
        Ok(Job { id, owner: self.clone(), events: VecDeque::new(), output: FxHashMap::default() })
    }

    /// Waits until the server has been out of reach for this long, and returns the latest error.
    pub async fn outage(&self, longer_than: Duration) -> Error {
        loop {
            self.status_when(|status| matches!(status, Status::Away(_))).await;
            if tokio::time::timeout(longer_than, self.connected()).await.is_err()
                && let Status::Away(error) = &*self.shared.status.borrow()
            {
                return error.clone();
            }
        }
    }

    /// Waits until the owner has a stream to the server.
    pub async fn connected(&self) {
        self.status_when(|status| matches!(status, Status::Connected)).await;
    }

    /// Ends the owner's jobs and groups, and waits for the server to confirm. Dropping every handle does the same
    /// without the wait.
    pub async fn close(&self) {
        self.shared.leave();
        self.status_when(|status| matches!(status, Status::Ended(_))).await;
    }
}

/// An owned job. Dropping it ends its tasks.
///
/// Submitting never waits: tasks past the server's credit queue up in this process. Reading is what paces the work. An
/// owner with 32 MiB of unread events, in all of its jobs together, gets no more until some are read.
pub struct Job {
    id: JobId,
    owner: Owner,
    events: VecDeque<Event>,
    /// What `result` has gathered for unfinished tasks.
    output: FxHashMap<u64, Vec<OutputChunk>>,
}

fn check_payload(payload: &Bytes) -> Result<()> {
    limits::check("bytes in a payload", payload.len(), limits::PAYLOAD_BYTES)
}

impl Job {
    pub fn id(&self) -> JobId {
        self.id
    }

    /// Adds a task and returns its index. They count from 0.
    pub fn submit(&self, payload: impl Into<Bytes>) -> Result<u64> {
        let payload = payload.into();
        check_payload(&payload)?;
        Ok(self.owner.shared.update(|state| state.book.submit(self.id, [payload])).start)
    }

    /// Adds a task for each payload, all or none, and returns their indexes.
    pub fn submit_all(&self, payloads: impl IntoIterator<Item = impl Into<Bytes>>) -> Result<Range<u64>> {
        let payloads: Vec<Bytes> = payloads.into_iter().map(Into::into).collect();
        payloads.iter().try_for_each(check_payload)?;
        Ok(self.owner.shared.update(|state| state.book.submit(self.id, payloads)))
    }

    /// Cancels one task. It still gets a result, which is its own if it had just finished.
    pub fn cancel(&self, index: u64) {
        self.owner.shared.update(|state| state.book.cancel(self.id, Some(index)));
    }

    /// Cancels every unfinished task, and any that are submitted later.
    pub fn cancel_all(&self) {
        self.owner.shared.update(|state| state.book.cancel(self.id, None));
    }

    /// The next event. Fails only when the owner has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        poll_fn(|context| {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Ok(event));
            }
            self.owner.shared.update(|state| {
                state.book.take_events(self.id, &mut self.events);
                let outcome = self.events.pop_front().map(Ok).or_else(|| state.end.clone().map(Err));
                if outcome.is_none() {
                    state.readers.insert(self.id, context.waker().clone());
                }
                outcome.map_or(Poll::Pending, Poll::Ready)
            })
        })
        .await
    }

    /// The next task's result, with all of its output in it. To handle output as it comes, use [`Job::next`] instead.
    pub async fn result(&mut self) -> Result<TaskResult> {
        loop {
            match self.next().await? {
                Event::Finished(result) if self.output.is_empty() => return Ok(result),
                Event::Finished(result) => return Ok(self.with_whole_output(result)),
                Event::Output(chunk) => self.output.entry(chunk.index).or_default().push(chunk),
                Event::Waiting(_) | Event::NodeAvoided(_) => {}
            }
        }
    }

    fn with_whole_output(&mut self, mut result: TaskResult) -> TaskResult {
        if let (Some(chunks), Some(detail)) = (self.output.remove(&result.index), &mut result.detail) {
            let Detail { stdout, stderr, run, .. } = Arc::make_mut(detail);
            for (channel, end) in [(Channel::Stdout, stdout), (Channel::Stderr, stderr)] {
                let start = chunks.iter().filter(|chunk| chunk.run == *run && chunk.channel == channel);
                *end = start.map(|chunk| &chunk.data[..]).chain([&end[..]]).collect::<Vec<_>>().concat().into();
            }
        }
        result
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.owner.shared.update(|state| {
            state.readers.remove(&self.id);
            state.book.close(self.id);
        });
    }
}
