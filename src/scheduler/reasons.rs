//! Waiting reasons for groups and jobs: the pool's diagnosis, with who holds what is short.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    Scheduler,
    group_table::Group,
    jobs::Job,
    placement::{Demand, Slot},
    pool::{Subject, Waiter},
    pools::PoolId,
};
use crate::model::{
    Amount, GroupId, GroupState, Holder, JobId, LeaseId, NodeId, OwnerId, Resource, WaitingKind, WaitingReason,
    messages::ToOwner,
};

/// How many hosts are searched for holders, and how many holders are named.
const HOSTS_SEARCHED: usize = 32;
const HOLDERS_NAMED: usize = 3;
/// How many jobs one tick looks at, and for how many of those it works out a reason.
const JOBS_PER_TICK: usize = 1024;
const REASONS_PER_TICK: usize = 8;

/// What the one who waits is itself part of.
struct Caller {
    groups: Vec<GroupId>,
    leases: Vec<LeaseId>,
}

impl Scheduler {
    pub(super) fn group_reason(&self, group: &Group) -> Option<WaitingReason> {
        let waiter = Waiter::Group(group.record.id);
        let reason = self.pools.cluster().explain(waiter, Subject::Group, &group.wanted)?;
        let mut reason = self.with_holders(reason, None, waiter, self.caller(group.record.owner, group.outer));
        if group.record.state() == GroupState::Repairing {
            reason.message +=
                &format!("; it is under repair, since {} of its bundles lost their node", group.wanted.len());
        } else if reason.kind == WaitingKind::Infeasible && group.record.has_waiting_additions() {
            reason.message += "; `billet group withdraw-bundles` takes back the additions that wait";
        }
        Some(reason)
    }

    /// `None` unless the job has queued tasks and none in flight.
    pub(super) fn job_reason(&self, id: JobId, job: &Job) -> Option<WaitingReason> {
        if !job.in_flight.is_empty() {
            return None;
        }
        if job.unsettled.is_some() {
            return Some(self.recovering());
        }
        self.leases.entry(job.entry).filter(|entry| entry.queue.len_of(id) > 0)?;
        let (pool, waiter) = (job.spec.group, Waiter::Key(job.entry));
        let subject = if pool.is_some() { Subject::TaskInBundle } else { Subject::TaskOnNode };
        let mut reason = self.pools.get(pool)?.explain(waiter, subject, &[])?;
        if reason.kind == WaitingKind::Capacity {
            if let Some(reason) = self.shortage_reason(job) {
                return Some(reason);
            }
            if let Some(rest) = self.demand_beside_loan(job) {
                reason = self.pools.get(pool)?.explain_instead(waiter, &rest, subject);
            }
        }
        let group =
            pool.and_then(|group| self.groups.live.get(&group)).filter(|_| reason.kind == WaitingKind::Infeasible);
        let has_bundles = self.pools.get(pool)?.hosts().len() > 0 && job.spec.bundle_index.is_none();
        let own = if has_bundles { format!("{reason}; ") } else { String::new() };
        Some(match group.and_then(|group| self.group_reason(group)) {
            Some(inner) => WaitingReason {
                kind: WaitingKind::GroupNotReady,
                message: format!("{own}its group is not ready: {inner}"),
                ..inner
            },
            None => self.with_holders(reason, pool, waiter, self.caller(job.owner, None)),
        })
    }

    fn shortage_reason(&self, job: &Job) -> Option<WaitingReason> {
        let (pool, demand) = (self.pools.get(job.spec.group)?, &self.leases.entry(job.entry)?.demand);
        let (node, lacking) = self.shortages.paused().find(|(node, _)| {
            let mut hosts = pool.hosts().iter().filter(|(_, host)| host.node == *node);
            hosts.any(|(slot, host)| demand.allows(slot, *node, &host.spec) && host.free.amounts.covers(&demand.floor))
        })?;
        let name = &self.nodes[&node].spec.name;
        Some(WaitingKind::Capacity.because(format!("waiting for node {name}, which is short of {lacking}")))
    }

    /// What a task still needs on its ancestor's node, if that ancestor could lend it all of its CPU.
    fn demand_beside_loan(&self, job: &Job) -> Option<Demand> {
        let cpu = job.key.need.resources.get(&Resource::Cpu);
        let can_lend = |id| job.key.takes_cpu() && job.spec.gang.is_none() && self.spare_cpu(id) >= cpu;
        let mut lenders = self.ancestors(job.owner).filter(|(id, _)| can_lend(*id));
        let slot = lenders.find_map(|(_, lender)| match job.spec.group {
            None => Some(self.nodes[&lender.node].slot),
            Some(_) => (lender.pool == job.spec.group).then_some(lender.slot),
        })?;
        let (host, demand) =
            (self.pools.get(job.spec.group)?.hosts().get(slot)?, &self.leases.entry(job.entry)?.demand);
        let mut rest = job.key.need.clone();
        rest.resources.set(Resource::Cpu, Amount::ZERO);
        rest.resources = rest.resources.trimmed();
        let is_short = demand.allows(slot, host.node, &host.spec) && host.free.fit(&rest.resources).is_none();
        is_short.then(|| Demand { only_host: Some(slot), ..Demand::new([&rest], demand.strategy) })
    }

    fn recovering(&self) -> WaitingReason {
        WaitingKind::Recovering
            .because(format!("the server has restarted, and waits for {} node(s) to report", self.awaited.len()))
    }

    fn caller(&self, owner: Option<OwnerId>, outer: Option<GroupId>) -> Caller {
        let groups = self.ancestors(owner).filter_map(|(_, lease)| lease.pool).chain(outer).collect();
        Caller { groups, leases: self.ancestors(owner).map(|(id, _)| id).collect() }
    }

    fn with_holders(&self, mut reason: WaitingReason, id: PoolId, waiter: Waiter, caller: Caller) -> WaitingReason {
        let Some(pool) = self.pools.get(id).filter(|_| reason.kind == WaitingKind::Capacity) else { return reason };
        if !self.awaited.is_empty() {
            return self.recovering();
        }
        if let (Some(shortage), Some(demand)) = (&reason.shortage, pool.demand(waiter)) {
            reason.holders = self.holders(id, demand, &shortage.resource, &caller);
            let holders = reason.holders.iter().map(|holder| {
                let who = if holder.name.is_empty() { holder.id.clone() } else { format!("group {:?}", holder.name) };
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
        let claimants = pool.claimants_ahead(waiter).into_iter().filter_map(|claimant| match claimant {
            Waiter::Group(id) => Some(self.groups.record(id)?.title()),
            Waiter::Key(key) => self.leases.entry(key)?.queue.jobs().next().map(|job| job.to_string()),
        });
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
        let node = &self.nodes[&node];
        let bundles = node.bundles.iter().filter(move |_| pool.is_none()).take(256).map(|(id, index)| {
            let spec = &self.groups.live[id].record.spec;
            let amount = spec.bundles[*index as usize].resources.get(resource).to_f64();
            Holder { id: id.to_string(), name: spec.name.clone(), amount, callers_own: caller.groups.contains(id) }
        });
        let leases = node.leases.iter().filter_map(move |id| {
            let lease = self.leases.lease(*id).filter(|lease| lease.pool == pool && lease.slot == slot)?;
            let (job, amount) = (lease.pipeline.front()?.0, lease.share.resources.get(resource).to_f64());
            Some(Holder { id: job.to_string(), name: String::new(), amount, callers_own: caller.leases.contains(id) })
        });
        bundles.chain(leases)
    }

    /// Tells the owners of some waiting jobs why they wait, going round all jobs over the ticks.
    pub(super) fn tell_owners_why(&mut self) {
        let after = std::mem::replace(&mut self.explained, JobId(0));
        let mut waiting = Vec::new();
        for (looked_at, (id, job)) in self.jobs.range(after..).enumerate() {
            if looked_at == JOBS_PER_TICK || waiting.len() == REASONS_PER_TICK {
                self.explained = *id;
                break;
            }
            let has_waited = job.owner.is_some() && self.now >= job.submitted + self.config.tick();
            waiting.extend(has_waited.then(|| self.job_reason(*id, job)).flatten().map(|reason| (*id, reason)));
        }
        for (id, reason) in waiting {
            let job = self.jobs.get_mut(&id).expect("it was just looked at");
            if let Some(owner) = job.owner.filter(|_| job.told.as_ref() != Some(&reason.message)) {
                job.told = Some(reason.message.clone());
                self.effects.owners.send(owner, ToOwner::Waiting(id, reason));
            }
        }
    }
}
