//! A demand and its candidate hosts as plain rows of numbers, which is what the solvers work on.

use std::{borrow::Cow, cmp::Reverse};

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    Capacity, Demand, Placement, Slot,
    capacity::{DeviceAmounts, add_to_devices, copies, pick_devices},
};
use crate::model::{Amount, Devices, Labels, Resource, Strategy};

pub struct Candidate<'a> {
    pub slot: Slot,
    pub labels: &'a Labels,
    pub capacity: Cow<'a, Capacity>,
}

/// For each bundle, the position of its candidate and its GPUs there.
pub type Assignment = Vec<(usize, Devices)>;

/// A set of equal bundles.
pub struct Kind {
    pub need: Vec<i64>,
    pub gpu: Amount,
    /// This is a position in `Problem::eligible`, or `None` if the kind has no selector.
    pub selector: Option<usize>,
    pub members: Vec<u32>,
}

/// What is left on each candidate.
#[derive(Clone)]
pub struct Room {
    width: usize,
    amounts: Vec<i64>,
    pub devices: Vec<DeviceAmounts>,
}

impl Room {
    pub fn of(&self, host: usize) -> &[i64] {
        &self.amounts[host * self.width..][..self.width]
    }

    /// Adds a bundle's needs `times` times. A negative number subtracts them.
    pub fn add(&mut self, host: usize, kind: &Kind, devices: &[u16], times: i64) {
        for (left, need) in self.amounts[host * self.width..].iter_mut().zip(&kind.need) {
            *left += need * times;
        }
        add_to_devices(&mut self.devices[host], devices, kind.gpu, times);
    }
}

pub struct Problem {
    pub strategy: Strategy,
    pub(super) in_order: bool,
    /// The hardest to place come first.
    pub(super) kinds: Vec<Kind>,
    pub(super) bundles: usize,
    pub(super) slots: Vec<Slot>,
    pub(super) room: Room,
    /// For each distinct selector, the candidates that match it.
    pub(super) eligible: Vec<FixedBitSet>,
    /// For each resource, what the bundles need together and what the candidates have together.
    pub(super) needed: Vec<i128>,
    pub(super) offered: Vec<i128>,
}

impl Problem {
    pub fn new(demand: &Demand, candidates: &[&Candidate]) -> Self {
        let resources = || demand.total.keys();
        let left = |candidate: &&Candidate, resource| candidate.capacity.amounts.get(resource).0.max(0);
        let room = Room {
            width: demand.total.len(),
            amounts: candidates.iter().flat_map(|host| resources().map(move |resource| left(host, resource))).collect(),
            devices: candidates.iter().map(|candidate| candidate.capacity.devices.clone()).collect(),
        };
        let offered: Vec<i128> = (0..room.width)
            .map(|at| room.amounts.iter().skip(at).step_by(room.width).map(|&a| i128::from(a)).sum())
            .collect();

        let mut eligible = Vec::new();
        let mut positions = FxHashMap::default();
        let kinds = demand.shapes.iter().map(|shape| {
            let selector = &shape.bundle.selector;
            let position = || {
                *positions.entry(selector).or_insert_with(|| {
                    eligible.push(candidates.iter().positions(|host| selector.matches(host.labels)).collect());
                    eligible.len() - 1
                })
            };
            Kind {
                need: resources().map(|resource| shape.bundle.resources.get(resource).0).collect(),
                gpu: shape.bundle.resources.get(&Resource::Gpu),
                selector: (!selector.is_empty()).then(position),
                members: shape.members.clone(),
            }
        });
        let mut kinds: Vec<Kind> = kinds.collect();
        kinds.sort_by_cached_key(|kind| {
            let hosts = kind.selector.map_or(candidates.len(), |at| FixedBitSet::count_ones(&eligible[at], ..));
            // Positive floats sort in the same order as their bits do.
            (hosts, Reverse((kind.gpu, size(&kind.need, &offered).to_bits())))
        });
        Self {
            strategy: demand.strategy,
            in_order: demand.in_order,
            kinds,
            bundles: demand.bundles,
            slots: candidates.iter().map(|candidate| candidate.slot).collect(),
            room,
            eligible,
            needed: demand.total.values().copied().collect(),
            offered,
        }
    }

    pub(super) fn hosts(&self) -> std::ops::Range<usize> {
        0..self.slots.len()
    }

    pub(super) fn is_short_in_total(&self) -> bool {
        self.slots.is_empty() || self.needed.iter().zip(&self.offered).any(|(needed, offered)| needed > offered)
    }

    /// Whether the bundles of some one kind would not all fit, even without the others.
    pub(super) fn some_kind_lacks_room(&self, steps: &mut u64) -> bool {
        let limit = *steps + 500_000;
        self.kinds.iter().any(|kind| {
            let mut missing = kind.members.len() as i64;
            let mut hosts = self.hosts();
            while missing > 0
                && *steps < limit
                && let Some(host) = hosts.next()
            {
                *steps += 2;
                missing -= self.copies(kind, host);
            }
            missing > 0 && hosts.is_empty()
        })
    }

    fn copies(&self, kind: &Kind, host: usize) -> i64 {
        let amounts = self.room.of(host).iter().copied().zip(kind.need.iter().copied());
        if self.is_eligible(kind, host) { copies(amounts, &self.room.devices[host], kind.gpu) } else { 0 }
    }

    pub(super) fn is_eligible(&self, kind: &Kind, host: usize) -> bool {
        kind.selector.is_none_or(|selector| self.eligible[selector].contains(host))
    }

    /// The hosts whose amounts would hold all of the bundles.
    pub fn hosts_for_all(&self) -> impl Iterator<Item = usize> {
        self.hosts().filter(|host| {
            self.room.of(*host).iter().zip(&self.needed).all(|(left, needed)| i128::from(*left) >= *needed)
                && self.eligible.iter().all(|hosts| hosts.contains(*host))
        })
    }

    /// The GPUs to use, if one bundle of this kind fits the host.
    pub(super) fn fit(&self, room: &Room, kind: &Kind, host: usize) -> Option<Devices> {
        let fits = room.of(host).iter().zip(&kind.need).all(|(left, need)| left >= need);
        (fits && self.is_eligible(kind, host)).then(|| pick_devices(&room.devices[host], kind.gpu))?
    }

    /// Each bundle's kind and position, hardest first.
    pub(super) fn items(&self) -> impl Iterator<Item = (&Kind, usize)> {
        self.kinds.iter().flat_map(|kind| kind.members.iter().map(move |member| (kind, *member as usize)))
    }

    pub(super) fn blank_assignment(&self) -> Assignment {
        vec![(0, Devices::new()); self.bundles]
    }

    /// Equal bundles are interchangeable, so their indexes are given out in the order of the hosts.
    pub(super) fn placement(&self, assignment: Assignment) -> Placement {
        let mut placement = vec![(0, Devices::new()); self.bundles];
        for kind in &self.kinds {
            let spots = kind.members.iter().map(|member| &assignment[*member as usize]).sorted();
            for (member, (host, devices)) in kind.members.iter().zip(spots) {
                placement[*member as usize] = (self.slots[*host], devices.clone());
            }
        }
        placement
    }
}

/// Reduces amounts to one number, by adding up the fraction that each is of what is offered.
pub(super) fn size(amounts: &[i64], offered: &[i128]) -> f64 {
    amounts.iter().zip(offered).map(|(amount, offered)| *amount as f64 / (*offered).max(1) as f64).sum()
}
