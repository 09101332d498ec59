//! A pass over one entry: review its leases, fill their pipelines, return the idle ones and ask for more.

use std::time::Duration;

use super::{KeyId, SchedulingKeyEntry, lease::TERM};
use crate::{
    model::{
        JobId, LeaseId, Task, limits,
        messages::{JobDefinition, Rank, ToNode},
    },
    scheduler::{
        Scheduler,
        pool::{Presence, Waiter},
    },
};

impl Scheduler {
    /// The entry for the job's key, which is made if there is none.
    pub(in crate::scheduler) fn entry_for(&mut self, id: JobId) -> KeyId {
        let job = &self.jobs[&id];
        if self.leases.entries.contains_key(&job.entry) {
            return job.entry;
        }
        let key = job.key.clone();
        let entry = self.leases.ids.get(&key).copied().unwrap_or_else(|| {
            self.leases.last_id += 1;
            let entry = KeyId(self.leases.last_id);
            self.leases.entries.insert(entry, SchedulingKeyEntry::new(key.clone(), self.demand_for(&key)));
            if let Some(group) = key.group {
                self.open_pool(group);
                if let Some(group) = self.groups.live.get_mut(&group) {
                    group.keys += 1;
                }
            }
            self.leases.ids.insert(key, entry);
            self.leases.due.insert(entry);
            entry
        });
        if let Some(job) = self.jobs.get_mut(&id) {
            job.entry = entry;
        }
        entry
    }

    pub(in crate::scheduler) fn attend_to_key(&mut self, key: KeyId) {
        let Some(entry) = self.leases.entries.get_mut(&key) else { return };
        let (touched, gang) = (std::mem::take(&mut entry.touched), entry.key.gang);
        if let Some((job, _)) = gang {
            self.attend_to_gang(key, job);
        }
        for lease in touched {
            self.review_lease(key, lease);
        }
        self.fill_pipelines(key);
        self.return_idle_leases(key);
        self.update_request(key);
        if self.leases.entries[&key].can_delete() {
            self.delete_entry(key);
        }
    }

    fn review_lease(&mut self, key: KeyId, id: LeaseId) {
        let entry = self.leases.entry_mut(key);
        let (standing, is_assembling) = (entry.standing(), entry.assembling.contains(&id));
        let Some(lease) = entry.leases.get_mut(&id).filter(|_| !is_assembling) else { return };
        if self.now >= lease.term_ends && !lease.is_retiring {
            let has_rival = |pool| {
                self.pools.get(pool).is_some_and(|pool| {
                    pool.has_rival(Waiter::Key(key), standing, lease.slot, &lease.share.resources, self.now)
                })
            };
            // A loan always ends with its term, since its lender or a sibling may want the CPU.
            lease.is_retiring = lease.borrowed.is_some() || has_rival(lease.pool);
            lease.term_ends = self.now + TERM;
        }
        let node = &self.nodes[&lease.node];
        let is_open = node.presence() == Presence::Open;
        if lease.is_idle() && (lease.is_retiring || !is_open) {
            return self.end_lease(id);
        }
        let has_room = is_open && entry.leases[&id].room(entry.window(node.round_trip, &self.config).tasks) > 0;
        entry.list(id, has_room);
    }

    fn fill_pipelines(&mut self, key: KeyId) {
        loop {
            let entry = self.leases.entry_mut(key);
            let Some((id, share)) = entry.emptiest().filter(|_| !entry.queue.is_empty()) else { return };
            let lease = &entry.leases[&id];
            if !lease.pipeline.is_empty() && entry.queue.first().is_some_and(Task::must_run_alone) {
                entry.list(id, false);
                continue;
            }
            let window = entry.window(self.nodes[&lease.node].round_trip, &self.config);
            let (room, bytes) = (lease.room(window.tasks), lease.bytes_left());
            if let Some((job, tasks)) = (room > 0).then(|| entry.queue.pop(room.min(share), bytes)).flatten() {
                self.send_tasks(key, id, job, tasks, window.recall_after, None);
            }
            let entry = self.leases.entry_mut(key);
            entry.list(id, entry.leases[&id].room(window.tasks) > 0);
        }
    }

    pub(super) fn send_tasks(
        &mut self,
        key: KeyId,
        id: LeaseId,
        job_id: JobId,
        tasks: Vec<Task>,
        recall_after: Option<Duration>,
        rank: Option<Box<Rank>>,
    ) {
        let root_owner = self.root_owner(self.leases.entries[&key].key.owner);
        let entry = self.leases.entry_mut(key);
        let lease = entry.leases.get_mut(&id).expect("it is the entry of this lease");
        let job = self.jobs.get_mut(&job_id).expect("a job outlives its queued tasks");
        if lease.pipeline.is_empty() {
            lease.sent_when_idle = Some(self.now);
        }
        lease.push(job_id, &tasks);
        entry.tasks_in_flight += tasks.len();
        *job.in_flight.entry(id).or_default() += tasks.len();

        let node = lease.node;
        if job.defined_on.insert(node) {
            if let Some(node) = self.nodes.get_mut(&node) {
                node.jobs.insert(job_id);
            }
            self.effects.nodes.send_after(
                job.stored_in,
                node,
                ToNode::Define(JobDefinition { job: job_id, owner: job.owner, root_owner, spec: job.spec.clone() }),
            );
        }
        let mut recorded_in = 0;
        for task in tasks.iter().filter(|_| entry.key.is_at_most_once) {
            recorded_in = self.dispatches.record(job_id, task.index, node, job.owner, &mut self.effects);
        }
        self.effects.nodes.send_after(
            recorded_in,
            node,
            ToNode::Run { lease: id, job: job_id, tasks, recall_after, rank },
        );
    }

    /// Pipelines have just been filled, so a lease is left idle only if the queue is empty.
    fn return_idle_leases(&mut self, key: KeyId) {
        while let Some((id, _)) =
            self.leases.entries[&key].emptiest().filter(|(id, _)| self.leases.entries[&key].leases[id].is_idle())
        {
            self.end_lease(id);
        }
    }

    /// Works out how many more leases the key wants, and keeps its place in the pool's line to match.
    pub(super) fn update_request(&mut self, key: KeyId) {
        let entry = &self.leases.entries[&key];
        let (pool, standing) = (entry.key.group, entry.standing());
        let Some(line) = self.pools.get(pool) else { return self.leases.entry_mut(key).leases_wanted = 0 };
        let wanted = match entry.key.gang {
            Some((_, size)) => size * usize::from(entry.queue.len() == size && entry.leases.is_empty()),
            None if !entry.key.takes_cpu()
                && entry.leases.len() >= limits::LEASES_WITHOUT_CPU_PER_NODE * self.nodes.len().max(1) =>
            {
                0
            }
            None if entry.all_pipelines_full() => {
                entry.queue.len().div_ceil(entry.window(Duration::ZERO, &self.config).tasks)
            }
            None => 0,
        };
        if line.standing(Waiter::Key(key)) != (wanted > 0).then_some(standing) {
            let (demand, line) = (entry.demand.clone(), self.pools.change(pool).expect("it was just looked at"));
            if wanted > 0 {
                line.request(Waiter::Key(key), demand, standing);
                self.hope_for_loan(key);
            } else {
                line.withdraw(Waiter::Key(key));
            }
        }
        self.leases.entry_mut(key).leases_wanted = wanted;
    }

    fn delete_entry(&mut self, key: KeyId) {
        let entry = self.leases.entries.remove(&key).expect("it was just looked at");
        self.leases.ids.remove(&entry.key);
        if let Some(group) = entry.key.group.and_then(|group| self.groups.live.get_mut(&group)) {
            (group.keys, group.used_at) = (group.keys - 1, self.now);
        }
    }
}
