//! Exchanges the GPUs of a new booking for free ones that suit its holder better.

use itertools::Itertools;

use super::{Host, Pool, Presence, Use};
use crate::{
    model::{Devices, NodeId},
    scheduler::capacity::placement::{Demand, Share, Slot},
};

/// This limits the cost of a grant in a large cluster. Hosts are always tried in one order, so the same few come up
/// again.
const HOSTS_COMPARED: usize = 64;

impl Pool {
    /// Moves a lease's booking to the devices that cost least, if they cost less than those that it has.
    pub fn prefer_devices<C: Ord>(
        &mut self,
        (slot, share): &mut (Slot, Share),
        demand: &Demand,
        cost: impl Fn(NodeId, u16) -> C,
    ) {
        let Some(booked) = self.hosts.get(*slot) else { return };
        let cost_of = |host: &Host, devices: &Devices| devices.iter().map(|device| cost(host.node, *device)).max();
        let present_cost = cost_of(booked, &share.devices);
        let each = share.resources.share_of_each_gpu().0 as i32;

        self.hosts.adjust(*slot, share, Use::Lease, 1);
        // The booking stays on its host if a hint chose that host. It never moves to a host that a waiting request has
        // claimed.
        let may_move = !demand.takes_turns && demand.first_choice.is_none();
        let candidates = self.hosts.with_free_gpus().take(HOSTS_COMPARED).filter(|(other, host)| {
            (may_move || other == slot)
                && host.presence == Presence::Open
                && host.claims.is_empty()
                && !host.has_holds()
                && demand.allows(*other, host.node, &host.spec)
                && host.free.fit(&share.resources).is_some()
        });
        let choices = candidates.map(|(other, host)| {
            let with_room = (0..).zip(&host.free.devices).filter(|(_, left)| **left >= each);
            // Among devices of equal cost the fullest is taken, which keeps the others whole.
            let cheapest = with_room.sorted_by_key(|(device, left)| (cost(host.node, *device), **left));
            let devices: Devices = cheapest.map(|(device, _)| device).take(share.devices.len()).sorted().collect();
            (cost_of(host, &devices), other, devices)
        });
        let best = choices.min().filter(|(cost, ..)| *cost < present_cost);
        if let Some((_, other, devices)) = best {
            *slot = other;
            share.devices = devices;
            self.note_freed(&share.resources);
        }
        self.book(*slot, share, Use::Lease);
    }
}
