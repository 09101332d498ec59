//! Errors that say only that the node is short of something just now.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use rustix::io::Errno;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// `wait_out` gives up after this long, since the waiting threads may themselves hold the resource that is short.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Says that a task has not started, and names the resource that the node is short of.
pub struct Shortage(pub &'static str);

/// If the error is a shortage, names the resource. Users see the name as the reason why a task waits.
pub fn of(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE | Errno::NFILE => Some("file descriptors"),
        Errno::AGAIN => Some("process ids"),
        Errno::NOMEM | Errno::NOBUFS => Some("memory"),
        Errno::NOSPC | Errno::DQUOT => Some("disk space"),
        _ => None,
    }
}

/// Retries during a shortage, for up to `LONGEST_WAIT`. This is for a task that has started, and so cannot be given
/// back.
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
