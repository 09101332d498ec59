//! Waiting for Rust from Python: without the GIL, open to Ctrl-C, and with errors as exceptions.

use std::{pin::pin, time::Duration};

use billet::{ErrorKind, model::limits};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use tokio::runtime::{Builder, Runtime};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pyo3::import_exception!(billet._errors, Error);

/// The thread that runs this process's connections. A forked child, which has lost it, gets another.
pub fn runtime() -> PyResult<&'static Runtime> {
    static RUNTIME: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut current = RUNTIME.lock();
    if let Some((_, runtime)) = current.filter(|(process, _)| *process == std::process::id()) {
        return Ok(runtime);
    }
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("billet").enable_all().build()?;
    Ok(current.insert((std::process::id(), Box::leak(Box::new(runtime)))).1)
}

pub fn wait<T: Send>(py: Python, future: impl Future<Output = T> + Send) -> PyResult<T> {
    let (runtime, mut future) = (runtime()?, pin!(future));
    loop {
        match py.detach(|| runtime.block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, &mut future).await })) {
            Ok(value) => return Ok(value),
            Err(_) => py.check_signals()?,
        }
    }
}

pub fn call<T: Send>(py: Python, future: impl Future<Output = Result<T, billet::Error>> + Send) -> PyResult<T> {
    wait(py, future)?.map_err(exception)
}

pub fn exception(error: billet::Error) -> PyErr {
    match error.kind {
        ErrorKind::Invalid => PyValueError::new_err(error.message),
        kind => Error::new_err((error.message, format!("{kind:?}"))),
    }
}

/// Reads a value that is given as text, as the command would.
pub fn parse<T: std::str::FromStr<Err = billet::Error>>(text: &str) -> PyResult<T> {
    text.parse().map_err(exception)
}

pub fn seconds(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).min(limits::LONGEST_DURATION)),
        _ => Err(PyValueError::new_err(format!("{seconds} is not a number of seconds"))),
    }
}
