//! Tasks on their way into a queue, and those that end without a node's result.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Scheduler;
use crate::model::{
    Failure, FailureKind, JobId, Task, TaskResult, limits,
    messages::{Report, ReportBody, ToNode, batches},
};

impl Scheduler {
    pub(super) fn submit_tasks(&mut self, id: JobId, mut tasks: Vec<Task>) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_closed) else { return };
        tasks.retain(|task| {
            let is_new = task.index >= job.next_index;
            job.next_index = job.next_index.max(task.index.saturating_add(1));
            is_new
        });
        job.tasks += tasks.len() as u64;
        self.counters.counts.submitted += tasks.len() as u64;
        self.change_credit(id, weight_of(&tasks));
        let job = self.jobs.get_mut(&id).expect("it was just looked at");
        let ranks = job.spec.gang.map_or(u64::MAX, |gang| gang.size.into());
        let extra = tasks.split_off(tasks.partition_point(|task| task.index < ranks));
        match &mut job.unsettled {
            Some(unsettled) => unsettled.tasks.extend(tasks),
            None => self.enqueue(id, tasks),
        }
        if !extra.is_empty() {
            self.fail_tasks(id, extra, FailureKind::Refused.because("a gang takes one task for each rank"));
        }
    }

    /// Queues tasks that no node holds, unless they were called off meanwhile.
    pub(super) fn enqueue(&mut self, id: JobId, mut tasks: Vec<Task>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(unsettled) = &mut job.unsettled {
            // These came from a node, without payloads. Settling will queue the owner's copies.
            return unsettled.attempts.extend(tasks.iter().map(|task| (task.index, task.attempt)));
        }
        if let Some(failure) = job.stopped.clone() {
            return self.fail_tasks(id, tasks, failure);
        }
        let cancelled: Vec<_> = match job.cancelled.is_empty() && job.not_to_start.is_empty() {
            true => Vec::new(),
            false => tasks
                .extract_if(.., |task| job.cancelled.contains(&task.index) || job.not_to_start.contains(&task.index))
                .collect(),
        };
        if !tasks.is_empty() {
            let key = self.entry_for(id);
            self.leases.push(key, id, tasks);
        }
        if !cancelled.is_empty() {
            self.fail_tasks(id, cancelled, Failure::cancelled());
        }
    }

    /// No indexes means the whole job. So does any rank of a gang.
    pub(super) fn cancel_tasks(&mut self, id: JobId, indexes: Vec<u64>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if indexes.is_empty() || job.spec.gang.is_some() {
            return self.stop_job(id, Failure::cancelled(), 0);
        }
        let wanted: FxHashSet<u64> = indexes.into_iter().collect();
        let queued = self.leases.take_queued(job.entry, id, Some(&wanted));
        let pipelines = job.in_flight.keys().filter_map(|lease| self.leases.lease(*lease));
        let held = pipelines.flat_map(|lease| lease.tasks_of(id)).map(|task| task.index);
        let held: Vec<_> = held.filter(|index| wanted.contains(index)).collect();
        job.cancelled.extend(if job.unsettled.is_some() { wanted.clone() } else { held.into_iter().collect() });
        self.stop_in_flight(id, Some(&wanted), &Failure::cancelled());
        self.fail_tasks(id, queued, Failure::cancelled());
    }

    /// Cancels those of the tasks that are queued, and recalls those in pipelines so that they are cancelled too.
    pub(super) fn cancel_unstarted(&mut self, id: JobId, indexes: Vec<u64>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.spec.gang.is_some() {
            if job.in_flight.is_empty() && job.unsettled.is_none() {
                self.stop_job(id, Failure::cancelled(), 0);
            }
            return;
        }
        let wanted: FxHashSet<u64> = indexes.into_iter().collect();
        let queued = self.leases.take_queued(job.entry, id, Some(&wanted));
        for (lease_id, lease) in job.in_flight.keys().filter_map(|lease| Some((*lease, self.leases.lease(*lease)?))) {
            let held: Vec<_> =
                lease.tasks_of(id).map(|task| task.index).filter(|index| wanted.contains(index)).collect();
            if !held.is_empty() {
                self.effects.nodes.send(lease.node, ToNode::Recall(lease_id));
                job.not_to_start.extend(held);
            }
        }
        if job.unsettled.is_some() {
            job.not_to_start.extend(wanted);
        }
        self.fail_tasks(id, queued, Failure::cancelled());
    }

    /// Gives tasks that no node holds their final state.
    pub(super) fn fail_tasks(&mut self, id: JobId, tasks: Vec<Task>, failure: Failure) {
        let Some(job) = self.jobs.get(&id) else { return };
        let (owner, is_closed) = (job.owner, job.is_closed);
        if job.unsettled.is_none() {
            self.change_credit(id, -weight_of(&tasks));
        }
        if is_closed {
            return;
        }
        let results = TaskResult::all_failed(tasks.into_iter().map(|task| task.index), failure);
        for batch in batches(results, |_| limits::TASK_OVERHEAD_BYTES) {
            let body = ReportBody::Results(Arc::new(batch));
            self.deliver(owner, Report { job: id, node: None, sequence: 0, acknowledge_now: true, body });
        }
        if self.jobs.get(&id).is_some_and(|job| job.is_finished_gang()) {
            self.tidy_up_job(id);
        }
    }

    /// Takes note that the server holds this many bytes more of the job's tasks, or fewer.
    pub(super) fn change_credit(&mut self, id: JobId, bytes: isize) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_closed) else { return };
        job.weight = job.weight.strict_add_signed(bytes);
        if let Some(owner) = job.owner.and_then(|owner| self.owners.get_mut(&owner)) {
            owner.weight = owner.weight.strict_add_signed(bytes);
        }
    }
}

pub fn weight_of<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> isize {
    tasks.into_iter().map(|task| task.weight() as isize).sum()
}
