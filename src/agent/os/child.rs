//! A child process with its output pipes: waiting on it, and ending its whole tree.

use std::{
    io::{self, PipeWriter},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, epoll, poll},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open},
};
use smallvec::SmallVec;

use super::{
    guardian::{Guardian, Watch},
    spawn::spawn,
    tree::{Mark, Tree},
};
use crate::{
    model::{Channel, Failure, FailureKind, limits},
    system::shortage,
};

/// How often to check whether signalled processes have ended.
const POLL: Duration = Duration::from_millis(5);
const PIPE_BYTES: usize = 64 << 10;

/// Where a child's output goes.
pub trait OutputSink {
    /// Waits until more can be written. Returns false if there is no room and the task must end.
    fn wait_for_room(&self) -> bool;
    fn write(&mut self, channel: Channel, data: &[u8]);
}

/// The events that end a wait. Output from the child always ends it too.
#[derive(Default)]
pub struct Until<'a> {
    pub exit: bool,
    pub interrupt: Option<BorrowedFd<'a>>,
    pub socket: Option<(BorrowedFd<'a>, PollFlags)>,
    pub timeout: Option<Duration>,
}

impl Until<'_> {
    pub fn after(timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..Self::default() }
    }
}

/// A child process. Dropping this kills the process and its tree, unless the process has exited.
pub struct Child {
    process: Unreaped,
    exit: OwnedFd,
    /// Standard output and error, until they are closed.
    pipes: [Option<OwnedFd>; 2],
    _watch: Watch,
}

/// A process whose status the agent can take: its own child, or one that was forked for it.
pub trait Reap: Send + Sync {
    fn pid(&self) -> Pid;
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>>;
    fn wait(&mut self) -> io::Result<ExitStatus>;
}

impl Reap for std::process::Child {
    fn pid(&self) -> Pid {
        Pid::from_child(self)
    }

    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.try_wait()
    }

    fn wait(&mut self) -> io::Result<ExitStatus> {
        self.wait()
    }
}

struct Unreaped(Box<dyn Reap>, Mark);

impl Unreaped {
    fn tree(&self) -> Tree {
        Tree::new(self.0.pid(), self.1.clone())
    }
}

impl Drop for Unreaped {
    fn drop(&mut self) {
        if !matches!(self.0.try_wait(), Ok(Some(_))) {
            self.tree().signal(Signal::KILL);
            _ = self.0.wait();
        }
    }
}

/// Starts the command with these pipes as its standard output and error. It keeps them open until it is dropped.
pub fn spawn_with(command: &mut Command, [stdout, stderr]: [PipeWriter; 2]) -> io::Result<Box<dyn Reap>> {
    Ok(Box::new(spawn(command.stdout(stdout).stderr(stderr))?))
}

impl Child {
    pub fn spawn(command: &mut Command, mark: Mark, guardian: &Guardian) -> io::Result<Self> {
        Self::start(|outputs| spawn_with(command, outputs), mark, guardian)
    }

    /// `start` gets the pipes for standard output and error, and must start the leader of a new process group.
    pub fn start(
        start: impl FnOnce([PipeWriter; 2]) -> io::Result<Box<dyn Reap>>,
        mark: Mark,
        guardian: &Guardian,
    ) -> io::Result<Self> {
        let (stdout, to_stdout) = io::pipe()?;
        let (stderr, to_stderr) = io::pipe()?;
        let watch = guardian.reserve()?;
        let process = Unreaped(start([to_stdout, to_stderr])?, mark);
        let group = process.0.pid();
        let exit = shortage::wait_out(|| watch.set(group).and_then(|()| Ok(pidfd_open(group, PidfdFlags::empty())?)));
        // The process may have run by now, so the error must not look like a shortage that kept it from starting.
        let exit = exit.map_err(io::Error::other)?;
        Ok(Self { process, exit, pipes: [Some(stdout.into()), Some(stderr.into())], _watch: watch })
    }

    pub fn pid(&self) -> u32 {
        self.process.0.pid().as_raw_nonzero().get() as u32
    }

    /// Returns a descriptor that becomes readable each time that the process prints, and when it exits.
    pub fn events(&self) -> io::Result<OwnedFd> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in self.pipes.iter().flatten().chain([&self.exit]) {
            epoll::add(&events, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(events)
    }

    pub fn has_open_pipes(&self) -> bool {
        self.pipes.iter().any(Option::is_some)
    }

    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.process.0.try_wait()
    }

    /// Whether any process is left in the child's group. This takes one system call, while finding the child's tree
    /// reads all of `/proc`.
    pub fn has_group(&self) -> bool {
        rustix::process::test_kill_process_group(self.process.0.pid()).is_ok()
    }

    /// Sends TERM, and KILL after a grace period. Then passes on what is left in the pipes.
    /// `grace` is asked again while it passes, since it may be cut short.
    pub fn end_tree(&mut self, grace: impl Fn() -> Duration, sink: &mut impl OutputSink) -> io::Result<ExitStatus> {
        let mut tree = self.process.tree();
        let started = Instant::now();
        tree.signal(Signal::TERM);
        while started.elapsed() < grace() && !tree.has_ended() {
            let exit = matches!(self.status(), Ok(None));
            self.wait_and_forward(Until { exit, ..Until::after(POLL) }, sink)?;
        }
        let started = Instant::now();
        // The wait has a limit, since this user may not be allowed to signal some process.
        while !tree.known_members_ended() && started.elapsed() < limits::STOP_GRACE * 30 && tree.signal(Signal::KILL) {
            std::thread::sleep(POLL);
        }
        for (channel, pipe) in Channel::ALL.into_iter().zip(std::mem::take(&mut self.pipes)) {
            let Some(pipe) = pipe else { continue };
            let mut left = rustix::io::ioctl_fionread(&pipe)? as usize;
            while left > 0 {
                left = read(&pipe, channel, sink)?.map_or(0, |count| left.saturating_sub(count));
            }
        }
        self.process.0.wait()
    }

    /// Waits for output or for an event in `until`, and passes the output on. Returns true if `until.exit` is set and
    /// the process has exited.
    pub fn wait_and_forward(&mut self, until: Until, sink: &mut impl OutputSink) -> io::Result<bool> {
        let has_room = sink.wait_for_room();
        let [stdout, stderr] = self.pipes.each_ref().map(|pipe| pipe.as_ref().filter(|_| has_room).map(AsFd::as_fd));
        let inputs = [stdout, stderr, until.exit.then(|| self.exit.as_fd()), until.interrupt];
        let sources = inputs.iter().flatten().map(|input| (*input, PollFlags::IN)).chain(until.socket);
        let mut events: SmallVec<_, 5> = sources.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        match poll(&mut events, until.timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            // EINVAL means that the limit of descriptors has been lowered below the few that are waited for.
            Err(Errno::INVAL | Errno::NOMEM) => std::thread::sleep(POLL),
            Err(error) => return Err(error.into()),
        }
        let mut happened = events.into_iter().map(|event| event.revents());
        let [stdout, stderr, exit, _] =
            inputs.map(|input| input.and_then(|_| happened.next()).unwrap_or(PollFlags::empty()));
        drop(happened);

        for ((slot, flags), channel) in self.pipes.iter_mut().zip([stdout, stderr]).zip(Channel::ALL) {
            if let Some(pipe) = slot.take_if(|_| !flags.is_empty()).filter(|_| flags.contains(PollFlags::IN)) {
                *slot = read(&pipe, channel, sink)?.map(|_| pipe);
            }
        }
        Ok(!exit.is_empty())
    }
}

/// Returns how much was read, or `None` at the end.
fn read(pipe: &OwnedFd, channel: Channel, sink: &mut impl OutputSink) -> io::Result<Option<usize>> {
    let mut buffer = [std::mem::MaybeUninit::uninit(); PIPE_BYTES];
    let (data, _) = rustix::io::read(pipe, &mut buffer)?;
    sink.write(channel, data);
    Ok(Some(data.len()).filter(|count| *count > 0))
}

pub fn failure_of(status: ExitStatus) -> Option<Failure> {
    match (status.code(), status.signal()) {
        (Some(0), _) => None,
        (Some(code), _) => Some(Failure::exited(code)),
        (None, signal) => Some(Failure {
            kind: FailureKind::Crashed,
            message: format!("ended by {status}"),
            exit_code: signal.map(|signal| 128 + signal),
        }),
    }
}
