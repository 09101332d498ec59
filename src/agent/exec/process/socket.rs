//! The agent's end of a worker process's socket. It never blocks, so that a stuck process can still be ended.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Weak},
};

use bytes::Buf;
use rustix::{
    event::PollFlags,
    io::Errno,
    net::{SendFlags, send},
};

pub use crate::wire::api::from_worker::Result as TaskResult;
use crate::{
    agent::task::Call,
    model::{
        JobId, LeaseId, Task,
        messages::{JobDefinition, batches},
    },
    values::Producer,
    wire::{
        api::{self, from_worker, to_worker},
        pieces::Pieces,
        worker_frames::{self, Reader},
    },
};

/// A process keeps the contexts of at most this many jobs.
const KNOWN_JOBS: usize = 256;

pub enum Received {
    Hello,
    Result(TaskResult),
    Recalled,
    Preparing(bool),
}

pub struct WorkerSocket {
    socket: UnixStream,
    reader: Reader,
    unsent: Pieces,
    hello: Option<from_worker::Hello>,
    is_recalling: bool,
    is_closed: bool,
    /// The jobs that the process has been told of, oldest first.
    known: VecDeque<(JobId, Weak<JobDefinition>)>,
    /// The lease and the job whose variables were last sent to the process.
    place: Option<(LeaseId, JobId)>,
    values: Producer,
}

impl WorkerSocket {
    pub fn new(socket: UnixStream, values: Producer) -> Self {
        Self {
            socket,
            reader: Reader::default(),
            unsent: Pieces::default(),
            hello: None,
            is_recalling: false,
            is_closed: false,
            known: VecDeque::new(),
            place: None,
            values,
        }
    }

    /// Tells the process to exit.
    pub fn close(&self) {
        // It fails only if the process is gone.
        _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Makes the other end's writes fail too. What it has written can still be read.
    pub fn cut_off(&self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn has_greeted(&self) -> bool {
        self.hello.is_some()
    }

    /// Reads a Hello that came while the process was being ended, since its task may have started right after.
    pub fn look_for_hello(&mut self) {
        if !self.has_greeted() && self.receive().is_ok() {
            _ = self.next();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Whether the process may be sent tasks behind the running one. It may not during a recall, since the answer to
    /// the recall would seem to cover the new tasks too.
    pub fn takes_pipeline(&self) -> bool {
        self.hello.is_some_and(|hello| hello.answers_recalls) && !self.is_recalling
    }

    pub fn send(&mut self, mut message: to_worker::Message) {
        if let to_worker::Message::Define(to_worker::Define { value_access, .. })
        | to_worker::Message::Construct(to_worker::Construct { value_access, .. }) = &mut message
        {
            *value_access = self.values.access();
        }
        worker_frames::encode(&api::ToWorker { message: Some(message) }, &mut self.unsent);
    }

    /// Sends the call's task. If the process does not have the job's context, that is sent first.
    pub fn send_running(&mut self, call: &Call) {
        let job = &call.assignment.context.job;
        if !self.known.iter().any(|(id, _)| *id == job.job) {
            while let Some(at) = self.job_to_forget() {
                let (id, _) = self.known.remove(at).expect("it was just found");
                self.send(to_worker::Message::Forget(id.0));
            }
            self.known.push_back((job.job, Arc::downgrade(job)));
            let context = call.context().clone();
            let has_timeout = job.spec.timeout.is_some();
            self.send(to_worker::Message::Define(to_worker::Define {
                job: job.job.0,
                context,
                has_timeout,
                ..Default::default()
            }));
        }
        self.send_tasks(call, vec![call.assignment.task.clone()]);
    }

    fn job_to_forget(&self) -> Option<usize> {
        let ended = self.known.iter().position(|(_, job)| job.strong_count() == 0);
        ended.or((self.known.len() >= KNOWN_JOBS).then_some(0))
    }

    pub fn send_tasks(&mut self, call: &Call, tasks: Vec<Task>) {
        let lease = call.lease();
        let job = call.assignment.context.job.job;
        for batch in batches(tasks, Task::weight) {
            let has_moved = self.place.replace((lease, job)) != Some((lease, job));
            let env = if has_moved { call.changing_variables() } else { BTreeMap::new() };
            let tasks = batch.into_iter().map(|Task { index, attempt, payload, .. }| to_worker::Task {
                index,
                attempt,
                payload,
            });
            self.send(to_worker::Message::Run(to_worker::Run { job: job.0, tasks: tasks.collect(), env }));
        }
    }

    pub fn recall(&mut self) {
        if !std::mem::replace(&mut self.is_recalling, true) {
            self.send(to_worker::Message::Recall(to_worker::Recall {}));
        }
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(piece) = self.unsent.first() {
            match send(&self.socket, piece, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => piece.advance(count),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
                // The process has died. This is no error here, since its last messages must still be read.
                Err(Errno::PIPE | Errno::CONNRESET) => piece.clear(),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// What to wait for on the socket.
    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        (self.socket.as_fd(), if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    /// Reads what is there, and returns how much that was.
    pub fn receive(&mut self) -> io::Result<usize> {
        let count = self.reader.receive(&self.socket)?;
        self.is_closed = count.is_none();
        Ok(count.unwrap_or(0))
    }

    /// Returns the next message that has been read whole, whether or not it is due.
    pub fn next_unchecked(&mut self) -> io::Result<Option<from_worker::Message>> {
        while let Some(api::FromWorker { mut message }) = self.reader.next()? {
            if let Some(
                from_worker::Message::Result(TaskResult { value, .. })
                | from_worker::Message::Item(from_worker::Item { value, .. }),
            ) = &mut message
            {
                self.values.pin(value);
            }
            if message.is_some() {
                return Ok(message);
            }
        }
        Ok(None)
    }

    /// Returns the next message about tasks that has been read whole.
    pub fn next(&mut self) -> io::Result<Option<Received>> {
        let Some(message) = self.next_unchecked()? else { return Ok(None) };
        Ok(Some(match message {
            from_worker::Message::Hello(hello) if !self.has_greeted() => {
                self.hello = Some(hello);
                Received::Hello
            }
            from_worker::Message::Result(result) if self.has_greeted() => Received::Result(result),
            from_worker::Message::Recalled(_) if std::mem::take(&mut self.is_recalling) => Received::Recalled,
            from_worker::Message::Preparing(is_preparing) if self.has_greeted() => Received::Preparing(is_preparing),
            _ => return Err(io::Error::other("it must send Hello once and first, and Recalled only when asked")),
        }))
    }
}
