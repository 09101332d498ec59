//! Runs a command as a task. Its result is reported only after its processes are gone, except for a daemon that has
//! left both its process group and its output.

use std::{
    ffi::OsStr,
    io,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use super::not_started;
use crate::{
    agent::{
        os::{
            child::{Child, OutputSink, Until, failure_of},
            tree::Mark,
        },
        state::Outcome,
        task::{Call, TaskOutput},
    },
    model::{FailureKind, template},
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
        Err(error) => return Ok(Outcome::failed(not_started::explain(call, &args[0], command.get_program(), &error))),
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
    let args = template::expand(args, append_item, call.payload(), call.index());
    let mut command = Command::new(&args[0]);
    command.args(&args[1..]);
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
