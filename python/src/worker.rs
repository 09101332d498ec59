//! A Python worker's connection to its agent, and the state that it resets before each task.

use std::{
    collections::BTreeMap,
    ffi::CString,
    io,
    os::{
        fd::{AsFd, FromRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, OnceLock},
    task::Poll,
    time::Duration,
};

use billet::{
    Mapping, ValueAccess, Values,
    client::variables::{ATTEMPT, PARENT, TASK},
    model::{FailureKind, JobId, ValueRef},
    worker::Step,
};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    layout::Parts,
    member::Member,
    pickles::{Pickle, shared},
    variables::Variables,
};

pyo3::import_exception!(billet._errors, ValueFailure);

/// A worker that has had no task for this long lets go of its last task's inputs.
const IDLE_TIME: Duration = Duration::from_millis(2);

/// The node's value store. A process has one worker, whose tasks' pickles are loaded and made in many places.
static VALUES: OnceLock<Arc<ValueAccess>> = OnceLock::new();

fn values() -> PyResult<&'static ValueAccess> {
    VALUES.get().map(Arc::as_ref).ok_or_else(|| ValueFailure::new_err((b"", "the agent is older than its worker")))
}

/// Waits until the value is on this node, and maps it.
pub fn open(py: Python, value: &ValueRef) -> PyResult<Mapping> {
    let values = values()?;
    py.detach(|| values.open(value)).map_err(|failure| {
        let reference = if failure.kind == FailureKind::ValueLost { value.encode().to_vec() } else { Vec::new() };
        ValueFailure::new_err((reference, failure.message))
    })
}

/// Makes a value on this node, and returns the reference to send as a result.
#[pyfunction]
pub fn store_result(py: Python, parts: Parts) -> PyResult<Pickle> {
    let values = values()?;
    let stored = parts.store(py, |pieces| values.put(pieces));
    stored.map(Pickle::from).map_err(|failure| ValueFailure::new_err((b"", failure.message)))
}

#[pyclass(module = "billet._native")]
pub struct Worker {
    worker: Arc<billet::worker::Worker>,
    variables: Variables,
    /// Copies of standard output and error as the agent gave them.
    outputs: [OwnedFd; 2],
    /// The directory that each task starts in.
    directory: CString,
    job: u64,
    /// `BILLET_PARENT` without the task's index.
    parent: String,
    attempt: u32,
}

#[derive(IntoPyObject)]
enum Work {
    Job(u64),
    Actor(Member),
}

impl Worker {
    fn next_step(&self) -> io::Result<Option<Step>> {
        if let Some(values) = VALUES.get().filter(|values| values.keeps_inputs()) {
            if let Poll::Ready(step) = self.worker.next_within(Some(IDLE_TIME))? {
                return Ok(step);
            }
            values.release_inputs();
        }
        self.worker.next()
    }

    fn restore_directory(&self) {
        // This checks first, since `getcwd` costs far less than `chdir` and few tasks change their directory.
        if !rustix::process::getcwd(Vec::with_capacity(256)).is_ok_and(|current| current == self.directory) {
            // If the directory has been removed, the task runs where the last one ended.
            _ = rustix::process::chdir(&self.directory);
        }
    }

    fn enter(&mut self, py: Python, job: JobId, mut variables: BTreeMap<String, String>) {
        self.job = job.0;
        self.parent = variables.remove(PARENT).unwrap_or_default();
        self.attempt = 0;
        for (name, value) in variables {
            self.variables.set(py, &name, &value);
        }
    }
}

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        // SAFETY: the agent passes the socket as descriptor 3, and nothing else in a worker process uses that.
        let worker = billet::worker::Worker::start_for_actors(unsafe { UnixStream::from_raw_fd(3) })?.into();
        let outputs = [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?];
        Ok(Self {
            worker,
            variables: Variables::new(py)?,
            outputs,
            directory: CString::default(),
            job: 0,
            parent: String::new(),
            attempt: 0,
        })
    }

    /// Waits for a task, sets its variables, and returns its job and payload. Also adds and removes `jobs` entries.
    /// If the process is to host an actor, this returns its connection and its context instead.
    fn next(&mut self, jobs: &Bound<PyAny>) -> PyResult<Option<(Work, Pickle)>> {
        let py = jobs.py();
        while let Some(step) = py.detach(|| self.next_step())? {
            if VALUES.get().is_none()
                && let Ok(values) = self.worker.values()
            {
                VALUES.get_or_init(|| values);
            }
            match step {
                Step::Define(job, context) => jobs.set_item(job.0, Pickle::from(context))?,
                Step::Forget(job) => jobs.del_item(job.0)?,
                Step::Enter(job, variables) => self.enter(py, job, variables),
                Step::Run(task) => {
                    let index = task.index.to_string();
                    self.variables.set(py, TASK, &index);
                    self.variables.set(py, PARENT, &[self.parent.as_str(), &index].concat());
                    if std::mem::replace(&mut self.attempt, task.attempt) != task.attempt {
                        self.variables.set(py, ATTEMPT, &task.attempt.to_string());
                    }
                    self.variables.apply(py)?;
                    self.restore_directory();
                    VALUES.get().inspect(|values| values.begin_task(&task.payload));
                    return Ok(Some((Work::Job(self.job), Pickle::from(task.payload))));
                }
                Step::Construct(construct) => {
                    let member = Member { worker: self.worker.clone(), concurrency: construct.concurrency };
                    return Ok(Some((Work::Actor(member), Pickle::from(construct.arguments))));
                }
                Step::Call(_) | Step::Cancel(_) | Step::Resume(_) | Step::Close => {}
            }
        }
        Ok(None)
    }

    /// Points descriptors 1 and 2 at the agent again, in case a task has closed or redirected them.
    fn restore_outputs(&self) -> io::Result<()> {
        rustix::stdio::dup2_stdout(&self.outputs[0])?;
        Ok(rustix::stdio::dup2_stderr(&self.outputs[1])?)
    }

    /// Enters the directory now, and again before each task.
    fn set_directory(&mut self, path: &[u8]) -> PyResult<()> {
        self.directory = CString::new(path)?;
        self.restore_directory();
        Ok(())
    }

    fn set_preparing(&self, is_preparing: bool) -> PyResult<()> {
        Ok(self.worker.set_preparing(JobId(self.job), is_preparing)?)
    }

    fn finish(&self, py: Python, value: PyBackedBytes, error: Option<String>) -> PyResult<()> {
        Ok(py.detach(|| self.worker.finish(shared(value), error))?)
    }
}
