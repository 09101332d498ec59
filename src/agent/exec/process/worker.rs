//! One worker process: waiting for its results, and ending it.
//!
//! A process sends each result before it starts the next task. So if it dies, the oldest task without a result is
//! exactly the one that was running.

use std::{
    io,
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use super::{
    socket::{Received, TaskResult, WorkerSocket},
    start_up::StartUp,
};
use crate::{
    agent::{
        environment::Held,
        os::{
            child::{Child, OutputSink, Until},
            stack::StackFile,
        },
        task::{Call, Pipelined, TaskOutput},
    },
    model::{
        Channel, LeaseId,
        limits::{self, LONGEST_SET_UP},
    },
};

/// While a process has this many tasks waiting, the agent sleeps for `GATHERING` before it reads results. Waking up for
/// each result would cost more than an empty task does.
const BUSY_TASKS: usize = 64;
const GATHERING: Duration = Duration::from_micros(200);

pub struct Process {
    id: u64,
    pub(super) child: Child,
    pub(super) socket: WorkerSocket,
    /// How long it gets to exit by itself once its socket is closed.
    exit_grace: Duration,
    /// The deadline for the process to start or to prepare for a job, while it is doing either.
    set_up_due: Option<Instant>,
    has_exited: bool,
    start_up: StartUp,
    /// The start-up cost that was last reported, and for which lease.
    reported_start_up: Option<(LeaseId, Duration)>,
    pub(super) stack: StackFile,
    _scratch: Scratch,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stack.remove();
    }
}

/// Why a task has no result from its process.
pub(super) enum Breakdown {
    /// The task must end, so its process must be ended too.
    Stopped,
    Died,
    Misbehaved(io::Error),
}

impl From<io::Error> for Breakdown {
    fn from(error: io::Error) -> Self {
        Self::Misbehaved(error)
    }
}

/// Removes the worker's folder when it is dropped.
pub struct Scratch {
    pub path: PathBuf,
    /// The worker's upload and packages must stay while it is idle too.
    pub _environment: Held,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The error is ignored, since most workers never create the folder.
        _ = std::fs::remove_dir_all(&self.path);
    }
}

/// Logs what a process prints while it has no task, since that belongs to no owner.
struct Log;

impl OutputSink for Log {
    fn wait_for_room(&self) -> bool {
        true
    }

    fn write(&mut self, _: Channel, data: &[u8]) {
        tracing::debug!(output = %data.escape_ascii(), "an idle worker process printed");
    }
}

impl Process {
    pub(super) fn new(
        id: u64,
        child: Child,
        socket: WorkerSocket,
        exit_grace: Duration,
        scratch: Scratch,
        stack: StackFile,
    ) -> Self {
        Self {
            id,
            child,
            socket,
            exit_grace,
            set_up_due: None,
            has_exited: false,
            start_up: StartUp::default(),
            reported_start_up: None,
            stack,
            _scratch: scratch,
        }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the process, unless it has died while it was idle. In that case, what it left running is ended.
    pub(super) fn if_alive(mut self) -> Option<Self> {
        if self.child.wait_and_forward(Until { exit: true, ..Until::after(Duration::ZERO) }, &mut Log).unwrap_or(true) {
            self.end();
            return None;
        }
        Some(self)
    }

    /// Closes its socket, gives it time to exit by itself, and then ends its tree.
    pub fn end(mut self) {
        self.let_exit(&mut Log);
        if let Err(error) = self.child.end_tree(|| limits::STOP_GRACE, &mut Log) {
            tracing::warn!(%error, "cannot end a worker process");
        }
    }

    pub(super) fn let_exit(&mut self, sink: &mut impl OutputSink) {
        self.socket.close();
        let deadline = Instant::now() + self.exit_grace;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !self.child.wait_and_forward(Until { exit: true, ..Until::after(left) }, sink).unwrap_or(true)
        {}
    }

    /// Records how long a task took that was not sent ahead to the process. Returns the process's start-up cost, unless
    /// the same cost was last returned for the same lease.
    pub(super) fn measure_start_up(&mut self, call: &Call, took: Duration) -> Option<Duration> {
        self.start_up.measure(call.assignment.context.job.job, took);
        let latest = (call.lease(), self.start_up.cost());
        (self.reported_start_up.replace(latest) != Some(latest)).then_some(latest.1)
    }

    pub(super) fn note_set_up(&mut self, call: &Call, is_under_way: bool) {
        self.set_up_due = is_under_way.then(|| Instant::now() + LONGEST_SET_UP);
        call.control.set_timeout_paused(call.lease(), is_under_way);
    }

    pub(super) fn await_result(&mut self, call: &Call, sink: &mut TaskOutput) -> Result<TaskResult, Breakdown> {
        let mut stopped = None;
        // Only a task's first preparation pauses its time-out. Otherwise the task could run for ever.
        let mut may_prepare = true;
        loop {
            match self.socket.next()? {
                Some(Received::Result(result)) => return Ok(result),
                Some(Received::Hello) => self.note_set_up(call, false),
                Some(Received::Preparing(begins)) => self.note_set_up(call, begins && std::mem::take(&mut may_prepare)),
                Some(Received::Recalled) => call.control.confirm_recall(call.lease()),
                // The process has died, but the messages that it sent before are still read.
                None if self.has_exited && self.socket.receive()? > 0 => {}
                None if self.has_exited || self.socket.is_closed() => return Err(Breakdown::Died),
                None => {
                    let handed = self.update_pipeline(call, &mut stopped)?;
                    self.exchange(call, sink, handed, stopped)?;
                }
            }
        }
    }

    /// Hands over more tasks or recalls them. Returns how many are behind the running one.
    fn update_pipeline(&mut self, call: &Call, stopped: &mut Option<Instant>) -> Result<usize, Breakdown> {
        let Pipelined { tasks, handed, wants_recall, is_stopped } =
            call.control.take_pipelined(call.lease(), self.socket.takes_pipeline());
        // The process may have moved on to a later task, so it is ended only once it has given the others back.
        if is_stopped && (handed == 0 || stopped.get_or_insert_with(Instant::now).elapsed() >= limits::STOP_GRACE) {
            return Err(Breakdown::Stopped);
        }
        self.socket.send_tasks(call, tasks);
        if wants_recall {
            self.socket.recall();
        }
        Ok(handed)
    }

    /// Writes what it can, and waits for something to read.
    fn exchange(
        &mut self,
        call: &Call,
        sink: &mut TaskOutput,
        handed: usize,
        stopped: Option<Instant>,
    ) -> io::Result<()> {
        if self.set_up_due.is_some_and(|due| due <= Instant::now()) {
            if !self.socket.has_greeted() {
                return Err(io::Error::other(format!("no Hello came within {LONGEST_SET_UP:?}")));
            }
            self.note_set_up(call, false);
        }
        self.socket.flush()?;
        if handed >= BUSY_TASKS && self.socket.is_flushed() {
            std::thread::sleep(GATHERING);
        }
        // Results that the owner is not ready for stay in the socket, which pauses the process.
        sink.wait_for_owner();
        let deadline = stopped.map(|stopped| stopped + limits::STOP_GRACE).or(self.set_up_due);
        let until = Until {
            exit: true,
            interrupt: Some(call.interrupt.descriptor.as_fd()),
            socket: Some(self.socket.interest()),
            timeout: deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        };
        self.has_exited = self.child.wait_and_forward(until, sink)?;
        if self.socket.receive()? > 0 {
            // A task may have printed and finished since that wait ended.
            self.child.wait_and_forward(Until::after(Duration::ZERO), sink)?;
        }
        Ok(())
    }
}
