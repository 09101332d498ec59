//! Reads: single nodes, groups and jobs, pages of them, and the cluster's status.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{Scheduler, nodes::Node, pool::Waiter};
use crate::model::Failure;
use crate::model::{
    ErrorKind, GroupId, GroupRef, JobId, NodeId, Resource, Resources, Result, limits,
    records::GroupRecord,
    shorten,
    views::{ClusterStatus, GroupView, JobState, JobView, NodeView, Page, Waiting},
};

/// How many waiting groups, and how many waiting jobs, the status shows.
const WAITING_SHOWN: usize = 10;

/// Takes items until there are `size` of them or their cost, roughly in bytes, fills a frame.
fn page<S, T>(sources: impl Iterator<Item = (u64, S)>, size: usize, view: impl Fn(S) -> (Option<T>, usize)) -> Page<T> {
    let (mut items, mut spent) = (Vec::new(), 0);
    for (position, source) in sources {
        if spent >= limits::FRAME_BYTES || (size > 0 && items.len() == size) {
            return Page { items, next: Some(position) };
        }
        let (item, cost) = view(source);
        items.extend(item);
        spent += cost;
    }
    Page { items, next: None }
}

fn add_up(sums: &mut BTreeMap<Resource, f64>, resources: &Resources) {
    for (resource, amount) in resources.named() {
        let sum = sums.entry(resource.clone()).or_default();
        *sum = ((*sum + amount.to_f64().max(0.0)) * 1e4).round() / 1e4;
    }
}

impl Scheduler {
    pub fn is_alive(&self, node: NodeId) -> bool {
        self.nodes.contains_key(&node)
    }

    pub(super) fn node_view(&self, id: NodeId, node: &Node) -> NodeView {
        let free =
            self.pools.cluster().hosts().get(node.slot).map(|host| host.free.amounts.clone()).unwrap_or_default();
        NodeView {
            id,
            spec: node.spec.clone(),
            free,
            connected: node.has_reported,
            draining: node.is_draining,
            leases: node.leases.len(),
        }
    }

    pub fn nodes(&self, first: u64, size: usize) -> Page<NodeView> {
        page(self.nodes.range(NodeId(first)..).map(|(id, node)| (id.0, (*id, node))), size, |(id, node)| {
            let spec = &node.spec;
            let entries = spec.labels.len() + spec.handlers.len() + spec.resources.named().count();
            (Some(self.node_view(id, node)), 2 * limits::NAME_BYTES * (1 + entries))
        })
    }

    pub fn group(&self, reference: &GroupRef) -> Result<GroupView> {
        Ok(self.group_view(self.groups.get(reference)?))
    }

    fn group_view(&self, record: &Arc<GroupRecord>) -> GroupView {
        let node_of =
            |index| Some(self.nodes.get(&record.reservation(index).filter(|_| !record.removed)?.node)?.spec.clone());
        GroupView {
            record: record.clone(),
            state: record.state(),
            nodes: (0..record.spec.bundles.len()).map(node_of).collect(),
            waiting: self.groups.live.get(&record.id).and_then(|group| self.group_reason(group)),
        }
    }

    /// What working out a reason counts for in a page. It looks at every node.
    fn reason_cost(&self) -> usize {
        1024 + 8 * self.nodes.len()
    }

    pub fn groups(&self, namespace: Option<&str>, first: u64, size: usize) -> Page<GroupView> {
        page(self.groups.live.range(GroupId(first)..).map(|(id, group)| (id.0, &group.record)), size, |record| {
            if namespace.is_some_and(|namespace| namespace != record.spec.namespace) {
                return (None, 16);
            }
            let view = self.group_view(record);
            let runs = record.spec.bundles.iter().dedup_with_count();
            let bundles: usize =
                runs.map(|(count, bundle)| count * (2 * bundle.to_string().len() + limits::NAME_BYTES)).sum();
            let cost = 2 * limits::NAME_BYTES + bundles + view.waiting.as_ref().map_or(0, |_| self.reason_cost());
            (Some(view), cost)
        })
    }

    pub fn job(&self, id: JobId) -> Result<JobView> {
        let (live, stored) = (self.jobs.get(&id).filter(|job| !job.is_closed), self.archive.jobs.get(&id));
        let (spec, submitted, is_stopped, tasks, succeeded, failed) = match (stored, live) {
            (Some(job), _) => {
                let record = &job.record;
                (
                    &record.spec,
                    record.submitted,
                    record.stopped.is_some(),
                    record.tasks,
                    job.ended - job.failures,
                    job.failures,
                )
            }
            (None, Some(job)) => {
                (&job.spec, job.submitted, job.stopped.is_some(), job.tasks, job.succeeded, job.failed)
            }
            (None, None) => return Err(ErrorKind::NotFound.because(format!("there is no {id}"))),
        };
        let in_flight = live.map_or(0, |job| job.in_flight.values().sum());
        let gave_up = spec.max_failures.is_some_and(|limit| failed >= limit)
            && stored.is_some_and(|job| job.record.stopped != Some(Failure::cancelled()));
        let state = match () {
            _ if in_flight > 0 => JobState::Running,
            _ if succeeded + failed < tasks => JobState::Waiting,
            _ if failed == 0 => JobState::Succeeded,
            _ if is_stopped && !gave_up => JobState::Cancelled,
            _ => JobState::Failed,
        };
        let avoided = live.into_iter().flat_map(|job| &job.suspects.confirmed).filter_map(|node| self.nodes.get(node));
        Ok(JobView {
            id,
            state,
            program: shorten(&spec.program.to_string(), 200),
            owner: live.and_then(|job| job.owner),
            group: spec.group,
            tasks,
            succeeded,
            failed,
            in_flight,
            waiting: live.and_then(|job| self.job_reason(id, job)),
            avoided_nodes: avoided.map(|node| node.spec.name.clone()).take(100).collect(),
            submitted,
        })
    }

    pub fn jobs(&self, first: u64, size: usize) -> Page<JobView> {
        let (live, stored) = (self.jobs.range(JobId(first)..), self.archive.jobs.range(JobId(first)..));
        let ids = live.map(|(id, _)| *id).merge(stored.map(|(id, _)| *id)).dedup();
        page(ids.map(|id| (id.0, id)), size, |id| {
            let view = self.job(id).ok();
            let reason = view.as_ref().and_then(|view| view.waiting.as_ref()).map_or(0, |_| self.reason_cost());
            (view, 512 + reason)
        })
    }

    pub fn status(&self) -> ClusterStatus {
        let mut status = ClusterStatus {
            nodes: self.nodes.len(),
            owners: self.owners.len(),
            jobs: self.jobs.len(),
            ..Default::default()
        };
        for (_, host) in self.pools.cluster().hosts().iter() {
            add_up(&mut status.total, &host.total.amounts);
            add_up(&mut status.free, &host.free.amounts);
        }
        for entry in self.leases.entries() {
            status.scheduling_keys += 1;
            status.leases += entry.leases.len();
            status.queued_tasks += entry.queue.len();
            status.tasks_in_flight += entry.tasks_in_flight;
        }
        let unsettled = self.unsettled.iter().filter_map(|job| self.jobs[job].unsettled.as_ref());
        status.queued_tasks += unsettled.map(|unsettled| unsettled.tasks.len()).sum::<usize>();

        let groups = self.pools.cluster().waiters().filter_map(|waiter| match waiter {
            Waiter::Group(id) => self.groups.live.get(&id),
            Waiter::Key(_) => None,
        });
        let groups = groups.collect_vec();
        (status.waiting_groups, status.ready_groups) = (groups.len(), self.groups.live.len() - groups.len());
        let groups = groups.into_iter().filter_map(|group| {
            Some(Waiting {
                id: group.record.id.to_string(),
                name: group.record.spec.name.clone(),
                reason: self.group_reason(group)?,
            })
        });
        let jobs = self.jobs.iter().filter_map(|(id, job)| {
            let reason = self.job_reason(*id, job)?;
            Some(Waiting { id: id.to_string(), name: shorten(&job.spec.program.to_string(), 60), reason })
        });
        status.waiting = groups.take(WAITING_SHOWN).chain(jobs.take(WAITING_SHOWN)).collect();
        status
    }
}
