//! The fast heuristics. Each goes through the bundles once, and never takes a choice back.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    Problem,
    problem::{Assignment, size},
};

/// This keeps a run over many kinds of bundle and many full hosts to a few milliseconds.
const MOST_STEPS: u64 = 1_000_000;

/// Uses one host if one holds everything, and otherwise fills the largest hosts first.
pub fn pack(problem: &Problem, steps: &mut u64) -> Option<Assignment> {
    let mut hosts = problem.hosts().collect_vec();
    if !problem.in_order {
        match problem.hosts_for_all().next() {
            Some(host) => hosts[..=host].rotate_right(1),
            None => hosts.sort_by_cached_key(|host| {
                let wastes_gpus =
                    !problem.room.devices[*host].is_empty() && problem.kinds.iter().all(|kind| kind.gpu.0 == 0);
                (wastes_gpus, Reverse(size(problem.room.of(*host), &problem.offered).to_bits()))
            }),
        }
    }
    let mut room = problem.room.clone();
    let mut assignment = problem.blank_assignment();
    let limit = *steps + MOST_STEPS;
    for kind in &problem.kinds {
        // A host that has no room for a bundle has none for an equal one either, so it is not tried again.
        let mut remaining = hosts.iter().copied().peekable();
        for member in &kind.members {
            assignment[*member as usize] = loop {
                let host = *remaining.peek().filter(|_| *steps < limit)?;
                *steps += 1;
                if let Some(devices) = problem.fit(&room, kind, host) {
                    room.add(host, kind, &devices, -1);
                    break (host, devices);
                }
                remaining.next();
            };
        }
    }
    Some(assignment)
}

/// Puts each bundle on the host that has the fewest so far.
pub fn spread(problem: &Problem, steps: &mut u64) -> Option<Assignment> {
    let mut room = problem.room.clone();
    let mut assignment = problem.blank_assignment();
    let limit = *steps + MOST_STEPS;
    let mut by_load: std::collections::BTreeSet<(u32, usize)> = problem.hosts().map(|host| (0, host)).collect();
    for kind in &problem.kinds {
        // Equal bundles continue where the last one stopped, since the hosts before that had no room for it.
        let mut from = (0, 0);
        for member in &kind.members {
            let mut hosts = by_load.range(from..).take_while(|_| {
                *steps += 1;
                *steps < limit
            });
            let ((load, host), devices) = hosts.find_map(|at| Some((*at, problem.fit(&room, kind, at.1)?)))?;
            from = (load, host);
            by_load.remove(&from);
            by_load.insert((load + 1, host));
            room.add(host, kind, &devices, -1);
            assignment[*member as usize] = (host, devices);
        }
    }
    Some(assignment)
}
