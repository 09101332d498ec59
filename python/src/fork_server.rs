//! The interpreter's side of a fork server.

use std::{
    ffi::{CStr, c_char},
    os::fd::{FromRawFd, IntoRawFd, OwnedFd},
};

use billet::worker::fork_server::{self, Inheritance, Variables};
use pyo3::prelude::*;

const MARK: &CStr = c"BILLET_WORKER";

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *mut c_char;
}

/// Returns a new worker's variables in that worker, and `None` in the server once the agent is done with it.
#[pyfunction]
pub fn serve_forks(fork: &Bound<PyAny>) -> PyResult<Option<Variables>> {
    // SAFETY: the agent passes the socket as descriptor 3, and nothing else in this process uses that.
    let socket = unsafe { OwnedFd::from_raw_fd(3) };
    let fork = || {
        let error_number = |error: PyErr| error.value(fork.py()).getattr("errno")?.extract::<i32>();
        match fork.call0().and_then(|pid| pid.extract()) {
            Ok(pid) => Ok(pid),
            Err(error) => error_number(error).map_or(Ok(None), |number| Err(std::io::Error::from_raw_os_error(number))),
        }
    };
    let Some(Inheritance { variables, descriptors: [socket, stdout, stderr] }) = fork_server::serve(socket, fork)?
    else {
        return Ok(None);
    };
    rustix::stdio::dup2_stdout(stdout)
        .and_then(|()| rustix::stdio::dup2_stderr(stderr))
        .map_err(std::io::Error::from)?;
    // The server's socket has been closed, so the copy takes its place as descriptor 3.
    _ = rustix::io::fcntl_dupfd_cloexec(socket, 3).map_err(std::io::Error::from)?.into_raw_fd();
    if let Some((_, Some(mark))) = variables.iter().find(|(name, _)| name.as_encoded_bytes() == MARK.to_bytes()) {
        replace_mark(mark.as_encoded_bytes());
    }
    Ok(Some(variables))
}

/// The agent finds a worker's processes by this variable in `/proc`, which shows the text that a process started with.
fn replace_mark(mark: &[u8]) {
    // SAFETY: the process has one thread, and the text that `getenv` points to is writable and has this length.
    unsafe {
        let text = getenv(MARK.as_ptr());
        if !text.is_null() && CStr::from_ptr(text).count_bytes() == mark.len() {
            text.cast::<u8>().copy_from(mark.as_ptr(), mark.len());
        }
    }
}
