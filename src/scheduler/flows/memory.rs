//! A task has been ended for lack of memory. Its job books more from then on, so that fewer of its tasks run together.

use crate::{
    model::{Amount, Failure, FailureKind, JobId, Resource, Task, messages::MemoryNeed},
    scheduler::{Scheduler, key::SchedulingKey},
};

impl Scheduler {
    /// Fails the tasks and takes them out of `tasks`, unless they run again. `booked` is what their lease had.
    pub(super) fn retry_with_more_memory(
        &mut self,
        id: JobId,
        tasks: &mut Vec<Task>,
        booked: u64,
        failure: Failure,
        need: MemoryNeed,
    ) {
        let can_book = self.try_book_memory(id, need.bytes);
        // Each free retry books more than the last, so there are only a few of them.
        if can_book && need.had_neighbours && need.bytes > booked {
            return;
        }
        let spec = &self.jobs[id].spec;
        // A bundle need not name memory at all, so a task in a group may well fit although it cannot book it.
        let is_hopeless = !can_book && spec.group.is_none() && !need.had_neighbours;
        if is_hopeless {
            let message = format!("{failure}; no node that it may use has more memory for it");
            return self.fail_tasks(id, std::mem::take(tasks), Failure { message, ..failure });
        }
        let spent = tasks.extract_if(.., |task| !spec.retries_after(FailureKind::OutOfMemory, task.attempt)).collect();
        tasks.iter_mut().for_each(|task| task.attempt = task.attempt.saturating_add(1));
        self.count_retries(id, tasks.len());
        self.fail_tasks(id, spent, failure);
    }

    /// Has each of the job's tasks book at least this much. Returns false if they would then fit nowhere.
    fn try_book_memory(&mut self, id: JobId, bytes: u64) -> bool {
        let Ok(amount) = Amount::new(bytes as f64) else { return false };
        let mut key = SchedulingKey::clone(&self.jobs[id].key);
        if key.need.resources.get(&Resource::Memory) >= amount {
            return true;
        }
        key.need.resources.set(Resource::Memory, amount);
        let demand = self.demand_for(&key);
        let Some(pool) = self.pools.get(key.pool) else { return false };
        let limit = pool.quota(&key.namespace).quota.limit;
        let fits =
            !pool.is_infeasible(&demand) && (!limit.names(&Resource::Memory) || limit.get(&Resource::Memory) >= amount);
        if fits {
            let queued = self.leases.leave_key(id);
            self.jobs.set_memory(id, amount);
            self.enqueue(id, queued);
        }
        fits
    }
}
