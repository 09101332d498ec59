//! Running a Rust function as a task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;

use super::{
    ledger::{Assignment, Outcome},
    output::Sink,
    worker::Worker,
};
use crate::{
    client::{Caller, Settings, TokenSource},
    model::{FailureKind, limits, shorten},
};

/// An error's text goes into every report and record of the task.
const MESSAGE_BYTES: usize = 16 << 10;

pub type Handler = Box<dyn Fn(&Call) -> Result<Bytes, String> + Send + Sync>;

/// One task, as its handler sees it.
pub struct Call<'a> {
    pub(super) worker: &'a Worker,
    pub(super) assignment: &'a Assignment,
}

impl Call<'_> {
    pub fn payload(&self) -> &Bytes {
        &self.assignment.task.payload
    }

    /// The data that all tasks of the job share.
    pub fn context(&self) -> &Bytes {
        &self.assignment.context.job.spec.context
    }

    /// The task's index in its job, which in a gang is its rank.
    pub fn index(&self) -> u64 {
        self.assignment.task.index
    }

    /// Counts from 1.
    pub fn attempt(&self) -> u32 {
        self.assignment.task.attempt
    }

    /// Whether the task has been cancelled, has timed out or must otherwise end. What it returns no longer counts.
    pub fn is_cancelled(&self) -> bool {
        self.worker.interrupt.is_set()
    }

    /// Settings for a client whose jobs are this task's children, and which inherits its group if the job says so.
    pub fn settings(&self) -> Settings {
        let (node, context) = (&self.worker.node, &self.assignment.context);
        let (spec, parent) = (&context.job.spec, node.parent(context.grant.lease, context.job.job, self.index()));
        let caller = Caller { parent: Some(parent), group: spec.group, inherit: spec.inherit_placement_group };
        Settings { caller, token: TokenSource::File(node.directory.token_file()), ..node.settings.clone() }
    }
}

pub fn run(worker: &Worker, assignment: &Assignment, name: &str) -> Outcome {
    let Some(handler) = worker.node.handlers.get(name) else {
        return Outcome::failed(
            FailureKind::CannotStart.because(format!("node {} has no handler {name:?}", worker.node.spec.name)),
        );
    };
    let (kind, message) = match catch_unwind(AssertUnwindSafe(|| handler(&Call { worker, assignment }))) {
        Ok(Ok(value)) => match limits::check("bytes in the handler's value", value.len(), limits::PAYLOAD_BYTES) {
            Ok(()) => return Sink::deliver_value(worker, assignment, value),
            Err(error) => (FailureKind::Failed, error.message),
        },
        Ok(Err(message)) => (FailureKind::Failed, message),
        Err(panic) => {
            let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            (FailureKind::Crashed, format!("the handler panicked: {}", text.unwrap_or("no message")))
        }
    };
    Outcome::failed(kind.because(shorten(&message, MESSAGE_BYTES)))
}
