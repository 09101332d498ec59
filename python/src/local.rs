//! A server and an agent on threads of this process, for `billet.local()`.

use std::{collections::BTreeMap, path::PathBuf};

use billet::{
    Agent, Resources, Settings, Token,
    agent::{Python as Interpreter, Signals},
    model::limits,
    server::{self, Server, Storage},
};
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use tempfile::TempDir;
use tokio::{runtime::Runtime, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{
    client::Client,
    conversions::{exception, parse},
    waiting::wait,
};

#[pyclass(frozen, module = "billet._native")]
pub struct Local {
    settings: Settings,
    running: Mutex<Option<Running>>,
}

struct Running {
    runtime: Option<Runtime>,
    signals: Signals,
    agent: JoinHandle<anyhow::Result<()>>,
    _directory: TempDir,
    process: u32,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn failure(error: impl Into<anyhow::Error>) -> PyErr {
    PyRuntimeError::new_err(format!("cannot run a local cluster: {:#}", error.into()))
}

#[pymethods]
impl Local {
    #[new]
    fn new(py: Python, resources: BTreeMap<String, f64>, program: PathBuf, handler: String) -> PyResult<Self> {
        let directory = TempDir::with_prefix("billet-")?;
        let token = Token::generate();
        let resources = Resources::new(resources).map_err(exception)?;
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        // While the system is short of threads, tokio queues blocking work if it has a thread left, and otherwise panics.
        let runtime = builder.worker_threads(1).thread_keep_alive(limits::LONGEST_DURATION).enable_all().build()?;
        let storage = Storage::Embedded(directory.path().join("server"));
        let options = server::Options::new(parse("127.0.0.1:0")?, storage, token.clone());
        let server = py.detach(|| runtime.block_on(Server::bind(options))).map_err(failure)?;

        let settings = Settings::new(server.address()?.into(), token);
        let signals = Signals::default();
        let mut agent = Agent::new(settings.clone());
        agent.resources = resources;
        agent.data_dir = Some(directory.path().join("agent"));
        agent.python(Interpreter { program, handler });
        let mut serving = runtime.spawn(server.run(CancellationToken::new()));
        let agent = runtime.spawn(agent.run(signals.clone()));
        let mut running =
            Running { runtime: Some(runtime), signals, agent, _directory: directory, process: std::process::id() };
        let started = async {
            tokio::select! {
                () = running.signals.joined.cancelled() => Ok(()),
                outcome = &mut serving => outcome?,
                outcome = &mut running.agent => outcome?,
            }
        };
        wait(py, started)?.map_err(failure)?;
        Ok(Self { settings, running: Mutex::new(Some(running)) })
    }

    fn client(&self) -> Client {
        Client(billet::Client::new(self.settings.clone()))
    }

    /// Returns when no worker is left.
    fn close(&self, py: Python) -> PyResult<()> {
        let Some(mut running) = self.running.lock().take() else { return Ok(()) };
        running.signals.hurry.cancel();
        wait(py, &mut running.agent)?.map_err(failure)?.map_err(failure)
    }
}

impl Drop for Local {
    /// A forked child must leave its parent's directory and threads alone.
    fn drop(&mut self) {
        std::mem::forget(self.running.get_mut().take_if(|running| running.process != std::process::id()));
    }
}
