//! Tasks are cancelled, one by one or with their whole job.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::Cleanup;
use crate::{
    model::{Failure, JobId, NodeId, Recipient, Selection, messages::ToNode},
    scheduler::{Commit, Scheduler, jobs::Stop, outbox::NO_WRITE},
};

impl Scheduler {
    /// Ends all of the job's unfinished tasks, and any that come later. `cause` is the commit that stores the reason.
    pub(super) fn stop_job(&mut self, id: JobId, failure: Failure, cause: Commit) {
        let Some(job) = self.jobs.get(id).filter(|job| job.stop().is_none()) else { return };
        let stored_by_commit = match job.recipient {
            Recipient::Owner(_) => cause,
            Recipient::Store => {
                self.detached.mark_stopped(id, failure.clone(), &mut self.effects);
                self.effects.latest_commit()
            }
        };
        self.jobs.stop(id, Stop { failure: failure.clone(), stored_by_commit });
        self.end_tasks(id, Selection::All, failure);
    }

    pub(super) fn stop_if_past_failure_limit(&mut self, id: JobId) {
        if let Some(failure) = self.jobs.get(id).and_then(|job| job.failure_past_limit()) {
            self.cleanups.push_back(Cleanup::StopJob(id, failure));
        }
    }

    /// Cancelling any rank of a gang cancels all of them.
    pub(super) fn cancel_tasks(&mut self, id: JobId, tasks: Selection) {
        let wanted: FxHashSet<u64> = match tasks {
            Selection::Only(indexes) if self.jobs[id].spec.gang.is_none() => indexes.into_iter().collect(),
            _ => return self.stop_job(id, Failure::cancelled(), NO_WRITE),
        };
        // A task may be on its way back from its node, and must not be queued again then.
        if self.jobs[id].is_recovering() {
            self.jobs.mark_cancelled(id, wanted.iter().copied());
        } else {
            let held = self.leases.holding(id).flat_map(|(_, lease)| lease.indexes_among(id, &wanted));
            self.jobs.mark_cancelled(id, held);
        }
        self.end_tasks(id, Selection::Only(&wanted), Failure::cancelled());
    }

    /// Cancels those of the tasks that are queued, and recalls those that wait in pipelines to cancel them too.
    pub(super) fn cancel_unstarted(&mut self, id: JobId, indexes: Vec<u64>) {
        let is_recovering = self.jobs[id].is_recovering();
        if self.jobs[id].spec.gang.is_some() {
            if !self.leases.has_in_flight(id) && !is_recovering {
                self.stop_job(id, Failure::cancelled(), NO_WRITE);
            }
            return;
        }
        let wanted: FxHashSet<u64> = indexes.into_iter().collect();
        let queued = self.leases.take_queued(id, Selection::Only(&wanted));
        for (lease_id, lease) in self.leases.holding(id) {
            let held = lease.indexes_among(id, &wanted).collect_vec();
            if !held.is_empty() {
                self.effects.send(lease.place.node, ToNode::Recall(lease_id));
                self.jobs.mark_not_to_start(id, held);
            }
        }
        if is_recovering {
            self.jobs.mark_not_to_start(id, wanted);
        }
        self.fail_tasks(id, queued, Failure::cancelled());
    }

    /// Queued tasks get the failure here. Those in flight get it from their nodes, once their processes are gone.
    pub(super) fn end_tasks(&mut self, id: JobId, tasks: Selection<&FxHashSet<u64>>, failure: Failure) {
        let queued = self.leases.take_queued(id, tasks);
        self.stop_in_flight(id, tasks, &failure);
        self.fail_tasks(id, queued, failure);
    }

    pub(super) fn stop_in_flight(&mut self, id: JobId, tasks: Selection<&FxHashSet<u64>>, failure: &Failure) {
        let mut by_node = BTreeMap::<NodeId, Vec<u64>>::new();
        for (_, lease) in self.leases.holding(id).sorted_by_key(|(lease, _)| *lease) {
            let held = by_node.entry(lease.place.node).or_default();
            if let Selection::Only(wanted) = tasks {
                held.extend(lease.indexes_among(id, wanted));
            }
        }
        let cause = self.jobs[id].stop().map_or(NO_WRITE, |stop| stop.stored_by_commit);
        for (node, held) in by_node {
            let tasks = match tasks {
                Selection::All => Selection::All,
                Selection::Only(_) if held.is_empty() => continue,
                Selection::Only(_) => Selection::Only(held),
            };
            self.effects.send_after(cause, node, ToNode::Stop { job: id, tasks, failure: failure.clone() });
        }
    }
}
