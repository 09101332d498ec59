//! Reads of the whole cluster: its totals, what waits, and its events.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::{
    model::{
        GroupState,
        history::{Event, EventKind},
        shorten,
        views::{ClusterStatus, QuotaView, Totals, Waiting},
    },
    scheduler::{
        Scheduler,
        actors::Actor,
        capacity::{Presence, Sums, Waiter},
        groups::Group,
        ids::PoolId,
    },
};

/// The status explains this many waiting groups, and as many jobs. More would be slow, since each reason looks at every
/// node.
const WAITING_SHOWN: usize = 10;
const LOSSES_SHOWN: usize = 10;

impl Scheduler {
    pub fn totals(&self) -> Totals {
        let mut totals = Totals {
            owners: self.owners.len(),
            jobs: self.jobs.len(),
            counts: self.counters.counts,
            ..Totals::default()
        };
        let mut free = Sums::default();
        let mut unmet = Sums::default();
        for (_, host) in self.pools.cluster().hosts().iter() {
            totals.nodes += 1;
            totals.away_nodes += usize::from(host.presence == Presence::Away);
            totals.draining_nodes += usize::from(host.presence == Presence::Draining);
            free.add_resources(&host.free.amounts, 1);
        }
        for entry in self.leases.entries() {
            totals.scheduling_keys += 1;
            totals.leases += entry.leases.len();
            totals.queued_tasks += entry.queue.len();
            totals.tasks_in_flight += entry.tasks_in_flight;
            totals.windows +=
                entry.leases.values().map(|lease| self.leases.window_of(entry, lease).tasks).sum::<usize>();
            // A group's tasks do not count as unmet demand, since more nodes would not help them.
            if entry.key.pool == PoolId::Cluster && entry.leases_wanted > 0 {
                unmet.add_resources(&entry.key.need.resources, entry.leases_wanted as i128);
            }
        }
        let recoveries = self.jobs.recovering().filter_map(|job| self.jobs[job].recovery.as_ref());
        totals.queued_tasks += recoveries.map(|recovery| recovery.tasks().len()).sum::<usize>();
        for group in self.waiting_groups() {
            match group.record.state() {
                GroupState::Repairing => totals.repairing_groups += 1,
                _ => totals.pending_groups += 1,
            }
            group.wanted.iter().for_each(|index| unmet.add_resources(&group.record.spec.bundles[*index].resources, 1));
        }
        totals.actors = self.actors.len();
        (totals.values, totals.value_bytes) = self.values.totals();
        for actor in self.waiting_actors() {
            unmet.add_resources(&actor.record.spec.job.resources, actor.members_wanted() as i128);
        }
        let ready_groups = self.groups.len() - totals.pending_groups - totals.repairing_groups;
        let pool = self.pools.cluster();
        let total = pool.hosts().capacity().to_amounts();
        // A resource that is all booked is still listed.
        let free = total.keys().map(|it| (it.clone(), 0.0)).chain(free.to_amounts()).collect();
        Totals { ready_groups, total, free, unmet: unmet.to_amounts(), over_quota: pool.over_quota_count(), ..totals }
    }

    pub fn quotas(&self) -> Vec<QuotaView> {
        let pool = self.pools.cluster();
        pool.namespaces_with_quota().sorted().map(|namespace| pool.quota(namespace)).collect()
    }

    pub fn status(&self) -> ClusterStatus {
        let groups = self.waiting_groups().filter_map(|group| {
            let id = group.record.id.to_string();
            let name = group.record.spec.name.clone();
            Some(Waiting { id, name, reason: self.group_reason(group)? })
        });
        let actors = self.waiting_actors().filter_map(|actor| {
            let name = actor.record.spec.name.clone();
            Some(Waiting { id: actor.record.id.to_string(), name, reason: self.actor_reason(actor)? })
        });
        let jobs = self.jobs.iter().filter_map(|(id, job)| {
            let reason = self.job_reason(id)?;
            Some(Waiting { id: id.to_string(), name: shorten(&job.spec.display_name(), 60), reason })
        });
        let dependents = self.detached.waiting().filter_map(|job| {
            let reason = self.job(job.id).ok()?.waiting?;
            Some(Waiting { id: job.id.to_string(), name: shorten(&job.spec.display_name(), 60), reason })
        });
        ClusterStatus {
            losses: self.losses(),
            totals: self.totals(),
            waiting: groups
                .take(WAITING_SHOWN)
                .chain(actors.take(WAITING_SHOWN))
                .chain(jobs.chain(dependents).take(WAITING_SHOWN))
                .collect(),
        }
    }

    pub fn events(&self) -> Vec<Event> {
        self.history.events().cloned().collect()
    }

    /// Lists the latest loss of each node that has not joined again under its name.
    fn losses(&self) -> Vec<Event> {
        let losses = self.history.events().rev().filter(|event| event.kind == EventKind::NodeLost);
        let mut by_name = losses.filter_map(|event| Some((&event.node.as_ref()?.1, event))).peekable();
        if by_name.peek().is_none() {
            return Vec::new();
        }
        let mut seen: FxHashSet<_> = self.nodes.iter().map(|(_, node)| &node.spec.name).collect();
        by_name.filter(|(name, _)| seen.insert(name)).map(|(_, event)| event.clone()).take(LOSSES_SHOWN).collect()
    }

    fn waiting_groups(&self) -> impl Iterator<Item = &Group> {
        self.pools.cluster().waiters().filter_map(|waiter| match waiter {
            Waiter::Group(id) => self.groups.live(id),
            Waiter::Key(_) | Waiter::Actor(_) => None,
        })
    }

    /// Lists the actors that wait for nodes, and not for bundles.
    fn waiting_actors(&self) -> impl Iterator<Item = &Actor> {
        self.pools.cluster().waiters().filter_map(|waiter| match waiter {
            Waiter::Actor(id) => self.actors.live(id),
            Waiter::Key(_) | Waiter::Group(_) => None,
        })
    }
}
