//! Lets Python wait for Rust futures. A wait releases the GIL, and Ctrl-C interrupts it.

use std::{pin::pin, time::Duration};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::conversions::exception;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The one-thread runtime for this process's connections. A forked child lacks that thread, so it gets a new runtime.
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
    let runtime = runtime()?;
    let mut future = pin!(future);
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
