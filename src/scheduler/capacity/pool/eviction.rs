//! Plans what a request evicts. The whole placement is found first, so nothing is evicted for one that would not fit.
//!
//! Candidates are freed on trial, the lowest priority and the newest first, until the request fits. Then each is put
//! back that the placement does not need.

use std::{collections::VecDeque, iter::Peekable};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smol_str::SmolStr;

use super::{
    Booking, Hosts, Pool, Request, Use, View, Waiter,
    ledger::{Holding, Ledger, Occupant},
    rest_after,
};
use crate::{
    model::Time,
    scheduler::capacity::{Share, Slot, Sums},
};

/// A plan stops at this many bookings or steps, and the next one goes on.
const BOOKINGS_PER_PLAN: usize = 512;
const STEPS_PER_PLAN: u64 = 400_000;
/// What it costs to look at one occupant, and to free it on trial and put it back.
const LOOK_STEPS: u64 = 10;
const TRIAL_STEPS: u64 = 60;
/// Work that is leaving, and holds, are scattered over the hosts, so each costs a miss of the cache.
const LOOK_AHEAD_STEPS: u64 = 80;

/// Work that is evicted as a whole.
struct Candidate<'a> {
    victim: Occupant,
    holdings: Vec<&'a Holding>,
    amounts: Sums,
}

impl<'a> Candidate<'a> {
    fn namespace(&self) -> &'a SmolStr {
        &self.holdings[0].tenant.namespace
    }

    fn priority(&self) -> i32 {
        self.holdings[0].tenant.priority
    }
}

/// On what grounds a request evicts.
#[derive(Clone, Copy, PartialEq)]
enum Grounds {
    Priority,
    /// Its namespace wants its guarantee, so it evicts what others have beyond theirs, whatever the priority.
    Guarantee,
    /// The same, when that is scattered over too many hosts. A namespace that has any more may lose all.
    GuaranteeAtAnyCost,
}

struct Planner<'a, Occupants: Iterator> {
    hosts: &'a mut Hosts,
    ledger: &'a Ledger,
    request: &'a Request,
    waiting: &'a FxHashMap<Waiter, Request>,
    spared: &'a [Occupant],
    grounds: Grounds,
    unseen: Peekable<Occupants>,
    put_back: VecDeque<Candidate<'a>>,
    on_trial: Vec<Candidate<'a>>,
    victims: Vec<Candidate<'a>>,
    /// What those two lists take from each namespace.
    taken: FxHashMap<&'a SmolStr, Sums>,
    bookings: Vec<Booking>,
    steps: u64,
}

impl Pool {
    pub fn is_open_to_eviction(&self) -> bool {
        self.ledger.has_preemptible() || self.has_holds()
    }

    pub(super) fn may_evict(&self, Request { tenant, need, .. }: &Request) -> bool {
        self.ledger.evictable().next().is_some_and(|(_, lowest)| {
            lowest.tenant.priority < tenant.priority || self.ledger.account(&tenant.namespace).is_entitled_to(need)
        })
    }

    /// Says how many bookings the waiter could use now.
    pub fn set_wanted(&mut self, waiter: Waiter, count: usize) {
        self.keep_holds(waiter, count);
        if self.requests.get(&waiter).is_some_and(|request| count > request.planned_for && self.may_evict(request)) {
            self.try_again(waiter);
        }
    }

    /// Holds capacity for up to `wanted` bookings of the request, and returns the victims that the caller must evict.
    pub fn plan_eviction(
        &mut self,
        waiter: Waiter,
        wanted: usize,
        spared: &[Occupant],
        now: Time,
        steps: &mut u64,
    ) -> Vec<Occupant> {
        let missing = wanted.saturating_sub(self.holds.of(waiter).len());
        let request = self.request_mut(waiter);
        request.planned_for = wanted;
        if missing == 0 {
            return Vec::new();
        }
        if now < request.plans_after {
            self.try_in_next_sweep(waiter);
            return Vec::new();
        }
        let before = *steps;
        let (bookings, victims) = self.plan_with_leavers_gone(waiter, missing.min(BOOKINGS_PER_PLAN), spared, steps);
        if bookings.is_empty() {
            self.request_mut(waiter).plans_after = now + rest_after(*steps - before);
        } else {
            self.add_holds(waiter, bookings);
        }
        victims
    }

    fn plan_with_leavers_gone(
        &mut self,
        waiter: Waiter,
        count: usize,
        spared: &[Occupant],
        steps: &mut u64,
    ) -> (Vec<Booking>, Vec<Occupant>) {
        let Self { hosts, ledger, holds, requests, .. } = self;
        let request = &requests[&waiter];
        let mut look_ahead = |hosts: &mut Hosts, sign: i64| {
            let leaving = ledger.leaving().map(|holding| (holding.slot, &holding.share, sign));
            for (slot, share, sign) in leaving.chain(holds.all().flatten().map(|(slot, share)| (*slot, share, -sign))) {
                *steps += LOOK_AHEAD_STEPS;
                hosts.adjust(slot, share, Use::Lease, sign);
            }
        };
        look_ahead(hosts, 1);
        let all_grounds: &[Grounds] = match ledger.account(&request.tenant.namespace).is_entitled_to(&request.need) {
            true => &[Grounds::Guarantee, Grounds::GuaranteeAtAnyCost],
            false => &[Grounds::Priority],
        };
        let mut spent = 0;
        let mut plans = all_grounds.iter().map(|grounds| {
            let planner = Planner {
                hosts: &mut *hosts,
                ledger,
                request,
                waiting: requests,
                spared,
                grounds: *grounds,
                unseen: ledger.evictable().peekable(),
                put_back: VecDeque::new(),
                on_trial: Vec::new(),
                victims: Vec::new(),
                taken: FxHashMap::default(),
                bookings: Vec::new(),
                steps: 0,
            };
            planner.plan(count, &mut spent)
        });
        let plan = plans.find(|(bookings, _)| !bookings.is_empty()).unwrap_or_default();
        look_ahead(hosts, -1);
        *steps += spent;
        plan
    }
}

impl<'a, Occupants: Iterator<Item = (Occupant, &'a Holding)>> Planner<'a, Occupants> {
    /// Leaves the hosts as it found them.
    fn plan(mut self, count: usize, steps: &mut u64) -> (Vec<Booking>, Vec<Occupant>) {
        while self.bookings.len() < count
            && self.steps < STEPS_PER_PLAN
            && self.may_add_booking()
            && let Some(booking) = self.find_booking()
        {
            self.adjust(booking.iter().map(|(slot, share)| (*slot, share)), -1);
            self.put_back_unneeded(&booking);
            self.bookings.push(booking);
        }
        let victims = self.victims.iter().map(|candidate| candidate.victim).collect_vec();
        for candidate in std::mem::take(&mut self.on_trial).iter().chain(&std::mem::take(&mut self.victims)) {
            self.set_freed(candidate, false);
        }
        let mut bookings = std::mem::take(&mut self.bookings);
        self.adjust(bookings.iter().flatten().map(|(slot, share)| (*slot, share)), 1);
        // A request that fits without any victim only waits for its turn.
        if victims.is_empty() && self.ledger.leaving().next().is_none() {
            bookings.clear();
        }
        *steps += self.steps;
        (bookings, victims)
    }

    fn adjust<'s>(&mut self, shares: impl Iterator<Item = (Slot, &'s Share)>, sign: i64) {
        for (slot, share) in shares {
            self.steps += TRIAL_STEPS / 2;
            self.hosts.adjust(slot, share, Use::Lease, sign);
        }
    }

    fn set_freed(&mut self, candidate: &Candidate<'a>, is_freed: bool) {
        let sign = if is_freed { 1 } else { -1 };
        self.adjust(candidate.holdings.iter().map(|holding| (holding.slot, &holding.share)), sign);
        self.taken.entry(candidate.namespace()).or_default().add(&candidate.amounts, sign.into());
    }

    /// What the bookings so far and the next one take together.
    fn need(&self) -> Sums {
        let mut need = Sums::default();
        need.add(&self.request.need, self.bookings.len() as i128 + 1);
        need
    }

    fn may_add_booking(&self) -> bool {
        let (tenant, need) = (&self.request.tenant, &self.need());
        (self.grounds == Grounds::Priority || self.ledger.account(&tenant.namespace).is_entitled_to(need))
            && self.ledger.guarantee_taken_by(tenant, need, self.hosts.capacity()).is_none()
    }

    fn is_within_limit(&self) -> bool {
        let namespace = &self.request.tenant.namespace;
        let account = self.ledger.account(namespace);
        let taken = |resource: &_| self.taken.get(namespace).map_or(0, |sums| sums.get(resource));
        account.limit_passed_by(&self.need(), |resource| account.staying(resource) - taken(resource)).is_none()
    }

    fn find_booking(&mut self) -> Option<Booking> {
        loop {
            if self.is_within_limit()
                && let Some(booking) =
                    self.hosts.find(&self.request.demand, View::FreeIgnoringClaims, 0, &mut self.steps).booking()
            {
                return Some(booking);
            }
            // The batches grow, since each search is costly. None spans two priorities.
            let first = self.next_candidate(None)?;
            let priority = first.priority();
            let more = self.on_trial.len() / 2;
            self.free_on_trial(first);
            for _ in 0..more {
                let Some(next) = self.next_candidate(Some(priority)) else { break };
                self.free_on_trial(next);
            }
        }
    }

    fn free_on_trial(&mut self, candidate: Candidate<'a>) {
        self.set_freed(&candidate, true);
        self.on_trial.push(candidate);
    }

    /// The booking must be booked on the hosts.
    fn put_back_unneeded(&mut self, booking: &Booking) {
        let slots: FxHashSet<_> = booking.iter().map(|(slot, _)| *slot).collect();
        while let Some(candidate) = self.on_trial.pop() {
            self.set_freed(&candidate, false);
            let mut in_the_way = candidate.holdings.iter().filter(|holding| slots.contains(&holding.slot));
            let is_needed = in_the_way.any(|it| self.hosts.get(it.slot).is_some_and(|host| host.free.is_overbooked()));
            if is_needed || !self.is_within_limit() {
                self.set_freed(&candidate, true);
                self.victims.push(candidate);
            } else {
                self.put_back.push_front(candidate);
            }
        }
    }

    fn next_candidate(&mut self, only_priority: Option<i32>) -> Option<Candidate<'a>> {
        loop {
            let candidate = self.put_back.pop_front().or_else(|| self.next_unseen())?;
            if only_priority.is_some_and(|priority| priority != candidate.priority()) {
                self.put_back.push_front(candidate);
                return None;
            }
            if self.may_be_evicted(&candidate) && self.could_help(&candidate) {
                return Some(candidate);
            }
        }
    }

    fn next_unseen(&mut self) -> Option<Candidate<'a>> {
        let is_in_reach = |(_, holding): &(_, &Holding)| {
            self.grounds != Grounds::Priority || holding.tenant.priority < self.request.tenant.priority
        };
        let (victim, first) = self.unseen.next_if(is_in_reach)?;
        let others = self.unseen.peeking_take_while(|(other, _)| victim.is_evicted_with(*other));
        let holdings = [first].into_iter().chain(others.map(|(_, holding)| holding)).collect_vec();
        let mut amounts = Sums::default();
        holdings.iter().for_each(|holding| amounts.add_resources(&holding.share.resources, 1));
        self.steps += LOOK_STEPS * holdings.len() as u64;
        Some(Candidate { victim, holdings, amounts })
    }

    fn may_be_evicted(&self, candidate: &Candidate) -> bool {
        if self.spared.iter().any(|spared| spared.is_evicted_with(candidate.victim)) {
            return false;
        }
        let tenant = &self.request.tenant;
        if *candidate.namespace() == tenant.namespace {
            return candidate.priority() < tenant.priority;
        }
        let account = self.ledger.account(candidate.namespace());
        let taken = self.taken.get(candidate.namespace()).filter(|_| self.grounds != Grounds::GuaranteeAtAnyCost);
        let kept = |resource: &_| account.staying(resource) - taken.map_or(0, |sums| sums.get(resource));
        if account.is_within_guarantee(&candidate.amounts, kept) {
            return false;
        }
        let left = |resource: &_| kept(resource) - candidate.amounts.get(resource);
        let goes_below = candidate.amounts.iter().any(|(it, _)| left(it) < account.guarantee(it));
        // Work that its namespace's guarantee then covers would evict the request in turn, and so on for ever.
        let is_covered = |need: &Sums| account.is_within_guarantee(need, |it| left(it) + need.get(it));
        !(self.grounds == Grounds::Priority && goes_below && self.needs_of(candidate.namespace()).any(is_covered))
    }

    /// What the namespace waits for, or will wait for once this plan's victims have gone.
    fn needs_of(&self, namespace: &SmolStr) -> impl Iterator<Item = &Sums> {
        let victims = self.victims.iter().chain(&self.on_trial).map(|victim| (victim.namespace(), &victim.amounts));
        let waiting = self.waiting.values().map(|request| (&request.tenant.namespace, &request.need));
        victims.chain(waiting).filter(move |(of, _)| *of == namespace).map(|(_, need)| need)
    }

    fn could_help(&self, candidate: &Candidate) -> bool {
        let Request { demand, need, tenant, .. } = self.request;
        let is_on_usable_host = |holding: &&Holding| {
            self.hosts.get(holding.slot).is_some_and(|host| {
                host.total.amounts.covers(&demand.floor) && demand.allows(holding.slot, host.node, &host.spec)
            })
        };
        candidate.amounts.iter().any(|(resource, _)| need.get(resource) > 0)
            && (*candidate.namespace() == tenant.namespace || candidate.holdings.iter().any(is_on_usable_host))
    }
}
