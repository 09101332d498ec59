//! Nodes, waiting reasons and the cluster's status on the wire.

use std::collections::BTreeMap;

use super::{
    api,
    values::{resources_to, to_ours, to_theirs},
};
use crate::model::{
    Amount, DirectoryId, Error, Holder, NodeSpec, Resource, Resources, Result, Shortage, WaitingKind, WaitingReason,
    check_label, limits,
    views::{ClusterStatus, NodeView},
};

impl TryFrom<api::NodeSpec> for NodeSpec {
    type Error = Error;

    fn try_from(
        api::NodeSpec { name, resources, labels, gpus, handlers, advertise, directory }: api::NodeSpec,
    ) -> Result<Self> {
        if name.is_empty() {
            return Err(Error::invalid("a node has no name"));
        }
        limits::check_name("node's name", &name)?;
        limits::check_name("advertised host", &advertise)?;
        limits::check("labels", labels.len(), limits::MAP_ENTRIES)?;
        limits::check("handlers", handlers.len(), limits::MAP_ENTRIES)?;
        limits::check("GPUs", gpus.len(), limits::GPUS_PER_NODE)?;
        labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
        handlers.iter().chain(&gpus).try_for_each(|name| limits::check_name("name of a handler or a GPU", name))?;
        let resources = Resources::new(resources)?.trimmed();
        if resources.get(&Resource::Gpu) != Amount::new(gpus.len() as f64)? {
            return Err(Error::invalid("a node's amount of GPU must be the number of its devices"));
        }
        Ok(Self {
            name,
            resources,
            labels,
            gpus,
            handlers: handlers.into_iter().collect(),
            advertise,
            directory: DirectoryId(directory),
        })
    }
}

impl From<&NodeSpec> for api::NodeSpec {
    fn from(spec: &NodeSpec) -> Self {
        let NodeSpec { name, resources, labels, gpus, handlers, advertise, directory } = spec.clone();
        let resources = resources_to(&resources);
        let handlers = handlers.into_iter().collect();
        Self { name, resources, labels, gpus, handlers, advertise, directory: directory.0 }
    }
}

impl From<NodeView> for api::Node {
    fn from(NodeView { id, spec, free, connected, draining, leases }: NodeView) -> Self {
        let api::NodeSpec { name, resources, labels, handlers, .. } = spec.as_ref().into();
        let id = id.to_string();
        let free_resources = resources_to(&free);
        Self {
            id,
            name,
            total_resources: resources,
            free_resources,
            labels,
            handlers,
            connected,
            draining,
            leases: leases as u64,
        }
    }
}

impl From<ClusterStatus> for api::GetClusterStatusResponse {
    fn from(ClusterStatus { totals: status, waiting, losses }: ClusterStatus) -> Self {
        let named = |sums: BTreeMap<Resource, f64>| {
            sums.into_iter().map(|(resource, sum)| (resource.to_string(), sum)).collect()
        };
        let waiting = waiting.into_iter().map(|waiting| api::get_cluster_status_response::Waiting {
            id: waiting.id,
            name: waiting.name,
            reason: Some(waiting.reason.into()),
        });
        let losses = losses.into_iter().map(api::Event::from).map(|loss| api::get_cluster_status_response::Loss {
            node_id: loss.node_id,
            node_name: loss.node_name,
            reason: loss.message,
            time: loss.time,
        });
        Self {
            losses: losses.collect(),
            away_nodes: status.away_nodes as u64,
            draining_nodes: status.draining_nodes as u64,
            nodes: status.nodes as u64,
            total_resources: named(status.total),
            free_resources: named(status.free),
            unmet_resources: named(status.unmet),
            ready_groups: status.ready_groups as u64,
            waiting_groups: (status.pending_groups + status.repairing_groups) as u64,
            actors: status.actors as u64,
            values: status.values as u64,
            value_bytes: status.value_bytes as u64,
            owners: status.owners as u64,
            jobs: status.jobs as u64,
            scheduling_keys: status.scheduling_keys as u64,
            leases: status.leases as u64,
            queued_tasks: status.queued_tasks as u64,
            tasks_in_flight: status.tasks_in_flight as u64,
            waiting: waiting.collect(),
        }
    }
}

const KINDS: [(WaitingKind, api::waiting_reason::Kind); 13] = {
    use api::waiting_reason::Kind;
    [
        (WaitingKind::Infeasible, Kind::Infeasible),
        (WaitingKind::Capacity, Kind::Capacity),
        (WaitingKind::Searching, Kind::Searching),
        (WaitingKind::SearchGaveUp, Kind::SearchGaveUp),
        (WaitingKind::GroupNotReady, Kind::GroupNotReady),
        (WaitingKind::Recovering, Kind::Recovering),
        (WaitingKind::Starting, Kind::Starting),
        (WaitingKind::Constructing, Kind::Constructing),
        (WaitingKind::Busy, Kind::Busy),
        (WaitingKind::Quota, Kind::Quota),
        (WaitingKind::Preempting, Kind::Preempting),
        (WaitingKind::Preempted, Kind::Preempted),
        (WaitingKind::Dependency, Kind::Dependency),
    ]
};

impl From<WaitingReason> for api::WaitingReason {
    fn from(WaitingReason { kind, message, bundle_index, shortage, holders }: WaitingReason) -> Self {
        let kind = to_theirs(&KINDS, kind);
        let (resource, needed, available) =
            shortage.map(|short| (short.resource.to_string(), short.needed, short.available)).unwrap_or_default();
        let holders = holders.into_iter().map(|Holder { id, name, amount, callers_own }| api::waiting_reason::Holder {
            id,
            name,
            amount,
            callers_own,
        });
        Self { kind, message, bundle_index, resource, needed, available, holders: holders.collect() }
    }
}

impl From<api::WaitingReason> for WaitingReason {
    fn from(reason: api::WaitingReason) -> Self {
        let kind = to_ours(&KINDS, reason.kind()).unwrap_or(WaitingKind::Capacity);
        let api::WaitingReason { message, bundle_index, resource, needed, available, holders, .. } = reason;
        let shortage = resource.parse().ok().map(|resource| Shortage { resource, needed, available });
        let holders = holders.into_iter().map(|api::waiting_reason::Holder { id, name, amount, callers_own }| Holder {
            id,
            name,
            amount,
            callers_own,
        });
        Self { kind, message, bundle_index, shortage, holders: holders.collect() }
    }
}
