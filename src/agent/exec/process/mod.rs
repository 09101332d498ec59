//! Runs a task in a worker process, which stays warm for the next.

mod fork_server;
mod host;
mod key;
mod launch;
mod pool;
mod socket;
mod start_up;
mod worker;

use std::{
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

pub use host::{Heard, Host};
pub use key::WorkerKey;
pub use launch::Launch;
pub use pool::{Assigned, Pool};
use rustix::process::Signal;
pub use worker::Process;

use self::worker::Breakdown;
use crate::{
    agent::{
        os::{child::failure_of, stack::StackFile},
        state::Outcome,
        task::{Call, TaskOutput},
    },
    model::{Failure, FailureKind, OwnerId, failure_kind_of, messages::Grant, shorten},
    system::shortage::{self, Shortage},
};

/// The node's [`Pool`], as the thread of a task uses it.
pub trait IdleProcesses {
    fn take_warm(&self, key: &WorkerKey) -> Option<Process>;

    /// Records that the program is about to have a process on this node. The process must end when the program does.
    fn add_program(&self, program: OwnerId);

    /// Tells the server the process's start-up cost, so that the lease gets a longer term. This is skipped if the
    /// process would stay warm after the lease anyway.
    fn report_start_up(&self, grant: &Grant, cost: Duration);
}

/// Runs the task. `held` is the process that ran the lease's last task, and may have been sent this task already.
pub fn run(
    call: &Call,
    handler: &str,
    launch: &Launch,
    idle: &impl IdleProcesses,
    held: &mut Option<Box<Assigned>>,
) -> Result<Outcome, Shortage> {
    let started = (!call.assignment.is_handed_over).then(Instant::now);
    let mut assigned = match held.take() {
        Some(assigned) if call.assignment.is_handed_over => assigned,
        last => match find(call, handler, launch, idle, last) {
            Ok(assigned) => assigned,
            Err(error) if let Some(lacking) = shortage::of(&error) => return Err(Shortage(lacking)),
            Err(error) => return Ok(Outcome::failed(cannot_start(call, handler, &error.to_string()))),
        },
    };
    let process = &mut assigned.process;
    let mut sink = TaskOutput::new(call);
    match process.await_result(call, &mut sink) {
        Ok(result) => {
            if let Some(cost) = started.and_then(|started| process.measure_start_up(call, started.elapsed())) {
                idle.report_start_up(&call.assignment.context.grant, cost);
            }
            *held = Some(assigned);
            let failure = result.error.map(|error| failure_kind_of(&result.value).because(error));
            Ok(sink.finish_with(result.value, failure))
        }
        Err(breakdown) => {
            let has_timed_out = matches!(breakdown, Breakdown::Stopped) && call.control.has_timed_out(call.lease());
            let stack_at_time_out =
                has_timed_out.then(|| StackFile::request_all(std::slice::from_ref(&process.stack)).pop()?.ok());
            // A worker whose task handles TERM and returns must not wait for another task.
            process.socket.close();
            let status = process.child.end_tree(|| call.grace(), &mut sink);
            call.control.confirm_recall(call.lease());
            process.socket.look_for_hello();
            // A SIGKILL before the Hello is taken to mean that memory ran out. The task has not started by then.
            let was_killed = status.as_ref().is_ok_and(|status| status.signal() == Some(Signal::KILL.as_raw()));
            if was_killed && matches!(breakdown, Breakdown::Died) && !process.socket.has_greeted() {
                return Err(Shortage("memory"));
            }
            let why = explain(breakdown, status);
            let failure = match process.socket.has_greeted() {
                true => Failure { message: format!("the worker process died: {}", why.message), ..why },
                false => cannot_start(call, handler, &format!("{}{}", why.message, sink.stderr_tail())),
            };
            Ok(Outcome {
                stack: stack_at_time_out.unwrap_or_else(|| process.stack.read()),
                ..sink.finish(Some(failure))
            })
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
    let node = &call.node.spec.name;
    FailureKind::CannotStart.because(shorten(&format!("node {node} cannot start worker {handler:?}: {why}"), 1000))
}

/// Sends the task to a live process: the lease's last one, a warm one, or else a new one.
fn find(
    call: &Call,
    handler: &str,
    launch: &Launch,
    idle: &impl IdleProcesses,
    last: Option<Box<Assigned>>,
) -> io::Result<Box<Assigned>> {
    let key = WorkerKey::of(call, handler, launch.is_python);
    let pooled = std::iter::from_fn(|| idle.take_warm(&key));
    let warm = last.map(|last| last.process).into_iter().chain(pooled).find_map(Process::if_alive);
    let mut process = warm.map_or_else(|| start(call, launch, idle, &key), Ok)?;
    call.control.note_process(call.lease(), process.child.pid());
    process.socket.send_running(call);
    Ok(Box::new(Assigned { process, key }))
}

fn start(call: &Call, launch: &Launch, idle: &impl IdleProcesses, key: &WorkerKey) -> io::Result<Process> {
    call.wait_for_gpus();
    if let Some(program) = key.program {
        idle.add_program(program);
    }
    call.control.set_timeout_paused(call.lease(), true);
    let mut process = launch.start(call)?;
    process.note_set_up(call, true);
    Ok(process)
}
