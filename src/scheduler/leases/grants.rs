//! Leases beginning and ending, and being found on nodes after a restart.

use itertools::Itertools;

use super::{KeyId, Lease};
use crate::{
    model::{
        Amount, LeaseId, NodeId, Resource, Resources,
        messages::{Grant, HeldPipeline, ToNode, Urgency},
    },
    scheduler::{
        Scheduler,
        placement::{Share, Slot},
        pool::{Booking, Use},
        pools::PoolId,
        warm_gpus::{Cost, WorkerKind},
    },
};

impl Scheduler {
    /// Takes the booking that a pool has made for the key: one lease, or all of a gang's.
    pub(in crate::scheduler) fn grant(&mut self, key: KeyId, pool: PoolId, mut booking: Booking) {
        for place in booking.iter_mut().filter(|(_, share)| !share.devices.is_empty()) {
            self.choose_gpus(key, pool, place);
        }
        let leases =
            booking.into_iter().map(|(slot, share)| self.start_lease(key, pool, slot, share, None)).collect_vec();
        if self.leases.entries[&key].key.gang.is_some() {
            self.assemble_gang(key, leases);
        }
        self.attend_to_key(key);
    }

    /// Prefers the GPUs on which the key's worker process is still warm, and then those that nobody's is on.
    fn choose_gpus(&mut self, key: KeyId, pool: PoolId, place: &mut (Slot, Share)) {
        let entry = &self.leases.entries[&key];
        let stays_warm = entry.key.program.handler().is_some() && entry.key.gang.is_none();
        let kind = stays_warm.then(|| WorkerKind::new(&entry.key, self.root_owner(entry.key.owner)));
        let pool = self.pools.change(pool).expect("it has just made the booking");
        if let Some(kind) = kind {
            let is_fraction = place.1.resources.get(&Resource::Gpu) < Amount::ONE;
            pool.prefer_devices(place, &entry.demand, |node, device| {
                let cost = self.warm_gpus.cost(node, device, kind, |owner| self.owners.contains_key(&owner));
                // A fraction can run beside another's worker.
                if is_fraction { cost.min(Cost::Start) } else { cost }
            });
        }
        let node = pool.hosts().get(place.0).expect("it has just been booked").node;
        self.warm_gpus.note_use(node, &place.1.devices, kind);
    }

    /// The share must be booked already.
    pub(super) fn start_lease(
        &mut self,
        key: KeyId,
        pool: PoolId,
        slot: Slot,
        share: Share,
        borrowed: Option<(LeaseId, Amount)>,
    ) -> LeaseId {
        let id = LeaseId(self.next_id());
        self.counters.counts.leases_granted += 1;
        let node = self.pools.get(pool).and_then(|pool| pool.hosts().get(slot)).expect("it has just been booked").node;
        let (devices, lender) = (share.devices.clone(), borrowed.map(|(lender, _)| lender));
        self.insert_lease(key, id, Lease { borrowed, ..Lease::new(node, pool, slot, share, self.now) });
        let placed_in = pool.and_then(|group| self.groups.live.get(&group)).map_or(0, |group| group.stored_in);
        self.effects.nodes.send_after(
            placed_in.max(self.nodes[&node].freed_in),
            node,
            ToNode::Grant(Grant { lease: id, bundle_index: pool.map(|_| slot), devices, lender }),
        );
        id
    }

    fn insert_lease(&mut self, key: KeyId, id: LeaseId, lease: Lease) {
        if let Some((lender, amount)) = lease.borrowed {
            if let Some(lender) = self.leases.lease_mut(lender) {
                lender.lent.0 += amount.0;
            }
            self.leases.touch(lender);
        }
        if let Some(node) = self.nodes.get_mut(&lease.node) {
            node.leases.insert(id);
        }
        self.leases.entry_mut(key).leases.insert(id, lease);
        self.leases.homes.insert(id, key);
        self.leases.touch(id);
    }

    /// Its pipeline must be empty.
    pub(in crate::scheduler) fn end_lease(&mut self, id: LeaseId) {
        let Some(key) = self.leases.homes.remove(&id) else { return };
        let entry = self.leases.entry_mut(key);
        entry.list(id, false);
        let lease = entry.leases.remove(&id).expect("it is the entry of this lease");
        self.leases.due.insert(key);
        self.leases.blocked.remove(&id);
        if let Some(node) = self.nodes.get_mut(&lease.node) {
            node.leases.remove(&id);
        }
        if let Some(pool) = self.pools.change(lease.pool) {
            pool.release(lease.slot, &lease.share, Use::Lease);
        }
        if let Some((id, amount)) = lease.borrowed
            && let Some(lender) = self.leases.lease_mut(id)
        {
            lender.lent.0 -= amount.0;
            self.leases.repaid.push(id);
            self.leases.touch(id);
        }
        // Unless a worker process must let go of GPUs, the agent has nothing to do about it.
        let urgency = if lease.share.devices.is_empty() { Urgency::Later } else { Urgency::Now };
        self.effects.nodes.post(0, lease.node, ToNode::Return(id), urgency);
    }

    /// Books a lease that an earlier server granted.
    pub(in crate::scheduler) fn adopt_lease(&mut self, node: NodeId, HeldPipeline { grant, mut tasks }: HeldPipeline) {
        tasks.retain(|(job, _)| self.jobs.contains_key(job));
        let gpus = self.nodes[&node].spec.gpus.len();
        let is_sound = grant.lease.0 <= self.last_id
            && !self.leases.homes.contains_key(&grant.lease)
            && grant.devices.iter().all(|device| usize::from(*device) < gpus);
        let Some(&(first_job, _)) = tasks.first().filter(|_| is_sound) else { return };
        let key = self.entry_for(first_job);
        let (group, is_gang) = (self.jobs[&first_job].key.group, self.jobs[&first_job].key.gang.is_some());

        let bundle = group.zip(grant.bundle_index).filter(|bundle| self.nodes[&node].bundles.contains(bundle));
        let (pool, slot) = bundle.map_or((None, self.nodes[&node].slot), |(group, index)| (Some(group), index));
        let mut share = Share { resources: self.jobs[&first_job].key.need.resources.clone(), devices: grant.devices };
        let lender = grant.lender.filter(|lender| self.leases.lease(*lender).is_some_and(|lender| lender.node == node));
        let borrowed = lender.map(|lender| (lender, self.spare_cpu(lender).min(share.resources.get(&Resource::Cpu))));
        if let Some((_, amount)) = borrowed {
            share.resources.add(&Resources::of(Resource::Cpu, amount), -1);
        }
        if let Some(pool) = self.pools.change(pool) {
            pool.book(slot, &share, Use::Lease);
        }

        // Its jobs may have come to differ in their keys, so it only finishes what it has.
        let mut lease = Lease { borrowed, is_retiring: true, ..Lease::new(node, pool, slot, share, self.now) };
        for (job, task) in
            tasks.into_iter().unique_by(|(job, task)| (*job, task.index)).take(if is_gang { 1 } else { usize::MAX })
        {
            // An unsettled job's credit is for its owner's copies.
            if self.jobs[&job].unsettled.is_none() {
                self.change_credit(job, task.weight() as isize);
            }
            lease.push(job, &[task]);
            if let Some(job) = self.jobs.get_mut(&job) {
                *job.in_flight.entry(grant.lease).or_default() += 1;
            }
        }
        self.leases.entry_mut(key).tasks_in_flight += lease.pipeline.len();
        self.insert_lease(key, grant.lease, lease);
    }
}
