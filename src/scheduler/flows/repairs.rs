//! Keeps groups under repair from waiting for each other's bundles for ever.

use itertools::Itertools;

use crate::{
    model::GroupId,
    scheduler::{
        Scheduler,
        capacity::{Share, Slot, Waiter},
    },
};

/// One tick looks at this many of the groups at the front of the queue.
const REPAIRS_EXAMINED: usize = 8;

impl Scheduler {
    /// If only later repairs are in a repair's way, they give up their bundles once nothing runs in them.
    pub(super) fn untangle_repairs(&mut self) {
        let repairs = self.pools.cluster().repairs().take(REPAIRS_EXAMINED);
        let mut repairs =
            repairs.filter_map(|it| if let Waiter::Group(id) = it { Some(id) } else { None }).collect_vec();
        if repairs.len() < 2 {
            return;
        }
        repairs.retain(|id| self.pools.change_cluster().place_without(Waiter::Group(*id), &[]).is_none());
        for (position, first) in repairs.iter().enumerate() {
            let idle = repairs[position + 1..].iter().copied().filter(|id| self.is_unused(*id)).collect_vec();
            if let Some(in_the_way) = self.fewest_in_the_way(*first, idle) {
                return in_the_way.into_iter().for_each(|id| self.give_up_bundles(id));
            }
        }
    }

    /// Finds those of the `others` without which the group would fit. The earliest are spared first.
    fn fewest_in_the_way(&mut self, id: GroupId, mut others: Vec<GroupId>) -> Option<Vec<GroupId>> {
        if others.is_empty() || !self.would_fit_without(id, &others) {
            return None;
        }
        for spared in others.clone() {
            let rest = others.iter().copied().filter(|other| *other != spared).collect_vec();
            if self.would_fit_without(id, &rest) {
                others = rest;
            }
        }
        Some(others)
    }

    fn would_fit_without(&mut self, id: GroupId, others: &[GroupId]) -> bool {
        let bundles = others.iter().flat_map(|other| self.groups[*other].record.shares());
        let bundles: Vec<(Slot, Share)> = bundles.map(|(_, node, share)| (self.nodes[node].slot, share)).collect();
        self.pools.change_cluster().place_without(Waiter::Group(id), &bundles).is_some()
    }

    /// A node that is away may be running anything.
    fn is_unused(&self, id: GroupId) -> bool {
        let has_members = self.actors.in_group(id).into_iter().any(|actor| !self.actors[actor].members.is_empty());
        !has_members
            && self.groups[id].record.shares().map(|(_, node, _)| node).unique().all(|node| {
                let mut leases = self.leases.on_node(node).filter_map(|lease| self.leases.lease(lease));
                self.nodes[node].is_reconciled && leases.all(|lease| lease.place.pool.group() != Some(id))
            })
    }
}
