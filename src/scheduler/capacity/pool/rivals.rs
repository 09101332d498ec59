//! Decides whether a lease whose term is over gives way to a waiting request, its *rival*.

use super::{Hosts, Pool, Precedence, Purpose, Request, Standing, Tenant, View, Waiter};
use crate::{
    model::{Resources, Time},
    scheduler::capacity::{Slot, Sums},
};

/// A lease whose term is over.
pub struct Incumbent<'a> {
    /// Its key, with the precedence that a request of that would have.
    pub waiter: Waiter,
    pub precedence: Precedence,
    pub tenant: &'a Tenant,
    pub slot: Slot,
    pub resources: &'a Resources,
}

impl Request {
    fn is_larger_than(&self, lease: &Incumbent) -> bool {
        self.demand.bundles > 1 || !lease.resources.covers(&self.demand.floor)
    }
}

impl Pool {
    /// Whether the lease's namespace has more than its limit, as after that has been lowered.
    pub fn is_past_limit(&self, lease: &Incumbent) -> bool {
        let account = self.ledger.account(&lease.tenant.namespace);
        let mut limits = account.quota.limit.named().filter(|(resource, _)| lease.resources.has(resource));
        limits.any(|(resource, limit)| account.booked(resource) - account.leaving.get(resource) > limit.0.into())
    }

    /// Finds a request that should have what the lease has.
    pub fn rival_of(&self, lease: &Incumbent, now: Time) -> Option<Waiter> {
        let host = self.hosts.get(lease.slot)?;
        let is_active = |rival: &Waiter| now >= self.requests[rival].claim.gives_way_until;
        let competes = |rival: Waiter, need: &Resources| {
            let mut contested = Sums::default();
            for (resource, amount) in lease.resources.iter().filter(|(resource, _)| need.has(resource)) {
                contested.add_one(resource, amount.0.into());
            }
            rival != lease.waiter
                && !contested.is_empty()
                && self.goes_before(&self.requests[&rival], lease, &contested)
        };
        let would_fit = |rival: &Waiter| {
            let demand = &self.requests[rival].demand;
            let offer = Hosts::offer(lease.slot, host, demand, View::Unreserved(self.requester(*rival)));
            offer.is_some_and(|left| left.fit(&demand.floor).is_some())
        };
        let claims = host.claims.iter().filter(|part| part.binds_leases && is_active(&part.waiter));
        let claimants = claims.map(|part| (part.waiter, &part.share.resources));
        let keys = self.first_keys().map(Waiter::Key).filter(|rival| is_active(rival) && would_fit(rival));
        let limited = self.waiting_for_limit(&lease.tenant.namespace);
        let limited = limited.filter(|(_, lacking)| lease.resources.has(lacking)).map(|(rival, _)| rival);
        let others = keys.map(|rival| (rival, &self.requests[&rival].demand.floor));
        let mut rivals = claimants.chain(others).chain(limited.map(|rival| (rival, lease.resources)));
        rivals.find(|(rival, need)| competes(*rival, need)).map(|(rival, _)| rival)
    }

    /// `contested` is what the lease has of the resources that the rival needs.
    fn goes_before(&self, rival: &Request, lease: &Incumbent, contested: &Sums) -> bool {
        let is_same_namespace = rival.tenant.namespace == lease.tenant.namespace;
        let ours = self.ledger.account(&lease.tenant.namespace);
        if !is_same_namespace && ours.is_within_guarantee(contested, |resource| ours.staying(resource)) {
            return false;
        }
        let is_owed = !is_same_namespace && self.ledger.account(&rival.tenant.namespace).is_entitled_to(&rival.need);
        if is_owed || rival.precedence.purpose == Purpose::Repair {
            return true;
        }
        if rival.precedence.priority != lease.precedence.priority {
            return rival.precedence.priority < lease.precedence.priority;
        }
        if rival.keeps_turn && rival.is_larger_than(lease) {
            return true;
        }
        let [theirs, ours] = [&rival.tenant, lease.tenant].map(|tenant| self.standing(&tenant.program_id(), contested));
        let size = self.fraction(contested, |resource| contested.get(resource));
        let (theirs, ours, size) = match (is_same_namespace, rival.tenant.program == lease.tenant.program) {
            (false, _) => (theirs.0, ours.0, size),
            (true, false) => (theirs.1, ours.1, size),
            (true, true) => (rival.precedence.leases as u64, lease.precedence.leases as u64, 1),
        };
        // Those who have nothing take turns. Otherwise the lease stays if the rival would end up with more than its
        // holder, or it would move back and forth.
        theirs == 0 || 2 * theirs + 3 * size <= 2 * ours
    }

    /// Whether the rival that a lease is ending for could lose its turn before it is served. A large one could while it
    /// waits for more leases to end, and so could one that is not in its namespace's front.
    pub fn could_lose_turn(&self, rival: Waiter, lease: &Incumbent) -> bool {
        let request = &self.requests[&rival];
        let is_other_program = request.tenant.program_id() != lease.tenant.program_id();
        let is_at_back = request.position.precedence.standing == Standing::LAST;
        !request.keeps_turn
            && match request.is_larger_than(lease) {
                true => is_other_program || self.shares.is_contested(),
                false => is_other_program && is_at_back,
            }
    }

    /// Puts the request first among those of its priority, until it is served.
    pub fn keep_turn(&mut self, waiter: Waiter) {
        self.request_mut(waiter).keeps_turn = true;
        self.update_position(waiter);
    }
}
