//! Tests a pool's placement against a plain exhaustive search, and on cases that are built to have a solution.

use std::{cmp::Reverse, collections::HashSet, sync::Arc, time::Duration};

use fastrand::Rng;
use itertools::Itertools;

use super::{Capacity, Demand};
use crate::{
    model::{Amount, Bundle, DirectoryId, GroupId, NodeId, NodeSpec, Resource, Resources, Strategy, WaitingKind},
    scheduler::capacity::pool::{Booking, Host, Pool, Precedence, Presence, Purpose, Served, Subject, Tenant, Waiter},
};

const STRATEGIES: [Strategy; 4] = [Strategy::Pack, Strategy::Spread, Strategy::StrictPack, Strategy::StrictSpread];

#[derive(Debug)]
struct Case {
    nodes: Vec<NodeSpec>,
    bundles: Vec<Bundle>,
    strategy: Strategy,
    same_label: Option<String>,
}

fn node(resources: Resources, zone: u32) -> NodeSpec {
    let gpus = vec![String::new(); resources.get(&Resource::Gpu).ceiling()];
    let (labels, (name, handlers, advertise)) = ([("zone".into(), zone.to_string())].into(), Default::default());
    NodeSpec { name, resources, labels, gpus, handlers, advertise, directory: DirectoryId(1) }
}

/// What is left on a node: its two plain resources, and each GPU. Shares nothing with the code under test.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Left {
    amounts: [i64; 3],
    gpus: Vec<i64>,
}

fn plain_amounts(resources: &Resources) -> [i64; 3] {
    [Resource::Cpu, Resource::Memory, Resource::Custom("c".into())].map(|resource| resources.get(&resource).0)
}

impl Left {
    fn of(node: &NodeSpec) -> Self {
        Self { amounts: plain_amounts(&node.resources), gpus: vec![Amount::ONE.0; node.gpus.len()] }
    }

    fn after(&self, need: &Resources, devices: &[usize]) -> Option<Self> {
        let (mut left, gpu) = (self.clone(), need.get(&Resource::Gpu));
        left.amounts.iter_mut().zip(plain_amounts(need)).for_each(|(left, need)| *left -= need);
        devices.iter().for_each(|device| left.gpus[*device] -= gpu.min(Amount::ONE).0);
        (devices.len() == gpu.ceiling() && left.amounts.iter().chain(&left.gpus).all(|left| *left >= 0)).then_some(left)
    }
}

impl Case {
    /// Whether the next bundle may go to this node, given where the earlier ones are.
    fn allows(&self, earlier: &[usize], at: usize) -> bool {
        let keeps_label =
            self.same_label.is_none() || earlier.iter().all(|other| self.nodes[*other].labels == self.nodes[at].labels);
        keeps_label
            && self.bundles[earlier.len()].selector.matches(&self.nodes[at].labels)
            && match self.strategy {
                Strategy::StrictPack => earlier.iter().all(|other| *other == at),
                Strategy::StrictSpread => !earlier.contains(&at),
                Strategy::Pack | Strategy::Spread => true,
            }
    }

    fn is_feasible(
        &self,
        left: Vec<Left>,
        earlier: &mut Vec<usize>,
        dead_ends: &mut HashSet<(usize, Vec<Left>)>,
    ) -> bool {
        let Some(bundle) = self.bundles.get(earlier.len()) else { return true };
        if !dead_ends.insert((earlier.len(), left.clone())) {
            return false;
        }
        let count = bundle.resources.get(&Resource::Gpu).ceiling();
        for at in (0..left.len()).filter(|at| self.allows(earlier, *at)).collect_vec() {
            for mut after in (0..left[at].gpus.len())
                .combinations(count)
                .filter_map(|devices| left[at].after(&bundle.resources, &devices))
            {
                let mut left = left.clone();
                after.gpus.sort();
                left[at] = after;
                earlier.push(at);
                if self.is_feasible(left, earlier, dead_ends) {
                    return true;
                }
                earlier.pop();
            }
        }
        false
    }

    fn check(&self, booking: &Booking) {
        let (mut left, slots) = (
            self.nodes.iter().map(Left::of).collect_vec(),
            booking.iter().map(|(slot, _)| *slot as usize).collect_vec(),
        );
        for (index, (bundle, (_, share))) in self.bundles.iter().zip_eq(booking).enumerate() {
            let (at, devices) =
                (slots[index], share.devices.iter().map(|device| usize::from(*device)).unique().collect_vec());
            assert!(self.allows(&slots[..index], at) && share.resources == bundle.resources, "{self:?}");
            left[at] = left[at].after(&bundle.resources, &devices).unwrap_or_else(|| panic!("overfull: {self:?}"));
        }
    }

    /// Serves the pool until the group is placed or the pool has nothing more to try.
    fn place(&self) -> Result<Booking, WaitingKind> {
        let (mut pool, waiter) = (Pool::default(), Waiter::Group(GroupId(1)));
        for (slot, node) in (0..).zip(&self.nodes) {
            pool.add_host(
                slot,
                Host::new(NodeId(slot.into()), Arc::new(node.clone()), Capacity::of_node(node), Presence::Open),
            );
        }
        let demand = Demand { same_label: self.same_label.clone(), ..Demand::new(&self.bundles, self.strategy) };
        let tenant = Tenant { namespace: "".into(), program: None, priority: 0, is_preemptible: false };
        pool.request(waiter, tenant, Arc::new(demand), Precedence::new(Purpose::Ordinary, 0, 0));
        loop {
            pool.allow_search();
            if let Some(Served::Booked(_, booking)) = pool.serve(Duration::from_secs(1), &mut 0, u64::MAX) {
                self.check(&booking);
                return Ok(booking);
            }
            match pool.explain(waiter, Subject::Group, &[]).unwrap().kind {
                WaitingKind::Searching => {}
                kind => return Err(kind),
            }
        }
    }
}

/// Nodes that were sized to hold the bundles, and then made a little smaller or larger.
fn tight_case(random: &mut Rng) -> Case {
    let (strategy, count) = (STRATEGIES[[0, 0, 0, 1, 1, 2, 3][random.usize(..7)]], random.usize(1..=8));
    let bundles = random.usize(1..=if strategy == Strategy::StrictSpread { count } else { 12 });
    let (has_gpus, has_selectors, zones) =
        (random.bool(), random.bool(), (0..count).map(|_| random.u32(..2)).collect_vec());
    let (mut sums, mut all) = (vec![[0.0; 3]; count], Vec::new());
    for index in 0..bundles {
        let home = match strategy {
            Strategy::StrictPack => 0,
            Strategy::StrictSpread => index,
            _ => random.usize(..count),
        };
        let gpu = if has_gpus { [0.0, 0.0, 0.3, 0.4, 0.6, 0.7, 1.0, 2.0][random.usize(..8)] } else { 0.0 };
        let need = [f64::from(random.u32(1..=6)), f64::from(random.u32(..=6)), gpu];
        sums[home].iter_mut().zip(need).for_each(|(sum, need)| *sum += need);
        let selector =
            if has_selectors && random.u8(..3) == 0 { format!("zone={}", zones[home]) } else { String::new() };
        let resources = Resources::new(["CPU", "memory", "GPU"].into_iter().zip(need)).unwrap().trimmed();
        all.push(Bundle { resources, selector: selector.parse().unwrap() });
    }
    let nodes = sums.into_iter().zip(zones).map(|(sums, zone)| {
        let amounts = sums.map(|sum: f64| {
            ((sum - 1e-9).ceil() + [0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0, -1.0][random.usize(..8)]).max(0.0).abs()
        });
        node(Resources::new(["CPU", "memory", "GPU"].into_iter().zip(amounts)).unwrap(), zone)
    });
    let mut nodes = nodes.collect_vec();
    random.shuffle(&mut nodes);
    Case { nodes, bundles: all, strategy, same_label: (random.u8(..8) == 0).then(|| "zone".into()) }
}

#[test]
fn a_tight_group_is_placed_exactly_when_exhaustive_search_finds_a_fit() {
    let mut feasible = 0;
    for seed in 0..4000 {
        let mut case = tight_case(&mut Rng::with_seed(seed));
        let placed = case.place();
        // A placement has been checked, so only a refusal needs the search. Large bundles go first, to keep it quick.
        if let Err(kind) = placed {
            case.bundles
                .sort_by_key(|bundle| Reverse(bundle.resources.iter().map(|(_, amount)| amount.0).sum::<i64>()));
            let left = case.nodes.iter().map(Left::of).collect();
            assert!(
                !case.is_feasible(left, &mut Vec::new(), &mut HashSet::new()),
                "seed {seed} is left pending: {case:?}"
            );
            assert_eq!(kind, WaitingKind::Infeasible, "seed {seed}");
        }
        feasible += usize::from(placed.is_ok());
    }
    assert!((1200..2800).contains(&feasible), "{feasible} of the cases are feasible, so they are not tight");
}

/// Makes 64 nodes, and cuts the fraction `part` of each node's resources at random points into 4 bundles.
fn planted_case(random: &mut Rng, part: f64) -> Case {
    let (mut nodes, mut bundles) = (Vec::new(), Vec::new());
    let resources =
        |amounts: [f64; 3]| Resources::new(["CPU", "memory", "c"].into_iter().zip(amounts)).unwrap().trimmed();
    for _ in 0..64 {
        let amounts = [(); 3].map(|()| f64::from(random.u32(8..=64)));
        let cuts = amounts.map(|amount| {
            let points = [0.0, random.f64(), random.f64(), random.f64(), 1.0];
            points.map(|point| (point * amount * part * 1e4) as u64).into_iter().sorted().collect_vec()
        });
        bundles.extend(
            (0..4)
                .map(|at| Bundle::from(resources(cuts.each_ref().map(|cuts| (cuts[at + 1] - cuts[at]) as f64 / 1e4)))),
        );
        nodes.push(node(resources(amounts), 0));
    }
    random.shuffle(&mut nodes);
    random.shuffle(&mut bundles);
    Case { nodes, bundles, strategy: STRATEGIES[random.usize(..2)], same_label: None }
}

#[test]
fn large_tight_groups_with_a_planted_solution_are_placed() {
    let placed = (0..100).filter(|seed| planted_case(&mut Rng::with_seed(*seed), 0.9).place().is_ok()).count();
    println!("{placed} of 100 were placed");
    assert!(placed >= 95, "only {placed} of 100 were placed");
}

#[test]
fn a_search_that_gives_up_does_not_say_impossible() {
    assert_eq!(planted_case(&mut Rng::with_seed(0), 1.0).place().err(), Some(WaitingKind::SearchGaveUp));
}

#[test]
fn the_same_input_gives_the_same_placement() {
    let [first, second] = [(); 2].map(|()| planted_case(&mut Rng::with_seed(1), 0.9).place());
    assert!(first.is_ok() && first == second);
}

#[test]
fn the_recorded_cases_are_placed_exactly_when_feasible() {
    let cases: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../../../../tests/data/placement-cases.json")).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let list = |field: &str| case[field].as_array().unwrap().iter().map(|amounts| amounts.as_object().unwrap());
        // The recorded cases have their own names for resources, which are mapped to the three that `Left` tracks.
        let names = list("nodes")
            .chain(list("bundles"))
            .flat_map(|amounts| amounts.keys())
            .filter(|name| *name != "GPU")
            .unique()
            .collect_vec();
        let rename = |name: &String| {
            names.iter().position(|known| *known == name).map_or("GPU", |at| ["CPU", "memory", "c"][at])
        };
        let all = |field| {
            list(field).map(|amounts| {
                Resources::new(amounts.iter().map(|(name, amount)| (rename(name), amount.as_f64().unwrap()))).unwrap()
            })
        };
        let (nodes, bundles) =
            (all("nodes").map(|resources| node(resources, 0)).collect(), all("bundles").map(Bundle::from).collect());
        let placed =
            Case { nodes, bundles, strategy: case["strategy"].as_str().unwrap().parse().unwrap(), same_label: None }
                .place();
        assert_eq!(placed.is_ok(), case["feasible"] == true, "{case}");
    }
}
