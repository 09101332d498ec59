//! The ids that only the scheduler knows, and the source of those that it gives out.

use crate::model::{ActorId, GroupId, messages::ClusterEpoch};

/// Stands for a scheduling key for as long as that has an entry in the lease manager. No id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PoolId {
    /// The pool whose hosts are the nodes.
    Cluster,
    /// The pool whose hosts are this group's bundles.
    Group(GroupId),
    /// The pool whose hosts are the ready members of this pool of actors.
    Actor(ActorId),
}

impl PoolId {
    /// The pool for work that runs in this group, or in none.
    pub fn of(group: Option<GroupId>) -> Self {
        group.map_or(Self::Cluster, Self::Group)
    }

    pub fn group(self) -> Option<GroupId> {
        match self {
            Self::Cluster | Self::Actor(_) => None,
            Self::Group(id) => Some(id),
        }
    }
}

/// Numbers groups, actors, routes, leases and detached jobs. The numbers rise across restarts too, since the epoch is
/// their upper half.
pub struct Ids {
    last: u64,
}

impl Ids {
    /// Each cluster starts at a number of its own, so that two which start in the same second share no ids.
    pub fn new(ClusterEpoch { cluster, epoch }: ClusterEpoch) -> Self {
        Self { last: epoch << 32 | cluster.0 >> 33 }
    }

    pub fn next(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    /// Whether this server or an earlier one can have given out the number.
    pub fn has_reached(&self, number: u64) -> bool {
        number <= self.last
    }
}
