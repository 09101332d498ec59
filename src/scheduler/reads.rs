//! Reads: single nodes, groups and jobs, and pages of them.

use std::sync::Arc;

use itertools::Itertools;

use super::{Scheduler, nodes::Node, stored_job::StoredJob};
use crate::model::{
    ErrorKind, GroupId, GroupRef, JobId, NodeId, Result, limits,
    records::GroupRecord,
    shorten,
    views::{GroupView, JobState, JobView, NodeView, Page},
};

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

impl Scheduler {
    pub fn is_alive(&self, node: NodeId) -> bool {
        self.nodes.contains(node)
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
        page(self.nodes.starting_at(NodeId(first)).map(|(id, node)| (id.0, (id, node))), size, |(id, node)| {
            let spec = &node.spec;
            let entries = spec.labels.len() + spec.handlers.len() + spec.resources.named().count();
            (Some(self.node_view(id, node)), 2 * limits::NAME_BYTES * (1 + entries))
        })
    }

    pub fn group(&self, reference: &GroupRef) -> Result<GroupView> {
        Ok(self.group_view(self.groups.get(reference)?))
    }

    fn group_view(&self, record: &Arc<GroupRecord>) -> GroupView {
        let waiting = self.groups.live.get(&record.id).and_then(|group| self.group_reason(group));
        GroupView { waiting, ..self.placement_view(record) }
    }

    /// Without the waiting reason.
    pub(super) fn placement_view(&self, record: &Arc<GroupRecord>) -> GroupView {
        let node_of =
            |index| Some(self.nodes.get(&record.reservation(index).filter(|_| !record.removed)?.node)?.spec.clone());
        GroupView {
            record: record.clone(),
            state: record.state(),
            nodes: (0..record.spec.bundles.len()).map(node_of).collect(),
            waiting: None,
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
        let (spec, submitted, stopped, tasks, ended) = match (stored, live) {
            (Some(StoredJob { record, ended, .. }), _) => {
                (&record.spec, record.submitted, &record.stopped, record.tasks, *ended)
            }
            (None, Some(job)) => (&job.spec, job.submitted, &job.stopped, job.tasks, job.ended),
            (None, None) => {
                return Err(
                    ErrorKind::NotFound.because(format!("there is no {id}; only detached jobs are kept once they end"))
                );
            }
        };
        let in_flight = live.map_or(0, |job| job.in_flight.values().sum());
        let gave_up = spec.max_failures.is_some_and(|limit| ended.failed >= limit);
        let state = match () {
            _ if in_flight > 0 => JobState::Running,
            _ if ended.total() < tasks => JobState::Waiting,
            _ if ended.unsuccessful() == 0 => JobState::Succeeded,
            _ if stopped.is_some() && !gave_up => JobState::Cancelled,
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
            ended,
            in_flight,
            waiting: live.and_then(|job| self.job_reason(id, job)),
            stopped: stopped.as_ref().map(|failure| failure.message.clone()),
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
}
