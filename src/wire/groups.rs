//! Placement groups on the wire.

use super::{api, grace_from, grace_to, values::*};
use crate::model::{
    Bundle, Error, GroupRef, GroupRequest, GroupSpec, GroupState, Outcome, Resources, Result, check_label, limits,
    views::GroupView,
};

pub fn bundles_from(bundles: Vec<api::Bundle>) -> Result<Vec<Bundle>> {
    limits::check("bundles", bundles.len(), limits::BUNDLES_PER_GROUP)?;
    let bundles = bundles
        .into_iter()
        .enumerate()
        .map(|(index, bundle)| bundle_from(bundle).map_err(|error| error.within(format!("bundle {index}"))));
    let bundles = bundles.collect::<Result<Vec<_>>>()?;
    GroupSpec::check_size(bundles.iter())?;
    if bundles.is_empty() { Err(Error::invalid("give at least one bundle")) } else { Ok(bundles) }
}

fn bundle_from(bundle: api::Bundle) -> Result<Bundle> {
    let resources = Resources::new(bundle.resources)?.trimmed();
    if resources.is_empty() {
        return Err(Error::invalid("it is empty; give it an amount above 0 of some resource"));
    }
    Ok(Bundle { resources, selector: bundle.label_selector.parse()? })
}

pub fn bundles_to(bundles: &[Bundle]) -> Vec<api::Bundle> {
    let to = |bundle: &Bundle| api::Bundle {
        resources: resources_to(&bundle.resources),
        label_selector: bundle.selector.to_string(),
        ..Default::default()
    };
    bundles.iter().map(to).collect()
}

impl TryFrom<api::CreateOrGetRequest> for GroupRequest {
    type Error = Error;

    fn try_from(request: api::CreateOrGetRequest) -> Result<Self> {
        GroupRef::check_name(&request.name, &request.namespace)?;
        let same_label = non_empty(request.same_label);
        same_label.iter().try_for_each(|key| check_label(key, "").map_err(|error| error.within("same_label")))?;
        let current = optional_id(&request.current_placement_group_id)?;
        let inherit = request.inherit_placement_group;
        let needs_no_bundles = inherit && current.is_some() && request.bundles.is_empty();
        let spec = GroupSpec {
            name: request.name,
            namespace: request.namespace,
            strategy: strategy_from(request.strategy)?,
            bundles: if needs_no_bundles { Vec::new() } else { bundles_from(request.bundles)? },
            same_label,
            priority: request.priority,
            idle_timeout: duration_from(request.idle_timeout, "idle_timeout")?,
            preemptible: grace_from(request.preemptible, request.grace)?,
        };
        let owner = optional_id(&request.owner_id)?;
        let request_id = request_id(request.request_id)?;
        Ok(Self { spec, current, inherit, owner, request_id, fail_if_infeasible: request.fail_if_infeasible })
    }
}

impl From<GroupRequest> for api::CreateOrGetRequest {
    fn from(GroupRequest { spec, current, inherit, owner, request_id, fail_if_infeasible }: GroupRequest) -> Self {
        Self {
            name: spec.name,
            namespace: spec.namespace,
            strategy: strategy_to(spec.strategy),
            bundles: bundles_to(&spec.bundles),
            wait: None,
            current_placement_group_id: id_text(current),
            inherit_placement_group: inherit,
            request_id: request_id.unwrap_or_default(),
            owner_id: id_text(owner),
            same_label: spec.same_label.unwrap_or_default(),
            priority: spec.priority,
            fail_if_infeasible,
            preemptible: spec.preemptible.is_some(),
            grace: grace_to(spec.preemptible),
            idle_timeout: duration_to(spec.idle_timeout),
        }
    }
}

impl From<Outcome> for api::Outcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Created => Self::Created,
            Outcome::Existing => Self::Existing,
            Outcome::Inherited => Self::Inherited,
        }
    }
}

impl From<GroupView> for api::PlacementGroup {
    fn from(GroupView { record, state, nodes, waiting }: GroupView) -> Self {
        let spec = &record.spec;
        let mut bundles = bundles_to(&record.spec.bundles);
        for ((bundle, reservation), node) in bundles.iter_mut().zip(&record.reservations).zip(nodes) {
            if let (Some(reservation), Some(node)) = (reservation, node) {
                bundle.node_id = reservation.node.to_string();
                bundle.node_name = node.name.clone();
                bundle.address = node.advertise.clone();
                bundle.gpus = node.gpu_names(&reservation.devices);
            }
        }
        for index in &record.removed_bundles {
            bundles[*index as usize].removed = true;
        }
        let state = match state {
            GroupState::Pending => api::State::Pending,
            GroupState::Ready => api::State::Ready,
            GroupState::Repairing => api::State::Repairing,
            GroupState::Removed => api::State::Removed,
        };
        Self {
            id: record.id.to_string(),
            name: spec.name.clone(),
            namespace: spec.namespace.clone(),
            state: state.into(),
            strategy: strategy_to(spec.strategy),
            bundles,
            waiting_reason: waiting.map(Into::into),
            same_label: spec.same_label.clone().unwrap_or_default(),
            priority: spec.priority,
            owner_id: id_text(record.owner),
            preemptible: spec.preemptible.is_some(),
            idle_timeout: duration_to(spec.idle_timeout),
        }
    }
}
