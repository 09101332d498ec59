//! A worker process's end of the protocol in `proto/billet/v1/worker.proto`, for a program that `billet agent --worker`
//! starts. It takes a pipeline of tasks or calls, and answers recalls and cancels on a thread of its own.

mod actor;
mod calls;
#[doc(hidden)]
pub mod fork_server;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::Arc,
    task::Poll,
    thread,
    time::Duration,
};

pub use actor::{Actor, Request, host};
use bytes::Bytes;
pub use calls::Flow;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, poll};

use self::calls::Streams;
use crate::{
    model::JobId,
    values::ValueAccess,
    wire::{
        api::{self, from_worker, to_worker},
        pieces::Pieces,
        worker_frames::{self, Reader},
    },
};

/// How long the thread that answers recalls sleeps between reads, and so how long a recall may go unread. Watching the
/// socket all the time would wake two threads for each message.
const WATCH_INTERVAL: Duration = Duration::from_millis(1);

/// The thread sleeps this long after it was woken for nothing in an actor. The ranks of a gang are all called at once,
/// and would otherwise each pay for a second thread's wake-up with almost every call.
const IDLE_ACTOR_INTERVAL: Duration = Duration::from_millis(5);

/// What the agent wants done next.
#[derive(Debug)]
pub enum Step {
    /// Keep this context for the job's tasks.
    Define(JobId, Bytes),
    Forget(JobId),
    /// The tasks that follow are of this job, and have these `BILLET_*` variables. An empty value means unset, and
    /// `BILLET_PARENT` needs each task's index added.
    Enter(JobId, BTreeMap<String, String>),
    /// Run this task, and call [`Worker::finish`].
    Run(to_worker::Task),
    /// Make an actor's object, and call [`Worker::constructed`]. Only the steps below follow.
    Construct(to_worker::Construct),
    /// Run this call, and call [`Worker::finish_call`].
    Call(to_worker::Call),
    /// End the call with this id, or call [`Worker::refuse_cancel`]. A worker that queues calls never gets this.
    Cancel(u64),
    /// The stream with this id may have room again. A worker that queues calls never gets this either.
    Resume(u64),
    /// Close the object, and call [`Worker::finish`].
    Close,
}

/// A worker's connection to its agent.
pub struct Worker(Arc<Shared>);

struct Shared {
    socket: UnixStream,
    /// The lock is held while writing too, so that results and the answers to recalls leave in the order in which they
    /// were decided.
    state: Mutex<State>,
    /// This is notified after each read, since a stream may have room again.
    has_read: Condvar,
}

#[derive(Default)]
struct State {
    reader: Reader,
    steps: VecDeque<Step>,
    is_running: bool,
    /// Whether `next` is waiting for the socket, so that nobody else may read it.
    is_waiting: bool,
    is_closed: bool,
    queues_calls: bool,
    streams: Streams,
    jobs_with_timeout: BTreeSet<JobId>,
    unsent: Pieces,
    values: Option<Arc<ValueAccess>>,
}

impl Worker {
    /// Says hello on the socket that the agent has passed as descriptor 3.
    pub fn start(socket: UnixStream) -> io::Result<Self> {
        Self::greet(socket, false)
    }

    /// Like `start`, for a worker that can host an actor too.
    pub fn start_for_actors(socket: UnixStream) -> io::Result<Self> {
        Self::greet(socket, true)
    }

    fn greet(socket: UnixStream, hosts_actors: bool) -> io::Result<Self> {
        // Processes that tasks start must not inherit the socket.
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
        let shared = Arc::new(Shared { socket, state: Mutex::default(), has_read: Condvar::new() });
        let hello = from_worker::Message::Hello(from_worker::Hello { answers_recalls: true, hosts_actors });
        shared.state.lock().send(&shared.socket, hello)?;
        let watched = shared.clone();
        thread::Builder::new().name("recalls".into()).spawn(move || watched.watch())?;
        Ok(Self(shared))
    }

    /// Waits for the next step. `None` means that the agent is done with this process.
    pub fn next(&self) -> io::Result<Option<Step>> {
        loop {
            if let Poll::Ready(step) = self.next_within(None)? {
                return Ok(step);
            }
        }
    }

    /// Like `next`, but stops waiting at a signal or after the time-out. This is for an interpreter, which runs its signal
    /// handlers only between calls.
    pub fn next_within(&self, timeout: Option<Duration>) -> io::Result<Poll<Option<Step>>> {
        let mut state = self.0.state.lock();
        loop {
            if let Some(step) = state.take_step() {
                return Ok(Poll::Ready(Some(step)));
            }
            // The lock is released, since other threads may be finishing calls.
            state.is_waiting = true;
            let is_readable = MutexGuard::unlocked(&mut state, || self.0.wait_until_readable(timeout));
            state.is_waiting = false;
            if !is_readable {
                return Ok(Poll::Pending);
            } else if !self.0.receive(&mut state)? {
                return Ok(Poll::Ready(None));
            }
        }
    }

    /// Returns the next step if it has been read already.
    pub fn next_if_ready(&self) -> Option<Step> {
        self.0.state.lock().take_step()
    }

    /// The node's value store. The worker has it once it has been sent a job or an actor.
    #[doc(hidden)]
    pub fn values(&self) -> io::Result<Arc<ValueAccess>> {
        self.0.state.lock().values.clone().ok_or_else(|| io::Error::other("the agent is older than this worker"))
    }

    /// Tells the agent that set-up for a job begins or ends, such as loading its code. That time does not count toward
    /// the time-out of the job's first task.
    pub fn set_preparing(&self, job: JobId, is_preparing: bool) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if !state.jobs_with_timeout.contains(&job) {
            return Ok(());
        }
        state.send(&self.0.socket, from_worker::Message::Preparing(is_preparing))
    }

    /// Reports the running task's value, and its error if it failed.
    pub fn finish(&self, value: Bytes, error: Option<String>) -> io::Result<()> {
        self.send_result(from_worker::Result { value, error, ..Default::default() })
    }

    fn send_result(&self, result: from_worker::Result) -> io::Result<()> {
        let mut state = self.0.state.lock();
        state.is_running = false;
        state.streams.end(result.id);
        state.send(&self.0.socket, from_worker::Message::Result(result))
    }
}

impl Step {
    fn is_work(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Call(_))
    }
}

impl Shared {
    /// Returns false once the socket is closed.
    fn receive(&self, state: &mut State) -> io::Result<bool> {
        let is_open = state.receive(&self.socket);
        state.is_closed = !matches!(is_open, Ok(true));
        self.has_read.notify_all();
        is_open
    }

    /// Waits with `poll`, since a blocking read would also be woken each time that the agent reads a result.
    fn wait_until_readable(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        !matches!(
            poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref()),
            Ok(0) | Err(rustix::io::Errno::INTR)
        )
    }

    /// Reads the socket while the main thread runs a task. Errors are left for the main thread, which meets them again
    /// and reports them.
    fn watch(&self) {
        loop {
            self.wait_until_readable(None);
            // If the lock is taken, the main thread is reading the socket or is about to start a task. Anything that it
            // leaves unread is read here after the sleep.
            let mut interval = WATCH_INTERVAL;
            match self.state.try_lock() {
                Some(state) if state.is_waiting && state.queues_calls => interval = IDLE_ACTOR_INTERVAL,
                Some(mut state) if !state.is_waiting => {
                    if !self.receive(&mut state).unwrap_or(false) {
                        return;
                    }
                }
                _ => {}
            }
            thread::sleep(interval);
        }
    }
}

impl State {
    fn note_access(&mut self, access: &[u8]) {
        if self.values.is_none() {
            self.values = ValueAccess::new(access).map(Arc::new);
        }
    }

    fn take_step(&mut self) -> Option<Step> {
        let step = self.steps.pop_front()?;
        self.is_running = step.is_work();
        Some(step)
    }

    /// Returns false once the socket is closed.
    fn receive(&mut self, socket: &UnixStream) -> io::Result<bool> {
        let is_open = self.reader.receive(socket)?.is_some();
        while let Some(api::ToWorker { message }) = self.reader.next()? {
            match message {
                Some(to_worker::Message::Define(to_worker::Define { job, context, has_timeout, value_access })) => {
                    self.note_access(&value_access);
                    if has_timeout {
                        self.jobs_with_timeout.insert(JobId(job));
                    }
                    self.steps.push_back(Step::Define(JobId(job), context));
                }
                Some(to_worker::Message::Forget(job)) => {
                    self.jobs_with_timeout.remove(&JobId(job));
                    self.steps.push_back(Step::Forget(JobId(job)));
                }
                Some(to_worker::Message::Run(to_worker::Run { job, tasks, env })) => {
                    if !env.is_empty() {
                        self.steps.push_back(Step::Enter(JobId(job), env));
                    }
                    self.steps.extend(tasks.into_iter().map(Step::Run));
                }
                Some(to_worker::Message::Recall(_)) => {
                    let mut has_oldest = self.is_running;
                    self.steps.retain(|step| !step.is_work() || !std::mem::replace(&mut has_oldest, true));
                    self.send(socket, from_worker::Message::Recalled(from_worker::Recalled {}))?;
                }
                Some(to_worker::Message::Construct(construct)) => {
                    self.note_access(&construct.value_access);
                    self.steps.push_back(Step::Construct(construct));
                }
                Some(to_worker::Message::Calls(to_worker::Calls { calls })) => self.add_calls(calls),
                Some(to_worker::Message::Cancel(id)) => self.cancel(socket, id)?,
                Some(to_worker::Message::Consumed(consumed)) => self.note_consumed(consumed),
                Some(to_worker::Message::Close(_)) => self.steps.push_back(Step::Close),
                None => {}
            }
        }
        Ok(is_open)
    }

    fn send(&mut self, mut socket: &UnixStream, message: from_worker::Message) -> io::Result<()> {
        worker_frames::encode(&api::FromWorker { message: Some(message) }, &mut self.unsent);
        while let Some(piece) = self.unsent.first() {
            socket.write_all(&std::mem::take(piece))?;
        }
        Ok(())
    }
}
