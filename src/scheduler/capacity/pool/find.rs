//! Picks the hosts to offer to the solvers, looking at no more of a large pool than it must.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Hosts, View};
use crate::{
    model::Strategy,
    scheduler::capacity::placement::{Candidate, Demand, Fit, Placement, Problem, Share, Slot},
};

/// Looking at one host costs this many steps. A step is the unit in which the solvers count work, a few nanoseconds.
const HOST_STEPS: u64 = 8;

/// A host and a share for each bundle.
pub type Booking = Vec<(Slot, Share)>;

pub enum Found {
    Fit(Booking),
    Impossible,
    /// There is no answer yet. A longer search might solve one of these problems.
    Unknown(Vec<Problem>),
}

impl Found {
    pub fn booking(self) -> Option<Booking> {
        if let Self::Fit(booking) = self { Some(booking) } else { None }
    }
}

pub fn booking(demand: &Demand, placement: Placement) -> Booking {
    let shares = placement.into_iter().zip(demand.needs());
    shares.map(|((slot, devices), need)| (slot, Share { resources: need.clone(), devices })).collect()
}

impl Hosts {
    /// Looks for a place for the demand, trying hosts from slot `from` on.
    pub fn find(&self, demand: &Demand, view: View, from: Slot, steps: &mut u64) -> Found {
        let first_choice =
            demand.first_choice.as_ref().and_then(|narrower| self.find(narrower, view, from, steps).booking());
        if let Some(booking) = first_choice {
            return Found::Fit(booking);
        }
        if demand.bundles == 1 {
            return self.first_fit(demand, view, from, steps);
        }
        let mut looked_at = 0;
        let mut remaining = self.likely(demand, view, from).filter_map(|(slot, host)| {
            looked_at += HOST_STEPS;
            let capacity = Self::offer(slot, host, demand, view).filter(|left| left.amounts.covers(&demand.floor))?;
            Some(Candidate { slot, labels: &host.spec.labels, capacity })
        });
        let few = demand.bundles + 16;
        let mut candidates = remaining.by_ref().take(few).collect_vec();
        let may_have_more = candidates.len() == few;
        let shortcut = may_have_more && demand.same_label.is_none() && !demand.in_order;
        let placement = shortcut.then(|| ideal_placement(demand, &candidates, steps)).flatten();
        let found = match placement {
            Some(placement) => Found::Fit(booking(demand, placement)),
            None => {
                candidates.reserve(if may_have_more { self.len() - few } else { 0 });
                candidates.extend(remaining);
                if demand.in_order {
                    candidates.sort_by_key(|candidate| candidate.slot);
                }
                solve(demand, &candidates, steps)
            }
        };
        *steps += looked_at;
        found
    }

    fn first_fit(&self, demand: &Demand, view: View, from: Slot, steps: &mut u64) -> Found {
        let fit = self.likely(demand, view, from).find_map(|(slot, host)| {
            *steps += HOST_STEPS;
            Some((slot, Self::offer(slot, host, demand, view)?.fit(&demand.floor)?))
        });
        fit.map_or(Found::Impossible, |(slot, devices)| {
            Found::Fit(vec![(slot, Share { resources: demand.floor.clone(), devices })])
        })
    }

    /// Whether all of the booking can be had in this view.
    pub(super) fn can_book(&self, booking: &Booking, demand: &Demand, view: View) -> bool {
        let by_host = booking.iter().sorted_by_key(|(slot, _)| *slot).chunk_by(|(slot, _)| *slot);
        by_host.into_iter().all(|(slot, mut shares)| {
            self.get(slot).and_then(|host| Self::offer(slot, host, demand, view)).is_some_and(|mut left| {
                shares.all(|(_, share)| {
                    left.holds(share) && {
                        left.to_mut().add(share, -1);
                        true
                    }
                })
            })
        })
    }
}

/// Returns a placement on these few hosts, if no other host could improve on it.
fn ideal_placement(demand: &Demand, candidates: &[Candidate], steps: &mut u64) -> Option<Placement> {
    let problem = Problem::new(demand, &candidates.iter().collect_vec());
    if demand.strategy == Strategy::Pack && problem.hosts_for_all().next().is_none() {
        return None;
    }
    let Fit::Found(placement) = problem.solve_quickly(steps) else { return None };
    let slots = || placement.iter().map(|(slot, _)| slot);
    let is_ideal = match demand.strategy {
        Strategy::Pack => slots().all_equal(),
        Strategy::Spread => slots().all_unique(),
        Strategy::StrictPack | Strategy::StrictSpread => true,
    };
    is_ideal.then_some(placement)
}

/// Solves for each value of the demand's `same_label` in turn, or once for all hosts if it has none.
fn solve(demand: &Demand, candidates: &[Candidate], steps: &mut u64) -> Found {
    let mut domains: BTreeMap<Option<&String>, Vec<&Candidate>> = BTreeMap::new();
    for candidate in candidates {
        domains
            .entry(demand.same_label.as_ref().and_then(|key| candidate.labels.get(key)))
            .or_default()
            .push(candidate);
    }
    let mut unsolved = Vec::new();
    for hosts in domains.values() {
        *steps += HOST_STEPS * (hosts.len() + demand.shapes.len()) as u64;
        let problem = Problem::new(demand, hosts);
        // Only the first two hard cases are searched now, so that many values of the label cannot multiply the time.
        match if unsolved.len() < 2 { problem.solve(steps) } else { problem.solve_quickly(steps) } {
            Fit::Found(placement) => return Found::Fit(booking(demand, placement)),
            Fit::Unknown => unsolved.push(problem),
            Fit::Impossible => {}
        }
    }
    if unsolved.is_empty() { Found::Impossible } else { Found::Unknown(unsolved) }
}
