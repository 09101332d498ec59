//! Capacity that is held for requests which have evicted others. Nobody else can book it, in whatever order the victims
//! end.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::{Booking, Pool, Request, Tenant, Waiter};
use crate::scheduler::capacity::{Slot, Sums};

/// A hold is given up once no victim has been left to wait for during this many ticks. Something has spoilt its plan.
const IDLE_TICKS: u32 = 4;

#[derive(Default)]
pub(super) struct Holds(BTreeMap<Waiter, Hold>);

struct Hold {
    tenant: Tenant,
    /// What each of the bookings takes.
    need: Sums,
    /// A key or a pool of actors may wait for several bookings.
    bookings: Vec<Booking>,
    idle_ticks: u32,
}

impl Holds {
    pub fn has(&self, waiter: Waiter) -> bool {
        self.0.contains_key(&waiter)
    }

    pub fn of(&self, waiter: Waiter) -> &[Booking] {
        self.0.get(&waiter).map_or(&[], |hold| &hold.bookings)
    }

    pub fn all(&self) -> impl Iterator<Item = &Booking> {
        self.0.values().flat_map(|hold| &hold.bookings)
    }

    pub fn is_for_other_need(&self, waiter: Waiter, need: &Sums) -> bool {
        self.0.get(&waiter).is_some_and(|hold| hold.need != *need)
    }
}

impl Pool {
    pub fn has_holds(&self) -> bool {
        !self.holds.0.is_empty()
    }

    pub(super) fn add_holds(&mut self, waiter: Waiter, bookings: Vec<Booking>) {
        let Request { tenant, need, .. } = &self.requests[&waiter];
        self.ledger.count_held(tenant, need, bookings.len() as i128);
        self.shares.note_change(&tenant.program_id());
        for (slot, share) in bookings.iter().flatten() {
            self.hosts.get_mut(*slot).expect("a bookable host exists").holds.push((waiter, share.clone()));
        }
        let new = || Hold { tenant: tenant.clone(), need: need.clone(), bookings: Vec::new(), idle_ticks: 0 };
        self.holds.0.entry(waiter).or_insert_with(new).bookings.extend(bookings);
        self.drop_claim(waiter);
        self.update_position(waiter);
        self.try_again(waiter);
    }

    fn drop_hold(&mut self, waiter: Waiter, position: usize) {
        let hold = self.holds.0.get_mut(&waiter).expect("the waiter has a hold");
        let booking = hold.bookings.swap_remove(position);
        self.ledger.count_held(&hold.tenant, &hold.need, -1);
        self.shares.note_change(&hold.tenant.program_id());
        if hold.bookings.is_empty() {
            self.holds.0.remove(&waiter);
            self.update_position(waiter);
        }
        for (slot, share) in &booking {
            let holds = &mut self.hosts.get_mut(*slot).expect("holds are dropped before their host").holds;
            let position = holds.iter().position(|(holder, held)| *holder == waiter && held == share);
            holds.swap_remove(position.expect("the hold is listed on its host"));
        }
        self.note_unclaimed(&booking);
    }

    /// Drops the hold that a new booking takes the place of.
    pub(super) fn use_hold(&mut self, waiter: Waiter, booking: &Booking) {
        let held = self.holds.of(waiter);
        let on_same_host = || held.iter().rposition(|held| held[0].0 == booking[0].0);
        if !held.is_empty() {
            self.drop_hold(waiter, held.iter().rposition(|held| held == booking).or_else(on_same_host).unwrap_or(0));
        }
    }

    pub(super) fn keep_holds(&mut self, waiter: Waiter, count: usize) {
        for position in (count..self.holds.of(waiter).len()).rev() {
            self.drop_hold(waiter, position);
        }
    }

    /// Has the requests that hold any of this host plan afresh.
    pub(super) fn drop_holds_on(&mut self, slot: Slot) {
        while let Some(&(waiter, _)) = self.hosts.get(slot).and_then(|host| host.holds.first()) {
            let position = self.holds.of(waiter).iter().position(|held| held.iter().any(|(at, _)| *at == slot));
            self.drop_hold(waiter, position.expect("the host's holds are listed"));
            self.try_again(waiter);
        }
    }

    /// This is called once in each tick.
    pub fn drop_idle_holds(&mut self) {
        let slots: FxHashSet<_> = self.ledger.leaving().map(|holding| holding.slot).collect();
        let mut idle = Vec::new();
        for (waiter, hold) in &mut self.holds.0 {
            let is_waiting = hold.bookings.iter().flatten().any(|(slot, _)| slots.contains(slot))
                || !self.ledger.account(&hold.tenant.namespace).leaving.is_empty();
            hold.idle_ticks = if is_waiting { 0 } else { hold.idle_ticks + 1 };
            if hold.idle_ticks >= IDLE_TICKS {
                idle.push(*waiter);
            }
        }
        for waiter in idle {
            self.keep_holds(waiter, 0);
            self.try_again(waiter);
        }
    }
}
