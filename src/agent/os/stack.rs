//! The stacks of worker processes. A worker appends them to a file, on SIGURG and when it crashes.
//!
//! That signal is ignored by default, so it cannot end a process that does not expect it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::process::{Pid, Signal, kill_process};

use crate::model::{limits, shorten};

const PATIENCE: Duration = Duration::from_secs(2);
/// A stack counts as whole once the handler has returned, and the file has not grown for this long.
const POLL: Duration = Duration::from_millis(20);
/// Frames in these files are the worker's own, and say nothing about the task.
const OWN_FILES: [&str; 3] = ["/billet/_", "<frozen runpy>", "File \"<string>\", line 1 in <module>"];

/// The processes that are being asked. Two requests to one would read each other's text.
static ASKED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
static ANSWERED: Condvar = Condvar::new();

pub struct StackFile {
    pid: u32,
    path: PathBuf,
}

impl StackFile {
    pub fn of(folder: &Path, pid: u32) -> Self {
        Self { pid, path: folder.join(pid.to_string()) }
    }

    /// Asks all of the processes at once. The error says why a process has no stack.
    pub fn request_all(files: &[Self]) -> Vec<Result<String, &'static str>> {
        let pids: BTreeSet<_> = files.iter().map(|file| file.pid).collect();
        let mut asked = ASKED.lock();
        ANSWERED.wait_while(&mut asked, |asked| !asked.is_disjoint(&pids));
        asked.extend(&pids);
        let stacks = MutexGuard::unlocked(&mut asked, || Self::request_and_read(files));
        asked.retain(|pid| !pids.contains(pid));
        ANSWERED.notify_all();
        stacks
    }

    fn request_and_read(files: &[Self]) -> Vec<Result<String, &'static str>> {
        let were_asked: Vec<_> = files.iter().map(|file| file.request().is_ok()).collect();
        let asked = || files.iter().zip(&were_asked).filter(|(_, was_asked)| **was_asked).map(|(file, _)| file);
        let (started, mut sizes) = (Instant::now(), vec![0; asked().count()]);
        let mut are_writing = false;
        while (are_writing || sizes.contains(&0)) && started.elapsed() < PATIENCE {
            std::thread::sleep(POLL);
            let is_in_handler = asked().any(Self::is_in_handler);
            let latest = asked().map(|file| fs::metadata(&file.path).map_or(0, |it| it.len())).collect();
            are_writing = std::mem::replace(&mut sizes, latest) != sizes || is_in_handler;
        }
        let stack_of = |(file, was_asked): (&Self, bool)| {
            if !was_asked {
                return Err("it does not run in a Python worker");
            }
            let stack = file.read();
            // What is left in the file would be taken for the stack of a later crash.
            _ = file.clear();
            stack.ok_or("its process has not answered; it may be stopped, or wait for a disk")
        };
        files.iter().zip(were_asked.iter().copied()).map(stack_of).collect()
    }

    /// Fails for a process that has not made the file.
    fn request(&self) -> io::Result<()> {
        self.clear()?;
        Ok(kill_process(Pid::from_raw(self.pid as i32).ok_or(io::ErrorKind::NotFound)?, Signal::URG)?)
    }

    /// A signal is blocked while its handler runs.
    fn is_in_handler(&self) -> bool {
        let status = procfs::process::Process::new(self.pid as i32).and_then(|process| process.status());
        status.is_ok_and(|status| status.sigblk & (1 << (Signal::URG.as_raw() - 1)) != 0)
    }

    fn clear(&self) -> io::Result<()> {
        File::options().write(true).truncate(true).open(&self.path).map(drop)
    }

    /// Returns what the process has written, if anything.
    pub fn read(&self) -> Option<String> {
        let mut bytes = Vec::new();
        File::open(&self.path).ok()?.take(4 * limits::MESSAGE_BYTES as u64).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let is_wanted =
            |line: &&str| !line.starts_with("Extension modules:") && !OWN_FILES.iter().any(|it| line.contains(it));
        let text = itertools::join(text.lines().filter(is_wanted), "\n");
        (!bytes.is_empty()).then(|| shorten(text.trim(), limits::MESSAGE_BYTES))
    }

    pub fn remove(&self) {
        // A worker need not have made the file.
        _ = fs::remove_file(&self.path);
    }
}
