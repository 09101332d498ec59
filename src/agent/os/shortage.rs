//! Errors that say only that the node is short of something just now.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use rustix::io::Errno;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The threads that wait may themselves hold what is short, so they give up in the end.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A task has not started, because the node is short of this.
pub struct Shortage(pub &'static str);

/// What the node lacks, in words for a waiting reason.
pub fn of(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE | Errno::NFILE => Some("file descriptors"),
        Errno::AGAIN => Some("process ids"),
        Errno::NOMEM | Errno::NOBUFS => Some("memory"),
        Errno::NOSPC | Errno::DQUOT => Some("disk space"),
        _ => None,
    }
}

/// Tries again for as long as a shortage lasts. This is for a task that has started, and so cannot be given back.
pub fn wait_out<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut since = None;
    loop {
        match attempt() {
            Err(error) if of(&error).is_some() && since.get_or_insert_with(Instant::now).elapsed() < LONGEST_WAIT => {
                thread::sleep(RETRY_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}
