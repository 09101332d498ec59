//! Work is evicted for more urgent work. The pools choose the victims.

use crate::{
    model::{
        ActorId, Eviction, GroupId, LeaseId, OwnerId, WaitingKind,
        messages::{ToNode, ToOwner},
        records::{Key, Record},
    },
    scheduler::{
        Scheduler,
        capacity::{Occupant, Waiter},
        ids::PoolId,
        key::Reuse,
    },
};

/// Limits the walk from a request to the tasks and actors that it descends from.
const ANCESTORS: usize = 64;

/// What is held for a request is not stored. The store only says whether anything is, so that the next server pauses.
#[derive(Default)]
pub struct Evictions {
    is_stored: bool,
}

impl Scheduler {
    pub(super) fn preempt_for(&mut self, pool: PoolId, waiter: Waiter, steps: &mut u64) {
        let (wanted, owner) = match waiter {
            Waiter::Group(id) => (1, self.groups[id].record.owner),
            Waiter::Actor(id) => (self.actors[id].bookings_wanted(), self.actors[id].record.owner),
            Waiter::Key(id) => {
                let key = &self.leases.entry(id).expect("an entry outlives its request").key;
                (if key.reuse == Reuse::Shared { self.leases.leases_needed(id) } else { 1 }, key.owner)
            }
        };
        let spared = self.occupants_around(owner);
        let Some(pool) = self.pools.change(pool) else { return };
        let victims = pool.plan_eviction(waiter, wanted, &spared, self.now, steps);
        if pool.has_holds() && !std::mem::replace(&mut self.evictions.is_stored, true) {
            self.effects.put(Record::Evicting);
        }
        let Some(title) = self.title_of(waiter).filter(|_| !victims.is_empty()) else { return };
        self.counters.counts.evictions += victims.len() as u64;
        self.record_evictions(&victims, &title);
        for victim in victims {
            self.evict(victim, format!("preempted by {title}"));
        }
    }

    /// Lists what an owner runs in, directly or not. Evicting any of that would end the owner's own request.
    fn occupants_around(&self, mut owner: Option<OwnerId>) -> Vec<Occupant> {
        let mut around = Vec::new();
        while let Some(parent) = owner.and_then(|owner| self.owners.parent_of(owner))
            && around.len() < ANCESTORS
        {
            let (occupant, pool);
            (occupant, pool, owner) = match (self.leases.entry_of(parent.lease), self.actors.member_with(parent.lease))
            {
                (Some(entry), _) => (Occupant::Lease(parent.lease), entry.key.pool, entry.key.owner),
                (None, Some((actor, index))) => (actor.occupant(index), actor.pool(), actor.record.owner),
                (None, None) => break,
            };
            around.push(occupant);
            around.extend(pool.group().map(|group| Occupant::Bundle(group, 0)));
        }
        around
    }

    fn evict(&mut self, victim: Occupant, cause: String) {
        match victim {
            Occupant::Bundle(group, _) => self.evict_group(group, cause),
            Occupant::Member(actor, index) | Occupant::PoolMember(actor, index) => {
                let grace = self.actors[actor].record.spec.job.preemptible.unwrap_or_default();
                self.evict_member(actor, index, &Eviction { cause, grace });
            }
            Occupant::Lease(lease) => {
                let grace = self.leases.entry_of(lease).and_then(|entry| entry.key.preemptible).unwrap_or_default();
                self.evict_lease(lease, &Eviction { cause, grace });
            }
        }
    }

    fn evict_group(&mut self, id: GroupId, cause: String) {
        let record = self.groups[id].record.clone();
        let commit = self.groups.start_over(id, cause.clone(), &mut self.effects);
        let displaced = self.free_bundles(&record, record.shares().collect(), commit);
        let eviction = Eviction { cause, grace: record.spec.preemptible.unwrap_or_default() };
        for lease in displaced.leases {
            self.evict_lease(lease, &eviction);
        }
        for (actor, index) in displaced.members {
            self.evict_member(actor, index, &eviction);
        }
        self.request_bundles(id);
    }

    /// Ends the lease's running task, and has its tasks queued again. A gang's other ranks go with it.
    pub(super) fn evict_lease(&mut self, id: LeaseId, eviction: &Eviction) {
        let Some(entry) = self.leases.entry_of(id).filter(|entry| entry.leases[&id].eviction.is_none()) else { return };
        let mut all = if entry.key.reuse == Reuse::Shared { vec![id] } else { entry.leases.keys().copied().collect() };
        all.sort_unstable();
        for id in all {
            self.leases.evict(id, eviction.clone());
            let lease = self.leases.lease(id).expect("an evicted lease ends only in its review");
            self.pools.mark_leaving(lease.place.pool, Occupant::Lease(id));
            self.effects.send(lease.place.node, ToNode::Evict(id, eviction.clone()));
            if let Some(&(job, _)) = lease.pipeline.front()
                && self.jobs.note_eviction(job, &eviction.cause)
                && let Some(owner) = self.jobs[job].owner()
            {
                self.effects.send(owner, ToOwner::Waiting(job, WaitingKind::Preempted.because(&eviction.cause)));
            }
        }
    }

    /// Has the member start again elsewhere or later. A gang's other ranks go with it.
    pub(super) fn evict_member(&mut self, id: ActorId, index: u32, eviction: &Eviction) {
        for index in self.actors.evict(id, index, eviction) {
            let actor = &self.actors[id];
            if let Some((pool, _)) = actor.members[&index].booked_on {
                self.pools.mark_leaving(pool, actor.occupant(index));
            }
        }
    }

    pub(super) fn watch_evictions(&mut self) {
        if self.evictions.is_stored && self.restart_pause.deadline().is_none() && !self.pools.drop_idle_holds() {
            self.evictions.is_stored = false;
            self.effects.delete(Key::Evicting);
        }
    }

    pub(super) fn restore_evictions(&mut self) {
        self.evictions.is_stored = true;
        self.pause_until_all_are_back();
    }
}
