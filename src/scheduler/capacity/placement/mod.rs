//! Finds a host for each of some bundles: by a fast heuristic, and where that fails by a bounded search.

mod capacity;
mod demand;
mod exhaustive;
mod greedy;
mod local;
mod matching;
mod problem;
#[cfg(test)]
mod tests;

pub use capacity::{Capacity, Share};
pub use demand::Demand;
pub use local::LocalSearch;
pub use problem::{Candidate, Problem};

use crate::model::{Devices, Strategy};

/// A host's position in its pool.
pub type Slot = u32;

/// For each bundle, its host and its GPUs there.
pub type Placement = Vec<(Slot, Devices)>;

#[derive(Debug, PartialEq)]
pub enum Fit {
    Found(Placement),
    /// There is proof that nothing fits.
    Impossible,
    /// The search used up its steps without an answer.
    Unknown,
}

impl Problem {
    /// Tries only the quick proofs and the heuristics.
    pub fn solve_quickly(&self, steps: &mut u64) -> Fit {
        if self.is_short_in_total() {
            return Fit::Impossible;
        }
        let assignment = match self.strategy {
            Strategy::StrictPack => return exhaustive::on_one_host(self, steps),
            Strategy::StrictSpread => return matching::solve(self, steps),
            Strategy::Pack => greedy::pack(self, steps),
            Strategy::Spread => greedy::spread(self, steps),
        };
        assignment.map_or(Fit::Unknown, |assignment| Fit::Found(self.placement(assignment)))
    }

    /// Tries `solve_quickly`, and then searches for a few milliseconds at most.
    pub fn solve(&self, steps: &mut u64) -> Fit {
        match self.solve_quickly(steps) {
            Fit::Unknown if self.some_kind_lacks_room(steps) => Fit::Impossible,
            Fit::Unknown if matches!(self.strategy, Strategy::Pack | Strategy::Spread) => {
                exhaustive::on_all_hosts(self, steps)
            }
            fit => fit,
        }
    }
}
