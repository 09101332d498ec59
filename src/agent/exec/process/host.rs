//! What hosts an actor's member: a worker process, or a thread of the agent that speaks the same protocol.
//!
//! A task's thread blocks on its process. A host is waited for on the agent's runtime instead, so an idle actor costs no
//! thread, and a call passes through no more threads than it must.

use std::{
    future::pending,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::Duration,
};

use bytes::Bytes;
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Launch, explain,
    socket::WorkerSocket,
    worker::{Breakdown, Process},
};
use crate::{
    agent::{
        os::child::{OutputSink, Until},
        state::Patience,
        task::{Call, NodeSetup},
    },
    model::{Channel, Failure, FailureKind},
    system::readiness::register,
    wire::{
        api::{from_worker, to_worker},
        worker_frames::READ_BYTES,
    },
};

pub struct Host {
    /// A copy of the socket, which is watched only for reading. Watching it for writing too would wake the agent each
    /// time that the other end reads.
    readable: AsyncFd<OwnedFd>,
    body: Body,
}

enum Body {
    /// The descriptor is ready when the process has printed or exited.
    Process(Box<Process>, AsyncFd<OwnedFd>),
    Thread(Box<WorkerSocket>),
}

/// What a host has done. It printed before it sent the messages.
#[derive(Default)]
pub struct Heard {
    pub printed: Vec<(Channel, Bytes)>,
    pub messages: Vec<from_worker::Message>,
    /// What followed the messages could not be decoded.
    pub problem: Option<io::Error>,
    pub is_gone: bool,
}

impl Heard {
    /// Lists what came through the pipes, and what concurrent calls have sent as messages.
    pub fn output(&self) -> impl Iterator<Item = (Channel, &Bytes)> {
        let sent = self.messages.iter().filter_map(|message| match message {
            from_worker::Message::Printed(it) => {
                Some((if it.is_stderr { Channel::Stderr } else { Channel::Stdout }, &it.data))
            }
            _ => None,
        });
        self.printed.iter().map(|(channel, data)| (*channel, data)).chain(sent)
    }

    fn take_messages(&mut self, socket: &mut WorkerSocket) {
        while let Some(next) = socket.next_unchecked().transpose() {
            match next {
                Ok(message) => self.messages.push(message),
                Err(error) => return self.problem = Some(error),
            }
        }
    }
}

impl OutputSink for Heard {
    fn wait_for_room(&self) -> bool {
        true
    }

    fn write(&mut self, channel: Channel, data: &[u8]) {
        if !data.is_empty() {
            self.printed.push((channel, Bytes::copy_from_slice(data)));
        }
    }
}

/// Passes output on as it comes, so that a process that prints while it is being ended takes no memory.
struct Forward<F>(F);

impl<F: FnMut(Channel, &[u8])> OutputSink for Forward<F> {
    fn wait_for_room(&self) -> bool {
        true
    }

    fn write(&mut self, channel: Channel, data: &[u8]) {
        if !data.is_empty() {
            self.0(channel, data);
        }
    }
}

fn watch(socket: &WorkerSocket, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    register(socket.interest().0.try_clone_to_owned()?, interest)
}

impl Host {
    pub fn start(call: &Call, launch: &Launch) -> io::Result<Self> {
        let process = launch.start(call)?;
        let readable = watch(&process.socket, Interest::READABLE)?;
        let events = register(process.child.events()?, Interest::READABLE)?;
        Ok(Self { readable, body: Body::Process(process.into(), events) })
    }

    /// `socket` is the other end of the one that a thread serves.
    pub fn of_thread(socket: UnixStream, node: &NodeSetup) -> io::Result<Self> {
        let socket = WorkerSocket::new(socket, node.values.producer());
        Ok(Self { readable: watch(&socket, Interest::READABLE)?, body: Body::Thread(socket.into()) })
    }

    pub fn pid(&self) -> u32 {
        match &self.body {
            Body::Process(process, _) => process.child.pid(),
            Body::Thread(_) => std::process::id(),
        }
    }

    /// Sends as much as the socket takes. `listen` sends the rest.
    pub fn send(&mut self, messages: Vec<to_worker::Message>) -> io::Result<()> {
        let socket = self.body.socket();
        for message in messages {
            socket.send(message);
        }
        socket.flush()
    }

    /// Waits until the host has done something, or more can be sent. With `may_read` false, it only waits for the latter.
    /// It is safe to cancel.
    pub async fn listen(&mut self, may_read: bool) -> io::Result<Heard> {
        let socket = self.body.socket();
        let is_flushed = socket.is_flushed();
        let writable = (!is_flushed).then(|| watch(socket, Interest::WRITABLE).ok()).flatten();
        let room = async {
            match &writable {
                _ if is_flushed => pending().await,
                Some(writable) => _ = writable.writable().await,
                // The node is short of descriptors.
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        };
        let events = if let Body::Process(_, events) = &self.body { Some(events) } else { None };
        let has_events = async { if let Some(events) = events { events.readable().await } else { pending().await } };
        let mut heard = Heard::default();
        let mut socket_ready = tokio::select! {
            biased;
            ready = self.readable.readable(), if may_read => Some(ready?),
            ready = has_events, if may_read => {
                ready?.clear_ready();
                None
            }
            () = room => return Ok(heard),
        };
        let socket = self.body.socket();
        if socket.receive()? < READ_BYTES
            && let Some(ready) = &mut socket_ready
        {
            ready.clear_ready();
        }
        heard.is_gone = socket.is_closed();
        heard.take_messages(socket);
        // The pipes are read second, so that all that a call has printed is there when its result is.
        if let Body::Process(process, _) = &mut self.body {
            let now = Until { exit: true, ..Until::after(Duration::ZERO) };
            heard.is_gone |= process.child.wait_and_forward(now, &mut heard)?;
        }
        Ok(heard)
    }

    /// Ends the process's tree, and blocks until it is gone. Returns its last messages, and how it ended. A thread
    /// cannot be killed, and exits once its running call has returned.
    pub fn end(
        mut self,
        patience: Patience,
        grace: impl Fn() -> Duration,
        problem: Option<io::Error>,
        print: impl FnMut(Channel, &[u8]),
    ) -> (Heard, Failure) {
        let exit = match &mut self.body {
            Body::Process(process, _) => {
                let sink = &mut Forward(print);
                if patience == Patience::LetExit {
                    process.let_exit(sink);
                }
                let status = process.child.end_tree(grace, sink);
                explain(problem.map_or(Breakdown::Died, Breakdown::Misbehaved), status).with_stack(process.stack.read())
            }
            Body::Thread(_) => {
                FailureKind::Crashed.because(problem.map_or("its thread panicked".into(), |it| it.to_string()))
            }
        };
        let socket = self.body.socket();
        socket.cut_off();
        while socket.receive().is_ok_and(|count| count > 0) {}
        let mut heard = Heard::default();
        heard.take_messages(socket);
        (heard, exit)
    }
}

impl Body {
    fn socket(&mut self) -> &mut WorkerSocket {
        match self {
            Self::Process(process, _) => &mut process.socket,
            Self::Thread(socket) => socket,
        }
    }
}
