//! An owner and its jobs. One Python thread reads the events of them all.

use std::{collections::BTreeMap, sync::Arc};

use billet::{
    JobSpec, Resources, api,
    client::Submitter,
    model::{Gang, Hint},
};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedBytes};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    conversions::{exception, parse, seconds},
    events::{self, Events},
    pickles::{Pickle, shared},
    shortcut::Shortcut,
    waiting::{runtime, wait},
};

/// Batches that Python has yet to take. Behind them, the owner's credit slows the tasks down.
const UNREAD_BATCHES: usize = 4;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct OptionArguments {
    resources: BTreeMap<String, f64>,
    group: Option<String>,
    bundle_index: Option<u32>,
    inherit_placement_group: bool,
    selector: String,
    hint: Option<String>,
    priority: i32,
    retries: u32,
    retry_failed: bool,
    timeout: Option<f64>,
    env: BTreeMap<String, String>,
    fail_if_infeasible: bool,
}

/// A job's spec, but for its function.
#[pyclass(frozen, module = "billet._native")]
pub struct Options(JobSpec);

#[pymethods]
impl Options {
    #[new]
    fn new(handler: String, given: OptionArguments) -> PyResult<Self> {
        let hint = given.hint.map(|hint| match hint.to_lowercase().replace('-', "_").as_str() {
            "spread" => Ok(Hint::Spread),
            "stay_with_caller" => Ok(Hint::StayWithCaller),
            _ => Err(PyValueError::new_err("the hints are spread and stay_with_caller")),
        });
        let spec = JobSpec {
            resources: Resources::new(given.resources).map_err(exception)?,
            group: given.group.as_deref().map(parse).transpose()?,
            bundle_index: given.bundle_index,
            inherit_placement_group: given.inherit_placement_group,
            selector: parse(&given.selector)?,
            hint: hint.transpose()?,
            priority: given.priority,
            retries: given.retries,
            retry_failed: given.retry_failed,
            timeout: given.timeout.map(seconds).transpose()?,
            env: given.env,
            fail_if_infeasible: given.fail_if_infeasible,
            live_output: true,
            ..JobSpec::handler(handler)
        };
        // The wire's own checks, so that a mistake is raised where it is made.
        api::JobSpec::from(&spec).try_into().map(Self).map_err(exception)
    }
}

#[pyclass(frozen, module = "billet._native")]
pub struct Owner {
    owner: billet::Owner,
    sender: mpsc::Sender<Result<Events, billet::Error>>,
    receiver: Mutex<mpsc::Receiver<Result<Events, billet::Error>>>,
}

impl Owner {
    pub fn new(owner: billet::Owner) -> PyResult<Self> {
        let (sender, receiver) = mpsc::channel(UNREAD_BATCHES);
        let (watched, last) = (owner.clone(), sender.clone());
        runtime()?.spawn(async move { _ = last.send(Err(watched.ended().await)).await });
        Ok(Self { owner, sender, receiver: Mutex::new(receiver) })
    }
}

#[pymethods]
impl Owner {
    #[getter]
    fn id(&self) -> String {
        self.owner.id().to_string()
    }

    /// Jobs share workers only if their `code` is the same. A gang is its size and strategy.
    fn open(
        &self,
        options: &Options,
        context: PyBackedBytes,
        code: String,
        gang: Option<(u32, String)>,
    ) -> PyResult<Job> {
        let gang = gang.map(|(size, strategy)| parse(&strategy).map(|strategy| Gang { size, strategy })).transpose()?;
        let mut spec = JobSpec { context: shared(context), gang, ..options.0.clone() };
        spec.env.insert("BILLET_PYTHON_CODE".into(), code);
        let job = self.owner.open(spec).map_err(exception)?;
        let (id, submitter, shortcut) = (job.id().0, job.submitter(), Arc::<Shortcut>::default());
        let reader =
            AbortOnDropHandle::new(runtime()?.spawn(events::forward(job, shortcut.clone(), self.sender.clone())));
        Ok(Job { id, submitter, shortcut, reader })
    }

    /// Waits for the next events of any job, and raises once the owner has ended. It does not look at signals.
    fn events(&self, py: Python) -> PyResult<Events> {
        py.detach(|| self.receiver.lock().blocking_recv()).expect("the owner holds a sender").map_err(exception)
    }

    fn has_backlog_of(&self, bytes: usize) -> bool {
        self.owner.has_backlog_of(bytes)
    }

    fn close(&self, py: Python) -> PyResult<()> {
        wait(py, self.owner.close())
    }
}

#[pyclass(frozen, module = "billet._native")]
pub struct Job {
    #[pyo3(get)]
    id: u64,
    submitter: Submitter,
    shortcut: Arc<Shortcut>,
    reader: AbortOnDropHandle<()>,
}

#[pymethods]
impl Job {
    fn submit(&self, payload: PyBackedBytes) -> PyResult<u64> {
        self.submitter.submit(shared(payload)).map_err(exception)
    }

    fn submit_all(&self, payloads: Vec<PyBackedBytes>) -> PyResult<()> {
        self.submitter.submit_all(payloads.into_iter().map(shared)).map(drop).map_err(exception)
    }

    /// See [`Shortcut::wait`].
    fn wait_briefly(&self, py: Python, index: u64) -> Option<Pickle> {
        py.detach(|| self.shortcut.wait(index)).map(Pickle)
    }

    fn cancel(&self, index: u64) {
        self.submitter.cancel(index);
    }

    fn cancel_unstarted(&self, indexes: Vec<u64>) {
        self.submitter.cancel_unstarted(indexes);
    }

    /// Ends its tasks, with no more events.
    fn close(&self) {
        self.reader.abort();
    }
}
