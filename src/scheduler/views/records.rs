//! Single nodes, groups and jobs, and pages of them.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;

use crate::{
    model::{
        DirectoryId, ErrorKind, GroupId, GroupRef, JobId, NodeId, Result, limits,
        records::GroupRecord,
        shorten,
        views::{GroupView, ItemFilter, JobState, JobView, NodeView, Page, ResultsPage},
    },
    scheduler::{Scheduler, detached::StoredJob},
};

/// Takes items until there are `size` of them or their cost, roughly in bytes, fills a frame.
pub(super) fn page<S, T>(
    sources: impl Iterator<Item = (u64, S)>,
    size: usize,
    view: impl Fn(S) -> (Option<T>, usize),
) -> Page<T> {
    let mut items = Vec::new();
    let mut spent = 0;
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

    pub(in crate::scheduler) fn node_view(&self, id: NodeId) -> NodeView {
        let node = &self.nodes[id];
        let free =
            self.pools.cluster().hosts().get(node.slot).map(|host| host.free.amounts.clone()).unwrap_or_default();
        NodeView {
            id,
            spec: node.spec.clone(),
            free,
            connected: node.is_reconciled,
            draining: node.is_draining,
            leases: self.leases.on_node(id).len(),
        }
    }

    pub fn nodes(&self, first: u64, size: usize) -> Page<NodeView> {
        page(self.nodes.starting_at(NodeId(first)).map(|(id, node)| (id.0, (id, node))), size, |(id, node)| {
            let spec = &node.spec;
            let entries = spec.labels.len() + spec.handlers.len() + spec.resources.named().count();
            (Some(self.node_view(id)), 2 * limits::NAME_BYTES * (1 + entries))
        })
    }

    pub fn group(&self, reference: &GroupRef) -> Result<GroupView> {
        Ok(self.group_view(self.groups.get(reference)?))
    }

    fn group_view(&self, record: &Arc<GroupRecord>) -> GroupView {
        let waiting = self.groups.live(record.id).and_then(|group| self.group_reason(group));
        GroupView { waiting, ..self.placement_view(record) }
    }

    /// Leaves out the waiting reason, which is costly to work out.
    pub(super) fn placement_view(&self, record: &Arc<GroupRecord>) -> GroupView {
        let node_of =
            |index| Some(self.nodes.get(record.reservation(index).filter(|_| !record.removed)?.node)?.spec.clone());
        GroupView {
            record: record.clone(),
            state: record.state(),
            nodes: (0..record.spec.bundles.len()).map(node_of).collect(),
            waiting: None,
        }
    }

    /// A waiting reason looks at every node, so it counts for this many bytes of a page.
    pub(super) fn reason_cost(&self) -> usize {
        1024 + 8 * self.nodes.len()
    }

    pub fn groups(&self, namespace: Option<&str>, first: u64, size: usize) -> Page<GroupView> {
        page(self.groups.starting_at(GroupId(first)).map(|group| (group.record.id.0, &group.record)), size, |record| {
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
        let live = self.jobs.get(id).filter(|job| !job.is_closed());
        let stored = self.detached.find(id);
        let (spec, submitted, stopped, tasks, ended) = match (stored, live) {
            (Some(StoredJob { record, ended, .. }), _) => {
                (&record.spec, record.submitted, record.stopped.as_ref(), record.tasks, *ended)
            }
            (None, Some(job)) => (&job.spec, job.submitted, job.stop().map(|stop| &stop.failure), job.tasks, job.ended),
            (None, None) => {
                return Err(
                    ErrorKind::NotFound.because(format!("there is no {id}; only detached jobs are kept once they end"))
                );
            }
        };
        let in_flight = live.map_or(0, |_| self.leases.in_flight_count(id));
        let gave_up = spec.max_failures.is_some_and(|limit| ended.failed >= limit);
        let state = match () {
            _ if in_flight > 0 => JobState::Running,
            _ if ended.total() < tasks => JobState::Waiting,
            _ if ended.unsuccessful() == 0 => JobState::Succeeded,
            _ if stopped.is_some() && !gave_up => JobState::Cancelled,
            _ => JobState::Failed,
        };
        let avoided =
            live.into_iter().flat_map(|job| job.node_failures.confirmed()).filter_map(|node| self.nodes.get(node));
        Ok(JobView {
            id,
            state,
            program: shorten(&spec.program.to_string(), 200),
            owner: live.and_then(|job| job.owner()),
            group: spec.group,
            tasks,
            ended,
            in_flight,
            waiting: live.and_then(|_| self.job_reason(id)),
            stopped: stopped.map(|failure| failure.message.clone()),
            avoided_nodes: avoided.map(|node| node.spec.name.clone()).take(100).collect(),
            submitted,
        })
    }

    pub fn jobs(&self, first: u64, size: usize) -> Page<JobView> {
        let live = self.jobs.starting_at(JobId(first)).map(|(id, _)| id);
        let ids = live.merge(self.detached.starting_at(JobId(first)).map(|job| job.record.id)).dedup();
        page(ids.map(|id| (id.0, id)), size, |id| {
            let view = self.job(id).ok();
            let reason = view.as_ref().and_then(|view| view.waiting.as_ref()).map_or(0, |_| self.reason_cost());
            (view, 512 + reason)
        })
    }

    pub fn results(&self, id: JobId, cursor: u64) -> Result<ResultsPage> {
        Ok(self.detached.get(id)?.results_from(cursor))
    }

    pub fn items(&self, id: JobId, first: u64, filter: ItemFilter) -> Result<Page<(u64, Bytes)>> {
        Ok(self.detached.get(id)?.items_from(first, filter))
    }

    /// Returns the data directory that keeps a task's output, the run that wrote it, and the name of its node.
    pub fn output_location(&self, id: JobId, index: u64) -> Result<(DirectoryId, u64, String)> {
        let detail = self.detached.get(id)?.kept_result(index).and_then(|result| result.detail.as_ref());
        let location = detail.and_then(|detail| Some((detail.kept_in?, detail.run, detail.node_name.clone())));
        location.ok_or_else(|| ErrorKind::NotFound.because(format!("no node keeps output for task {index} of {id}")))
    }
}
