//! One try at a waiting request, and the long search that follows a try that could not decide.

use super::{Booking, Found, Pool, QueueClass, Requester, View, Waiter, find, rest_after};
use crate::{
    model::{Strategy, Time},
    scheduler::capacity::placement::{Demand, Fit, LocalSearch, Problem},
};

/// A try costs this many steps beside its solvers' work.
const ATTEMPT_STEPS: u64 = 40;
/// A failed try that cost less than this may be repeated without a delay.
const CHEAP_STEPS: u64 = 4_000;
/// A slice of the long search takes about a millisecond. It is short because a call takes several turns of the server's
/// loop, and waits for one slice in each.
const SEARCH_SLICE_STEPS: u64 = 30_000;

#[derive(Default)]
pub(super) enum Search {
    #[default]
    NotNeeded,
    Running {
        current: Box<LocalSearch>,
        remaining: Vec<Problem>,
        steps: u64,
    },
    GaveUp {
        rests_until: Time,
    },
}

impl Pool {
    /// Whether there is proof that the demand would not fit even if the hosts were idle.
    pub fn is_infeasible(&self, demand: &Demand) -> bool {
        matches!(self.hosts.find(demand, View::TotalIgnoringClaims, 0, &mut 0), Found::Impossible)
    }

    pub(super) fn requester(&self, waiter: Waiter) -> Requester {
        Requester { waiter, position: self.requests[&waiter].position, usage: waiter.usage() }
    }

    pub(super) fn attempt(&mut self, waiter: Waiter, now: Time, steps: &mut u64) -> Option<Booking> {
        let request = &self.requests[&waiter];
        let view = View::Free(self.requester(waiter));
        let before = *steps;
        if now < request.rests_until {
            self.sweep.another_round = true;
            return None;
        }
        *steps += ATTEMPT_STEPS;
        if !self.passes_quota(waiter) {
            self.note_failure(waiter, ATTEMPT_STEPS, now);
            return None;
        }
        let request = &self.requests[&waiter];
        // A hard placement need not be solved again.
        if let Some(held) = self.holds.of(waiter).last().filter(|it| self.hosts.can_book(it, &request.demand, view)) {
            return Some(held.clone());
        }
        let spreads = request.demand.takes_turns;
        let unsolved = match self.hosts.find(&request.demand, view, if spreads { self.spread_from } else { 0 }, steps) {
            Found::Fit(booking) => {
                self.spread_from = if spreads { booking[0].0 + 1 } else { self.spread_from };
                return Some(booking);
            }
            Found::Unknown(_) if request.claim.is_met(&self.hosts, &request.demand, view) => {
                return Some(request.claim.booking.clone());
            }
            Found::Unknown(problems) => problems,
            Found::Impossible => Vec::new(),
        };
        self.start_search(waiter, unsolved, now);
        self.classify(waiter, steps);
        // While a search is running, no claim is planned, since that would mean solving the same hard problem again.
        let request = &self.requests[&waiter];
        let is_searching = matches!(request.search, Search::Running { .. });
        if request.class != QueueClass::Infeasible && !is_searching && !self.holds.has(waiter) {
            self.plan_claim(waiter, now, steps);
        }
        self.note_failure(waiter, *steps - before, now);
        None
    }

    /// Moves the request into or out of the class of those that a quota holds back.
    fn passes_quota(&mut self, waiter: Waiter) -> bool {
        let passes = self.quota_refusal(waiter).is_none();
        if !passes {
            self.move_to_class(waiter, QueueClass::OverQuota);
        } else if self.requests[&waiter].class == QueueClass::OverQuota {
            self.move_to_class(waiter, waiter.class());
            self.request_mut(waiter).classified_at = 0;
        }
        passes
    }

    fn note_failure(&mut self, waiter: Waiter, cost: u64, now: Time) {
        self.await_resources(waiter);
        // The version is raised so that `tried_at` is never 0, which marks a request that has yet to be tried.
        self.changes.latest += 1;
        let version = self.changes.latest;
        let request = self.request_mut(waiter);
        request.tried_at = version;
        if cost > CHEAP_STEPS {
            request.rests_until = now + rest_after(cost);
        }
        self.sweep.steps += cost;
    }

    /// Notes which resources the request waits for. If one of them is free on no host, it waits for that one alone,
    /// unless an eviction could free it.
    fn await_resources(&mut self, waiter: Waiter) {
        let request = &self.requests[&waiter];
        let needed = request.demand.total.keys();
        match needed.clone().find(|resource| self.hosts.is_out_of(resource)) {
            _ if request.class == QueueClass::Infeasible => {}
            Some(lacking) if request.class != QueueClass::OverQuota && !self.may_evict(request) => {
                self.changes.awaited.insert(lacking.clone());
            }
            _ => self.changes.awaited.extend(needed.cloned()),
        }
    }

    /// Moves the request into or out of the class of those that cannot fit.
    fn classify(&mut self, waiter: Waiter, steps: &mut u64) {
        let request = &self.requests[&waiter];
        if request.classified_at > self.changes.hosts {
            return;
        }
        let class = match self.hosts.find(&request.demand, View::TotalIgnoringClaims, 0, steps) {
            Found::Impossible => QueueClass::Infeasible,
            Found::Fit(_) | Found::Unknown(_) => waiter.class(),
        };
        self.request_mut(waiter).classified_at = self.changes.hosts + 1;
        self.move_to_class(waiter, class);
    }

    fn move_to_class(&mut self, waiter: Waiter, class: QueueClass) {
        let request = self.request_mut(waiter);
        let position = request.position;
        let left = std::mem::replace(&mut request.class, class);
        if class != left {
            self.queues[left as usize].remove(&position);
            self.queues[class as usize].insert(position, waiter);
            self.is_front_due = true;
            self.drop_claim(waiter);
        }
        if left == QueueClass::OverQuota && class != left {
            self.wake_those_behind(&self.requests[&waiter].demand.clone());
        }
        if matches!(class, QueueClass::Infeasible | QueueClass::OverQuota) {
            self.request_mut(waiter).search = Search::NotNeeded;
            self.searching.remove(&position);
        }
    }

    fn start_search(&mut self, waiter: Waiter, mut problems: Vec<Problem>, now: Time) {
        let request = self.requests.get_mut(&waiter).expect("the waiter is queued");
        let is_searchable = matches!(request.demand.strategy, Strategy::Pack | Strategy::Spread);
        problems.reverse();
        request.search = match (problems.pop(), &request.search) {
            (None, _) => Search::NotNeeded,
            (Some(_), Search::Running { .. }) => return,
            (Some(_), Search::GaveUp { rests_until }) if now < *rests_until => return,
            (Some(_), _) if !is_searchable => Search::GaveUp { rests_until: now },
            (Some(problem), _) => {
                Search::Running { current: LocalSearch::new(problem).into(), remaining: problems, steps: 0 }
            }
        };
        match request.search {
            Search::Running { .. } => self.searching.insert(request.position, waiter),
            _ => self.searching.remove(&request.position),
        };
    }

    pub(super) fn continue_search(&mut self, waiter: Waiter, now: Time, pass_steps: &mut u64) -> Option<Booking> {
        let view = View::Free(self.requester(waiter));
        if !self.passes_quota(waiter) {
            self.note_failure(waiter, 0, now);
            return None;
        }
        let request = self.requests.get_mut(&waiter)?;
        let Search::Running { current, remaining, steps } = &mut request.search else { return None };
        // A step of the local search takes longer than one of the other solvers.
        *pass_steps += 5 * SEARCH_SLICE_STEPS;
        *steps += SEARCH_SLICE_STEPS;
        let Fit::Found(placement) = current.advance(SEARCH_SLICE_STEPS)? else {
            match remaining.pop() {
                Some(problem) => **current = LocalSearch::new(problem),
                None => {
                    // The request is tried once more, so that it can plan the claim that it did not get during the
                    // search.
                    request.search = Search::GaveUp { rests_until: now + rest_after(*steps) / 4 };
                    self.searching.remove(&request.position);
                    self.try_in_next_sweep(waiter);
                }
            }
            return None;
        };
        let booking = find::booking(&request.demand, placement);
        if self.hosts.can_book(&booking, &request.demand, view) {
            return Some(booking);
        }
        // Others have booked some of these hosts during the search. The request claims them, so that the search is not
        // wasted.
        request.search = Search::NotNeeded;
        self.searching.remove(&request.position);
        self.claim_if_possible(waiter, booking, now);
        None
    }
}
