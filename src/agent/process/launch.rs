//! Starting a worker process with its socket, and ending one that is idle.

use std::{
    ffi::OsString,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use command_fds::{CommandFdExt, FdMapping};

use super::{Process, conversation::Conversation};
use crate::{
    agent::{
        child::{Child, Outlet, Until},
        directory::Directory,
        environment::HIP_DEVICES,
        guardian::{self, Guardian},
        tree::Mark,
    },
    client::variables,
    model::{Channel, limits},
    wire::values::random_id,
};

/// The variable that marks a worker process and everything below it.
const MARK: &str = "BILLET_WORKER";
/// Names a folder that the worker may make, and that is removed when the worker ends.
const SCRATCH: &str = "BILLET_SCRATCH";

/// How to start a handler's worker processes.
pub struct Launch {
    pub args: Vec<OsString>,
    /// It is Billet's own Python worker, which serves one program and can be told its variables after it has started.
    pub is_python: bool,
}

/// Removes the worker's folder when it is dropped.
pub struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        // Most workers never make it.
        _ = std::fs::remove_dir_all(&self.0);
    }
}

/// Takes what a process prints while it has no task, which is no owner's to see.
struct Log;

impl Outlet for Log {
    fn wait_for_room(&self) -> bool {
        true
    }

    fn write(&mut self, _: Channel, data: &[u8]) {
        tracing::debug!(output = %data.escape_ascii(), "an idle worker process printed");
    }
}

impl Launch {
    pub(super) fn start(
        &self,
        configure: impl FnOnce(&mut Command),
        directory: &Directory,
        guardian: &Guardian,
    ) -> io::Result<Process> {
        let (id, (ours, theirs)) = (random_id(), UnixStream::pair()?);
        let mark = Mark { name: MARK, value: format!("{id:016x}") };
        let scratch = Scratch(directory.scratch_folder().join(&mark.value));
        let mut command = Command::new(self.args.first().ok_or(io::ErrorKind::NotFound)?);
        configure(command.args(&self.args[1..]));
        command.env(MARK, &mark.value).env(SCRATCH, &scratch.0);
        if self.is_python {
            // Python moves the socket itself. Doing it here takes a fork, which is slow in a large `billet.local()`.
            command.stdin(OwnedFd::from(theirs));
        } else {
            let socket = FdMapping { parent_fd: theirs.into(), child_fd: 3 };
            command.stdin(Stdio::null()).fd_mappings(vec![socket]).map_err(io::Error::other)?;
        }
        Ok(Process {
            id,
            child: Child::spawn(&mut command, mark, guardian)?,
            conversation: Conversation::new(ours),
            exit_grace: if self.is_python { limits::EXIT_GRACE } else { Duration::ZERO },
            set_up_due: None,
            has_exited: false,
            start_up: Default::default(),
            reported_start_up: None,
            _scratch: scratch,
        })
    }

    /// An interpreter that has run nothing, for whichever program comes next.
    pub fn start_spare(&self, directory: &Directory, guardian: &Guardian) -> io::Result<Process> {
        let configure = |command: &mut Command| {
            command
                .env(guardian::MARK, &guardian.mark)
                .env_remove(variables::TOKEN)
                .env_remove(variables::PARENT)
                .env_remove(HIP_DEVICES);
        };
        self.start(configure, directory, guardian)
    }
}

impl Process {
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Gives it back unless it has died while it was idle, in which case what it left behind is ended.
    pub(super) fn if_alive(mut self) -> Option<Self> {
        if self.child.pump(Until { exit: true, ..Until::after(Duration::ZERO) }, &mut Log).unwrap_or(true) {
            self.end();
            return None;
        }
        Some(self)
    }

    /// Closes its socket, gives it time to exit by itself, and then ends its tree.
    pub fn end(mut self) {
        self.conversation.close();
        let deadline = Instant::now() + self.exit_grace;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !self.child.pump(Until { exit: true, ..Until::after(left) }, &mut Log).unwrap_or(true)
        {}
        if let Err(error) = self.child.end_tree(&mut Log) {
            tracing::warn!(%error, "cannot end a worker process");
        }
    }
}
