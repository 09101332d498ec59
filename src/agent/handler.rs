//! Running a Rust function as a task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;

use super::{
    ledger::{Assignment, Outcome},
    output::Sink,
    process::Launch,
    worker::Worker,
};
use crate::{
    client::{Caller, Settings, TokenSource},
    model::{FailureKind, LeaseId, Parent},
};

pub type Function = Box<dyn Fn(&Call) -> Result<Bytes, String> + Send + Sync>;

/// What a node offers under a handler's name.
pub enum Handler {
    Function(Function),
    Process(Launch),
}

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
        let (node, spec) = (&self.worker.node, &self.assignment.context.job.spec);
        let caller =
            Caller { parent: Some(self.as_parent()), group: spec.group, inherit: spec.inherit_placement_group };
        Settings { caller, token: TokenSource::File(node.directory.token_file()), ..node.settings.clone() }
    }

    pub(super) fn as_parent(&self) -> Parent {
        self.worker.node.parent(self.lease(), self.assignment.context.job.job, self.index())
    }

    pub(super) fn excuse(&self, is_excused: bool) {
        let node = &self.worker.node;
        node.update(|ledger| ledger.excuse(self.lease(), is_excused, node.now()));
    }

    /// Ends the idle worker processes that are in the way on the task's GPUs, and waits until they are gone.
    pub(super) fn wait_for_gpus(&self) {
        let (node, devices) = (&self.worker.node, &self.assignment.context.grant.devices);
        if devices.is_empty() {
            return;
        }
        let mut guard = node.state.lock();
        let state = &mut *guard;
        state.processes.make_room_on(devices, &state.ledger);
        state.ledger.excuse(self.lease(), true, node.now());
        node.follow_up(state);
        node.process_exited.wait_while(&mut guard, |state| state.processes.is_exiting_on(devices));
        drop(guard);
        self.excuse(false);
    }

    pub(super) fn lease(&self) -> LeaseId {
        self.assignment.context.grant.lease
    }
}

pub fn run(call: &Call, function: &Function) -> Outcome {
    call.wait_for_gpus();
    let (value, failure) = match catch_unwind(AssertUnwindSafe(|| function(call))) {
        Ok(Ok(value)) => (value, None),
        Ok(Err(message)) => (Bytes::new(), Some(FailureKind::Failed.because(message))),
        Err(panic) => {
            let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            let message = format!("the handler panicked: {}", text.unwrap_or("no message"));
            (Bytes::new(), Some(FailureKind::Crashed.because(message)))
        }
    };
    Sink::new(call).finish_with(value, failure)
}
