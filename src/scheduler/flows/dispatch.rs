//! Connects the lease manager to the pools, which book its leases, and to the nodes, which run its tasks.

use itertools::Itertools;

use crate::{
    model::{
        Hint, JobId, LeaseId, Strategy,
        messages::{JobDefinition, ToNode, Urgency},
    },
    scheduler::{
        Scheduler,
        capacity::{Booking, Demand, Holding, Occupant, Use, Waiter, WorkerKind},
        ids::{KeyId, PoolId},
        key::{Delivery, Reuse, SchedulingKey},
        leases::{Action, Batch, Place},
        outbox::NO_WRITE,
    },
};

impl Scheduler {
    /// Returns the job's key, and makes an entry for it if it has none.
    pub(super) fn key_for(&mut self, job: JobId) -> KeyId {
        let key = &self.jobs[job].key;
        if let Some(id) = self.leases.key_of(job).or_else(|| self.leases.join_key(job, key)) {
            return id;
        }
        let (key, demand) = (key.clone(), self.demand_for(key));
        if let PoolId::Group(group) = key.pool {
            self.open_pool(group);
        }
        self.leases.add_key(job, key, demand)
    }

    /// The demand for one lease of the key, or for all of a gang's.
    pub(super) fn demand_for(&self, key: &SchedulingKey) -> Demand {
        let leases = match key.reuse {
            Reuse::Shared => 1,
            Reuse::Gang { size, .. } => size,
        };
        let mut demand = Demand::new(std::iter::repeat_n(&key.need, leases), Strategy::Pack);
        demand.handler = key.program.handler().map(str::to_owned);
        demand.avoided = key.avoided.clone();
        demand.only_host = key.bundle_index;
        // Leases that take no resources would otherwise all land on the first host.
        demand.takes_turns = key.hint == Some(Hint::Spread) || demand.floor.is_empty();
        let mut ancestors = self.leases.ancestors(key.owner).map(|(_, lease)| &lease.place).peekable();
        let caller = ancestors.peek().map(|place| place.node);
        if key.reuse != Reuse::Shared {
            demand.in_order = true;
            for place in ancestors.filter(|place| place.pool == key.pool) {
                demand.beside.entry(place.slot).or_default().push(place.share.clone());
            }
        }
        if let (Some(caller), Some(Hint::StayWithCaller), PoolId::Cluster) = (caller, key.hint, key.pool) {
            demand.first_choice = Some(Demand { only_host: Some(self.nodes[caller].slot), ..demand.clone() }.into());
        }
        demand
    }

    pub(super) fn schedule_key(&mut self, key: KeyId) {
        let Some(entry) = self.leases.entry(key) else { return };
        let pool = entry.key.pool;
        if let Reuse::Gang { job, .. } = entry.key.reuse {
            self.review_gang(key, job);
        }
        while let Some(lease) = self.leases.next_changed(key) {
            self.leases
                .review_lease(key, lease, self.now, |pool, lease| self.pools.must_give_way(pool, lease, self.now));
            // A returned lease is freed before the next review. It may satisfy the request that waits, and then the key
            // can keep its other leases.
            self.apply_lease_actions();
        }
        self.leases.dispatch(key, self.now);
        self.apply_lease_actions();
        self.update_request(key, pool);
        if self.leases.delete_if_unused(key)
            && let PoolId::Group(group) = pool
        {
            self.groups.note_use(group, self.now);
        }
    }

    /// Keeps the key in its pool's queue for as long as it could use more leases.
    fn update_request(&mut self, key: KeyId, id: PoolId) {
        let (Some(entry), Some(pool)) = (self.leases.entry(key), self.pools.get(id)) else {
            return self.leases.set_leases_wanted(key, 0);
        };
        let wanted = self.leases.leases_needed(key);
        let precedence = (wanted > 0).then(|| entry.precedence());
        if pool.precedence(Waiter::Key(key)) != precedence {
            let demand = self.demand_near_data(entry).unwrap_or_else(|| entry.demand.clone());
            let pool = self.pools.change(id).expect("the pool exists");
            match precedence {
                Some(precedence) => {
                    pool.request(Waiter::Key(key), entry.tenant.clone(), demand, precedence);
                    self.leases.queue_for_loan(key);
                }
                None => pool.withdraw(Waiter::Key(key)),
            }
        }
        self.pools.set_wanted(id, Waiter::Key(key), wanted);
        self.leases.set_leases_wanted(key, wanted);
    }

    /// Takes the booking that a pool has made for the key: one lease, or all of a gang's.
    pub(super) fn start_leases(&mut self, key: KeyId, pool: PoolId, mut booking: Booking) {
        let entry = self.leases.entry(key).expect("an entry outlives its request");
        let is_gang = entry.key.reuse != Reuse::Shared;
        for place in booking.iter_mut().filter(|(_, share)| !share.devices.is_empty()) {
            let stays_warm = entry.key.program.handler().is_some() && !is_gang;
            let kind = stays_warm.then(|| WorkerKind::new(&entry.key, self.leases.root_owner(entry.key.owner)));
            self.pools.choose_gpus(pool, place, &entry.demand, kind, |owner| self.owners.contains(owner));
        }
        let ids = booking.iter().map(|_| LeaseId(self.ids.next())).collect_vec();
        let tenant = entry.tenant.clone();
        for (id, (slot, share)) in ids.iter().zip(booking) {
            self.pools.occupy(
                pool,
                Occupant::Lease(*id),
                Holding { tenant: tenant.clone(), slot, share: share.clone() },
            );
            let place = Place { node: self.pools.node_of(pool, slot), pool, slot, share };
            self.leases.start_lease(key, *id, place, None, self.now);
        }
        self.apply_lease_actions();
        if is_gang {
            self.assemble_gang(key, ids);
        }
        self.schedule_key(key);
    }

    /// Carries out what the lease manager has decided.
    pub(super) fn apply_lease_actions(&mut self) {
        while let Some(action) = self.leases.next_action() {
            match action {
                Action::Grant { node, pool, grant } => {
                    self.counters.counts.leases_granted += 1;
                    // The grant waits until the latest changes to its group and to the node's bundles are durable.
                    // Otherwise, after a crash, the lease could be on capacity that the store gives to another group.
                    let placed_by_commit = pool
                        .group()
                        .and_then(|id| self.groups.live(id))
                        .map_or(NO_WRITE, |group| group.stored_by_commit);
                    self.effects.send_after(
                        placed_by_commit.max(self.nodes[node].freed_by_commit),
                        node,
                        ToNode::Grant(grant),
                    );
                }
                Action::Send(batch) => self.send_batch(batch),
                Action::Return { lease, place } => {
                    if let Some(pool) = self.pools.change(place.pool) {
                        pool.vacate(Occupant::Lease(lease));
                        pool.release(place.slot, &place.share, Use::Lease);
                    }
                    // The message is urgent only if a worker process must release GPUs.
                    let urgency = if place.share.devices.is_empty() { Urgency::Later } else { Urgency::Now };
                    self.effects.send_with(urgency, place.node, ToNode::Return(lease));
                }
            }
        }
    }

    fn send_batch(&mut self, Batch { node, lease, job: id, tasks, recall_after, rank }: Batch) {
        let is_new_to_node = self.jobs.define_on(id, node);
        let job = &self.jobs[id];
        if is_new_to_node {
            let root_owner = self.leases.root_owner(job.owner());
            let definition = JobDefinition { job: id, recipient: job.recipient, root_owner, spec: job.spec.clone() };
            self.effects.send_after(job.stored_by_commit, node, ToNode::Define(definition));
        }
        let mut recorded_by_commit = NO_WRITE;
        if job.key.delivery == Delivery::AtMostOnce {
            for task in &tasks {
                recorded_by_commit = self.at_most_once.record(id, task.index, node, job.recipient, &mut self.effects);
            }
        }
        self.effects.send_after(recorded_by_commit, node, ToNode::Run { lease, job: id, tasks, recall_after, rank });
    }
}
