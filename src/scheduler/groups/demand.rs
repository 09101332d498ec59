//! What a group asks of the cluster's pool.

use std::collections::BTreeSet;

use crate::{
    model::{JobSpec, NodeId, NodeSpec, Strategy, records::GroupRecord},
    scheduler::capacity::{Demand, Slot},
};

/// What a gang's ranks need of a node beside resources. Only a group that was made for a gang has any such needs.
#[derive(Clone, Default, PartialEq)]
pub struct NodeNeeds {
    pub handler: Option<String>,
    pub avoided: BTreeSet<NodeId>,
}

impl NodeNeeds {
    pub fn of_gang(spec: &JobSpec, avoided: BTreeSet<NodeId>) -> Self {
        Self { handler: spec.program.handler().map(Into::into), avoided }
    }

    pub fn are_met_by(&self, id: NodeId, node: &NodeSpec) -> bool {
        !self.avoided.contains(&id) && self.handler.as_ref().is_none_or(|handler| node.handlers.contains(handler))
    }
}

/// The demand for the `wanted` bundles. The group's strategy and `same_label` also cover those that are in place.
pub fn demand_of<'a>(
    record: &GroupRecord,
    wanted: &[usize],
    needs: &NodeNeeds,
    look_up: impl Fn(NodeId) -> (Slot, &'a NodeSpec),
) -> Demand {
    let spec = &record.spec;
    let mut demand = Demand::new(wanted.iter().map(|index| &spec.bundles[*index]), spec.strategy);
    demand.same_label = spec.same_label.clone();
    demand.handler = needs.handler.clone();
    demand.avoided = needs.avoided.clone();
    let Some(first_placed) = record.reservations.iter().flatten().next() else { return demand };
    let (first_slot, first_node) = look_up(first_placed.node);

    if let Some((key, value)) = demand.same_label.take().and_then(|key| first_node.labels.get_key_value(&key)) {
        for shape in &mut demand.shapes {
            shape.bundle.selector = std::mem::take(&mut shape.bundle.selector).and(key, value);
        }
    }
    for (_, node, share) in record.shares() {
        demand.beside.entry(look_up(node).0).or_default().push(share);
    }
    let mut strict = demand.clone();
    match spec.strategy {
        Strategy::Pack | Strategy::StrictPack => {
            strict.strategy = Strategy::StrictPack;
            strict.only_host = Some(first_slot);
        }
        Strategy::Spread | Strategy::StrictSpread => {
            strict.strategy = Strategy::StrictSpread;
            strict.avoided.extend(record.reservations.iter().flatten().map(|reservation| reservation.node));
        }
    }
    if strict.strategy == spec.strategy { strict } else { Demand { first_choice: Some(strict.into()), ..demand } }
}
