//! Schedules one key: reviews its leases, fills their pipelines, returns the idle ones and says how many more it needs.

use std::time::Duration;

use super::{
    Action, Batch, LeaseManager, SchedulingKeyEntry,
    lease::{Lease, Status, TERM},
    window::Window,
};
use crate::{
    model::{Amount, JobId, LeaseId, Task, Time, limits, messages::Rank},
    scheduler::{
        capacity::{Incumbent, Waiter},
        ids::{KeyId, PoolId},
        key::Reuse,
    },
};

impl LeaseManager {
    /// Takes the next of the key's leases that must be reviewed before `dispatch`.
    pub fn next_changed(&mut self, key: KeyId) -> Option<LeaseId> {
        self.entry_mut(key).changed.pop_first()
    }

    pub fn dispatch(&mut self, key: KeyId, now: Time) {
        self.fill_pipelines(key, now);
        self.return_idle_leases(key);
    }

    pub fn window_of(&self, entry: &SchedulingKeyEntry, lease: &Lease) -> Window {
        entry.window(self.nodes[&lease.place.node].round_trip.estimate(), &self.config)
    }

    /// Renews or retires a lease whose term is over, and notes whether its pipeline has room.
    ///
    /// `must_give_way` asks the lease's pool whether somebody else should have what the lease has booked.
    pub fn review_lease(
        &mut self,
        key: KeyId,
        id: LeaseId,
        now: Time,
        must_give_way: impl FnOnce(PoolId, &Incumbent) -> bool,
    ) {
        let entry = self.entry_mut(key);
        let precedence = entry.precedence();
        let Some(lease) = entry.leases.get_mut(&id).filter(|_| !entry.ranks.waits_for_port(id)) else { return };
        if now >= lease.term_ends && lease.status != Status::Retiring {
            let (slot, resources) = (lease.place.slot, &lease.place.share.resources);
            let incumbent = Incumbent { waiter: Waiter::Key(key), precedence, tenant: &entry.tenant, slot, resources };
            // A loan always ends with its term, since the lender or another borrower may want the CPU.
            if lease.borrowed.is_some() || must_give_way(lease.place.pool, &incumbent) {
                lease.status = Status::Retiring;
            }
            lease.term_ends = now + TERM;
        }
        let entry = &self.entries[&key];
        let lease = &entry.leases[&id];
        let takes_tasks = self.nodes[&lease.place.node].takes_tasks;
        if lease.is_idle() && (lease.status == Status::Retiring || !takes_tasks) {
            return self.end_lease(id);
        }
        let has_room = takes_tasks && lease.room(self.window_of(entry, lease).tasks) > 0;
        self.entry_mut(key).set_has_room(id, has_room);
    }

    fn fill_pipelines(&mut self, key: KeyId, now: Time) {
        loop {
            let entry = &self.entries[&key];
            let Some(id) = entry.emptiest().filter(|_| !entry.queue.is_empty()) else { return };
            let lease = &entry.leases[&id];
            if !lease.pipeline.is_empty() && entry.queue.first().is_some_and(Task::must_run_alone) {
                self.entry_mut(key).set_has_room(id, false);
                continue;
            }
            let window = self.window_of(entry, lease);
            let count = lease.room(window.tasks).min(entry.even_share());
            let bytes = lease.bytes_left();
            if count > 0
                && let Some((job, tasks)) = self.entry_mut(key).queue.pop(count, bytes)
            {
                self.send(id, job, tasks, window.recall_after, None, now);
            }
            let entry = self.entry_mut(key);
            entry.set_has_room(id, entry.leases[&id].room(window.tasks) > 0);
        }
    }

    pub(super) fn send(
        &mut self,
        id: LeaseId,
        job: JobId,
        tasks: Vec<Task>,
        recall_after: Option<Duration>,
        rank: Option<Box<Rank>>,
        now: Time,
    ) {
        let lease = self.lease_mut(id).expect("tasks go only to live leases");
        if lease.pipeline.is_empty() {
            lease.sent_when_idle = Some(now);
        }
        let node = lease.place.node;
        self.add_to_pipeline(id, job, &tasks);
        self.actions.push_back(Action::Send(Batch { node, lease: id, job, tasks, recall_after, rank }));
    }

    /// Pipelines have just been filled, so a lease is left idle only if the queue is empty.
    fn return_idle_leases(&mut self, key: KeyId) {
        while let Some(id) = self.entries[&key].emptiest().filter(|id| self.entries[&key].leases[id].is_idle()) {
            self.end_lease(id);
        }
    }

    /// How many more leases the key could use.
    pub fn leases_needed(&self, key: KeyId) -> usize {
        let entry = &self.entries[&key];
        // The leases of tasks that take no CPU are capped here, since a pool may not limit them.
        let is_at_limit = entry.key.cpu() == Amount::ZERO
            && entry.leases.len() >= limits::LEASES_WITHOUT_CPU_PER_NODE * self.nodes.len().max(1);
        match entry.key.reuse {
            Reuse::Gang { size, .. } if entry.queue.len() == size && entry.leases.is_empty() => size,
            Reuse::Shared if entry.all_pipelines_full() && !is_at_limit => {
                let useful = entry.queue.len().div_ceil(entry.window(Duration::ZERO, &self.config).tasks);
                useful.min(self.room_under_cap(key).unwrap_or(usize::MAX))
            }
            Reuse::Gang { .. } | Reuse::Shared => 0,
        }
    }

    pub fn set_leases_wanted(&mut self, key: KeyId, count: usize) {
        self.entry_mut(key).leases_wanted = count;
    }

    /// Returns whether the entry was deleted.
    pub fn delete_if_unused(&mut self, key: KeyId) -> bool {
        if !self.entries[&key].can_delete() {
            return false;
        }
        let entry = self.entries.remove(&key).expect("the entry exists");
        self.ids.remove(&entry.key);
        self.caps.remove(key, &entry.key);
        if let PoolId::Group(group) = entry.key.pool {
            let count = self.keys_in_group.get_mut(&group).expect("the key was counted");
            *count -= 1;
            if *count == 0 {
                self.keys_in_group.remove(&group);
            }
        }
        true
    }
}
