//! Reads of the whole cluster: its totals, what waits, and the overview that the status page draws.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{
    model::{
        GroupId, GroupState, shorten,
        views::{ClusterStatus, KeyView, Overview, PipelineView, QuotaView, Totals, Waiting},
    },
    scheduler::{
        Scheduler,
        actors::Actor,
        capacity::{Presence, Sums, Waiter},
        groups::Group,
        ids::PoolId,
        leases::{Lease, SchedulingKeyEntry},
    },
};

/// The status explains this many waiting groups, and as many jobs. More would be slow, since each reason looks at every
/// node.
const WAITING_SHOWN: usize = 10;
const GROUPS_SHOWN: usize = 50;
const KEYS_SHOWN: usize = 30;
const PIPELINES_SHOWN: usize = 64;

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
            totals.windows += self.pipelines(entry).map(|(_, window)| window).sum::<usize>();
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
            Some(Waiting { id: id.to_string(), name: shorten(&job.spec.program.to_string(), 60), reason })
        });
        ClusterStatus {
            losses: self.counters.losses.iter().cloned().collect(),
            totals: self.totals(),
            waiting: groups
                .take(WAITING_SHOWN)
                .chain(actors.take(WAITING_SHOWN))
                .chain(jobs.take(WAITING_SHOWN))
                .collect(),
        }
    }

    /// Every node, and the first groups and the busiest scheduling keys of those that have `filter` in their name.
    pub fn overview(&self, filter: &str) -> Overview {
        let wanted_id = filter.parse::<GroupId>().ok();
        let is_wanted = |group: &&Group| group.record.spec.name.contains(filter) || wanted_id == Some(group.record.id);
        let ready = self.groups.iter().rev().filter(|group| group.wanted.is_empty());
        let groups = self.waiting_groups().filter(is_wanted).take(GROUPS_SHOWN / 2).chain(ready.filter(is_wanted));
        let keys =
            self.leases.entries().filter(|entry| filter.is_empty() || entry.key.program.to_string().contains(filter));
        let keys = keys.k_smallest_by_key(KEYS_SHOWN, |entry| Reverse(entry.queue.len() + entry.tasks_in_flight));
        Overview {
            status: self.status(),
            history: self.counters.history.iter().copied().collect(),
            nodes: self.nodes.iter().map(|(id, _)| self.node_view(id)).collect(),
            groups: groups.take(GROUPS_SHOWN).map(|group| self.placement_view(&group.record)).collect(),
            keys: keys.map(|entry| self.key_view(entry)).collect(),
        }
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

    /// Each of the entry's leases with its window.
    fn pipelines<'a>(&'a self, entry: &'a SchedulingKeyEntry) -> impl Iterator<Item = (&'a Lease, usize)> {
        entry.leases.values().map(|lease| (lease, self.leases.window_of(entry, lease).tasks))
    }

    fn key_view(&self, entry: &SchedulingKeyEntry) -> KeyView {
        let pipelines = self.pipelines(entry).take(PIPELINES_SHOWN).map(|(lease, window)| PipelineView {
            node_name: self.nodes[lease.place.node].spec.name.clone(),
            tasks: lease.pipeline.len(),
            window,
        });
        KeyView {
            program: shorten(&entry.key.program.to_string(), 100),
            need: entry.key.need.clone(),
            group: entry.key.pool.group().and_then(|group| self.groups.find(&group.into()).ok()).cloned(),
            queued: entry.queue.len(),
            in_flight: entry.tasks_in_flight,
            leases: entry.leases.len(),
            task_length: entry.task_length(),
            pipelines: pipelines.collect(),
        }
    }
}
