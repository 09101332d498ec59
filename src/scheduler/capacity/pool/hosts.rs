//! The hosts of one pool: what each has, what is booked there and what is claimed.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use itertools::Either;
use rustc_hash::FxHashMap;

use super::{QueuePosition, Waiter};
use crate::{
    model::{NodeId, NodeSpec, Resource},
    scheduler::capacity::{Capacity, Demand, Share, Slot, Sums},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Open,
    /// Its agent has not said what it holds, so what is free there is not known.
    Away,
    Draining,
}

/// What capacity is booked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Bundle,
    Lease,
}

/// A node in the cluster's pool, or a bundle in a group's.
#[derive(Debug)]
pub struct Host {
    pub node: NodeId,
    pub spec: Arc<NodeSpec>,
    pub presence: Presence,
    pub total: Capacity,
    /// The total, less the bundles.
    pub unreserved: Capacity,
    /// The total, less the bundles and the leases.
    pub free: Capacity,
    pub(super) claims: Vec<HostClaim>,
    /// What is held for requests that have evicted others.
    pub(super) holds: Vec<(Waiter, Share)>,
}

/// The part of a claim that lies on one host.
#[derive(Debug)]
pub(super) struct HostClaim {
    pub waiter: Waiter,
    pub position: QueuePosition,
    pub share: Share,
    /// Whether new leases must respect the claim too. They need not while other bundles are in its way, since stopping
    /// tasks would not help then.
    pub binds_leases: bool,
    /// Requests whose arrival number is at most this may ignore the claim.
    pub exempt_up_to_arrival: u64,
}

/// Who is asking for capacity, which decides the claims that it must respect.
#[derive(Clone, Copy, Debug)]
pub struct Requester {
    pub waiter: Waiter,
    pub position: QueuePosition,
    pub usage: Use,
}

impl HostClaim {
    pub fn binds(&self, requester: Requester) -> bool {
        self.position < requester.position
            && requester.position.arrival > self.exempt_up_to_arrival
            && (self.binds_leases || requester.usage == Use::Bundle)
    }
}

/// Which capacity to look at.
#[derive(Clone, Copy, Debug)]
pub enum View {
    /// What can be had now.
    Free(Requester),
    /// What is not booked, whoever has claimed it or holds it.
    FreeIgnoringClaims,
    /// What can be had once the present tasks have ended.
    Unreserved(Requester),
    /// What can be had once the present groups have ended too.
    Total(Requester),
    /// All that there is, whoever has claimed it.
    TotalIgnoringClaims,
}

impl View {
    fn is_of_free(self) -> bool {
        matches!(self, Self::Free(_) | Self::FreeIgnoringClaims)
    }
}

impl Host {
    pub fn new(node: NodeId, spec: Arc<NodeSpec>, total: Capacity, presence: Presence) -> Self {
        Self {
            node,
            spec,
            presence,
            unreserved: total.clone(),
            free: total.clone(),
            total,
            claims: Vec::new(),
            holds: Vec::new(),
        }
    }

    pub(super) fn is_in(&self, view: View) -> bool {
        self.presence == Presence::Open || (self.presence == Presence::Away && !view.is_of_free())
    }

    pub(super) fn capacity(&self, view: View, beside: Option<&Vec<Share>>) -> Cow<'_, Capacity> {
        let (capacity, requester, beside) = match view {
            View::Free(requester) => (&self.free, Some(requester), None),
            View::FreeIgnoringClaims => (&self.free, None, None),
            View::Unreserved(requester) => {
                (&self.unreserved, Some(requester), beside.filter(|_| requester.usage == Use::Lease))
            }
            View::Total(requester) => (&self.total, Some(requester), beside),
            View::TotalIgnoringClaims => (&self.total, None, beside),
        };
        let claimed = self.claims.iter().filter(|claim| requester.is_some_and(|requester| claim.binds(requester)));
        let held = self.holds.iter().filter(|(holder, _)| matches!(view, View::Free(it) if it.waiter != *holder));
        let mut capacity = Cow::Borrowed(capacity);
        for share in
            claimed.map(|claim| &claim.share).chain(held.map(|(_, share)| share)).chain(beside.into_iter().flatten())
        {
            capacity.to_mut().add(share, -1);
        }
        capacity
    }

    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Hosts with GPUs come last, so that work that needs none goes elsewhere first.
    fn search_order(&self, slot: Slot) -> SearchOrder {
        (self.total.amounts.has(&Resource::Gpu), slot)
    }
}

type SearchOrder = (bool, Slot);

#[derive(Debug, Default)]
pub struct Hosts {
    slots: Vec<Option<Host>>,
    all: BTreeSet<SearchOrder>,
    /// For each resource, the hosts with any of it free. In a busy cluster there are few.
    with_free: FxHashMap<Resource, BTreeSet<SearchOrder>>,
    capacity: Sums,
}

impl Hosts {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// What all of the hosts have together.
    pub fn capacity(&self) -> &Sums {
        &self.capacity
    }

    pub fn get(&self, slot: Slot) -> Option<&Host> {
        self.slots.get(slot as usize)?.as_ref()
    }

    pub(super) fn get_mut(&mut self, slot: Slot) -> Option<&mut Host> {
        self.slots.get_mut(slot as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Host)> {
        (0..).zip(&self.slots).filter_map(|(slot, host)| Some((slot, host.as_ref()?)))
    }

    pub(super) fn is_out_of(&self, resource: &Resource) -> bool {
        self.with_free.get(resource).is_none_or(BTreeSet::is_empty)
    }

    pub(super) fn with_free_gpus(&self) -> impl Iterator<Item = (Slot, &Host)> {
        self.with_free.get(&Resource::Gpu).into_iter().flatten().filter_map(|(_, slot)| Some((*slot, self.get(*slot)?)))
    }

    pub fn vacant_slot(&self) -> Slot {
        let has_gap = self.all.len() < self.slots.len();
        has_gap.then(|| self.slots.iter().position(Option::is_none)).flatten().unwrap_or(self.slots.len()) as Slot
    }

    pub(super) fn insert(&mut self, slot: Slot, host: Host) {
        if self.slots.len() <= slot as usize {
            self.slots.resize_with(slot as usize + 1, || None);
        }
        self.all.insert(host.search_order(slot));
        self.capacity.add_resources(&host.total.amounts, 1);
        for (resource, _) in host.total.amounts.iter() {
            self.with_free.entry(resource.clone()).or_default().insert(host.search_order(slot));
        }
        self.slots[slot as usize] = Some(host);
    }

    pub(super) fn remove(&mut self, slot: Slot) -> Option<Host> {
        let host = self.slots.get_mut(slot as usize)?.take()?;
        self.all.remove(&host.search_order(slot));
        self.capacity.add_resources(&host.total.amounts, -1);
        for (resource, _) in host.total.amounts.iter() {
            if let Some(hosts) = self.with_free.get_mut(resource) {
                hosts.remove(&host.search_order(slot));
            }
        }
        Some(host)
    }

    /// Frees the share, or with a sign of -1 books it. Nothing happens if the host has been removed.
    pub(super) fn adjust(&mut self, slot: Slot, share: &Share, usage: Use, sign: i64) {
        let Some(Some(host)) = self.slots.get_mut(slot as usize) else { return };
        host.free.add(share, sign);
        if usage == Use::Bundle {
            host.unreserved.add(share, sign);
        }
        for (resource, _) in share.resources.iter() {
            let Some(hosts) = self.with_free.get_mut(resource) else { continue };
            match host.free.amounts.has(resource) {
                true => hosts.insert(host.search_order(slot)),
                false => hosts.remove(&host.search_order(slot)),
            };
        }
    }

    /// The hosts that might suit the demand in this view, in the order in which to try them, starting at slot `from`.
    pub(super) fn likely(&self, demand: &Demand, view: View, from: Slot) -> impl Iterator<Item = (Slot, &Host)> {
        static NONE: BTreeSet<SearchOrder> = BTreeSet::new();
        let indexed = demand.floor.iter().map(|(resource, _)| self.with_free.get(resource).unwrap_or(&NONE));
        let narrowest = indexed.filter(|_| view.is_of_free()).min_by_key(|hosts| hosts.len());
        let hosts = narrowest.unwrap_or(&self.all);
        let from = from % self.slots.len().max(1) as Slot;
        let rotated = move |gpu| hosts.range((gpu, from)..(gpu, Slot::MAX)).chain(hosts.range((gpu, 0)..(gpu, from)));
        let slots = match demand.only_host {
            Some(slot) => Either::Left([slot].into_iter()),
            None => Either::Right([false, true].into_iter().flat_map(rotated).map(|(_, slot)| *slot)),
        };
        slots.filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// The host's capacity in this view, if the demand may use it.
    pub(super) fn offer<'a>(slot: Slot, host: &'a Host, demand: &Demand, view: View) -> Option<Cow<'a, Capacity>> {
        (host.is_in(view) && demand.allows(slot, host.node, &host.spec))
            .then(|| host.capacity(view, demand.beside.get(&slot)))
    }
}
