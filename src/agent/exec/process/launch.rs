//! Starts a worker process with its socket.

use std::{
    ffi::OsString,
    io::{self, PipeWriter},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use command_fds::{CommandFdExt, FdMapping};
use parking_lot::Mutex;

use super::{
    fork_server::{ForkServer, Forked},
    socket::WorkerSocket,
    worker::{Process, Scratch},
};
use crate::{
    agent::{
        os::{
            child::{Child, Reap, spawn_with},
            guardian,
            stack::StackFile,
            tree::Mark,
        },
        task::{Call, NodeSetup},
    },
    model::limits,
    transport::variables,
    wire::values::random_id,
};

/// The variable that marks a worker process and everything below it.
const MARK: &str = "BILLET_WORKER";
/// Names a folder that the worker may make, and that is removed when the worker ends.
const SCRATCH: &str = "BILLET_SCRATCH";
/// Names the folder in which the worker may make a file for its stacks.
const STACKS: &str = "BILLET_STACKS";
/// The argument that makes Billet's Python worker a fork server.
const FORK_SERVER: &str = "fork-server";

/// How to start a handler's worker processes.
pub struct Launch {
    args: Vec<OsString>,
    /// Whether this is Billet's own Python worker, which serves one program and has a fork server.
    pub is_python: bool,
    fork_server: Mutex<Option<Arc<ForkServer>>>,
}

fn new_mark() -> (u64, Mark) {
    let id = random_id();
    (id, Mark { name: MARK, value: format!("{id:016x}") })
}

impl Launch {
    pub fn new(args: Vec<OsString>, is_python: bool) -> Self {
        Self { args, is_python, fork_server: Mutex::default() }
    }

    /// A Python worker runs in the virtual environment with its job's packages, if there is one.
    fn command(&self, virtual_environment: Option<PathBuf>) -> io::Result<Command> {
        let python = virtual_environment.filter(|_| self.is_python).map(|folder| folder.join("bin/python").into());
        let mut command = Command::new(python.as_ref().or(self.args.first()).ok_or(io::ErrorKind::NotFound)?);
        command.args(&self.args[1..]);
        Ok(command)
    }

    pub(super) fn start(&self, call: &Call) -> io::Result<Process> {
        let (node, (id, mark)) = (call.node, new_mark());
        let (ours, theirs) = UnixStream::pair()?;
        let job = &call.assignment.context.job;
        let scratch = Scratch {
            path: node.directory.scratch_folder().join(&mark.value),
            _environment: node.environments.hold(job),
        };
        let mut command = self.command(node.environments.virtual_environment(job))?;
        call.configure(&mut command);
        command.env(MARK, &mark.value).env(SCRATCH, &scratch.path).env(STACKS, node.directory.stacks_folder());
        let start = |outputs: [PipeWriter; 2]| {
            let descriptors = [theirs.as_fd(), outputs[0].as_fd(), outputs[1].as_fd()];
            if self.is_python
                && call.can_be_forked()
                && let Some(worker) = self.fork(&command, descriptors, node)?
            {
                return Ok(worker);
            }
            if self.is_python {
                // Python gets the socket as its standard input, and moves it to descriptor 3. Doing that here would take
                // a fork, which is slow when `billet.local()` runs in a large process.
                command.stdin(OwnedFd::from(theirs));
            } else {
                let socket = FdMapping { parent_fd: theirs.into(), child_fd: 3 };
                command.stdin(Stdio::null()).fd_mappings(vec![socket]).map_err(io::Error::other)?;
            }
            spawn_with(&mut command, outputs)
        };
        let child = Child::start(start, mark, &node.guardian)?;
        let exit_grace = if self.is_python { limits::EXIT_GRACE } else { Duration::ZERO };
        let stack = StackFile::of(&node.directory.stacks_folder(), child.pid());
        Ok(Process::new(id, child, WorkerSocket::new(ours, node.values.producer()), exit_grace, scratch, stack))
    }

    /// Returns `None` if the worker must be started in the ordinary way, which also reports why an interpreter fails.
    fn fork(
        &self,
        command: &Command,
        descriptors: [BorrowedFd; 3],
        node: &NodeSetup,
    ) -> io::Result<Option<Box<dyn Reap>>> {
        let server = self.fork_server(node)?;
        match server.fork(command, descriptors)? {
            Forked::Worker(worker) => return Ok(Some(worker)),
            Forked::NotReady => {}
            Forked::Outdated => _ = self.fork_server.lock().take_if(|current| Arc::ptr_eq(current, &server)),
        }
        Ok(None)
    }

    fn fork_server(&self, node: &NodeSetup) -> io::Result<Arc<ForkServer>> {
        let start = |socket| {
            let (_, mark) = new_mark();
            let mut command = self.command(None)?;
            command
                .arg(FORK_SERVER)
                .env(MARK, &mark.value)
                .env(guardian::MARK, &node.guardian.mark)
                .env_remove(variables::TOKEN);
            Child::spawn(command.stdin::<OwnedFd>(socket), mark, &node.guardian)
        };
        let mut current = self.fork_server.lock();
        match &*current {
            Some(server) => Ok(server.clone()),
            None => Ok(current.insert(ForkServer::start(start)?).clone()),
        }
    }

    /// Starts the fork server ahead of the first task. If that fails, the first task tries again.
    pub fn prepare(&self, node: &NodeSetup) {
        if self.is_python {
            _ = self.fork_server(node);
        }
    }

    pub fn close(&self) {
        self.fork_server.lock().take();
    }
}
