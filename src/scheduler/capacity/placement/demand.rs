//! What a waiting group, gang or scheduling key asks of a pool, with equal bundles counted together.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::{Share, Slot};
use crate::model::{Bundle, NodeId, NodeSpec, Resource, Resources, Strategy};

#[derive(Clone, Debug)]
pub struct Shape {
    pub bundle: Bundle,
    /// The positions of the bundles of this shape.
    pub members: Vec<u32>,
}

#[derive(Clone, Debug)]
pub struct Demand {
    pub shapes: Vec<Shape>,
    pub bundles: usize,
    /// The part that all of the bundles need, which is the least amount of each resource.
    pub floor: Resources,
    /// What the bundles need together, in steps of 1/10,000.
    pub total: BTreeMap<Resource, i128>,
    pub strategy: Strategy,
    pub same_label: Option<String>,
    /// The host's node must have this handler.
    pub handler: Option<String>,
    pub avoided: BTreeSet<NodeId>,
    pub only_host: Option<Slot>,
    /// The solver tries this stricter demand first.
    pub first_choice: Option<Box<Demand>>,
    /// Whether to start looking at the host after the one that the last such demand took.
    pub takes_turns: bool,
    /// Whether to fill hosts strictly in the order of their slots, as a gang's ranks fill bundles.
    pub in_order: bool,
    /// These stay booked for as long as the demand waits: a group's other bundles, or the leases of a gang's ancestors.
    pub beside: BTreeMap<Slot, Vec<Share>>,
}

impl Demand {
    pub fn new<'a>(bundles: impl IntoIterator<Item = &'a Bundle>, strategy: Strategy) -> Self {
        let mut shapes: Vec<Shape> = Vec::new();
        let mut positions = FxHashMap::default();
        for (member, bundle) in (0..).zip(bundles) {
            let position = *positions.entry(bundle).or_insert(shapes.len());
            if position == shapes.len() {
                shapes.push(Shape { bundle: bundle.clone(), members: Vec::new() });
            }
            shapes[position].members.push(member);
        }
        let mut total = BTreeMap::new();
        for shape in &shapes {
            for (resource, amount) in shape.bundle.resources.iter() {
                *total.entry(resource.clone()).or_default() += i128::from(amount.0) * shape.members.len() as i128;
            }
        }
        let needs = shapes.iter().map(|shape| shape.bundle.resources.trimmed());
        Self {
            floor: needs.reduce(|floor, need| floor.common(&need)).unwrap_or_default(),
            bundles: shapes.iter().map(|shape| shape.members.len()).sum(),
            shapes,
            total,
            strategy,
            same_label: None,
            handler: None,
            avoided: BTreeSet::new(),
            only_host: None,
            first_choice: None,
            takes_turns: false,
            in_order: false,
            beside: BTreeMap::new(),
        }
    }

    /// Whether any of the bundles may go to this host, whatever its capacity.
    pub fn allows(&self, slot: Slot, id: NodeId, node: &NodeSpec) -> bool {
        self.only_host.is_none_or(|only| only == slot)
            && !self.avoided.contains(&id)
            && self.handler.as_ref().is_none_or(|handler| node.handlers.contains(handler))
            && self.same_label.as_ref().is_none_or(|key| node.labels.contains_key(key))
            // With many shapes this test is left to the solver, which tests each distinct selector only once.
            && (self.shapes.len() > 8 || self.shapes.iter().any(|shape| shape.bundle.selector.matches(&node.labels)))
    }

    /// What each bundle needs, in the order of the bundles.
    pub fn needs(&self) -> Vec<&Resources> {
        let mut needs = vec![&self.floor; self.bundles];
        for shape in &self.shapes {
            shape.members.iter().for_each(|member| needs[*member as usize] = &shape.bundle.resources);
        }
        needs
    }
}
