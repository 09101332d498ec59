//! Scheduling keys, and what each asks of a pool.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{Bundle, GroupId, Hint, JobId, JobSpec, NodeId, OwnerId, Program, Resource, Strategy},
    scheduler::{Scheduler, placement::Demand},
};

/// Stands for a scheduling key for as long as it has an entry. Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub(super) u64);

impl KeyId {
    pub const NONE: Self = Self(0);
}

/// All that must match for two tasks to share a lease. An owner has one parent task, so that matches too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SchedulingKey {
    pub program: Program,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub need: Bundle,
    pub group: Option<GroupId>,
    bundle_index: Option<u32>,
    hint: Option<Hint>,
    pub avoided: BTreeSet<NodeId>,
    pub priority: i32,
    pub owner: Option<OwnerId>,
    pub is_at_most_once: bool,
    /// A gang and its size. It shares with nobody.
    pub gang: Option<(JobId, usize)>,
}

impl SchedulingKey {
    pub fn new(job: JobId, spec: &JobSpec, owner: Option<OwnerId>) -> Self {
        Self {
            program: spec.program.clone(),
            env: spec.env.clone(),
            workdir: spec.workdir.clone(),
            need: Bundle { resources: spec.resources.trimmed(), selector: spec.selector.clone() },
            group: spec.group,
            bundle_index: spec.bundle_index,
            hint: spec.hint,
            avoided: BTreeSet::new(),
            priority: spec.priority,
            owner,
            is_at_most_once: spec.is_at_most_once(),
            gang: spec.gang.map(|gang| (job, gang.size as usize)),
        }
    }

    pub fn takes_cpu(&self) -> bool {
        self.need.resources.has(&Resource::Cpu)
    }
}

impl Scheduler {
    /// The demand for one lease of the key, or for all of a gang's.
    pub(in crate::scheduler) fn demand_for(&self, key: &SchedulingKey) -> Demand {
        let leases = key.gang.map_or(1, |(_, size)| size);
        let mut demand = Demand::new(std::iter::repeat_n(&key.need, leases), Strategy::Pack);
        demand.handler = key.program.handler().map(str::to_owned);
        demand.avoided = key.avoided.clone();
        demand.only_host = key.bundle_index;
        // Nothing else would keep all leases that take nothing from landing on the first host.
        demand.takes_turns = key.hint == Some(Hint::Spread) || demand.floor.is_empty();
        if key.gang.is_some() {
            demand.in_order = true;
            for (_, lease) in self.ancestors(key.owner).filter(|(_, lease)| lease.pool == key.group) {
                demand.beside.entry(lease.slot).or_default().push(lease.share.clone());
            }
        }
        let stays = key.hint == Some(Hint::StayWithCaller) && key.group.is_none();
        if let Some((_, caller)) = self.ancestors(key.owner).next().filter(|_| stays) {
            demand.first_choice =
                Some(Demand { only_host: Some(self.nodes[&caller.node].slot), ..demand.clone() }.into());
        }
        demand
    }
}
