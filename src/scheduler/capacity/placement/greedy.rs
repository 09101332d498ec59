//! The fast heuristics: one sweep that never takes a choice back.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    Problem,
    problem::{Assignment, size},
};

/// Bounds a sweep over many kinds of bundle and many full hosts to a few milliseconds.
const MOST_STEPS: u64 = 1_000_000;

/// One host if there is one that holds everything, and otherwise the largest hosts first.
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
    let (mut room, mut assignment, limit) = (problem.room.clone(), problem.blank_assignment(), *steps + MOST_STEPS);
    for kind in &problem.kinds {
        // A host that has refused a bundle refuses its equals too.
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

/// Each bundle on the host that has the fewest so far.
pub fn spread(problem: &Problem, steps: &mut u64) -> Option<Assignment> {
    let (mut room, mut assignment, limit) = (problem.room.clone(), problem.blank_assignment(), *steps + MOST_STEPS);
    let mut by_load: std::collections::BTreeSet<(u32, usize)> = problem.hosts().map(|host| (0, host)).collect();
    for kind in &problem.kinds {
        // A host that has refused a bundle refuses its equals too, and hosts only move up in this order.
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
