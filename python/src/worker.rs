//! A Python worker's connection to its agent.

use std::os::{fd::FromRawFd, unix::net::UnixStream};

use billet::{
    client::variables::{ATTEMPT, PARENT, TASK},
    model::JobId,
    worker::Step,
};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    pickles::{Pickle, shared},
    variables::Variables,
};

#[pyclass(module = "billet._native")]
pub struct Worker {
    worker: billet::worker::Worker,
    variables: Variables,
    job: u64,
    /// `BILLET_PARENT` without the task's index.
    parent: String,
    attempt: u32,
}

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        // SAFETY: the agent passes the socket as descriptor 3, and nothing else in a worker process uses that.
        let worker = billet::worker::Worker::start(unsafe { UnixStream::from_raw_fd(3) })?;
        Ok(Self { worker, variables: Variables::new(py)?, job: 0, parent: String::new(), attempt: 0 })
    }

    /// Waits for a task, sets its variables, and returns its job and payload. Jobs come and go in `jobs` meanwhile.
    fn next(&mut self, jobs: &Bound<PyAny>) -> PyResult<Option<(u64, Pickle)>> {
        let py = jobs.py();
        while let Some(step) = py.detach(|| self.worker.next())? {
            match step {
                Step::Define(job, context) => jobs.set_item(job.0, Pickle(context))?,
                Step::Forget(job) => jobs.del_item(job.0)?,
                Step::Enter(job, mut env) => {
                    env.extend([TASK, ATTEMPT].map(|name| (name.into(), "0".into())));
                    env.iter().try_for_each(|(name, value)| self.variables.define(py, name, value))?;
                    (self.job, self.parent, self.attempt) = (job.0, env.remove(PARENT).unwrap_or_default(), 0);
                }
                Step::Run(task) => {
                    let index = task.index.to_string();
                    self.variables.change(py, TASK, &index)?;
                    self.variables.change(py, PARENT, &[self.parent.as_str(), &index].concat())?;
                    if std::mem::replace(&mut self.attempt, task.attempt) != task.attempt {
                        self.variables.change(py, ATTEMPT, &task.attempt.to_string())?;
                    }
                    return Ok(Some((self.job, Pickle(task.payload))));
                }
            }
        }
        Ok(None)
    }

    fn set_preparing(&self, is_preparing: bool) -> PyResult<()> {
        Ok(self.worker.set_preparing(JobId(self.job), is_preparing)?)
    }

    fn finish(&self, py: Python, value: PyBackedBytes, error: Option<String>) -> PyResult<()> {
        Ok(py.detach(|| self.worker.finish(shared(value), error))?)
    }
}
