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
    // This is found out now, since the answer would be wrong during a shortage of descriptors.
    LazyLock::force(&HAS_TERMINAL);
    Ok(())
}

/// The process leads a process group of its own.
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    // In a background group of the terminal's session, a process that asked for a password would be stopped for good.
    // A new session takes a fork, which is slower, so it is made only where there is a terminal.
    let child = if *HAS_TERMINAL { in_new_session(command) } else { command.process_group(0) }.spawn()?;
    // Otherwise the kernel ends the largest process, which may be the agent. The write fails if the process has ended
    // or is setuid.
    _ = fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
    Ok(child)
}

#[expect(unsafe_code, reason = "`CommandExt::setsid` is not stable")]
fn in_new_session(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is safe between a fork and an exec.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}
