//! One try at a waiting request, and the long search that follows a try that could not decide.

use super::{Asker, Booking, Found, Lane, Pool, View, Waiter, find, rest_after};
use crate::{
    model::{Strategy, Time},
    scheduler::placement::{Demand, Fit, LocalSearch, Problem},
};

/// What a try costs beside its solvers' work.
const ATTEMPT_STEPS: u64 = 40;
/// A failed try that cost less than this is repeated without a rest.
const CHEAP_STEPS: u64 = 4_000;
/// About a millisecond. A call takes several turns of the loop, and waits for a slice in each.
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
        matches!(self.hosts.find(demand, View::Idle, 0, &mut 0), Found::Impossible)
    }

    pub(super) fn asker(&self, waiter: Waiter) -> Asker {
        Asker { rank: self.requests[&waiter].rank, usage: waiter.usage() }
    }

    pub(super) fn attempt(&mut self, waiter: Waiter, now: Time, steps: &mut u64) -> Option<Booking> {
        let (request, view, before) = (&self.requests[&waiter], View::Free(self.asker(waiter)), *steps);
        if now < request.rests_until {
            self.sweep.another_round = true;
            return None;
        }
        *steps += ATTEMPT_STEPS;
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
        self.judge(waiter, steps);
        // While a search is on, planning a claim would be the same hard problem again.
        let request = &self.requests[&waiter];
        if request.lane != Lane::Infeasible && !matches!(request.search, Search::Running { .. }) {
            self.stake_claim(waiter, now, steps);
        }
        self.await_resources(waiter);
        // Never 0, which marks a request that is still to be tried.
        self.changes.latest += 1;
        let (version, cost, request) = (self.changes.latest, *steps - before, self.request_mut(waiter));
        request.tried_at = version;
        if cost > CHEAP_STEPS {
            request.rests_until = now + rest_after(cost);
        }
        self.sweep.steps += cost;
        None
    }

    /// While no host has any of one resource that it needs, the others cannot help a request.
    fn await_resources(&mut self, waiter: Waiter) {
        let request = &self.requests[&waiter];
        let needed = request.demand.total.keys();
        match needed.clone().find(|resource| self.hosts.is_out_of(resource)) {
            _ if request.lane == Lane::Infeasible => {}
            Some(lacking) => _ = self.changes.awaited.insert(lacking.clone()),
            None => self.changes.awaited.extend(needed.cloned()),
        }
    }

    /// Moves the request into or out of the lane of those that cannot fit.
    fn judge(&mut self, waiter: Waiter, steps: &mut u64) {
        let request = &self.requests[&waiter];
        if request.judged_at > self.changes.hosts {
            return;
        }
        let lane = match self.hosts.find(&request.demand, View::Idle, 0, steps) {
            Found::Impossible => Lane::Infeasible,
            Found::Fit(_) | Found::Unknown(_) => waiter.lane(),
        };
        let (rank, left, judged_at) = (request.rank, request.lane, self.changes.hosts + 1);
        let request = self.request_mut(waiter);
        (request.lane, request.judged_at) = (lane, judged_at);
        if lane != left {
            self.lanes[left as usize].remove(&rank);
            self.lanes[lane as usize].insert(rank, waiter);
            self.heads_due = true;
            self.drop_claim(waiter);
        }
        if lane == Lane::Infeasible {
            self.request_mut(waiter).search = Search::NotNeeded;
            self.searching.remove(&rank);
        }
    }

    fn start_search(&mut self, waiter: Waiter, mut problems: Vec<Problem>, now: Time) {
        let request = self.requests.get_mut(&waiter).expect("only waiters in line are tried");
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
            Search::Running { .. } => self.searching.insert(request.rank, waiter),
            _ => self.searching.remove(&request.rank),
        };
    }

    pub(super) fn continue_search(&mut self, waiter: Waiter, now: Time, pass_steps: &mut u64) -> Option<Booking> {
        let view = View::Free(self.asker(waiter));
        let request = self.requests.get_mut(&waiter)?;
        let Search::Running { current, remaining, steps } = &mut request.search else { return None };
        // Its steps take longer than the other solvers'.
        *pass_steps += 5 * SEARCH_SLICE_STEPS;
        *steps += SEARCH_SLICE_STEPS;
        let Fit::Found(placement) = current.advance(SEARCH_SLICE_STEPS)? else {
            match remaining.pop() {
                Some(problem) => **current = LocalSearch::new(problem),
                None => {
                    // It is tried once more, for the claim that it went without during the search.
                    (request.search, request.tried_at) =
                        (Search::GaveUp { rests_until: now + rest_after(*steps) / 4 }, 0);
                    self.sweep.another_round = true;
                    self.searching.remove(&request.rank);
                }
            }
            return None;
        };
        let booking = find::booking(&request.demand, placement);
        if self.hosts.can_book(&booking, &request.demand, view) {
            return Some(booking);
        }
        // Others took some of it during the search. Claiming it keeps the search from being for nothing.
        request.search = Search::NotNeeded;
        self.searching.remove(&request.rank);
        self.claim_if_possible(waiter, booking, now);
        None
    }
}
