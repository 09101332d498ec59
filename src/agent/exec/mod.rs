//! The three ways to run a task: as a command, as a Rust function, or in a worker process.

mod command;
mod function;
mod not_started;
pub mod process;

use std::{collections::BTreeMap, os::unix::net::UnixStream};

use self::{
    function::Function,
    process::{Assigned, IdleProcesses, Launch},
};
use super::{state::Outcome, task::Call};
use crate::{
    model::{FailureKind, Program},
    system::shortage::Shortage,
};

type ServeActor = Box<dyn Fn(&Call, UnixStream) + Send + Sync>;

/// What a node offers under a handler's name.
pub enum Handler {
    Function(Function),
    Process(Launch),
    /// Serves one member of an actor on the socket, as a worker process would.
    Actor(ServeActor),
}

/// Runs the task to its end. `process` is the worker process that the task's lease is using, if it has one.
pub fn run(
    call: &Call,
    handlers: &BTreeMap<String, Handler>,
    idle: &impl IdleProcesses,
    process: &mut Option<Box<Assigned>>,
) -> Result<Outcome, Shortage> {
    let _environment = match call.prepare_environment() {
        Ok(held) => held,
        Err(failure) => return Ok(Outcome::failed(failure)),
    };
    match &call.assignment.context.job.spec.program {
        Program::Command { args, append_item } => command::run(call, args, *append_item),
        Program::Handler(name) => match handlers.get(name) {
            Some(Handler::Function(function)) => Ok(function::run(call, function)),
            Some(Handler::Process(launch)) => process::run(call, name, launch, idle, process),
            Some(Handler::Actor(_)) | None => {
                let message = format!("node {} has no handler {name:?} for tasks", call.node.spec.name);
                Ok(Outcome::failed(FailureKind::CannotStart.because(message)))
            }
        },
        Program::Method { .. } => unreachable!("a pool's calls go to its members, and never to a thread"),
    }
}
