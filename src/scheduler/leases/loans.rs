//! Nested tasks, and loans of CPU: from a task to its descendants, and from a worker that waits for its owner to anyone.

use itertools::Itertools;

use super::{KeyId, Lease};
use crate::{
    model::{Amount, LeaseId, OwnerId, Resource, Resources, limits},
    scheduler::{
        Scheduler,
        placement::Share,
        pool::{Presence, Use, Waiter},
    },
};

/// How many blocked leases one key looks at, and one tick offers.
const BLOCKED_LENDERS: usize = 64;

impl Scheduler {
    /// The leases of the tasks that an owner descends from, nearest first.
    pub(in crate::scheduler) fn ancestors(&self, owner: Option<OwnerId>) -> impl Iterator<Item = (LeaseId, &Lease)> {
        let parent_of = |owner: Option<OwnerId>| Some(self.owners.get(&owner?)?.parent?.lease);
        let chain = std::iter::successors(parent_of(owner), move |lease| {
            // A parent's lease is older than its child's, which also rules out a cycle.
            parent_of(self.leases.entry_of(*lease)?.key.owner).filter(|parent| parent < lease)
        });
        chain.map_while(|id| Some((id, self.leases.lease(id)?)))
    }

    /// The outermost owner that this one is nested under, or itself.
    pub(in crate::scheduler) fn root_owner(&self, owner: Option<OwnerId>) -> Option<OwnerId> {
        self.ancestors(owner).filter_map(|(id, _)| self.leases.entry_of(id)?.key.owner).last().or(owner)
    }

    /// Ties an owner's life to its parent task's, or ends it if that task is not running.
    pub(in crate::scheduler) fn attach_to_parent(&mut self, owner: OwnerId) {
        let Some(parent) = self.owners.get(&owner).and_then(|owner| owner.parent) else { return };
        let is_running = |lease: &&mut Lease| lease.tasks_of(parent.job).any(|task| task.index == parent.index);
        if let Some(lease) = self.leases.lease_mut(parent.lease).filter(is_running) {
            lease.children.retain(|(.., child)| self.owners.contains_key(child));
            lease.children.push((parent.job, parent.index, owner));
            let keys = self.owners[&owner].jobs.iter().map(|job| self.jobs[job].entry);
            self.leases.hopeful.extend(keys);
        } else if let Some(node) = self.nodes.get_mut(&parent.node).filter(|node| !node.has_reported) {
            node.unconfirmed_children.push(owner);
        } else {
            self.end_owner(
                owner,
                "the task that started it has ended; to outlive a task, detach or unset BILLET_PARENT",
            );
        }
    }

    pub(super) fn hope_for_loan(&mut self, key: KeyId) {
        let owner = self.leases.entries[&key].key.owner;
        if !self.leases.blocked.is_empty() || self.ancestors(owner).next().is_some() {
            self.leases.hopeful.push_back(key);
        }
    }

    /// Has keys try again for loans that no event announces.
    pub(in crate::scheduler) fn renew_hopes(&mut self) {
        self.leases.hopeful.extend(std::mem::take(&mut self.leases.refused));
        let lenders =
            self.leases.blocked.iter().filter(|lease| self.spare_cpu(**lease) > Amount::ZERO).take(BLOCKED_LENDERS);
        let pools =
            lenders.filter_map(|lease| self.leases.lease(*lease)).map(|lease| lease.pool).unique().collect_vec();
        self.leases
            .hopeful
            .extend(pools.into_iter().filter_map(|pool| self.pools.get(pool)).flat_map(|pool| pool.first_keys()));
    }

    /// Lends to the first hopeful key that the pools have left waiting. Returns whether there was one.
    pub(in crate::scheduler) fn arrange_loans(&mut self) -> bool {
        while let Some(lender) = self.leases.repaid.pop() {
            if self.lend_to_askers(lender) {
                return true;
            }
        }
        while let Some(key) = self.leases.hopeful.pop_front() {
            let Some(entry) = self.leases.entry(key) else { continue };
            if entry.leases_wanted == 0 || entry.key.gang.is_some() || !entry.key.takes_cpu() {
                continue;
            }
            let of_others = |lease: &&LeaseId| {
                self.leases.entry_of(**lease).is_some_and(|lender| lender.key.owner != entry.key.owner)
            };
            let may_lend = |lease: &&LeaseId| self.loans_in_a_row(**lease) < limits::LOANS_IN_A_ROW;
            let blocked = self.leases.blocked.iter().filter(of_others).filter(may_lend).take(BLOCKED_LENDERS).copied();
            let lenders = self.ancestors(entry.key.owner).map(|(id, _)| id).chain(blocked).collect_vec();
            if lenders.iter().any(|lender| self.borrow(key, *lender).is_some()) {
                return true;
            }
            if lenders.iter().any(|lender| self.spare_cpu(*lender) > Amount::ZERO) {
                self.leases.refused.insert(key);
            }
            for lender in lenders {
                self.ask(key, lender);
            }
        }
        false
    }

    /// How many leases the CPU has passed through on its way to this one.
    fn loans_in_a_row(&self, lease: LeaseId) -> usize {
        std::iter::successors(Some(lease), |lease| Some(self.leases.lease(*lease)?.borrowed?.0)).count() - 1
    }

    /// Puts the key in line for CPU that the lender has lent to others.
    fn ask(&mut self, key: KeyId, lender: LeaseId) {
        if self.leases.lease(lender).is_some_and(|lender| lender.lent > Amount::ZERO)
            && self.leases.entry_mut(key).asked.insert(lender)
            && let Some(lender) = self.leases.lease_mut(lender)
        {
            lender.askers.push_back(key);
        }
    }

    /// Lends to the askers in turn, for as long as the lender has CPU to spare. Returns whether it lent any.
    fn lend_to_askers(&mut self, lender: LeaseId) -> bool {
        let (mut has_lent, mut refused) = (false, Vec::new());
        while self.spare_cpu(lender) > Amount::ZERO
            && let Some(key) = self.leases.lease_mut(lender).and_then(|lender| lender.askers.pop_front())
        {
            let Some(entry) = self.leases.entries.get_mut(&key) else { continue };
            entry.asked.remove(&lender);
            if entry.leases_wanted > 0 {
                match self.borrow(key, lender) {
                    Some(_) => has_lent = true,
                    None => refused.push(key),
                }
            }
        }
        self.leases.refused.extend(&refused);
        for key in refused {
            self.ask(key, lender);
        }
        has_lent
    }

    pub(in crate::scheduler) fn spare_cpu(&self, lender: LeaseId) -> Amount {
        let Some(entry) = self.leases.entry_of(lender) else { return Amount::ZERO };
        Amount(entry.key.need.resources.get(&Resource::Cpu).0 - entry.leases[&lender].lent.0)
    }

    /// Starts a lease on the lender's node, with the lender's CPU and whatever else it needs from what is free there.
    fn borrow(&mut self, key: KeyId, lender_id: LeaseId) -> Option<LeaseId> {
        let (entry, lender) = (self.leases.entry(key)?, self.leases.lease(lender_id)?);
        let (pool, need) = (entry.key.group, &entry.key.need);
        let slot = match pool {
            None => self.nodes[&lender.node].slot,
            Some(_) => (lender.pool == pool).then_some(lender.slot)?,
        };
        let loan = self.spare_cpu(lender_id).min(need.resources.get(&Resource::Cpu));
        let host = self.pools.get(pool)?.hosts().get(slot).filter(|host| host.presence == Presence::Open)?;
        if loan <= Amount::ZERO || lender.pipeline.is_empty() || !entry.demand.allows(slot, host.node, &host.spec) {
            return None;
        }
        let mut resources = need.resources.clone();
        resources.add(&Resources::of(Resource::Cpu, loan), -1);
        let share = Share { devices: host.free.fit(&resources)?, resources };
        let line = self.pools.change(pool)?;
        line.book(slot, &share, Use::Lease);
        line.withdraw(Waiter::Key(key));
        Some(self.start_lease(key, pool, slot, share, Some((lender_id, loan))))
    }
}
