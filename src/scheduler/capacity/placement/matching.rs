//! STRICT_SPREAD as a bipartite matching of bundles to hosts, grown along shortest augmenting paths.

use std::collections::VecDeque;

use super::{Fit, Problem};

/// This keeps a matching of thousands of distinct bundles to some milliseconds.
const MOST_STEPS: u64 = 4_000_000;

pub fn solve(problem: &Problem, steps: &mut u64) -> Fit {
    if problem.bundles > problem.slots.len() {
        return Fit::Impossible;
    }
    let mut matching = Matching {
        problem,
        kind_on: vec![None; problem.slots.len()],
        vacant: problem.hosts().collect(),
        first_to_try: vec![0; problem.kinds.len()],
    };
    let limit = *steps + MOST_STEPS;
    for (kind, bundles) in problem.kinds.iter().enumerate() {
        for _ in &bundles.members {
            if !matching.augment(kind, steps, limit) {
                return if *steps < limit { Fit::Impossible } else { Fit::Unknown };
            }
        }
    }
    let mut assignment = problem.blank_assignment();
    let mut members: Vec<_> = problem.kinds.iter().map(|kind| kind.members.iter()).collect();
    for (host, kind) in matching.kind_on.iter().enumerate().filter_map(|(host, kind)| Some((host, (*kind)?))) {
        let devices = problem.fit(&problem.room, &problem.kinds[kind], host).expect("only fitting pairs are matched");
        assignment[*members[kind].next().expect("each bundle took one host") as usize] = (host, devices);
    }
    Fit::Found(problem.placement(assignment))
}

struct Matching<'a> {
    problem: &'a Problem,
    kind_on: Vec<Option<usize>>,
    vacant: std::collections::BTreeSet<usize>,
    /// For each kind, the first host that may be vacant and fit it. It only moves forward, since no host becomes vacant
    /// again.
    first_to_try: Vec<usize>,
}

impl Matching<'_> {
    fn fits(&self, kind: usize, host: usize, steps: &mut u64) -> bool {
        *steps += 1;
        self.problem.fit(&self.problem.room, &self.problem.kinds[kind], host).is_some()
    }

    /// Gives `root` one more host, moving other kinds on to hosts of their own as needed.
    fn augment(&mut self, root: usize, steps: &mut u64, limit: u64) -> bool {
        // For each kind that the search has reached, this has the kind that wants one of its hosts, and that host.
        let mut displaced_by = rustc_hash::FxHashMap::default();
        let mut queue = VecDeque::from([root]);
        while let Some(kind) = queue.pop_front().filter(|_| *steps < limit) {
            let vacancy =
                self.vacant.range(self.first_to_try[kind]..).copied().find(|host| self.fits(kind, *host, steps));
            self.first_to_try[kind] = vacancy.unwrap_or(self.kind_on.len());
            if let Some(host) = vacancy {
                self.vacant.remove(&host);
                for (kind, host) in
                    std::iter::successors(Some((kind, host)), |(kind, _)| displaced_by.get(kind).copied())
                {
                    self.kind_on[host] = Some(kind);
                }
                return true;
            }
            for (host, holder) in self.kind_on.iter().enumerate().filter_map(|(host, kind)| Some((host, (*kind)?))) {
                if holder != root && !displaced_by.contains_key(&holder) && self.fits(kind, host, steps) {
                    displaced_by.insert(holder, (kind, host));
                    queue.push_back(holder);
                }
            }
            *steps += self.kind_on.len() as u64 / 4;
        }
        false
    }
}
