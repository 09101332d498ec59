//! Starts a process that has no access to the agent's terminal, and that the kernel ends first when memory runs out.

use std::{
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    process::{Child, Command},
    sync::LazyLock,
};

use anyhow::Context;
use rustix::process::{PidfdFlags, getpid, pidfd_open, setsid};

static HAS_TERMINAL: LazyLock<bool> = LazyLock::new(|| File::open("/dev/tty").is_ok());

/// Fails if this system lacks what it takes to supervise a process.
pub fn check_system() -> anyhow::Result<()> {
    pidfd_open(getpid(), PidfdFlags::empty())
        .context("an agent needs pidfd_open, which takes Linux 5.3 and a seccomp profile that allows it")?;
    // The terminal is checked now, since opening it would fail during a later shortage of descriptors.
    LazyLock::force(&HAS_TERMINAL);
    Ok(())
}

/// Starts the command as the leader of a new process group.
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    // If the agent has a terminal, the process gets a new session. In the terminal's session, a process that asked for
    // a password would be stopped for good. Otherwise a new group is enough, and avoids a slower fork.
    let child = if *HAS_TERMINAL { in_new_session(command) } else { command.process_group(0) }.spawn()?;
    // This makes the kernel kill the child first when memory runs out. By default it kills the largest process, which
    // may be the agent. The write fails if the child has ended or is setuid.
    _ = fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
    Ok(child)
}

#[expect(unsafe_code, reason = "`CommandExt::setsid` is not stable")]
fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is safe between a fork and an exec.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}
