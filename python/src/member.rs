//! The connection to its agent of a Python worker that hosts an actor. Any thread may use it.

use std::{io, sync::Arc, task::Poll, time::Duration};

use billet::worker::{Flow, Step, Worker};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::pickles::{Pickle, shared};

#[pyclass(frozen, module = "billet._native")]
pub struct Member {
    pub worker: Arc<Worker>,
    #[pyo3(get)]
    pub concurrency: u32,
}

/// What to do, the call's id, its method and its payload.
type Order = (&'static str, u64, String, Pickle);

/// A signal ends a wait at once, unless it comes just before the wait begins.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

fn order(step: Step) -> Option<Order> {
    let about = |what, id| Some((what, id, String::new(), Pickle::from(bytes::Bytes::new())));
    match step {
        Step::Call(call) => {
            Some((if call.stream { "stream" } else { "call" }, call.id, call.method, Pickle::from(call.payload)))
        }
        Step::Cancel(id) => about("cancel", id),
        Step::Resume(id) => about("resume", id),
        Step::Close => about("close", 0),
        _ => None,
    }
}

fn flow_name(flow: Flow) -> &'static str {
    match flow {
        Flow::Open => "open",
        Flow::Full => "full",
        Flow::Cancelled => "cancelled",
    }
}

#[pymethods]
impl Member {
    /// Waits for the next order. `None` means that the agent is done with this process.
    fn next(&self, py: Python) -> PyResult<Option<Order>> {
        if let Some(step) = self.worker.next_if_ready() {
            return Ok(order(step));
        }
        loop {
            match py.detach(|| self.worker.next_within(Some(SIGNAL_CHECK_INTERVAL)))? {
                Poll::Ready(step) => return Ok(step.and_then(order)),
                Poll::Pending => py.check_signals()?,
            }
        }
    }

    /// Like `next`, but returns all the orders that have come.
    fn next_batch(&self, py: Python) -> io::Result<Vec<Order>> {
        py.detach(|| {
            let steps = self.worker.next()?.into_iter().chain(std::iter::from_fn(|| self.worker.next_if_ready()));
            Ok(steps.filter_map(order).collect())
        })
    }

    fn constructed(&self, queues_calls: bool) -> io::Result<()> {
        self.worker.constructed(queues_calls)
    }

    fn fail_construction(&self, value: PyBackedBytes, error: String) -> io::Result<()> {
        self.worker.fail_construction(shared(value), error)
    }

    fn finish(&self, py: Python, id: u64, value: PyBackedBytes, error: Option<String>) -> io::Result<()> {
        py.detach(|| self.worker.finish_call(id, shared(value), error))
    }

    fn finish_cancelled(&self, py: Python, id: u64) -> io::Result<()> {
        py.detach(|| self.worker.finish_cancelled(id))
    }

    fn refuse_cancel(&self, py: Python, id: u64) -> io::Result<()> {
        py.detach(|| self.worker.refuse_cancel(id))
    }

    fn print(&self, py: Python, id: u64, is_stderr: bool, data: PyBackedBytes) -> io::Result<()> {
        py.detach(|| self.worker.print(id, is_stderr, shared(data)))
    }

    fn send_item(&self, py: Python, id: u64, value: PyBackedBytes) -> io::Result<&'static str> {
        py.detach(|| self.worker.send_item(id, shared(value))).map(flow_name)
    }

    fn flow(&self, py: Python, id: u64) -> &'static str {
        flow_name(py.detach(|| self.worker.flow(id)))
    }

    fn wait_for_room(&self, py: Python, id: u64) -> &'static str {
        flow_name(py.detach(|| self.worker.wait_for_room(id)))
    }
}
