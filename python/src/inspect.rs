//! Jobs, running tasks, events and logs, as the fields of Python's classes.

use billet::api;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{conversions::failure_name, waiting::call};

fn seconds(whole: i64, nanos: i32) -> f64 {
    whole as f64 + f64::from(nanos) / 1e9
}

fn word(name: &'static str) -> &'static str {
    name.split_once('_').map_or(name, |(_, word)| word)
}

fn if_any(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// The index, the node, the attempt, the kind and the message.
type FailedTask = (u64, Option<String>, u32, &'static str, String);

#[derive(IntoPyObject)]
pub struct Job {
    id: String,
    name: String,
    namespace: String,
    user: String,
    host: String,
    state: &'static str,
    waiting_reason: Option<String>,
    tasks: u64,
    succeeded: u64,
    failed: u64,
    cancelled: u64,
    in_flight: u64,
    retried: u64,
    peak_memory: u64,
    submitted: i64,
    ended: Option<i64>,
    first_failures: Vec<FailedTask>,
}

impl From<api::Job> for Job {
    fn from(job: api::Job) -> Self {
        let state = word(job.state().as_str_name());
        let failures = job.first_failures.into_iter().map(|task| {
            let failure = billet::model::Failure::from(task.failure.unwrap_or_default());
            (task.index, if_any(task.node_name), task.attempt, failure_name(failure.kind), failure.message)
        });
        Self {
            id: job.id,
            name: job.name,
            namespace: job.namespace,
            user: job.user,
            host: job.host,
            state,
            waiting_reason: job.waiting_reason.map(|reason| reason.message),
            tasks: job.tasks,
            succeeded: job.succeeded,
            failed: job.failed.saturating_sub(job.cancelled),
            cancelled: job.cancelled,
            in_flight: job.in_flight,
            retried: job.retried,
            peak_memory: job.peak_memory_bytes,
            submitted: job.submit_time.unwrap_or_default().seconds,
            ended: job.end_time.map(|time| time.seconds),
            first_failures: failures.collect(),
        }
    }
}

#[derive(IntoPyObject)]
pub struct RunningTask {
    kind: &'static str,
    id: String,
    name: String,
    index: u64,
    item: String,
    node: String,
    pid: Option<u32>,
    age: f64,
    attempt: u32,
    memory: u64,
    stack: Option<String>,
}

impl From<api::RunningTask> for RunningTask {
    fn from(task: api::RunningTask) -> Self {
        Self {
            kind: word(task.kind().as_str_name()),
            id: task.id,
            name: task.name,
            index: task.index,
            item: task.item,
            node: task.node_name,
            pid: Some(task.pid).filter(|pid| *pid != 0),
            age: task.age.map_or(0.0, |age| seconds(age.seconds, age.nanos)),
            attempt: task.attempt,
            memory: task.memory_bytes,
            stack: if_any(task.stack),
        }
    }
}

#[derive(IntoPyObject)]
pub struct Event {
    time: i64,
    kind: &'static str,
    message: String,
    node: Option<String>,
    affected: Vec<String>,
}

impl From<api::Event> for Event {
    fn from(event: api::Event) -> Self {
        Self {
            time: event.time.unwrap_or_default().seconds,
            kind: word(event.kind().as_str_name()),
            message: event.message,
            node: if_any(event.node_name),
            affected: event.affected,
        }
    }
}

/// The index, the attempt, whether it is from standard error, the bytes, and whether some are missing before them.
type LogPiece = (u64, u32, bool, Vec<u8>, bool);

#[pyclass(frozen, module = "billet._native")]
pub struct Logs(Mutex<BoxStream<'static, Result<api::StreamLogsResponse, billet::Error>>>);

impl Logs {
    pub fn new(client: &billet::Client, target: api::Target, follow: bool) -> Self {
        Self(Mutex::new(client.logs(target, follow).boxed()))
    }
}

#[pymethods]
impl Logs {
    /// Returns some pieces and the nodes that have stopped answering, or `None` at the end.
    fn next(&self, py: Python) -> PyResult<Option<(Vec<LogPiece>, Vec<String>)>> {
        let mut stream = self.0.lock();
        let piece = |it: api::LogPiece| {
            (it.index, it.attempt, it.channel() == api::Channel::Stderr, it.data.into(), it.follows_gap)
        };
        Ok(call(py, stream.try_next())?.map(|it| (it.pieces.into_iter().map(piece).collect(), it.silent_nodes)))
    }
}
