//! Starts a worker process with its socket.

use std::{
    ffi::OsString,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Command, Stdio},
    time::Duration,
};

use command_fds::{CommandFdExt, FdMapping};

use super::{
    socket::WorkerSocket,
    worker::{Process, Scratch},
};
use crate::{
    agent::{
        os::{child::Child, guardian, tree::Mark},
        task::{HIP_DEVICES, NodeSetup},
    },
    model::limits,
    transport::variables,
    wire::values::random_id,
};

/// The variable that marks a worker process and everything below it.
const MARK: &str = "BILLET_WORKER";
/// Names a folder that the worker may make, and that is removed when the worker ends.
const SCRATCH: &str = "BILLET_SCRATCH";

/// How to start a handler's worker processes.
pub struct Launch {
    pub args: Vec<OsString>,
    /// Whether this is Billet's own Python worker, which serves one program and can be sent variables after it starts.
    pub is_python: bool,
}

impl Launch {
    pub(super) fn start(&self, configure: impl FnOnce(&mut Command), node: &NodeSetup) -> io::Result<Process> {
        let id = random_id();
        let (ours, theirs) = UnixStream::pair()?;
        let mark = Mark { name: MARK, value: format!("{id:016x}") };
        let scratch = Scratch(node.directory.scratch_folder().join(&mark.value));
        let mut command = Command::new(self.args.first().ok_or(io::ErrorKind::NotFound)?);
        configure(command.args(&self.args[1..]));
        command.env(MARK, &mark.value).env(SCRATCH, &scratch.0);
        if self.is_python {
            // Python gets the socket as its standard input, and moves it to descriptor 3. Doing that here would take a
            // fork, which is slow when `billet.local()` runs in a large process.
            command.stdin(OwnedFd::from(theirs));
        } else {
            let socket = FdMapping { parent_fd: theirs.into(), child_fd: 3 };
            command.stdin(Stdio::null()).fd_mappings(vec![socket]).map_err(io::Error::other)?;
        }
        let child = Child::spawn(&mut command, mark, &node.guardian)?;
        let exit_grace = if self.is_python { limits::EXIT_GRACE } else { Duration::ZERO };
        Ok(Process::new(id, child, WorkerSocket::new(ours, node.values.producer()), exit_grace, scratch))
    }

    /// Starts an interpreter for whichever program comes next.
    pub fn start_spare(&self, node: &NodeSetup) -> io::Result<Process> {
        let configure = |command: &mut Command| {
            command
                .env(guardian::MARK, &node.guardian.mark)
                .env_remove(variables::TOKEN)
                .env_remove(variables::PARENT)
                .env_remove(HIP_DEVICES);
        };
        self.start(configure, node)
    }
}
