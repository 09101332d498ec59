//! Keeps a Python's [fork server](crate::worker::fork_server), and has it start workers.

use std::{
    env,
    ffi::OsString,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
    process::Pid,
};

use crate::{
    agent::os::child::{Child, Reap},
    worker::fork_server::Client,
};

/// A worker waits this long for a server that is starting. The wait cannot be cancelled, unlike an ordinary start.
const START_TIMEOUT: Duration = Duration::from_secs(1);

/// What a new process would inherit from the agent. A program that embeds one may change that.
type Surroundings = (Vec<(OsString, OsString)>, Option<PathBuf>);

fn surroundings() -> Surroundings {
    (env::vars_os().collect(), env::current_dir().ok())
}

/// It lives until its last worker has been reaped.
pub struct ForkServer {
    /// The connection, and whether the server has said that it is ready.
    client: Mutex<(Client, bool)>,
    surroundings: Surroundings,
    _process: Child,
}

pub enum Forked {
    Worker(Box<dyn Reap>),
    NotReady,
    /// The server is broken, or a new interpreter would differ from it.
    Outdated,
}

impl ForkServer {
    /// `start` starts the process with its end of the socket.
    pub fn start(start: impl FnOnce(OwnedFd) -> io::Result<Child>) -> io::Result<Arc<Self>> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let surroundings = surroundings();
        Ok(Arc::new(Self { client: Mutex::new((Client(ours), false)), surroundings, _process: start(theirs)? }))
    }

    /// Starts a worker with the command's variables. An error is that of the fork itself.
    pub fn fork(self: &Arc<Self>, command: &Command, descriptors: [BorrowedFd; 3]) -> io::Result<Forked> {
        if self.surroundings != surroundings() {
            return Ok(Forked::Outdated);
        }
        let timeout = Timespec::try_from(START_TIMEOUT).ok();
        let Some(mut guard) = self.client.try_lock_for(START_TIMEOUT) else { return Ok(Forked::NotReady) };
        let (client, is_ready) = &mut *guard;
        if !*is_ready && poll(&mut [PollFd::new(&client.0, PollFlags::IN)], timeout.as_ref()) != Ok(1) {
            return Ok(Forked::NotReady);
        }
        if !std::mem::replace(is_ready, true) && client.reply().is_err() {
            return Ok(Forked::Outdated);
        }
        Ok(match client.fork(command.get_envs(), descriptors).unwrap_or(Ok(None))? {
            Some(pid) => Forked::Worker(Box::new(Worker { pid, status: None, server: self.clone() })),
            None => Forked::Outdated,
        })
    }
}

struct Worker {
    pid: Pid,
    status: Option<ExitStatus>,
    server: Arc<ForkServer>,
}

impl Reap for Worker {
    fn pid(&self) -> Pid {
        self.pid
    }

    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none() {
            self.status = self.server.client.lock().0.reap(self.pid)?;
        }
        Ok(self.status)
    }

    fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.try_wait()? {
                return Ok(status);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
