//! Checks that no message leaves a server before the record that it depends on is in the store.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{
    FailureKind, GroupId, JobId, JobSpec, LeaseId, NodeId, OwnerId,
    actor_messages::ToActor,
    messages::{ToNode, ToOwner},
    records::{Key, Record},
};

type Store = BTreeMap<Key, Record>;

/// All that has ever been stored, since the commit that releases a message may also delete its record.
#[derive(Default)]
pub struct History {
    keys: BTreeSet<Key>,
    bundles: BTreeSet<(GroupId, u32, NodeId)>,
    members: BTreeSet<LeaseId>,
    jobs: BTreeMap<JobId, std::sync::Arc<JobSpec>>,
    bundle_of_lease: BTreeMap<LeaseId, u32>,
}

impl History {
    pub fn note(&mut self, record: &Record) {
        self.keys.insert(record.key());
        if let Record::Actor(actor) = record {
            self.members.extend(actor.members.iter().map(|member| member.grant.lease));
        }
        if let Record::Group(group) = record {
            let placed = (0..).zip(&group.reservations).filter_map(|(index, it)| Some((index, it.as_ref()?.node)));
            self.bundles.extend(placed.map(|(index, node)| (group.id, index, node)));
        }
    }

    pub fn check_to_node(&mut self, node: NodeId, message: &ToNode, store: &Store) {
        let is_stored = match message {
            ToNode::Welcome(_) => self.keys.contains(&Key::Node(node)),
            ToNode::Dismissed(_) => !store.contains_key(&Key::Node(node)),
            ToNode::Define(job) => {
                self.jobs.insert(job.job, job.spec.clone());
                job.recipient.owner().is_some() || self.keys.contains(&Key::Job(job.job))
            }
            ToNode::Grant(grant) => {
                self.bundle_of_lease.extend(grant.bundle_index.map(|index| (grant.lease, index)));
                true
            }
            ToNode::Run { lease, job, tasks, .. } => {
                let spec = &self.jobs[job];
                let bundle = spec.group.zip(self.bundle_of_lease.get(lease));
                bundle.is_none_or(|(group, index)| self.bundles.contains(&(group, *index, node)))
                    && (!spec.is_at_most_once() || self.keys.contains(&Key::Dispatch(*job, tasks[0].index)))
            }
            ToNode::Stop { job, failure, .. } => {
                failure.kind != FailureKind::GroupRemoved || self.has_lost_group(*job, store)
            }
            ToNode::Actor(_, ToActor::Start { members, .. }) => {
                members.iter().all(|it| self.members.contains(&it.grant.lease))
            }
            ToNode::Actor(actor, ToActor::Forget(lease)) => {
                !matches!(store.get(&Key::Actor(*actor)), Some(Record::Actor(it)) if it.members.iter().any(|member| member.grant.lease == *lease))
            }
            ToNode::DeleteOutput(job) => !store.contains_key(&Key::Job(*job)),
            ToNode::EndWorkers(owner) => !store.contains_key(&Key::Owner(*owner)),
            _ => true,
        };
        assert!(is_stored, "{message:?} left for {node} before its commit");
    }

    pub fn check_to_owner(&self, owner: OwnerId, message: &ToOwner, store: &Store) {
        let is_stored = match message {
            ToOwner::Welcome(_) => self.keys.contains(&Key::Owner(owner)),
            ToOwner::Dismissed(_) => !store.contains_key(&Key::Owner(owner)),
            ToOwner::Report(report) => {
                let mut kinds = report.body.results().iter().map(|result| result.failure_kind());
                kinds.all(|kind| kind != Some(FailureKind::GroupRemoved)) || self.has_lost_group(report.job, store)
            }
            _ => true,
        };
        assert!(is_stored, "{message:?} left for {owner} before its commit");
    }

    fn has_lost_group(&self, job: JobId, store: &Store) -> bool {
        let record = self.jobs.get(&job).and_then(|spec| store.get(&Key::Group(spec.group?)));
        !matches!(record, Some(Record::Group(group)) if !group.removed)
    }
}
