//! Running a command as a task. Its result is reported only after all of its processes are gone.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            ffi::{OsStrExt, OsStringExt},
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open},
};
use smallvec::SmallVec;

use super::{
    handler::Call,
    ledger::{Assignment, Outcome},
    output::Sink,
    tree::Tree,
    worker::Worker,
};
use crate::model::{Channel, Failure, FailureKind, Program, limits};
use crate::wire::values::id_text;

/// How long what a command left running may go on writing to its output, as `cmd > >(gzip)` needs to.
const LINGER: Duration = Duration::from_secs(2);
/// How often processes that were signalled are looked for.
const POLL: Duration = Duration::from_millis(5);
const PIPE_BYTES: usize = 64 << 10;

pub fn run(worker: &Worker, assignment: &Assignment, args: &[String], append_item: bool) -> Outcome {
    let call = Call { worker, assignment };
    let mut command = prepare(&call, args, append_item);
    let (child, pipes) = match spawn(&mut command) {
        Ok(started) => started,
        Err(error) => return Outcome::failed(why_not_started(&call, args, &error)),
    };
    let group = Pid::from_child(&child);
    let mut running = Running { call: &call, child, group, pipes, sink: Sink::new(worker, assignment) };
    let failure = match running.supervise(command) {
        Ok(status) => failure_of(status),
        Err(error) => {
            running.tree().signal(Signal::KILL);
            _ = running.child.wait();
            Some(
                FailureKind::Crashed
                    .because(format!("node {} lost track of the command: {error}", worker.node.spec.name)),
            )
        }
    };
    worker
        .node
        .guardian
        .note(worker.number, None)
        .unwrap_or_else(|error| tracing::warn!(%error, "cannot update the guardian's table"));
    running.sink.finish(failure)
}

fn prepare(call: &Call, args: &[String], append_item: bool) -> Command {
    let item = Some(&call.payload()[..]).filter(|item| !item.is_empty());
    let with_item = |arg: &String| match item {
        Some(item) => {
            OsString::from_vec(arg.split(Program::PLACEHOLDER).map(str::as_bytes).collect::<Vec<_>>().join(item))
        }
        None => arg.into(),
    };
    let is_appended = append_item && !args.iter().any(|arg| arg.contains(Program::PLACEHOLDER));
    let mut command = Command::new(with_item(&args[0]));
    command.args(args[1..].iter().map(with_item)).args(item.filter(|_| is_appended).map(OsStr::from_bytes));
    for (name, value) in
        [("BILLET_ITEM", item.map(|item| OsStr::from_bytes(item).to_owned()))].into_iter().chain(call.environment())
    {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    if let Some(workdir) = &call.assignment.context.job.spec.workdir {
        command.current_dir(workdir);
    }
    command.stdin(Stdio::null()).process_group(0);
    command
}

/// The command keeps the writing ends of the pipes open until it is dropped.
fn spawn(command: &mut Command) -> io::Result<(Child, [Option<OwnedFd>; 2])> {
    let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
    Ok((command.stdout(to_stdout).stderr(to_stderr).spawn()?, [Some(stdout.into()), Some(stderr.into())]))
}

/// What is the item's fault is the task's own failure. Anything else may be different on another node.
fn why_not_started(call: &Call, args: &[String], error: &io::Error) -> Failure {
    let (node, item) = (&call.worker.node.spec.name, call.payload());
    let missing_workdir =
        call.assignment.context.job.spec.workdir.as_ref().filter(|workdir| !Path::new(workdir).is_dir());
    let (kind, message) = match missing_workdir {
        _ if item.contains(&0) => {
            (FailureKind::Failed, "the item has a NUL byte, which no command can be given; see --null".into())
        }
        _ if error.kind() == io::ErrorKind::ArgumentListTooLong => (
            FailureKind::Failed,
            format!("the item, of {} bytes, makes the command too long for the system", item.len()),
        ),
        Some(workdir) => {
            (FailureKind::CannotStart, format!("node {node} has no directory {workdir}; choose another with --workdir"))
        }
        None if !item.is_empty() && args[0].contains(Program::PLACEHOLDER) => {
            (FailureKind::Failed, format!("node {node} cannot start it: {error}"))
        }
        None => (FailureKind::CannotStart, format!("node {node} cannot start {:?}: {error}", args[0])),
    };
    Failure { kind, message, exit_code: Some(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }) }
}

fn failure_of(status: ExitStatus) -> Option<Failure> {
    match (status.code(), status.signal()) {
        (Some(0), _) => None,
        (Some(code), _) => {
            Some(Failure { kind: FailureKind::Failed, message: format!("exit status {code}"), exit_code: Some(code) })
        }
        (None, signal) => Some(Failure {
            kind: FailureKind::Crashed,
            message: format!("ended by {status}"),
            exit_code: signal.map(|signal| 128 + signal),
        }),
    }
}

struct Running<'a> {
    call: &'a Call<'a>,
    child: Child,
    group: Pid,
    /// Standard output and error, until they are closed.
    pipes: [Option<OwnedFd>; 2],
    sink: Sink<'a>,
}

impl Running<'_> {
    fn supervise(&mut self, command: Command) -> io::Result<ExitStatus> {
        let worker = self.call.worker;
        worker.node.guardian.note(worker.number, Some(self.group))?;
        let exit = pidfd_open(self.group, PidfdFlags::empty())?;
        while !self.call.is_cancelled() && !self.pump(Some(&exit), None)? {}
        // Only now can the pipes close, so a quiet command wakes this thread once and not three times.
        drop(command);

        let mut lingered = Duration::ZERO;
        while !self.call.is_cancelled() && self.has_open_pipes() && lingered < LINGER {
            // Time spent waiting for the owner does not count.
            self.sink.wait_for_room();
            let started = Instant::now();
            self.pump(None, Some(LINGER - lingered))?;
            lingered += started.elapsed();
        }
        let has_exited = self.child.try_wait()?.is_some();
        if !has_exited || self.call.is_cancelled() || self.has_open_pipes() || !Tree::group_is_empty(self.group) {
            self.end_tree()?;
        }
        self.child.wait()
    }

    fn has_open_pipes(&self) -> bool {
        self.pipes.iter().any(Option::is_some)
    }

    fn tree(&self) -> Tree {
        Tree::new(self.group, id_text(self.call.settings().caller.parent))
    }

    /// TERM, a grace, then KILL, and then what is left in the pipes.
    fn end_tree(&mut self) -> io::Result<()> {
        let (mut tree, started) = (self.tree(), Instant::now());
        tree.signal(Signal::TERM);
        while started.elapsed() < limits::STOP_GRACE
            && !(tree.known_members_ended() && {
                tree.find();
                tree.known_members_ended()
            })
        {
            self.pump(None, Some(POLL))?;
        }
        // A process that this user may not signal is not waited for without end.
        while !tree.known_members_ended() && started.elapsed() < limits::STOP_GRACE * 30 && tree.signal(Signal::KILL) {
            std::thread::sleep(POLL);
        }
        for (position, pipe) in std::mem::take(&mut self.pipes).into_iter().enumerate() {
            let Some(pipe) = pipe else { continue };
            let mut left = rustix::io::ioctl_fionread(&pipe)? as usize;
            while left > 0 {
                left = self.read(position, &pipe)?.map_or(0, |count| left.saturating_sub(count));
            }
        }
        Ok(())
    }

    /// Waits for output, an interrupt, the exit or the time-out, and passes output on. Returns whether it was the exit.
    fn pump(&mut self, exit: Option<&OwnedFd>, timeout: Option<Duration>) -> io::Result<bool> {
        // An interrupt that has been seen stays readable, and must not end the waits of the grace.
        let was_interrupted = self.call.is_cancelled();
        let interrupt = (!was_interrupted).then(|| self.call.worker.interrupt.descriptor.as_fd());
        let has_room = self.sink.wait_for_room();
        let timeout = if was_interrupted { timeout.min(Some(POLL)).or(Some(POLL)) } else { timeout };
        let [stdout, stderr] = self.pipes.each_ref().map(|pipe| pipe.as_ref().filter(|_| has_room).map(AsFd::as_fd));
        let sources = [stdout, stderr, exit.map(AsFd::as_fd), interrupt];
        let mut events: SmallVec<[_; 4]> =
            sources.iter().flatten().map(|source| PollFd::from_borrowed_fd(*source, PollFlags::IN)).collect();
        match poll(&mut events, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut happened = events.into_iter().map(|event| event.revents());
        let [stdout, stderr, exit, _] =
            sources.map(|source| source.and_then(|_| happened.next()).unwrap_or(PollFlags::empty()));
        drop(happened);
        for (position, flags) in [stdout, stderr].into_iter().enumerate().filter(|(_, flags)| !flags.is_empty()) {
            if let Some(pipe) = self.pipes[position].take().filter(|_| flags.contains(PollFlags::IN)) {
                self.pipes[position] = self.read(position, &pipe)?.map(|_| pipe);
            }
        }
        Ok(!exit.is_empty())
    }

    /// Returns how much was read, or `None` at the end.
    fn read(&mut self, position: usize, pipe: &OwnedFd) -> io::Result<Option<usize>> {
        let mut buffer = [std::mem::MaybeUninit::uninit(); PIPE_BYTES];
        let (data, _) = rustix::io::read(pipe, &mut buffer)?;
        self.sink.write([Channel::Stdout, Channel::Stderr][position], data);
        Ok(Some(data.len()).filter(|count| *count > 0))
    }
}
