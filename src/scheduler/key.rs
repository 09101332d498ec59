//! Scheduling keys.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::{capacity::Tenant, ids::PoolId};
use crate::model::{
    Amount, Bundle, Environment, Grace, Hint, JobId, JobSpec, NodeId, OwnerId, Program, Resource, Resources,
};

/// All that must match for two tasks to share a lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SchedulingKey {
    pub program: Program,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub environment: Environment,
    /// A detached job has its own copy of an upload, so no other job may follow it in a worker.
    pub upload_user: Option<JobId>,
    pub need: Bundle,
    pub pool: PoolId,
    pub bundle_index: Option<u32>,
    pub hint: Option<Hint>,
    pub avoided: BTreeSet<NodeId>,
    pub priority: i32,
    pub namespace: SmolStr,
    pub preemptible: Option<Grace>,
    pub cap: Option<Cap>,
    /// An owner runs inside at most one task, so tasks of one key also have the same ancestors.
    pub owner: Option<OwnerId>,
    pub delivery: Delivery,
    pub reuse: Reuse,
}

/// The most leases that may be running a job's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cap {
    pub leases: usize,
    /// A detached job has its cap to itself. An owner's jobs share one, since a client may open several for one piece
    /// of work.
    detached_job: Option<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Delivery {
    Retryable,
    /// Tasks are sent one at a time, each only after the store has recorded which node gets it.
    AtMostOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reuse {
    /// A lease runs any number of tasks, of any job with the key.
    Shared,
    /// The job gets all of its leases at once, and each runs one rank.
    Gang { job: JobId, size: usize },
}

/// What each member of a pool of actors offers, and what a lease for the pool's calls takes.
pub fn one_member() -> Resources {
    Resources::of(Resource::Custom("member".into()), Amount::ONE)
}

impl SchedulingKey {
    pub fn new(job: JobId, spec: &JobSpec, owner: Option<OwnerId>) -> Self {
        let (pool, resources) = match spec.program.actor() {
            Some(actor) => (PoolId::Actor(actor), one_member()),
            None => (PoolId::of(spec.group), spec.resources.trimmed()),
        };
        Self {
            program: spec.program.clone(),
            env: spec.env.clone(),
            workdir: spec.workdir.clone(),
            environment: spec.environment.clone(),
            upload_user: (owner.is_none() && spec.environment.upload.is_some()).then_some(job),
            need: Bundle { resources, selector: spec.selector.clone() },
            pool,
            bundle_index: spec.bundle_index,
            hint: spec.hint,
            avoided: BTreeSet::new(),
            priority: spec.priority,
            namespace: spec.namespace.as_str().into(),
            preemptible: spec.preemptible,
            cap: spec
                .max_running
                .map(|most| Cap { leases: most as usize, detached_job: owner.is_none().then_some(job) }),
            owner,
            delivery: if spec.is_at_most_once() { Delivery::AtMostOnce } else { Delivery::Retryable },
            reuse: spec.gang.map_or(Reuse::Shared, |gang| Reuse::Gang { job, size: gang.size as usize }),
        }
    }

    pub fn tenant(&self, program: Option<OwnerId>) -> Tenant {
        let namespace = self.namespace.clone();
        Tenant { namespace, program, priority: self.priority, is_preemptible: self.preemptible.is_some() }
    }

    /// A job's key changes as it avoids nodes or books more memory. This returns what stays the same.
    pub fn without_adjustments(&self) -> Self {
        let mut need = self.need.clone();
        need.resources.set(Resource::Memory, Amount::ZERO);
        Self { need, avoided: BTreeSet::new(), ..self.clone() }
    }

    pub fn cpu(&self) -> Amount {
        self.need.resources.get(&Resource::Cpu)
    }

    /// A gang cannot borrow CPU, since its leases must all be granted at once.
    pub fn can_borrow_cpu(&self) -> bool {
        self.reuse == Reuse::Shared && self.cpu() > Amount::ZERO
    }
}
