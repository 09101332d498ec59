//! Tells the table of values about nodes and owners, and has a key's next lease go where its next task's data is.

use std::sync::Arc;

use crate::{
    model::{Arguments, Location, NodeId, value_messages::FromValueStore},
    scheduler::{
        Scheduler,
        capacity::{Demand, Presence},
        ids::PoolId,
        leases::SchedulingKeyEntry,
        nodes::NodeTable,
        owners::OwnerTable,
        values::{Awaited, Cluster},
    },
};

impl Cluster for (&NodeTable, &OwnerTable) {
    fn exists(&self, location: Location) -> bool {
        match location {
            Location::Node(node) => self.0.contains(node),
            Location::Owner(owner) => self.1.contains(owner),
        }
    }

    fn is_draining(&self, location: Location) -> bool {
        matches!(location, Location::Node(node) if self.0[node].is_draining)
    }

    fn some_open_node(&self, number: u64) -> Option<Location> {
        let mut nodes = self.0.starting_at(NodeId(number)).chain(self.0.iter());
        nodes.find(|(_, node)| node.presence() == Presence::Open).map(|(id, _)| Location::Node(id))
    }
}

impl Scheduler {
    pub(super) fn value_message(&mut self, from: Location, message: FromValueStore) {
        self.values.receive(from, message, &(&self.nodes, &self.owners), &mut self.effects);
    }

    pub(super) fn review_values(&mut self) {
        let owners = self.values.awaited().owners && self.owners.ids().any(|id| self.owners.is_recovering(id));
        self.values.set_awaited(Awaited { nodes: self.nodes.awaited_count() > 0, owners });
        self.values.review(self.now, &(&self.nodes, &self.owners), &mut self.effects);
    }

    /// The key's demand, with the node that has the next task's data as its first choice. A hint goes before that, and
    /// so does a worker that has a model on its GPU.
    pub(super) fn demand_near_data(&self, entry: &SchedulingKeyEntry) -> Option<Arc<Demand>> {
        let node = Arguments::nearest_node(&entry.queue.first()?.payload)?;
        let key = &entry.key;
        if key.hint.is_some() || key.bundle_index.is_some() || key.need.resources.share_of_each_gpu().0 > 0 {
            return None;
        }
        let slot = match key.pool {
            PoolId::Cluster => self.nodes.get(node)?.slot,
            PoolId::Group(group) => self.groups.bundles_on(node).find(|(id, _)| *id == group)?.1,
            PoolId::Actor(pool) => self.actors.members_on(node).find(|(id, _)| *id == pool)?.1,
        };
        let near = Demand { only_host: Some(slot), ..Demand::clone(&entry.demand) };
        Some(Demand { first_choice: Some(near.into()), ..Demand::clone(&entry.demand) }.into())
    }
}
