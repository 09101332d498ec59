//! Where each task that runs at most once was sent, stored until its result is safe.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Effects;
use crate::model::{
    JobId, NodeId, OwnerId,
    messages::Report,
    records::{Key, Record},
};

#[derive(Default)]
pub struct Dispatches(BTreeMap<(JobId, u64), (NodeId, Option<OwnerId>)>);

impl Dispatches {
    pub fn restore(&mut self, job: JobId, index: u64, node: NodeId, owner: Option<OwnerId>) {
        self.0.insert((job, index), (node, owner));
    }

    pub fn node_of(&self, job: JobId, index: u64) -> Option<NodeId> {
        self.0.get(&(job, index)).map(|(node, _)| *node)
    }

    pub fn detached_jobs(&self) -> impl Iterator<Item = JobId> {
        self.0.iter().filter(|(_, (_, owner))| owner.is_none()).map(|((job, _), _)| *job).dedup()
    }

    /// Holds the node's messages until the record is durable.
    pub fn record(&mut self, job: JobId, index: u64, node: NodeId, owner: Option<OwnerId>, effects: &mut Effects) {
        self.restore(job, index, node, owner);
        let commit = effects.put(Record::Dispatch { job, index, node, owner });
        effects.nodes.hold(node, commit);
    }

    pub fn forget(&mut self, job: JobId, index: u64, effects: &mut Effects) {
        if self.0.remove(&(job, index)).is_some() {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_finished(&mut self, report: &Report, effects: &mut Effects) {
        if self.0.range((report.job, 0)..=(report.job, u64::MAX)).next().is_some() {
            report.body.results().iter().for_each(|result| self.forget(report.job, result.index, effects));
        }
    }

    pub fn forget_job(&mut self, job: JobId, effects: &mut Effects) {
        for ((job, index), _) in self.0.extract_if((job, 0)..=(job, u64::MAX), |_, _| true) {
            effects.delete(Key::Dispatch(job, index));
        }
    }

    pub fn forget_owner(&mut self, id: OwnerId, effects: &mut Effects) {
        for ((job, index), _) in self.0.extract_if(.., |_, (_, owner)| *owner == Some(id)) {
            effects.delete(Key::Dispatch(job, index));
        }
    }
}
