//! A helper process that ends every task's processes if the agent dies, by SIGKILL too.
//!
//! A parent-death signal would not do, since it takes a fork for each command and reaches no grandchild.
//!
//! The guardian is a shell script, because a program that embeds the agent has no `billet` binary to start. It waits on
//! a pipe that closes when the agent dies. A task costs only two small writes to its table of process groups.

use std::{
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::process::Pid;

use crate::{model::limits, wire::values::random_id};

/// The variable that marks every process below this agent, also one that has left its process group.
pub const MARK: &str = "BILLET_AGENT";

const SCRIPT: &str = r#"
trap '' HUP INT TERM
PATH=${PATH:+$PATH:}/usr/bin:/bin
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
    table: Arc<Table>,
    process: Child,
}

/// The process groups to end, one in each row.
struct Table {
    file: File,
    /// The rows that are not in use, and how many there are in all.
    rows: Mutex<(Vec<usize>, usize)>,
}

/// A process group's row in the table, which is cleared when this is dropped.
pub struct Watch(Arc<Table>, usize);

impl Table {
    fn write(&self, row: usize, target: &str) -> io::Result<()> {
        self.file.write_all_at(format!("{target:ROW_BYTES$}").as_bytes(), (row * ROW_BYTES) as u64)
    }
}

impl Watch {
    /// Adds the process group to those that the guardian ends if the agent dies, until this watch is dropped.
    pub fn set(&self, group: Pid) -> io::Result<()> {
        self.0.write(self.1, &format!("-{}", group.as_raw_nonzero()))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.write(self.1, "").unwrap_or_else(|error| tracing::warn!(%error, "cannot update the guardian's table"));
        self.0.rows.lock().0.push(self.1);
    }
}

impl Guardian {
    /// Starts the guardian. It first waits for an earlier agent's guardian to exit, so that no CPU is offered while a
    /// dead agent's tasks still use it.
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
        // The guardian prints nothing. Having the table as its standard output keeps that file locked for as long as it
        // lives.
        command.stdin(Stdio::piped()).stdout(table.try_clone()?).stderr(Stdio::null()).process_group(0);
        let process = command.spawn().context("cannot start /bin/sh, which guards the tasks")?;
        Ok(Self { mark, table: Arc::new(Table { file: table, rows: Mutex::default() }), process })
    }

    /// Reserves a row for a process group that is about to start. On a full disk this fails before anything has run.
    pub fn reserve(&self) -> io::Result<Watch> {
        let (unused, count) = &mut *self.table.rows.lock();
        if unused.is_empty() {
            self.table.write(*count, "")?;
            unused.push(*count);
            *count += 1;
        }
        Ok(Watch(self.table.clone(), unused.pop().expect("a row has just been added")))
    }

    /// Tells the guardian to exit without ending anything. This is for an agent that leaves with no task running.
    pub fn dismiss(&self) {
        _ = rustix::process::kill_process(Pid::from_child(&self.process), rustix::process::Signal::KILL);
    }
}

impl Drop for Guardian {
    /// Waiting closes the guardian's pipe, so it ends the remaining processes unless it was dismissed.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}
