//! All that must match for a worker process to be used again.

use std::{collections::BTreeMap, path::PathBuf};

use crate::{
    agent::task::Call,
    model::{Amount, Devices, LeaseId, OwnerId},
};

#[derive(PartialEq)]
pub struct WorkerKey {
    pub(super) handler: String,
    env: BTreeMap<String, String>,
    workdir: Option<String>,
    upload_folder: Option<PathBuf>,
    packages: Vec<String>,
    threads: usize,
    pub(super) devices: Devices,
    pub(super) gpu_share: Amount,
    /// The root owner that a Python worker serves, which stands for a user's program. The worker ends with that owner.
    pub(super) program: Option<OwnerId>,
    /// The lease of a gang's rank. The rank's variables are set when its process starts, so the process ends with the
    /// lease.
    pub(super) rank_lease: Option<LeaseId>,
}

impl WorkerKey {
    pub(super) fn of(call: &Call, handler: &str, is_python: bool) -> Self {
        let context = &call.assignment.context;
        let job = &call.assignment.context.job;
        Self {
            handler: handler.into(),
            env: job.spec.env.clone(),
            workdir: job.spec.workdir.clone(),
            upload_folder: call.upload_folder(),
            packages: job.spec.environment.packages.clone(),
            threads: call.threads(),
            devices: context.grant.devices.clone(),
            gpu_share: job.spec.resources.share_of_each_gpu(),
            program: job.program().filter(|_| is_python),
            rank_lease: context.rank.as_ref().map(|_| call.lease()),
        }
    }
}
