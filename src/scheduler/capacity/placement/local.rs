//! A local search for large, tight cases. It puts every bundle somewhere, and then moves and swaps bundles off
//! overloaded hosts. An overload that persists counts for more and more, which gets the search out of local minima.

use itertools::Itertools;

use super::{Fit, Placement, Problem, problem::Kind};

/// This many steps take a second or two.
const MOST_STEPS: u64 = 60_000_000;
/// How many other hosts one move looks at.
const NEIGHBOURS: usize = 128;

/// The search can be paused and continued, so that it is spread over several passes.
pub struct LocalSearch {
    problem: Problem,
    /// Each bundle's kind and its position in the group. The hardest to place come first.
    items: Vec<(usize, usize)>,
    /// Amounts are scaled so that an average host has 1 of each resource.
    needs: Vec<Vec<f64>>,
    hosts: Vec<Host>,
    placed: usize,
    random: fastrand::Rng,
    steps: u64,
}

struct Host {
    /// This is above 0 for each resource of which the host has too little.
    excess: Vec<f64>,
    weights: Vec<f64>,
    items: Vec<usize>,
}

impl Host {
    /// This is far below the smallest step of any real host, and far above rounding errors.
    const TOLERANCE: f64 = 1e-12;

    fn is_overloaded(&self) -> bool {
        self.excess.iter().any(|excess| *excess > Self::TOLERANCE)
    }

    /// The weighted overload that the host would have if it gained and lost these needs.
    fn cost(&self, gained: &[f64], lost: &[f64]) -> f64 {
        let terms = itertools::izip!(&self.excess, &self.weights, gained, lost);
        terms.map(|(excess, weight, gained, lost)| weight * (excess + gained - lost).max(0.0)).sum()
    }
}

impl LocalSearch {
    pub fn new(problem: Problem) -> Self {
        let count = problem.slots.len() as f64;
        let scaled = |amounts: &[i64], sign: f64| -> Vec<f64> {
            amounts
                .iter()
                .zip(&problem.offered)
                .map(|(a, offered)| sign * *a as f64 * count / *offered as f64)
                .collect()
        };
        let kinds = problem.kinds.iter().enumerate();
        let items =
            kinds.flat_map(|(at, kind)| kind.members.iter().map(move |member| (at, *member as usize))).collect_vec();
        let hosts = problem.hosts().map(|host| Host {
            excess: scaled(problem.room.of(host), -1.0),
            weights: vec![1.0; problem.needed.len()],
            items: Vec::new(),
        });
        Self {
            needs: items.iter().map(|(kind, _)| scaled(&problem.kinds[*kind].need, 1.0)).collect(),
            hosts: hosts.collect(),
            items,
            problem,
            placed: 0,
            random: fastrand::Rng::with_seed(0),
            steps: 0,
        }
    }

    /// Searches for about `steps` more steps. Returns `None` if it has no answer yet and should be continued.
    pub fn advance(&mut self, steps: u64) -> Option<Fit> {
        let pause_at = self.steps + steps;
        while self.steps < pause_at {
            if self.placed < self.items.len() {
                let Some(host) = self.least_overloaded_by(self.placed) else { return Some(Fit::Impossible) };
                self.shift(self.placed, host, 1.0);
                self.placed += 1;
                continue;
            }
            self.steps += self.hosts.len() as u64;
            let overloaded = self.hosts.iter().positions(Host::is_overloaded).collect_vec();
            match self.random.choice(overloaded) {
                Some(host) => self.relieve(host),
                None => match self.exact_placement() {
                    Ok(placement) => return Some(Fit::Found(placement)),
                    Err((item, host)) => self.evict(item, host),
                },
            }
        }
        (self.steps >= MOST_STEPS).then_some(Fit::Unknown)
    }

    fn kind(&self, item: usize) -> &Kind {
        &self.problem.kinds[self.items[item].0]
    }

    fn fits_alone(&self, item: usize, host: usize) -> bool {
        self.problem.fit(&self.problem.room, self.kind(item), host).is_some()
    }

    fn least_overloaded_by(&mut self, item: usize) -> Option<usize> {
        self.steps += self.hosts.len() as u64;
        let nothing = vec![0.0; self.problem.needed.len()];
        let added = |host: &Host| host.cost(&self.needs[item], &nothing) - host.cost(&nothing, &nothing);
        let hosts = self.problem.hosts().filter(|host| self.fits_alone(item, *host));
        hosts.map(|host| (added(&self.hosts[host]), host)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, host)| host)
    }

    /// Puts the item on the host, or with a sign of -1 takes it off.
    fn shift(&mut self, item: usize, host: usize, sign: f64) {
        let host = &mut self.hosts[host];
        host.excess.iter_mut().zip(&self.needs[item]).for_each(|(excess, need)| *excess += sign * need);
        if sign > 0.0 { host.items.push(item) } else { host.items.retain(|held| *held != item) }
    }

    fn transfer(&mut self, item: usize, from: usize, to: usize) {
        self.shift(item, from, -1.0);
        self.shift(item, to, 1.0);
    }

    /// Makes the best move or swap that lowers the weighted overload, or else raises the host's weights.
    fn relieve(&mut self, from: usize) {
        let nothing = vec![0.0; self.problem.needed.len()];
        let source = &self.hosts[from];
        let start = self.random.usize(self.problem.hosts());
        let mut best = None;
        let mut best_gain = Host::TOLERANCE;
        let mut steps = 0;
        let source_cost = source.cost(&nothing, &nothing);
        for to in (start..self.hosts.len()).chain(0..start).filter(|to| *to != from).take(NEIGHBOURS) {
            let target = &self.hosts[to];
            let before = source_cost + target.cost(&nothing, &nothing);
            // Only the newest few items of each host are tried, so that hosts with hundreds do not make one move slow.
            for &item in source.items.iter().rev().take(16) {
                for other in target.items.iter().rev().take(16).copied().map(Some).chain([None]) {
                    let out = &self.needs[item];
                    let back = other.map_or(&nothing, |other| &self.needs[other]);
                    let gain = before - source.cost(back, out) - target.cost(out, back);
                    if gain > best_gain && self.fits_alone(item, to) && other.is_none_or(|o| self.fits_alone(o, from)) {
                        best = Some((item, to, other));
                        best_gain = gain;
                    }
                    steps += 1;
                }
            }
        }
        self.steps += steps;
        if let Some((item, to, other)) = best {
            self.transfer(item, from, to);
            if let Some(other) = other {
                self.transfer(other, to, from);
            }
        } else {
            let Host { excess, weights, items } = &mut self.hosts[from];
            weights.iter_mut().zip(excess).filter(|(_, excess)| **excess > 0.0).for_each(|(weight, _)| *weight += 1.0);
            items.rotate_right(1);
        }
    }

    /// Checks the amounts in whole numbers and picks GPUs, or names an item that does not fit its host after all.
    fn exact_placement(&mut self) -> Result<Placement, (usize, usize)> {
        self.steps += 8 * (self.items.len() + self.hosts.len()) as u64;
        let mut room = self.problem.room.clone();
        let mut assignment = self.problem.blank_assignment();
        for (host, held) in self.hosts.iter().enumerate() {
            for &item in held.items.iter().sorted_by_key(|item| std::cmp::Reverse(self.kind(**item).gpu)) {
                let devices = self.problem.fit(&room, self.kind(item), host).ok_or((item, host))?;
                room.add(host, self.kind(item), &devices, -1);
                assignment[self.items[item].1] = (host, devices);
            }
        }
        Ok(self.problem.placement(assignment))
    }

    fn evict(&mut self, item: usize, from: usize) {
        let to = self.random.usize(self.problem.hosts());
        if self.fits_alone(item, to) {
            self.transfer(item, from, to);
        }
    }
}
