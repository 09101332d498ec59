//! A depth-first search over hosts and GPUs. It finds a fit or proves that there is none, unless its steps run out.

use std::ops::Range;

use itertools::Itertools;

use super::{
    Fit, Problem,
    capacity::per_device,
    problem::{Assignment, Kind, Room},
};
use crate::model::{Amount, Devices};

/// This many steps take a few milliseconds.
const MOST_STEPS: u64 = 1_200_000;
/// With more bundles than this, a search either ends at once or takes far too long. So it gets a tenth of the steps.
const SMALL: usize = 40;

pub fn on_all_hosts(problem: &Problem, steps: &mut u64) -> Fit {
    Search::new(problem, steps).run(problem.hosts())
}

/// Solves STRICT_PACK, where only the choice of GPUs needs a search.
pub fn on_one_host(problem: &Problem, steps: &mut u64) -> Fit {
    let mut search = Search::new(problem, steps);
    let mut fits = problem.hosts_for_all().map(|host| search.run(host..host + 1));
    fits.find(|fit| *fit != Fit::Impossible).unwrap_or(Fit::Impossible)
}

struct Search<'a> {
    problem: &'a Problem,
    items: Vec<(&'a Kind, usize)>,
    room: Room,
    steps: &'a mut u64,
    limit: u64,
}

impl<'a> Search<'a> {
    fn new(problem: &'a Problem, steps: &'a mut u64) -> Self {
        Self {
            problem,
            items: problem.items().collect(),
            room: problem.room.clone(),
            limit: *steps + if problem.bundles <= SMALL { MOST_STEPS } else { MOST_STEPS / 10 },
            steps,
        }
    }

    fn run(&mut self, hosts: Range<usize>) -> Fit {
        let mut assignment: Assignment = self.problem.blank_assignment();
        // This stack has the untried choices of each item up to the present one.
        let mut untried = vec![self.choices(0, hosts.clone())];
        while let Some(depth) = untried.len().checked_sub(1) {
            if *self.steps >= self.limit {
                return Fit::Unknown;
            }
            let Some((host, devices)) = untried[depth].pop() else {
                untried.pop();
                if let Some(&(kind, member)) = depth.checked_sub(1).map(|previous| &self.items[previous]) {
                    self.room.add(assignment[member].0, kind, &assignment[member].1, 1);
                }
                continue;
            };
            let (kind, member) = self.items[depth];
            self.room.add(host, kind, &devices, -1);
            assignment[member] = (host, devices);
            let Some((next, _)) = self.items.get(depth + 1) else {
                return Fit::Found(self.problem.placement(assignment));
            };
            // Equal bundles take hosts in order, since their other orders are the same placement.
            let first = if std::ptr::eq(*next, kind) { host } else { hosts.start };
            let hopeless = hosts.len() > 1 && self.rest_cannot_fit(depth + 1);
            untried.push(if hopeless { Vec::new() } else { self.choices(depth + 1, first..hosts.end) });
        }
        Fit::Impossible
    }

    /// Lists where the item can go, with the best choice last. Of hosts or GPUs that look alike, only one is listed.
    fn choices(&mut self, depth: usize, hosts: Range<usize>) -> Vec<(usize, Devices)> {
        let (kind, _) = self.items[depth];
        *self.steps += 12 * hosts.len() as u64;
        let fitting = hosts.filter_map(|host| Some((host, self.problem.fit(&self.room, kind, host)?)));
        let distinct = fitting.unique_by(|(host, _)| {
            let selectors: Vec<bool> = self.problem.eligible.iter().map(|hosts| hosts.contains(*host)).collect();
            (self.room.of(*host), &self.room.devices[*host], selectors)
        });
        let mut choices = Vec::new();
        for (host, devices) in distinct {
            if kind.gpu == Amount::ZERO || kind.gpu >= Amount::ONE {
                choices.push((host, devices));
                continue;
            }
            let with_room = (0..).zip(&self.room.devices[host]).filter(|(_, left)| **left >= per_device(kind.gpu));
            let fullest_first = with_room.sorted_by_key(|(_, left)| **left).dedup_by(|a, b| a.1 == b.1);
            choices.extend(fullest_first.map(|(device, _)| (host, Devices::from([device]))));
        }
        choices.reverse();
        choices
    }

    /// Whether some remaining item fits nowhere, or the room that they can use is less than they need.
    fn rest_cannot_fit(&mut self, depth: usize) -> bool {
        // Looking further ahead costs more than it saves.
        let rest = &self.items[depth..self.items.len().min(depth + 16)];
        *self.steps += (2 * rest.len() * self.problem.slots.len()) as u64;
        let width = self.problem.needed.len();
        let mut missing = vec![0i128; width];
        let mut placeable = 0u32;
        let mut wanted = vec![0i128; width];
        for host in self.problem.hosts() {
            wanted.fill(0);
            for (position, (kind, _)) in rest.iter().enumerate() {
                if self.problem.fit(&self.room, kind, host).is_some() {
                    placeable |= 1 << position;
                    wanted.iter_mut().zip(&kind.need).for_each(|(wanted, need)| *wanted += i128::from(*need));
                }
            }
            for ((missing, wanted), left) in missing.iter_mut().zip(&wanted).zip(self.room.of(host)) {
                *missing -= i128::from(*left).min(*wanted);
            }
        }
        for (kind, _) in rest {
            missing.iter_mut().zip(&kind.need).for_each(|(missing, need)| *missing += i128::from(*need));
        }
        placeable.count_ones() as usize != rest.len() || missing.iter().any(|missing| *missing > 0)
    }
}
