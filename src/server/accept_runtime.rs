//! The threads that accept connections and answer health checks. They are separate from those that do the cluster's
//! work.

use std::{io, thread::available_parallelism};

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

/// Enough for the TLS handshakes of thousands of agents that reconnect at once.
const MOST_THREADS: usize = 4;

pub struct AcceptRuntime(Option<Runtime>);

impl AcceptRuntime {
    pub fn start() -> io::Result<Self> {
        let threads = (available_parallelism()?.get() / 2).clamp(1, MOST_THREADS);
        Ok(Self(Some(Builder::new_multi_thread().worker_threads(threads).thread_name("accept").enable_all().build()?)))
    }

    pub fn spawn<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.0.as_ref().expect("it is taken only when it is dropped").spawn(future)
    }
}

impl Drop for AcceptRuntime {
    /// Shuts the runtime down without waiting for its threads, since tokio forbids that wait inside another runtime.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
