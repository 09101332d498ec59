//! One task with all that is needed to run it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{Interrupt, TaskControl};
use crate::{
    agent::{
        environment::{Environments, Held, Requester},
        os::guardian::Guardian,
        state::Assignment,
        storage::{Directory, KeptOutput, Logs},
    },
    model::{Arguments, Failure, FailureKind, JobId, LeaseId, NodeSpec, Parent},
    transport::{Caller, Settings, TokenSource},
    values::ValueStore,
};

/// What a node has from its start, and all of its tasks share.
pub struct NodeSetup {
    pub spec: Arc<NodeSpec>,
    pub settings: Settings,
    pub has_gpus_in_bus_order: bool,
    pub directory: Directory,
    pub environments: Environments,
    pub kept_output: KeptOutput,
    pub logs: Logs,
    pub guardian: Guardian,
    pub values: Arc<ValueStore>,
}

/// One task, as its handler sees it.
pub struct Call<'a> {
    pub(in crate::agent) assignment: &'a Assignment,
    pub(in crate::agent) node: &'a NodeSetup,
    pub(in crate::agent) interrupt: &'a Interrupt,
    pub(in crate::agent) control: &'a dyn TaskControl,
    /// The payload and the inputs, once they have been opened for a Rust handler.
    pub(in crate::agent) arguments: Option<&'a Arguments>,
}

impl Call<'_> {
    pub fn payload(&self) -> &Bytes {
        self.arguments.map_or(&self.assignment.task.payload, |arguments| &arguments.payload)
    }

    /// The results of the futures that the task was spawned with. Large ones are mapped, and not copied.
    pub fn inputs(&self) -> &[Bytes] {
        self.arguments.map_or(&[], |arguments| &arguments.inputs)
    }

    /// The data that all tasks of the job share.
    pub fn context(&self) -> &Bytes {
        &self.assignment.context.job.spec.context
    }

    /// The task's index in its job, which in a gang is its rank.
    pub fn index(&self) -> u64 {
        self.assignment.task.index
    }

    /// The number of this attempt at the task, counted from 1.
    pub fn attempt(&self) -> u32 {
        self.assignment.task.attempt
    }

    /// Whether the task has been cancelled, has timed out or must otherwise end. What it returns no longer counts.
    pub fn is_cancelled(&self) -> bool {
        self.interrupt.is_set()
    }

    /// Settings for a client whose jobs are this task's children, and which inherits its group if the job says so.
    pub fn settings(&self) -> Settings {
        let node = self.node;
        let spec = &self.assignment.context.job.spec;
        let caller =
            Caller { parent: Some(self.as_parent()), group: spec.group, inherit: spec.inherit_placement_group };
        let token = TokenSource::File(node.directory.token_file());
        Settings {
            caller,
            token,
            namespace: spec.namespace.clone(),
            environment: spec.environment.clone(),
            ..node.settings.clone()
        }
    }

    /// This node's copy of the job's upload, if it has one.
    pub fn upload_folder(&self) -> Option<PathBuf> {
        self.node.environments.upload_folder(&self.assignment.context.job)
    }

    /// The directory that its process starts in. `None` means the agent's.
    pub(in crate::agent) fn workdir(&self) -> Option<PathBuf> {
        let spec = &self.assignment.context.job.spec;
        match (&spec.workdir, self.upload_folder()) {
            (Some(workdir), Some(upload)) => Some(upload.join(workdir).components().collect()),
            (Some(workdir), None) => Some(workdir.into()),
            (None, upload) => upload.filter(|_| spec.program.handler().is_none()),
        }
    }

    /// Blocks until the job's upload and packages are ready. They stay for as long as the result is kept.
    #[inline]
    pub(in crate::agent) fn prepare_environment(&self) -> Result<Held, Failure> {
        let (node, job) = (self.node, &self.assignment.context.job);
        if job.spec.environment.is_empty() {
            return Ok(Held::default());
        }
        let prepared = node.environments.prepare(job, &node.guardian, self);
        prepared.map_err(|error| FailureKind::CannotStart.because(format!("node {}: {error:#}", node.spec.name)))
    }

    pub(in crate::agent) fn as_parent(&self) -> Parent {
        self.control.parent(&self.assignment.context, self.index())
    }

    pub(in crate::agent) fn wait_for_gpus(&self) {
        if !self.assignment.context.grant.devices.is_empty() {
            self.control.wait_for_gpus(&self.assignment.context);
        }
    }

    pub(in crate::agent) fn grace(&self) -> Duration {
        self.control.grace(self.lease())
    }

    pub(in crate::agent) fn lease(&self) -> LeaseId {
        self.assignment.context.grant.lease
    }
}

impl Requester for Call<'_> {
    fn job(&self) -> JobId {
        self.assignment.context.job.job
    }

    fn is_cancelled(&self) -> bool {
        self.control.must_end(self.lease())
    }

    fn announce(&self, activity: Option<String>) {
        self.control.set_timeout_paused(self.lease(), activity.is_some());
        self.control.report_preparation(self.assignment.context.job.job, activity);
    }
}
