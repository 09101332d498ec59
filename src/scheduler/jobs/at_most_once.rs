//! Stores the node that each at-most-once task was sent to, until its result is stored or acknowledged by its owner.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{
    JobId, NodeId, OwnerId, Recipient,
    messages::Report,
    records::{Key, Record},
};
use crate::scheduler::{effects::Effects, outbox::Commit};

#[derive(Default)]
pub struct AtMostOnceLog {
    tasks: BTreeMap<(JobId, u64), NodeId>,
    /// The jobs of those tasks, by who gets their results.
    jobs: BTreeSet<(Recipient, JobId)>,
}

impl AtMostOnceLog {
    pub fn restore(&mut self, job: JobId, index: u64, node: NodeId, recipient: Recipient) {
        self.tasks.insert((job, index), node);
        self.jobs.insert((recipient, job));
    }

    pub fn node_of(&self, job: JobId, index: u64) -> Option<NodeId> {
        self.tasks.get(&(job, index)).copied()
    }

    pub fn jobs_of(&self, recipient: Recipient) -> Vec<JobId> {
        self.jobs.range((recipient, JobId(0))..=(recipient, JobId(u64::MAX))).map(|(_, job)| *job).collect()
    }

    /// Returns the commit that must be durable before the task is sent.
    pub fn record(
        &mut self,
        job: JobId,
        index: u64,
        node: NodeId,
        recipient: Recipient,
        effects: &mut Effects,
    ) -> Commit {
        self.restore(job, index, node, recipient);
        effects.put(Record::Dispatch { job, index, node, recipient })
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

    pub fn forget_job(&mut self, recipient: Recipient, job: JobId, effects: &mut Effects) {
        self.jobs.remove(&(recipient, job));
        for ((job, index), _) in self.tasks.extract_if((job, 0)..=(job, u64::MAX), |_, _| true) {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_owner(&mut self, owner: OwnerId, effects: &mut Effects) {
        for job in self.jobs_of(Recipient::Owner(owner)) {
            self.forget_job(Recipient::Owner(owner), job, effects);
        }
    }
}
