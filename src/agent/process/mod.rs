//! Running a task in a worker process, which stays warm for the next.

mod conversation;
mod idle;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

pub use idle::IdleProcesses;

use self::conversation::{Conversation, Heard};
use super::{
    child::{Child, Outlet, Until, failure_of},
    handler::Call,
    ledger::Outcome,
    output::Sink,
    tree::Mark,
};
use crate::{
    model::{Channel, Failure, FailureKind, LeaseId, limits, shorten},
    wire::values::random_id,
};

/// The variable that marks a worker process and everything below it.
const MARK: &str = "BILLET_WORKER";
/// Moves the socket from standard input to descriptor 3. Doing that without a shell would take a fork.
const LAUNCHER: &str = r#"exec "$@" 3<&0 </dev/null"#;
/// How long a process may take to start, and how much of its preparation for a job is not the task's time.
const LONGEST_SET_UP: Duration = Duration::from_secs(120);
/// With this many tasks ahead of a process, its results are left to gather for a moment. Being woken by each one would
/// cost more than an empty task does.
const BUSY_TASKS: usize = 64;
const GATHERING: Duration = Duration::from_micros(200);

/// All that must match for a process to be used again.
#[derive(PartialEq)]
struct Kind {
    handler: String,
    env: BTreeMap<String, String>,
    workdir: Option<String>,
    threads: usize,
    /// A process that has GPUs or is a gang's rank ends with its lease.
    lease: Option<LeaseId>,
}

pub struct Process {
    kind: Kind,
    child: Child,
    conversation: Conversation,
    /// While it starts or prepares, when the time for that is up.
    set_up_due: Option<Instant>,
    has_exited: bool,
}

/// Why a task has no result from its process.
enum Breakdown {
    /// The task must end, and takes the process with it.
    Stopped,
    Died,
    Misbehaved(io::Error),
}

impl From<io::Error> for Breakdown {
    fn from(error: io::Error) -> Self {
        Self::Misbehaved(error)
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

/// `held` is the process that ran the lease's last task, and that may have this one already.
pub fn run(call: &Call, handler: &str, args: &[OsString], held: &mut Option<Box<Process>>) -> Outcome {
    let mut process = match held.take() {
        Some(process) if call.assignment.is_handed_over => process,
        last => match Process::find(call, handler, args, last) {
            Ok(process) => process,
            Err(error) => return Outcome::failed(cannot_start(call, handler, &error.to_string())),
        },
    };
    let mut sink = Sink::new(call);
    match process.await_result(call, &mut sink) {
        Ok(result) => {
            *held = Some(process);
            sink.finish_with(result.value, result.error.map(|error| FailureKind::Failed.because(error)))
        }
        Err(breakdown) => {
            let status = process.child.end_tree(&mut sink);
            call.worker.node.update(|ledger| ledger.confirm_recall(call.lease()));
            let why = explain(breakdown, status);
            let failure = match process.conversation.has_greeted() {
                true => Failure { message: format!("the worker process died: {}", why.message), ..why },
                false => cannot_start(call, handler, &format!("{}{}", why.message, sink.last_words())),
            };
            sink.finish(Some(failure))
        }
    }
}

fn explain(breakdown: Breakdown, status: io::Result<ExitStatus>) -> Failure {
    match (breakdown, status) {
        (Breakdown::Misbehaved(error), _) | (_, Err(error)) => {
            FailureKind::Crashed.because(format!("it was ended after an error in talking to it ({error})"))
        }
        (Breakdown::Stopped | Breakdown::Died, Ok(status)) => {
            let failure = failure_of(status).unwrap_or_else(|| FailureKind::Crashed.because("exit status 0"));
            Failure { kind: FailureKind::Crashed, ..failure }
        }
    }
}

fn cannot_start(call: &Call, handler: &str, why: &str) -> Failure {
    let node = &call.worker.node.spec.name;
    FailureKind::CannotStart.because(shorten(&format!("node {node} cannot start worker {handler:?}: {why}"), 1000))
}

impl Process {
    /// A live process that has been sent the task: the last one, an idle one, or else a new one.
    fn find(call: &Call, handler: &str, args: &[OsString], last: Option<Box<Self>>) -> io::Result<Box<Self>> {
        let (context, spec) = (&call.assignment.context, &call.assignment.context.job.spec);
        let kind = Kind {
            handler: handler.into(),
            env: spec.env.clone(),
            workdir: spec.workdir.clone(),
            threads: call.threads(),
            lease: (!context.grant.devices.is_empty() || context.rank.is_some()).then(|| call.lease()),
        };
        let mut warm =
            last.into_iter().chain(std::iter::from_fn(|| call.worker.node.state.lock().processes.take(&kind)));
        let alive = warm.find_map(|mut process| {
            if process.has_died_idle() {
                process.end();
                return None;
            }
            Some(process)
        });
        let mut process = alive.map_or_else(|| Self::start(call, args, kind), Ok)?;
        process.conversation.send_running(call);
        Ok(process)
    }

    fn has_died_idle(&mut self) -> bool {
        self.child.pump(Until { exit: true, ..Until::after(Duration::ZERO) }, &mut Log).unwrap_or(true)
    }

    fn start(call: &Call, args: &[OsString], kind: Kind) -> io::Result<Box<Self>> {
        let ((ours, theirs), mark) = (UnixStream::pair()?, Mark { name: MARK, value: format!("{:016x}", random_id()) });
        let mut command = Command::new("/bin/sh");
        command.args(["-c", LAUNCHER, "billet"]).args(args).stdin(OwnedFd::from(theirs));
        call.configure(&mut command);
        let child = Child::spawn(command.env(MARK, &mark.value), mark, &call.worker.node.guardian)?;
        let conversation = Conversation::new(ours);
        let mut process = Box::new(Self { kind, child, conversation, set_up_due: None, has_exited: false });
        process.note_set_up(call, true);
        Ok(process)
    }

    fn note_set_up(&mut self, call: &Call, is_under_way: bool) {
        self.set_up_due = is_under_way.then(|| Instant::now() + LONGEST_SET_UP);
        call.excuse(is_under_way);
    }

    pub fn end(&mut self) {
        if let Err(error) = self.child.end_tree(&mut Log) {
            tracing::warn!(%error, "cannot end a worker process");
        }
    }

    fn await_result(&mut self, call: &Call, sink: &mut Sink) -> Result<conversation::TaskResult, Breakdown> {
        let (mut stopped, mut may_prepare) = (None, true);
        loop {
            match self.conversation.next()? {
                Some(Heard::Result(result)) => return Ok(result),
                Some(Heard::Hello) => self.note_set_up(call, false),
                Some(Heard::Preparing(begins)) => self.note_set_up(call, begins && std::mem::take(&mut may_prepare)),
                Some(Heard::Recalled) => call.worker.node.update(|ledger| ledger.confirm_recall(call.lease())),
                // What it sent before it died still counts.
                None if self.has_exited && self.conversation.receive()? > 0 => {}
                None if self.has_exited || self.conversation.is_closed() => return Err(Breakdown::Died),
                None => {
                    let handed = self.follow_ledger(call, &mut stopped)?;
                    self.exchange(call, sink, handed, stopped)?;
                }
            }
        }
    }

    /// Hands over more tasks or recalls them, as the ledger wants. Returns how many are behind the running one.
    fn follow_ledger(&mut self, call: &Call, stopped: &mut Option<Instant>) -> Result<usize, Breakdown> {
        let (lease, mut state) = (call.lease(), call.worker.node.state.lock());
        call.worker.interrupt.clear();
        let tasks = if self.conversation.takes_pipeline() { state.ledger.hand_over(lease) } else { Vec::new() };
        let ledger = &state.ledger;
        let (handed, wants_recall, is_stopped) =
            (ledger.handed(lease), ledger.wants_recall(lease), ledger.is_stopped(lease));
        drop(state);

        // The process may be on a later task than the stopped one by now, so it is ended only once it has no other.
        if is_stopped && (handed == 0 || stopped.get_or_insert_with(Instant::now).elapsed() >= limits::STOP_GRACE) {
            return Err(Breakdown::Stopped);
        }
        self.conversation.send_tasks(call, tasks);
        if wants_recall {
            self.conversation.recall();
        }
        Ok(handed)
    }

    /// Writes what it can, and waits for something to read.
    fn exchange(&mut self, call: &Call, sink: &mut Sink, handed: usize, stopped: Option<Instant>) -> io::Result<()> {
        if self.set_up_due.is_some_and(|due| due <= Instant::now()) {
            if !self.conversation.has_greeted() {
                return Err(io::Error::other(format!("no Hello came within {LONGEST_SET_UP:?}")));
            }
            self.note_set_up(call, false);
        }
        self.conversation.flush()?;
        if handed >= BUSY_TASKS && self.conversation.is_flushed() {
            std::thread::sleep(GATHERING);
        }
        // Results that the owner is not ready for stay in the socket, which pauses the process.
        sink.wait_for_owner();
        let deadline = stopped.map(|stopped| stopped + limits::STOP_GRACE).or(self.set_up_due);
        let until = Until {
            exit: true,
            interrupt: Some(call.worker.interrupt.descriptor.as_fd()),
            socket: Some(self.conversation.interest()),
            timeout: deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        };
        self.has_exited = self.child.pump(until, sink)?;
        if self.conversation.receive()? > 0 {
            // A task may have printed and finished since that wait ended.
            self.child.pump(Until::after(Duration::ZERO), sink)?;
        }
        Ok(())
    }
}
