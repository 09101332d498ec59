//! Placement groups: what is asked for, and the states that they go through.

use std::{fmt, str::FromStr, time::Duration};

use itertools::Itertools;

use super::{Devices, Error, Grace, GroupId, NodeId, OwnerId, Reference, Resources, Result, Selector, limits};

/// How bundles are laid out over nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// Prefer few nodes.
    #[default]
    Pack,
    /// Prefer many nodes.
    Spread,
    /// All on one node.
    StrictPack,
    /// Each on a node of its own.
    StrictSpread,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Pack => "PACK",
            Self::Spread => "SPREAD",
            Self::StrictPack => "STRICT_PACK",
            Self::StrictSpread => "STRICT_SPREAD",
        })
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Pack, Self::Spread, Self::StrictPack, Self::StrictSpread]
            .into_iter()
            .find(|strategy| strategy.to_string().eq_ignore_ascii_case(&text.replace('-', "_")))
            .ok_or_else(|| Error::invalid("the strategies are pack, spread, strict-pack and strict-spread"))
    }
}

/// Resources that are reserved on one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bundle {
    pub resources: Resources,
    pub selector: Selector,
}

impl From<Resources> for Bundle {
    fn from(resources: Resources) -> Self {
        Self { resources, selector: Selector::default() }
    }
}

impl fmt::Display for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.resources)?;
        if !self.selector.is_empty() {
            write!(f, "@{}", self.selector)?;
        }
        Ok(())
    }
}

/// Where a bundle is.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub node: NodeId,
    pub devices: Devices,
}

/// A placement group, as it is asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupSpec {
    /// Empty for a group that is known only by its id.
    pub name: String,
    /// The scope of its name, and whose share and quota it uses. If this is empty, a client puts in its own.
    pub namespace: String,
    pub strategy: Strategy,
    pub bundles: Vec<Bundle>,
    /// Keeps the whole group within one value of this label.
    pub same_label: Option<String>,
    /// Higher goes first.
    pub priority: i32,
    /// Removes the group once it has been ready and without tasks for this long.
    pub idle_timeout: Option<Duration>,
    /// Lets more urgent work evict the whole group, which then waits to be placed again.
    pub preemptible: Option<Grace>,
}

impl GroupSpec {
    /// Refuses bundles that are too many or too varied to be one group.
    pub(crate) fn check_size<'a>(bundles: impl Iterator<Item = &'a Bundle> + Clone) -> Result<()> {
        limits::check("bundles", bundles.clone().count(), limits::BUNDLES_PER_GROUP)?;
        let runs = bundles.dedup();
        let kinds = runs.clone().flat_map(|bundle| bundle.resources.iter()).map(|(resource, _)| resource).unique();
        limits::check("kinds of resource in a group", kinds.count(), limits::RESOURCES_PER_GROUP)?;
        let bytes = runs.map(|bundle| bundle.to_string().len() + 12 * bundle.resources.iter().count()).sum();
        limits::check("bytes in a group's bundles", bytes, limits::STORED_SPEC_BYTES)
    }
}

/// The arguments of create-or-get.
#[derive(Clone, Debug, Default)]
pub struct GroupRequest {
    pub spec: GroupSpec,
    /// The group that the caller runs in.
    pub current: Option<GroupId>,
    /// Whether the current group, if there is one, wins over `spec`.
    pub inherit: bool,
    /// `None` makes a detached group.
    pub owner: Option<OwnerId>,
    /// A repeated request with the same id gets the outcome of the first.
    pub request_id: Option<String>,
    /// Refuse a group that cannot fit the present nodes even when they are idle.
    pub fail_if_infeasible: bool,
}

/// What create-or-get did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Created,
    Existing,
    Inherited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    Pending,
    Ready,
    Repairing,
    Removed,
}

/// A group's id or name.
pub type GroupRef = Reference<GroupId>;
