//! Where and when the tasks of an accepted connection run.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
};

use futures_util::FutureExt;
use tokio::runtime::Handle;

/// A connection and its calls run on the runtime that accepted it, until they are moved to the busy one, which does the
/// cluster's work.
#[derive(Clone)]
pub struct ConnectionRuntime(Arc<Inner>);

struct Inner {
    busy: Handle,
    has_moved: AtomicBool,
    /// Each call in progress holds a copy.
    calls: Arc<()>,
}

impl ConnectionRuntime {
    pub fn new(busy: Handle) -> Self {
        Self(Arc::new(Inner { busy, has_moved: AtomicBool::new(false), calls: Arc::default() }))
    }

    /// Only the connection's own task may call this.
    pub fn move_to_busy_runtime(&self) {
        self.0.has_moved.store(true, Relaxed);
    }

    pub fn moved_to(&self) -> Option<&Handle> {
        self.0.has_moved.load(Relaxed).then_some(&self.0.busy)
    }

    fn has_several_calls(&self) -> bool {
        Arc::strong_count(&self.0.calls) > 2
    }

    /// Runs the connection's task here, and the rest of it on the busy runtime once it has moved.
    pub async fn run(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let mut connection = self.clone().yield_before_poll(connection);
        let moved = poll_fn(|context| match connection.poll_unpin(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => self.moved_to().map_or(Poll::Pending, |busy| Poll::Ready(Some(busy))),
        });
        if let Some(busy) = moved.await {
            _ = busy.spawn(connection).await;
        }
    }

    /// Has the connection's task yield once before it writes, so that finished calls share one write to the socket.
    /// Otherwise tokio would run it right after each call that wakes it.
    fn yield_before_poll(self, connection: impl Future<Output = ()>) -> impl Future<Output = ()> + Unpin {
        let mut connection = Box::pin(connection);
        let mut has_yielded = false;
        poll_fn(move |context| {
            has_yielded = !has_yielded && self.has_several_calls();
            if has_yielded {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            connection.as_mut().poll(context)
        })
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for ConnectionRuntime {
    fn execute(&self, call: F) {
        let counted = self.0.calls.clone();
        let call = call.map(|_| drop(counted));
        match self.moved_to() {
            Some(busy) => busy.spawn(call),
            None => tokio::spawn(call),
        };
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn the_connection_finds_the_answers_of_all_ready_calls_at_once() {
        let runtime = ConnectionRuntime::new(Handle::current());
        let (answer, mut answers) = mpsc::unbounded_channel();
        let executor = runtime.clone();
        let connection = async move {
            for answer in vec![answer; 16] {
                executor.execute(async move { answer.send(()).unwrap() });
            }
            assert_eq!(answers.recv_many(&mut Vec::new(), 16).await, 16);
        };
        tokio::spawn(async move { runtime.run(connection).await }).await.unwrap();
    }
}
