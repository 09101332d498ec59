//! Single nodes and groups, and pages of them.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{
        GroupId, GroupRef, NodeId, Result, limits,
        records::GroupRecord,
        views::{GroupView, NodeView, Page},
    },
    scheduler::Scheduler,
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

    pub(super) fn group_view(&self, record: &Arc<GroupRecord>) -> GroupView {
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
}
