//! Claims keep small requests from starving a large one.
//!
//! A request that must wait picks hosts, and *claims* its share of them. Requests behind it in the queue cannot book
//! that share, so it becomes free bit by bit as present work ends.
//!
//! A claim is reviewed after a second. If no more of it has become free, it looks for other hosts. If it is also
//! keeping free capacity from others, it *gives way*: the requests that have arrived so far may ignore it. That
//! prevents deadlock, as when a running task waits for one that is queued. Each time, the wait for the next review
//! doubles, so the claim is met in the end.

use std::time::Duration;

use itertools::Itertools;

use super::{Booking, FRONT_LENGTH, Hosts, Pool, QueueClass, Use, Version, View, Waiter, hosts::HostClaim};
use crate::{
    model::Time,
    scheduler::capacity::placement::{Demand, Slot},
};

const FIRST_REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Reviews cost a new try of the waiting requests. So their interval doubles, up to this many times, while nothing is
/// booked or freed.
const QUIET_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct Claim {
    /// This is empty while nothing is claimed.
    pub booking: Booking,
    /// See `HostClaim`, which has a copy of this and of `exempt_up_to_arrival` for each host.
    binds_leases: bool,
    planned_at: Version,
    /// How free its hosts were at the last review. It is the sum of the free fraction of each resource that it needs.
    gathered: f64,
    review_at: Time,
    /// How often the interval between its reviews has been doubled.
    doublings: u32,
    /// `moves` counts its searches for other hosts, and `wants_to_move` says that another search is due.
    moves: u32,
    wants_to_move: bool,
    exempt_up_to_arrival: u64,
    /// The pool's `activity` at the last review, and how many reviews in a row have found that unchanged.
    activity: u64,
    quiet_reviews: u32,
    /// Until this time the claim ends no lease, so that the requests that it has let through can get work done.
    pub gives_way_until: Time,
}

impl Claim {
    pub fn is_met(&self, hosts: &Hosts, demand: &Demand, view: View) -> bool {
        !self.booking.is_empty() && hosts.can_book(&self.booking, demand, view)
    }

    fn review_interval(&self) -> Duration {
        FIRST_REVIEW_INTERVAL * (1 << self.doublings.min(24).max(self.quiet_reviews.min(QUIET_DOUBLINGS)))
    }

    fn slots(&self) -> impl Iterator<Item = Slot> {
        self.booking.iter().map(|(slot, _)| *slot).dedup()
    }

    fn free_fraction_sum(&self, hosts: &Hosts) -> f64 {
        let parts = self.booking.iter().filter_map(|(slot, share)| Some((hosts.get(*slot)?, share))).flat_map(
            |(host, share)| {
                let on_host =
                    |resource| host.free.amounts.get(resource).to_f64() / host.total.amounts.get(resource).to_f64();
                share.resources.iter().map(move |(resource, _)| on_host(resource))
            },
        );
        parts.sum()
    }
}

impl Pool {
    /// Claims hosts for a request that has just failed, or improves on its claim.
    pub(super) fn plan_claim(&mut self, waiter: Waiter, now: Time, steps: &mut u64) {
        let request = &self.requests[&waiter];
        let requester = self.requester(waiter);
        let claim = &request.claim;
        let latest = self.changes.layout.max(self.changes.hosts);
        let is_settled = claim.planned_at > latest || (claim.binds_leases && !claim.booking.is_empty());
        if is_settled && !claim.wants_to_move {
            return;
        }
        // Multiplying by a large prime makes successive moves start at different slots, and reach all of them.
        let from = claim.moves.wrapping_mul(1_000_003);
        let mut plan = |view| self.hosts.find(&request.demand, view, from, steps).booking();
        let may_start_over = claim.booking.is_empty() || claim.wants_to_move;
        let booking =
            plan(View::Unreserved(requester)).or_else(|| may_start_over.then(|| plan(View::Total(requester)))?);
        let claim = &mut self.request_mut(waiter).claim;
        claim.wants_to_move = false;
        if let Some(booking) = booking {
            if claim.gathered > 0.0
                && !claim.booking.is_empty()
                && claim.booking != booking
                && now >= claim.gives_way_until
            {
                // Moving to other hosts loses what has become free so far, so the time until the next review is
                // doubled.
                claim.doublings += 1;
            }
            self.claim_if_possible(waiter, booking, now);
        }
        self.request_mut(waiter).claim.planned_at = self.changes.layout.max(self.changes.hosts) + 1;
    }

    pub(super) fn claim_if_possible(&mut self, waiter: Waiter, booking: Booking, now: Time) {
        let requester = self.requester(waiter);
        let request = &self.requests[&waiter];
        let binds_leases = self.hosts.can_book(&booking, &request.demand, View::Unreserved(requester));
        let is_unchanged = booking == request.claim.booking && binds_leases == request.claim.binds_leases;
        if is_unchanged || !(binds_leases || self.hosts.can_book(&booking, &request.demand, View::TotalIgnoringClaims))
        {
            return;
        }
        self.drop_claim(waiter);
        let claim = &mut self.requests.get_mut(&waiter).expect("the waiter is queued").claim;
        for (slot, share) in &booking {
            let share = share.clone();
            let exempt_up_to_arrival = claim.exempt_up_to_arrival;
            let host = self.hosts.get_mut(*slot).expect("a bookable host exists");
            host.claims.push(HostClaim {
                waiter,
                position: requester.position,
                share,
                binds_leases,
                exempt_up_to_arrival,
            });
        }
        claim.booking = booking;
        claim.binds_leases = binds_leases;
        claim.gathered = claim.free_fraction_sum(&self.hosts);
        claim.review_at = now.max(claim.gives_way_until) + claim.review_interval();
        self.claim_reviews.insert((claim.review_at, waiter));
    }

    pub(super) fn drop_claim(&mut self, waiter: Waiter) {
        let Some(claim) = self.requests.get_mut(&waiter).map(|request| &mut request.claim) else { return };
        if claim.booking.is_empty() {
            return;
        }
        self.claim_reviews.remove(&(claim.review_at, waiter));
        for slot in claim.slots() {
            if let Some(host) = self.hosts.get_mut(slot) {
                host.claims.retain(|part| part.waiter != waiter);
            }
        }
        let booking = std::mem::take(&mut claim.booking);
        self.note_unclaimed(&booking);
    }

    pub(super) fn note_unclaimed(&mut self, booking: &Booking) {
        booking.iter().map(|(_, share)| &share.resources).dedup().for_each(|resources| self.note_freed(resources));
        self.changes.layout = self.changes.latest;
    }

    pub(super) fn review_claims(&mut self, now: Time, steps: &mut u64, limit: u64) {
        while let Some(&(due, waiter)) = self.claim_reviews.first().filter(|(due, _)| *due <= now && *steps < limit) {
            self.claim_reviews.remove(&(due, waiter));
            *steps += 20 * self.requests[&waiter].claim.booking.len() as u64;
            self.review_claim(waiter, now);
        }
    }

    fn review_claim(&mut self, waiter: Waiter, now: Time) {
        let is_holding_back = self.is_holding_back_others(waiter);
        let request = self.requests.get_mut(&waiter).expect("a claim is dropped with its request");
        let claim = &mut request.claim;
        let is_quiet = std::mem::replace(&mut claim.activity, self.activity) == self.activity;
        claim.quiet_reviews = if is_quiet { claim.quiet_reviews + 1 } else { 0 };
        let gathered = claim.free_fraction_sum(&self.hosts);
        let has_gained = gathered > std::mem::replace(&mut claim.gathered, gathered);
        let gives_way = !has_gained && gathered > 0.0 && is_holding_back;
        if !has_gained {
            claim.moves += 1;
            claim.wants_to_move = true;
            request.tried_at = 0;
            self.sweep.another_round = true;
        }
        if gives_way {
            claim.exempt_up_to_arrival = self.arrivals;
            claim.gives_way_until = now + claim.review_interval();
            claim.doublings += 1;
            for slot in claim.slots() {
                let parts = self.hosts.get_mut(slot).into_iter().flat_map(|host| &mut host.claims);
                parts.filter(|part| part.waiter == waiter).for_each(|part| part.exempt_up_to_arrival = self.arrivals);
            }
        }
        claim.review_at = now.max(claim.gives_way_until) + claim.review_interval();
        self.claim_reviews.insert((claim.review_at, waiter));
        if gives_way {
            let booking = claim.booking.clone();
            self.note_unclaimed(&booking);
        }
    }

    /// Whether a request that must respect the claim could use what is free on its hosts. A long queue is assumed to
    /// have one.
    fn is_holding_back_others(&self, waiter: Waiter) -> bool {
        let request = &self.requests[&waiter];
        let queues =
            [QueueClass::Groups, QueueClass::Keys].map(|class| self.queues[class as usize].range(request.position..));
        let bound =
            queues.into_iter().flatten().map(|(_, other)| (*other, &self.requests[other])).filter(|(other, behind)| {
                *other != waiter
                    && behind.position.arrival > request.claim.exempt_up_to_arrival
                    && (request.claim.binds_leases || other.usage() == Use::Bundle)
            });
        bound.enumerate().any(|(examined, (_, behind))| {
            let could_use =
                |slot| self.hosts.get(slot).is_some_and(|host| host.free.amounts.covers(&behind.demand.floor));
            examined >= 8 * FRONT_LENGTH || request.claim.slots().any(could_use)
        })
    }

    /// Lets the request's claim bind those who are behind its new position.
    pub(super) fn move_claim(&mut self, waiter: Waiter) {
        let request = self.requests.get_mut(&waiter).expect("the waiter is queued");
        request.claim.planned_at = 0;
        for slot in request.claim.slots() {
            let parts = self.hosts.get_mut(slot).into_iter().flat_map(|host| &mut host.claims);
            parts.filter(|part| part.waiter == waiter).for_each(|part| part.position = request.position);
        }
    }

    /// Lists the first few requests whose claims keep the waiter from capacity that is free.
    pub fn claimants_ahead(&self, waiter: Waiter) -> Vec<Waiter> {
        let Some(request) = self.requests.get(&waiter) else { return Vec::new() };
        let requester = self.requester(waiter);
        let demand = &request.demand;
        let hosts = self.hosts.likely(demand, View::Free(requester), 0);
        let usable = hosts.filter(|(slot, host)| {
            host.free.amounts.covers(&demand.floor) && demand.allows(*slot, host.node, &host.spec)
        });
        usable
            .flat_map(|(_, host)| &host.claims)
            .filter(|part| part.binds(requester))
            .map(|part| part.waiter)
            .unique()
            .take(3)
            .collect()
    }
}
