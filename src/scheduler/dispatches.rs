//! Where each task that runs at most once was sent, stored until its result is safe.

use std::collections::{BTreeMap, BTreeSet};

use super::{Commit, Effects};
use crate::model::{
    JobId, NodeId, OwnerId,
    messages::Report,
    records::{Key, Record},
};

#[derive(Default)]
pub struct Dispatches {
    tasks: BTreeMap<(JobId, u64), NodeId>,
    /// The jobs of those, by their owner.
    jobs: BTreeSet<(Option<OwnerId>, JobId)>,
}

impl Dispatches {
    pub fn restore(&mut self, job: JobId, index: u64, node: NodeId, owner: Option<OwnerId>) {
        self.tasks.insert((job, index), node);
        self.jobs.insert((owner, job));
    }

    pub fn node_of(&self, job: JobId, index: u64) -> Option<NodeId> {
        self.tasks.get(&(job, index)).copied()
    }

    pub fn jobs_of(&self, owner: Option<OwnerId>) -> Vec<JobId> {
        self.jobs.range((owner, JobId(0))..=(owner, JobId(u64::MAX))).map(|(_, job)| *job).collect()
    }

    /// Returns the commit that must be durable before the task is sent.
    pub fn record(
        &mut self,
        job: JobId,
        index: u64,
        node: NodeId,
        owner: Option<OwnerId>,
        effects: &mut Effects,
    ) -> Commit {
        self.restore(job, index, node, owner);
        effects.put(Record::Dispatch { job, index, node, owner })
    }

    pub fn forget(&mut self, job: JobId, index: u64, effects: &mut Effects) {
        if self.tasks.remove(&(job, index)).is_some() {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_finished(&mut self, report: &Report, effects: &mut Effects) {
        if self.tasks.range((report.job, 0)..=(report.job, u64::MAX)).next().is_some() {
            report.body.results().iter().for_each(|result| self.forget(report.job, result.index, effects));
        }
    }

    pub fn forget_job(&mut self, owner: Option<OwnerId>, job: JobId, effects: &mut Effects) {
        self.jobs.remove(&(owner, job));
        for ((job, index), _) in self.tasks.extract_if((job, 0)..=(job, u64::MAX), |_, _| true) {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_owner(&mut self, owner: OwnerId, effects: &mut Effects) {
        for job in self.jobs_of(Some(owner)) {
            self.forget_job(Some(owner), job, effects);
        }
    }
}
