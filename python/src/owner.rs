//! An owner and its jobs. One Python thread reads the events of them all.

use std::sync::Arc;

use billet::{
    JobSpec,
    client::Submitter,
    model::{Arguments, Gang, limits, shorten},
};
use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyList};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    calls::Calls,
    conversions::{exception, parse},
    events::{self, Events},
    handoff::ResultHandoff,
    input::{Input, Pickled},
    options::Options,
    pickles::{Pickle, shared},
    waiting::{runtime, wait},
};

/// This many batches may wait for Python. Beyond that, the owner stops acknowledging, which slows the tasks down.
const UNREAD_BATCHES: usize = 4;

#[pyclass(frozen, module = "billet._native")]
pub struct Owner {
    owner: billet::Owner,
    name: String,
    sender: mpsc::Sender<Result<Events, billet::Error>>,
    receiver: Mutex<mpsc::Receiver<Result<Events, billet::Error>>>,
}

impl Owner {
    /// A function can have any name, and must not be refused for it.
    fn job_name(&self, own: &str) -> String {
        let name = if self.name.is_empty() { own.into() } else { format!("{}/{own}", self.name) };
        shorten(&name.replace(char::is_control, " "), limits::NAME_BYTES - '…'.len_utf8())
    }

    pub fn new(owner: billet::Owner, name: String) -> PyResult<Self> {
        let (sender, receiver) = mpsc::channel(UNREAD_BATCHES);
        let watched = owner.clone();
        let last = sender.clone();
        runtime()?.spawn(async move { _ = last.send(Err(watched.ended().await)).await });
        Ok(Self { owner, name, sender, receiver: Mutex::new(receiver) })
    }

    fn open_job(&self, spec: JobSpec) -> PyResult<Job> {
        let job = self.owner.open(spec).map_err(exception)?;
        let id = job.id().0;
        let submitter = job.submitter();
        let handoff = Arc::<ResultHandoff<_>>::default();
        let reader = AbortOnDropHandle::new(runtime()?.spawn(events::forward(
            self.owner.clone(),
            job,
            handoff.clone(),
            self.sender.clone(),
        )));
        Ok(Job { id, submitter, handoff, reader })
    }
}

#[pymethods]
impl Owner {
    #[getter]
    fn id(&self) -> String {
        self.owner.id().to_string()
    }

    /// Jobs share workers only if their `code` is the same. `gang` is a gang's size and strategy. The job keeps the
    /// value that holds its function, if there is one.
    fn open(
        &self,
        py: Python,
        options: &Options,
        context: Pickled,
        function: Option<Py<Stored>>,
        code_and_name: (String, String),
        gang: Option<(u32, String)>,
    ) -> PyResult<Job> {
        let gang = gang.map(|(size, strategy)| parse(&strategy).map(|strategy| Gang { size, strategy })).transpose()?;
        let (code, function_name) = code_and_name;
        let context = context.store(py, &self.owner)?;
        let context = match function {
            Some(function) => Arguments { payload: context, inputs: vec![function.get().0.clone()] }.encode(),
            None => context,
        };
        let mut spec = JobSpec { context, gang, ..options.0.clone() };
        spec.name = self.job_name(if spec.name.is_empty() { &function_name } else { &spec.name });
        spec.env.insert("BILLET_PYTHON_CODE".into(), code);
        self.open_job(spec)
    }

    /// Opens a job that calls a method of a pool.
    fn open_method(&self, pool: &str, method: String, retries: u32, retry_failed: bool) -> PyResult<Job> {
        self.open_job(JobSpec {
            name: self.job_name(&method),
            retries,
            retry_failed,
            ..JobSpec::method(parse(pool)?, method)
        })
    }

    fn open_handle(&self, actor: &str) -> PyResult<Calls> {
        Calls::new(self.owner.clone(), self.owner.handle(parse(actor)?), self.sender.clone())
    }

    fn store(&self, py: Python, pickled: Pickled) -> PyResult<Stored> {
        pickled.store(py, &self.owner).map(Stored)
    }

    /// Returns an input that `resolve` settles. A task's own large argument counts toward the backlog.
    fn promise(&self, is_argument: bool) -> Input {
        Input::new(self.owner.promise(is_argument))
    }

    fn resolve(&self, py: Python, input: &Input, pickled: Pickled) -> PyResult<()> {
        pickled.store(py, &self.owner).map(|value| input.future().resolve(Ok(value)))
    }

    /// Waits for the next events of any job, and raises once the owner has ended. It does not look at signals.
    fn events(&self, py: Python) -> PyResult<Events> {
        py.detach(|| self.receiver.lock().blocking_recv()).expect("the owner holds a sender").map_err(exception)
    }

    fn has_backlog_of(&self, bytes: usize) -> bool {
        self.owner.has_backlog_of(bytes)
    }

    fn has_backlog_of_arguments(&self) -> bool {
        self.owner.has_backlog_of_arguments()
    }

    fn close(&self, py: Python) -> PyResult<()> {
        wait(py, self.owner.close())
    }
}

/// A reference, which keeps its value.
#[pyclass(frozen, module = "billet._native")]
pub struct Stored(Bytes);

#[pymethods]
impl Stored {
    fn __bytes__(&self) -> &[u8] {
        &self.0
    }
}

#[pyclass(frozen, module = "billet._native")]
pub struct Job {
    #[pyo3(get)]
    id: u64,
    submitter: Submitter,
    handoff: Arc<ResultHandoff<Bytes>>,
    reader: AbortOnDropHandle<()>,
}

#[pymethods]
impl Job {
    fn submit(&self, payload: PyBackedBytes) -> PyResult<u64> {
        self.submitter.submit(shared(payload)).map_err(exception)
    }

    fn submit_with_inputs(&self, payload: PyBackedBytes, inputs: Vec<Py<Input>>) -> PyResult<u64> {
        self.submitter.submit_with_inputs(shared(payload), &Input::futures(&inputs)).map_err(exception)
    }

    /// Returns `None` if the result is on its way to Python. Otherwise a large one comes as empty bytes.
    fn pass_on(&self, index: u64) -> Option<Input> {
        self.submitter.future(index).map(Input::new)
    }

    fn submit_all(&self, payloads: Vec<PyBackedBytes>) -> PyResult<()> {
        self.submitter.submit_all(payloads.into_iter().map(shared)).map(drop).map_err(exception)
    }

    /// Appends the value to `values` if [`ResultHandoff::wait`] gets it.
    fn wait_briefly(&self, index: u64, values: &Bound<PyList>) -> PyResult<()> {
        values.py().detach(|| self.handoff.wait(index)).map_or(Ok(()), |value| values.append(Pickle::from(value)))
    }

    fn cancel(&self, index: u64) {
        self.submitter.cancel(index);
    }

    fn cancel_unstarted(&self, indexes: Vec<u64>) {
        self.submitter.cancel_unstarted(indexes);
    }

    /// Ends the job's tasks and stops its events.
    fn close(&self) {
        self.reader.abort();
    }
}
