//! Says why a group or a job waits. The pool finds what is short, and this adds who holds it.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    model::{
        Amount, GroupId, GroupState, Holder, JobId, JobSpec, LeaseId, NodeId, OwnerId, Resource, WaitingKind,
        WaitingReason,
    },
    scheduler::{
        Scheduler,
        capacity::{Demand, Slot, Subject, Waiter},
        groups::Group,
        ids::PoolId,
        key::SchedulingKey,
    },
};

/// A waiting reason searches this many hosts for holders of the missing resource, and names this many holders.
const HOSTS_SEARCHED: usize = 32;
const HOLDERS_NAMED: usize = 3;

/// The groups and the leases that the submitter of the waiting work runs in.
struct Caller {
    groups: Vec<GroupId>,
    leases: Vec<LeaseId>,
    /// The lease of the task or the actor's member that it runs directly in.
    parent: Option<LeaseId>,
}

/// Says first what has evicted the waiting work, if anything has.
pub(super) fn after_eviction(reason: WaitingReason, cause: Option<&str>) -> WaitingReason {
    match cause {
        Some(cause) => WaitingReason { message: format!("{cause}; {reason}"), ..reason },
        None => reason,
    }
}

impl Scheduler {
    pub(super) fn group_reason(&self, group: &Group) -> Option<WaitingReason> {
        let waiter = Waiter::Group(group.record.id);
        let reason = self.pools.cluster().explain(waiter, Subject::Group, &group.wanted)?;
        let mut reason =
            self.with_holders(reason, PoolId::Cluster, waiter, self.caller(group.record.owner, group.outer));
        if group.record.state() == GroupState::Repairing {
            reason.message +=
                &format!("; it is under repair, since {} of its bundles lost their node", group.wanted.len());
        } else if reason.kind == WaitingKind::Infeasible && group.record.has_waiting_additions() {
            reason.message += "; `billet group withdraw-bundles` takes back the additions that wait";
        }
        Some(after_eviction(reason, group.eviction.as_deref()))
    }

    pub(super) fn preparation_reason(&self, id: JobId) -> Option<WaitingReason> {
        let (node, activity) = self.nodes.preparation_for(id)?;
        Some(WaitingKind::Starting.because(format!("node {} is {activity}", node.spec.name)))
    }

    /// Returns `None` unless the job has queued tasks and none in flight, or a node is preparing for it.
    pub(in crate::scheduler) fn job_reason(&self, id: JobId) -> Option<WaitingReason> {
        let job = &self.jobs[id];
        if self.leases.has_in_flight(id) {
            return self.preparation_reason(id);
        }
        if job.is_recovering() {
            return Some(self.recovering());
        }
        let key = self.leases.key_of(id).filter(|_| self.leases.queued_count(id) > 0)?;
        if let Some(most) = job.spec.max_running.filter(|_| self.leases.room_under_cap(key) == Some(0)) {
            return Some(WaitingKind::Quota.because(format!("waiting for a turn under max_running={most}")));
        }
        let waiter = Waiter::Key(key);
        let demand = &self.leases.entry(key)?.demand;
        let pool = self.pools.get(job.key.pool)?;
        if let PoolId::Actor(id) = job.key.pool {
            let all_busy = WaitingKind::Busy.because("every member of the pool is busy with other calls");
            return self.actor_reason(self.actors.live(id)?).or(Some(all_busy));
        }
        let subject = if job.spec.group.is_some() { Subject::TaskInBundle } else { Subject::TaskOnNode };
        let mut reason = pool.explain(waiter, subject, &[])?;
        if reason.kind == WaitingKind::Capacity {
            if let Some(reason) = self.shortage_reason(job.key.pool, demand) {
                return Some(reason);
            }
            if let Some(rest) = self.demand_beside_loan(&job.key, demand) {
                reason = pool.explain_instead(waiter, &rest, subject);
            }
        }
        let eviction =
            job.last_eviction.as_deref().filter(|_| job.spec.preemptible.is_some() && job.spec.gang.is_none());
        Some(after_eviction(self.complete_reason(reason, waiter, &job.spec, job.owner()), eviction))
    }

    pub(in crate::scheduler) fn title_of(&self, waiter: Waiter) -> Option<String> {
        match waiter {
            Waiter::Group(id) => Some(self.groups.live(id)?.record.title()),
            Waiter::Actor(id) => Some(self.actors.live(id)?.record.title()),
            Waiter::Key(key) => self.leases.entry(key)?.queue.jobs().next().map(|job| job.to_string()),
        }
    }

    /// Adds to a pool's reason who holds what is short, or why the work's group is not ready.
    pub(super) fn complete_reason(
        &self,
        reason: WaitingReason,
        waiter: Waiter,
        spec: &JobSpec,
        owner: Option<OwnerId>,
    ) -> WaitingReason {
        let pool = PoolId::of(spec.group);
        let group =
            spec.group.and_then(|group| self.groups.live(group)).filter(|_| reason.kind == WaitingKind::Infeasible);
        let Some(inner) = group.and_then(|group| self.group_reason(group)) else {
            return self.with_holders(reason, pool, waiter, self.caller(owner, None));
        };
        let has_bundles =
            self.pools.get(pool).is_some_and(|pool| pool.hosts().len() > 0) && spec.bundle_index.is_none();
        let own = if has_bundles { format!("{reason}; ") } else { String::new() };
        WaitingReason {
            kind: WaitingKind::GroupNotReady,
            message: format!("{own}its group is not ready: {inner}"),
            ..inner
        }
    }

    fn shortage_reason(&self, pool: PoolId, demand: &Demand) -> Option<WaitingReason> {
        let pool = self.pools.get(pool)?;
        let (node, lacking) = self.nodes.shortages().find(|(node, _)| {
            let mut hosts = pool.hosts().iter().filter(|(_, host)| host.node == *node);
            hosts.any(|(slot, host)| demand.allows(slot, *node, &host.spec) && host.free.amounts.covers(&demand.floor))
        })?;
        let name = &self.nodes[node].spec.name;
        Some(WaitingKind::Capacity.because(format!("waiting for node {name}, which is short of {lacking}")))
    }

    /// What a task still needs on its ancestor's node, if that ancestor could lend it all of its CPU.
    fn demand_beside_loan(&self, key: &SchedulingKey, demand: &Demand) -> Option<Demand> {
        let can_lend = |id| key.can_borrow_cpu() && self.leases.spare_cpu(id) >= key.cpu();
        let mut lenders =
            self.leases.ancestors(key.owner).filter(|(id, _)| can_lend(*id)).map(|(_, lease)| &lease.place);
        let slot = lenders.find_map(|lender| lender.slot_in(key.pool, self.nodes[lender.node].slot))?;
        let host = self.pools.get(key.pool)?.hosts().get(slot)?;
        let mut rest = key.need.clone();
        rest.resources.set(Resource::Cpu, Amount::ZERO);
        rest.resources = rest.resources.trimmed();
        let is_short = demand.allows(slot, host.node, &host.spec) && host.free.fit(&rest.resources).is_none();
        is_short.then(|| Demand { only_host: Some(slot), ..Demand::new([&rest], demand.strategy) })
    }

    fn recovering(&self) -> WaitingReason {
        WaitingKind::Recovering.because(match self.nodes.awaited_count() {
            0 => "waiting for the job's client to reconnect and list its tasks".into(),
            count => format!("the server has restarted, and waits for {count} node(s) to report"),
        })
    }

    fn caller(&self, owner: Option<OwnerId>, outer: Option<GroupId>) -> Caller {
        let groups =
            self.leases.ancestors(owner).filter_map(|(_, lease)| lease.place.pool.group()).chain(outer).collect();
        let parent = owner.and_then(|owner| self.owners.parent_of(owner)).map(|parent| parent.lease);
        Caller { groups, leases: self.leases.ancestors(owner).map(|(id, _)| id).collect(), parent }
    }

    fn with_holders(&self, mut reason: WaitingReason, id: PoolId, waiter: Waiter, caller: Caller) -> WaitingReason {
        let Some(pool) = self.pools.get(id).filter(|_| reason.kind == WaitingKind::Capacity) else { return reason };
        if self.nodes.awaited_count() > 0 {
            return self.recovering();
        }
        if let (Some(shortage), Some(demand)) = (&reason.shortage, pool.demand(waiter)) {
            reason.holders = self.holders(id, demand, &shortage.resource, &caller);
            let holders = reason.holders.iter().map(|holder| {
                let kind = holder.id.split('-').next().unwrap_or_default();
                let who = if holder.name.is_empty() { holder.id.clone() } else { format!("{kind} {:?}", holder.name) };
                let own = match (holder.callers_own, holder.id.parse::<GroupId>().is_ok()) {
                    (false, _) => "",
                    (true, true) => ", which is the caller's own group (turn on inheritance to use it)",
                    (true, false) => ", which is the caller's ancestor",
                };
                format!("{} by {who}{own}", shortage.resource.show(holder.amount))
            });
            if !reason.holders.is_empty() {
                reason.message += &format!("; held: {}", holders.format("; "));
            }
        }
        let claimants = pool.claimants_ahead(waiter).into_iter().filter_map(|claimant| self.title_of(claimant));
        let claimants = claimants.collect_vec();
        if !claimants.is_empty() {
            reason.message += &format!("; claimed ahead of it by {}", claimants.join(", "));
        }
        reason
    }

    fn holders(&self, id: PoolId, demand: &Demand, resource: &Resource, caller: &Caller) -> Vec<Holder> {
        let hosts = self.pools.get(id).into_iter().flat_map(|pool| pool.hosts().iter());
        let useful = hosts.filter(|(slot, host)| {
            host.total.amounts.covers(&demand.floor) && demand.allows(*slot, host.node, &host.spec)
        });
        let mut holders: BTreeMap<String, Holder> = BTreeMap::new();
        for (slot, host) in useful.take(HOSTS_SEARCHED) {
            for holder in self.holders_on(id, slot, host.node, resource, caller).filter(|holder| holder.amount > 0.0) {
                let sum = holders.entry(holder.id.clone()).or_insert(Holder { amount: 0.0, ..holder.clone() });
                sum.amount = Amount::rounded(sum.amount + holder.amount);
                sum.callers_own |= holder.callers_own;
            }
        }
        let order = |a: &Holder, b: &Holder| b.callers_own.cmp(&a.callers_own).then(b.amount.total_cmp(&a.amount));
        holders.into_values().sorted_by(order).take(HOLDERS_NAMED).collect()
    }

    fn holders_on(
        &self,
        pool: PoolId,
        slot: Slot,
        node: NodeId,
        resource: &Resource,
        caller: &Caller,
    ) -> impl Iterator<Item = Holder> {
        let bundles =
            self.groups.bundles_on(node).filter(move |_| pool == PoolId::Cluster).take(256).map(|(id, index)| {
                let spec = &self.groups[id].record.spec;
                let amount = spec.bundles[index as usize].resources.get(resource).to_f64();
                Holder { id: id.to_string(), name: spec.name.clone(), amount, callers_own: caller.groups.contains(&id) }
            });
        let leases = self.leases.on_node(node).filter_map(move |id| {
            let lease = self.leases.lease(id).filter(|lease| lease.place.pool == pool && lease.place.slot == slot)?;
            let job = lease.pipeline.front()?.0;
            let amount = lease.place.share.resources.get(resource).to_f64();
            Some(Holder { id: job.to_string(), name: String::new(), amount, callers_own: caller.leases.contains(&id) })
        });
        let members = self.actors.members_on(node).take(256).filter_map(move |(id, index)| {
            let actor = &self.actors[id];
            let member = Some(&actor.members[&index]).filter(|member| member.booked_on == Some((pool, slot)))?;
            let amount = actor.record.spec.job.resources.get(resource).to_f64();
            let callers_own = caller.parent == Some(member.place.grant.lease);
            Some(Holder { id: id.to_string(), name: actor.record.spec.name.clone(), amount, callers_own })
        });
        bundles.chain(leases).chain(members)
    }
}
