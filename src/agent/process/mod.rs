//! Running a task in a worker process, which stays warm for the next.

mod conversation;
mod launch;
mod pool;
mod start_up;

use std::{
    collections::BTreeMap,
    io,
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    time::{Duration, Instant},
};

pub use launch::Launch;
pub use pool::Pool;
use rustix::process::Signal;

use self::{
    conversation::{Conversation, Heard},
    launch::Scratch,
    start_up::StartUp,
};
use super::{
    child::{Child, Until, failure_of},
    handler::Call,
    ledger::Outcome,
    output::Sink,
    shortage::{self, Shortage},
};
use crate::model::{Amount, Devices, Failure, FailureKind, LeaseId, OwnerId, limits, messages::FromNode, shorten};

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
    devices: Devices,
    gpu_share: Amount,
    /// A Python worker serves one program, and ends with it.
    program: Option<OwnerId>,
    /// A gang's rank has its variables from its start, and so ends with its lease.
    rank_lease: Option<LeaseId>,
}

impl Kind {
    fn of(call: &Call, handler: &str, launch: &Launch) -> Self {
        let (context, job) = (&call.assignment.context, &call.assignment.context.job);
        Self {
            handler: handler.into(),
            env: job.spec.env.clone(),
            workdir: job.spec.workdir.clone(),
            threads: call.threads(),
            devices: context.grant.devices.clone(),
            gpu_share: job.spec.resources.share_of_each_gpu(),
            program: job.root_owner.or(job.recipient.owner()).filter(|_| launch.is_python),
            rank_lease: context.rank.as_ref().map(|_| call.lease()),
        }
    }
}

pub struct Process {
    id: u64,
    child: Child,
    conversation: Conversation,
    /// How long it gets to exit by itself once its socket is closed.
    exit_grace: Duration,
    /// While it starts or prepares, when the time for that is up.
    set_up_due: Option<Instant>,
    has_exited: bool,
    start_up: StartUp,
    /// The cost that the server was last told, and for which lease.
    reported_start_up: Option<(LeaseId, Duration)>,
    _scratch: Scratch,
}

/// A process that has run a task, and so serves one kind of work.
pub struct Assigned {
    process: Process,
    kind: Kind,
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

/// `held` is the process that ran the lease's last task, and that may have this one already.
pub fn run(call: &Call, handler: &str, launch: &Launch, held: &mut Option<Box<Assigned>>) -> Result<Outcome, Shortage> {
    let started = (!call.assignment.is_handed_over).then(Instant::now);
    let mut assigned = match held.take() {
        Some(assigned) if call.assignment.is_handed_over => assigned,
        last => match find(call, handler, launch, last) {
            Ok(assigned) => assigned,
            Err(error) if let Some(lacking) = shortage::of(&error) => return Err(Shortage(lacking)),
            Err(error) => return Ok(Outcome::failed(cannot_start(call, handler, &error.to_string()))),
        },
    };
    let (process, mut sink) = (&mut assigned.process, Sink::new(call));
    match process.await_result(call, &mut sink) {
        Ok(result) => {
            if let Some(started) = started {
                process.report_start_up(call, started.elapsed());
            }
            *held = Some(assigned);
            Ok(sink.finish_with(result.value, result.error.map(|error| FailureKind::Failed.because(error))))
        }
        Err(breakdown) => {
            let status = process.child.end_tree(&mut sink);
            call.worker.node.update(|ledger| ledger.confirm_recall(call.lease()));
            // Nothing of the task has run, and what sends KILL unasked is the kernel when memory runs out.
            let was_killed = status.as_ref().is_ok_and(|status| status.signal() == Some(Signal::KILL.as_raw()));
            if was_killed && matches!(breakdown, Breakdown::Died) && !process.conversation.has_greeted() {
                return Err(Shortage("memory"));
            }
            let why = explain(breakdown, status);
            let failure = match process.conversation.has_greeted() {
                true => Failure { message: format!("the worker process died: {}", why.message), ..why },
                false => cannot_start(call, handler, &format!("{}{}", why.message, sink.last_words())),
            };
            Ok(sink.finish(Some(failure)))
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

/// A live process that has been sent the task: the last one, an idle one, or else a new one.
fn find(call: &Call, handler: &str, launch: &Launch, last: Option<Box<Assigned>>) -> io::Result<Box<Assigned>> {
    let (node, kind) = (&call.worker.node, Kind::of(call, handler, launch));
    let idle = std::iter::from_fn(|| node.state.lock().processes.take(&kind));
    let warm = last.map(|last| last.process).into_iter().chain(idle).find_map(Process::if_alive);
    let mut process = warm.map_or_else(|| start(call, launch, &kind), Ok)?;
    process.conversation.send_running(call);
    Ok(Box::new(Assigned { process, kind }))
}

/// Takes a spare interpreter, or else starts a process.
fn start(call: &Call, launch: &Launch, kind: &Kind) -> io::Result<Process> {
    let node = &call.worker.node;
    call.wait_for_gpus();
    if let Some(program) = kind.program {
        node.update(|ledger| ledger.add_program(program));
    }
    let spare = call.variables_for_spare().and_then(|variables| {
        let spares = std::iter::from_fn(|| node.state.lock().processes.take_spare(&kind.handler, node.now()));
        let mut spare = spares.filter_map(Process::if_alive).next()?;
        spare.conversation.send_with_first_task(variables);
        Some(spare)
    });
    let start_new = || launch.start(|command| call.configure(command), &node.directory, &node.guardian);
    let mut process = spare.map_or_else(start_new, Ok)?;
    process.note_set_up(call, true);
    Ok(process)
}

impl Process {
    /// Asks for a longer term, if the end of the lease would cost this process. Otherwise it stays warm anyway.
    fn report_start_up(&mut self, call: &Call, took: Duration) {
        let (context, lease) = (&call.assignment.context, call.lease());
        self.start_up.measure(context.job.job, took);
        let cost = self.start_up.cost();
        if self.reported_start_up.replace((lease, cost)) != Some((lease, cost)) {
            let state = &mut *call.worker.node.state.lock();
            if !context.grant.devices.is_empty() || state.processes.is_full() {
                state.ledger.say(FromNode::StartUp { lease, cost });
            }
        }
    }

    fn note_set_up(&mut self, call: &Call, is_under_way: bool) {
        self.set_up_due = is_under_way.then(|| Instant::now() + LONGEST_SET_UP);
        call.excuse(is_under_way);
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
