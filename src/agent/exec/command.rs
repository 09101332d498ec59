//! Runs a command as a task. Its result is reported only after its processes are gone, except for a daemon that has
//! left both its process group and its output.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::AsFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use crate::{
    agent::{
        os::{
            child::{Child, OutputSink, Until, failure_of},
            tree::Mark,
        },
        state::Outcome,
        task::{Call, TaskOutput},
    },
    model::{Failure, FailureKind, Program},
    system::shortage::{self, Shortage},
    transport::variables,
};

/// Processes that outlive a command may write to its output for this long. `cmd > >(gzip)` needs that.
const LINGER: Duration = Duration::from_secs(2);

pub fn run(call: &Call, args: &[String], append_item: bool) -> Result<Outcome, Shortage> {
    call.wait_for_gpus();
    let mut command = prepare(call, args, append_item);
    let node = call.node;
    let mark = Mark { name: variables::PARENT, value: call.as_parent().to_string() };
    let child = match Child::spawn(&mut command, mark, &node.guardian) {
        Ok(child) => child,
        Err(error) if let Some(lacking) = shortage::of(&error) => return Err(Shortage(lacking)),
        Err(error) => return Ok(Outcome::failed(why_not_started(call, args, &error))),
    };
    call.control.note_process(call.lease(), child.pid());
    let mut sink = TaskOutput::new(call);
    let failure = supervise(call, child, command, &mut sink).map_or_else(
        |error| {
            Some(FailureKind::Crashed.because(format!("node {} lost track of the command: {error}", node.spec.name)))
        },
        failure_of,
    );
    Ok(sink.finish(failure))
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
    match item {
        Some(item) => command.env("BILLET_ITEM", OsStr::from_bytes(item)),
        None => command.env_remove("BILLET_ITEM"),
    };
    // Python would otherwise hold back what it prints to a pipe, and the logs of a running script would be empty.
    command.env("PYTHONUNBUFFERED", std::env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
    call.configure(command.stdin(Stdio::null()));
    command
}

fn supervise(call: &Call, mut child: Child, command: Command, sink: &mut TaskOutput) -> io::Result<ExitStatus> {
    let interrupt = Some(call.interrupt.descriptor.as_fd());
    while !call.is_cancelled() && !child.wait_and_forward(Until { exit: true, interrupt, ..Until::default() }, sink)? {}
    // `command` has kept the pipes open so far, so that a quiet command's exit wakes this thread only once.
    drop(command);

    let mut lingered = Duration::ZERO;
    while !call.is_cancelled() && child.has_open_pipes() && lingered < LINGER {
        // Time spent waiting for the owner does not count.
        sink.wait_for_room();
        let started = Instant::now();
        child.wait_and_forward(Until { interrupt, ..Until::after(LINGER - lingered) }, sink)?;
        lingered += started.elapsed();
    }
    match child.status()? {
        Some(status) if !call.is_cancelled() && !child.has_open_pipes() && !child.has_group() => Ok(status),
        _ => child.end_tree(|| call.grace(), sink),
    }
}

/// Explains why a command did not start. If the item (the task's payload) is the cause, the task has failed. Any other
/// error is `CannotStart`, since another node may not have it.
fn why_not_started(call: &Call, args: &[String], error: &io::Error) -> Failure {
    let node = &call.node.spec.name;
    let item = call.payload();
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
