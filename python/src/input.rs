//! The Rust side of a future that is an input of other work.

use billet::{
    Future,
    model::{Failure, FailureKind},
};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    conversions::{failure_name, seconds},
    layout::Parts,
    pickles::{Pickle, shared},
    waiting::wait,
};

pyo3::import_exception!(billet._errors, Error);
pyo3::import_exception!(concurrent.futures, TimeoutError);

/// A small pickle, or the parts of a large one.
#[derive(FromPyObject)]
pub enum Pickled {
    Whole(PyBackedBytes),
    Parts(Parts),
}

impl Pickled {
    /// Returns the pickle, or a reference whose bytes keep it as a value.
    pub fn store(self, py: Python, owner: &billet::Owner) -> PyResult<bytes::Bytes> {
        match self {
            Self::Whole(pickle) => Ok(shared(pickle)),
            Self::Parts(parts) => {
                parts.store(py, |pieces| owner.store(pieces)).map_err(|it| Error::new_err((it.message, "Exhausted")))
            }
        }
    }
}

#[pyclass(frozen, module = "billet._native")]
pub struct Input {
    future: Option<Future>,
    process: u32,
}

/// The pickle, and the kind and message of a failure.
type Outcome = (Pickle, Option<(&'static str, String)>);

impl Input {
    pub fn new(future: Future) -> Self {
        Self { future: Some(future), process: std::process::id() }
    }

    pub fn future(&self) -> &Future {
        self.future.as_ref().expect("it is taken only when it is dropped")
    }

    pub fn futures(inputs: &[Py<Self>]) -> Vec<&Future> {
        inputs.iter().map(|input| input.get().future()).collect()
    }
}

impl Drop for Input {
    /// In a forked child, the owner's lock may be held by a thread that does not exist there.
    fn drop(&mut self) {
        std::mem::forget(self.future.take_if(|_| self.process != std::process::id()));
    }
}

#[pymethods]
impl Input {
    /// Waits for the result, and brings it to this process.
    fn fetch(&self, py: Python, timeout: Option<f64>) -> PyResult<Outcome> {
        if self.process != std::process::id() {
            return Err(Error::new_err(("this future belongs to the parent process; get its result there", "Invalid")));
        }
        let timeout = seconds(timeout.unwrap_or(f64::MAX).max(0.0))?;
        match wait(py, async { tokio::time::timeout(timeout, self.future().open()).await })? {
            Ok(Ok(data)) => Ok((Pickle(data), None)),
            Ok(Err((failure, value))) => Ok((value.into(), Some((failure_name(failure.kind), failure.message)))),
            Err(_) => Err(TimeoutError::new_err(())),
        }
    }

    fn fail(&self, value: PyBackedBytes, message: String) {
        self.future().resolve(Err((FailureKind::Failed.because(message), shared(value))));
    }

    fn cancel(&self) {
        self.future().resolve(Err((Failure::cancelled(), Default::default())));
    }
}
