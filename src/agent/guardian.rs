//! A helper process that ends every task's processes if the agent dies, by SIGKILL too.
//!
//! It is a shell script because a program that embeds the agent has no `billet` binary to start. It sleeps on a pipe
//! that closes with the agent, so running a task costs only two small writes to its table of process groups.

use std::{
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::Context;
use rustix::process::Pid;

use crate::{model::limits, wire::values::random_id};

/// The variable that marks every process below this agent, also one that has left its process group.
pub const MARK: &str = "BILLET_AGENT";

const SCRIPT: &str = r#"
trap '' HUP INT TERM
read -r _
signal() {
    found=1
    for target in $(cat "$2") $(grep -lszx "$1" /proc/[0-9]*/environ | cut -d/ -f3); do
        kill -s "$3" -- "$target" && found=0
    done
    return $found
}
signal "$1" "$2" TERM || exit
tenths=$3
while [ "$tenths" -gt 0 ] && sleep 0.1 && signal "$1" "$2" 0; do tenths=$((tenths - 1)); done
signal "$1" "$2" KILL && sleep 0.1 && signal "$1" "$2" KILL
"#;

const ROW_BYTES: usize = 12;

pub struct Guardian {
    pub mark: String,
    table: File,
    process: Child,
}

impl Guardian {
    /// Waits for the guardian of an earlier agent, so that no CPU is offered while a dead agent's tasks still use it.
    pub fn start(path: &Path) -> anyhow::Result<Self> {
        let table = File::options().create(true).truncate(false).write(true).open(path)?;
        table.lock()?;
        table.set_len(0)?;
        let mark = format!("{:016x}", random_id());
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "billet-guardian", &format!("{MARK}={mark}")]).arg(path);
        command
            .arg((limits::STOP_GRACE.as_millis() / 100).to_string())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default());
        // It prints nothing. Its standard output only keeps the table locked for as long as it lives.
        command.stdin(Stdio::piped()).stdout(table.try_clone()?).stderr(Stdio::null()).process_group(0);
        Ok(Self { mark, table, process: command.spawn().context("cannot start /bin/sh, which guards the tasks")? })
    }

    /// Notes the process group that a worker is running, or that it runs none.
    pub fn note(&self, worker: usize, group: Option<Pid>) -> io::Result<()> {
        let target = group.map_or(String::new(), |group| format!("-{}", group.as_raw_nonzero()));
        self.table.write_all_at(format!("{target:ROW_BYTES$}").as_bytes(), (worker * ROW_BYTES) as u64)
    }

    /// For an agent that leaves with no task running.
    pub fn dismiss(&self) {
        _ = rustix::process::kill_process(Pid::from_child(&self.process), rustix::process::Signal::KILL);
    }
}

impl Drop for Guardian {
    /// Waiting closes its pipe, which sets it off unless it was dismissed.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}
