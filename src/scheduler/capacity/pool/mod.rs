//! Capacity, and the queue of requests for it. The cluster is a pool of nodes, and each group is a pool of bundles.
//!
//! When capacity changes, only the requests at the front of the queue are tried at once. A *sweep* tries the others in
//! slices, and waits twenty times as long as it has worked, so that a long queue cannot slow anything else.

mod attempt;
mod claims;
mod devices;
mod explain;
mod find;
mod hosts;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

pub use explain::Subject;
pub use find::{Booking, Found};
pub use hosts::{Host, Hosts, Presence, Requester, Use, View};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use self::{attempt::Search, claims::Claim};
use super::placement::{Demand, Share, Slot};
use crate::model::{ActorId, GroupId, Resource, Resources, Time};
use crate::scheduler::ids::KeyId;

/// After a change, this many requests of each `QueueClass` are tried at once. The others wait for the sweep.
const FRONT_LENGTH: usize = 8;
const SWEEP_SLICE: usize = 256;
const LEAST_SWEEP_REST: Duration = Duration::from_millis(2);

/// How long to wait after work that gained nothing. It is about twenty times as long as the work took.
fn rest_after(steps: u64) -> Duration {
    Duration::from_nanos(steps * 150)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Waiter {
    Group(GroupId),
    Key(KeyId),
    /// Its members are booked as bundles are, since they do not give way as leases do.
    Actor(ActorId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A group has lost bundles. That goes before everything else.
    Repair,
    Ordinary,
}

/// Decides a request's position in the queue, before its time of arrival does. The lesser goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    pub purpose: Purpose,
    pub priority: Reverse<i32>,
    /// Keys of one priority share evenly because the one with the fewest leases goes first.
    pub leases: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    pub precedence: Precedence,
    pub arrival: u64,
}

/// The first few requests of each class are tried at once, so that many of one class do not delay another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum QueueClass {
    Groups,
    Keys,
    Infeasible,
}

/// Counts the changes to a pool. Comparing versions shows whether anything has changed since a request was last tried.
type Version = u64;

struct Request {
    position: QueuePosition,
    demand: Arc<Demand>,
    class: QueueClass,
    tried_at: Version,
    /// The version at which it was last checked for whether it would fit if the hosts were idle.
    classified_at: Version,
    rests_until: Time,
    claim: Claim,
    search: Search,
}

#[derive(Default)]
pub struct Pool {
    hosts: Hosts,
    requests: FxHashMap<Waiter, Request>,
    queues: [BTreeMap<QueuePosition, Waiter>; 3],
    /// The requests to try next.
    to_try: BTreeMap<QueuePosition, Waiter>,
    /// The requests whose long search is under way.
    searching: BTreeMap<QueuePosition, Waiter>,
    may_search: bool,
    claim_reviews: BTreeSet<(Time, Waiter)>,
    changes: Changes,
    sweep: Sweep,
    is_front_due: bool,
    arrivals: u64,
    /// Counts bookings and releases.
    activity: u64,
    /// Where the next lease that prefers to spread starts looking.
    spread_from: Slot,
}

#[derive(Default)]
struct Changes {
    latest: Version,
    hosts: Version,
    /// When a bundle or a claim last went away, which may leave room for another claim.
    layout: Version,
    freed: FxHashMap<Resource, Version>,
    /// The resources that some request has lacked since they were last freed. The end of a lease wakes the queue only
    /// if it frees one of these.
    awaited: FxHashSet<Resource>,
}

#[derive(Default)]
struct Sweep {
    /// The last position that the present round has reached.
    reached: Option<QueuePosition>,
    another_round: bool,
    rests_until: Time,
    /// How many steps its latest slice took.
    steps: u64,
}

impl Waiter {
    fn usage(self) -> Use {
        match self {
            Self::Group(_) | Self::Actor(_) => Use::Bundle,
            Self::Key(_) => Use::Lease,
        }
    }

    fn class(self) -> QueueClass {
        match self {
            Self::Group(_) | Self::Actor(_) => QueueClass::Groups,
            Self::Key(_) => QueueClass::Keys,
        }
    }
}

impl Request {
    /// Whether anything has happened since its last try that could make another succeed.
    fn is_stale(&self, changes: &Changes) -> bool {
        let freed = |resource| changes.freed.get(resource).is_some_and(|version| *version > self.tried_at);
        self.tried_at == 0
            || changes.hosts > self.tried_at
            || (self.class != QueueClass::Infeasible && self.demand.total.keys().any(freed))
    }
}

impl Pool {
    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn add_host(&mut self, slot: Slot, host: Host) {
        self.hosts.insert(slot, host);
        self.changes.hosts = self.note_change();
    }

    pub fn remove_host(&mut self, slot: Slot) {
        let claims = self.hosts.remove(slot).into_iter().flat_map(|host| host.claims);
        claims.map(|claim| claim.waiter).dedup().for_each(|waiter| self.drop_claim(waiter));
        self.changes.hosts = self.note_change();
    }

    pub fn set_presence(&mut self, slot: Slot, presence: Presence) {
        if let Some(host) = self.hosts.get_mut(slot) {
            host.presence = presence;
            self.changes.hosts = self.note_change();
        }
    }

    /// Books what is known to be in use, whether or not it is free.
    pub fn book(&mut self, slot: Slot, share: &Share, usage: Use) {
        self.activity += 1;
        self.hosts.adjust(slot, share, usage, -1);
    }

    pub fn release(&mut self, slot: Slot, share: &Share, usage: Use) {
        self.activity += 1;
        self.hosts.adjust(slot, share, usage, 1);
        if usage == Use::Bundle || share.resources.iter().any(|(resource, _)| self.changes.awaited.contains(resource)) {
            self.note_freed(&share.resources);
        }
        if usage == Use::Bundle {
            self.changes.layout = self.changes.latest;
        }
    }

    /// Queues a request, in place of any earlier one of the waiter's.
    pub fn request(&mut self, waiter: Waiter, demand: Arc<Demand>, precedence: Precedence) {
        self.withdraw(waiter);
        self.arrivals += 1;
        let position = QueuePosition { precedence, arrival: self.arrivals };
        let class = waiter.class();
        let claim = Claim::default();
        let search = Search::default();
        let request =
            Request { position, demand, class, tried_at: 0, classified_at: 0, rests_until: Time::ZERO, claim, search };
        self.requests.insert(waiter, request);
        self.queues[class as usize].insert(position, waiter);
        self.to_try.insert(position, waiter);
    }

    pub fn withdraw(&mut self, waiter: Waiter) {
        self.drop_claim(waiter);
        if let Some(request) = self.requests.remove(&waiter) {
            for queue in [&mut self.queues[request.class as usize], &mut self.to_try, &mut self.searching] {
                queue.remove(&request.position);
            }
            // Another request may have moved up to the front.
            self.is_front_due |= self.queues[request.class as usize].len() >= FRONT_LENGTH;
        }
    }

    pub fn precedence(&self, waiter: Waiter) -> Option<Precedence> {
        self.requests.get(&waiter).map(|request| request.position.precedence)
    }

    pub fn demand(&self, waiter: Waiter) -> Option<&Demand> {
        self.requests.get(&waiter).map(|request| &*request.demand)
    }

    pub fn waiters(&self) -> impl Iterator<Item = Waiter> {
        self.queues.iter().kmerge().map(|(_, waiter)| *waiter)
    }

    /// Lists the scheduling keys at the front of the queue.
    pub fn first_keys(&self) -> impl Iterator<Item = KeyId> {
        self.queues[QueueClass::Keys as usize].values().take(FRONT_LENGTH).filter_map(|waiter| match waiter {
            Waiter::Key(key) => Some(*key),
            Waiter::Group(_) | Waiter::Actor(_) => None,
        })
    }

    /// Lets a long search go on for one slice. Only a pass calls this, so that each new group does not pay for a slice
    /// too.
    pub fn allow_search(&mut self) {
        self.may_search = !self.searching.is_empty();
    }

    /// Books for the first request that fits, and takes it out of the queue. Stops trying once `steps` reaches `limit`.
    pub fn serve(&mut self, now: Time, steps: &mut u64, limit: u64) -> Option<(Waiter, Booking)> {
        self.review_claims(now, steps, limit);
        while *steps < limit {
            if std::mem::take(&mut self.is_front_due) {
                let front = self.queues.iter().flat_map(|class| class.iter().take(FRONT_LENGTH));
                self.to_try.extend(front.filter(|(_, waiter)| self.requests[waiter].is_stale(&self.changes)));
            }
            if self.to_try.is_empty() {
                self.continue_sweep(now);
            }
            let (waiter, booking) = match self.to_try.pop_first() {
                Some((_, waiter)) => (waiter, self.attempt(waiter, now, steps)),
                None => {
                    let waiter = *self.searching.values().next().filter(|_| std::mem::take(&mut self.may_search))?;
                    (waiter, self.continue_search(waiter, now, steps))
                }
            };
            let Some(booking) = booking else { continue };
            booking.iter().for_each(|(slot, share)| self.book(*slot, share, waiter.usage()));
            self.withdraw(waiter);
            return Some((waiter, booking));
        }
        None
    }

    /// When `serve` next has something to do, if nothing changes.
    pub fn deadline(&self) -> Option<Time> {
        if self.requests.is_empty() {
            return None;
        }
        if self.is_front_due || !self.to_try.is_empty() || !self.searching.is_empty() {
            return Some(Time::ZERO);
        }
        let sweep = (self.sweep.another_round || self.sweep.reached.is_some()).then_some(self.sweep.rests_until);
        sweep.into_iter().chain(self.claim_reviews.first().map(|(time, _)| *time)).min()
    }

    fn continue_sweep(&mut self, now: Time) {
        let sweep = &mut self.sweep;
        if sweep.steps > 0 && sweep.reached.is_some() {
            sweep.rests_until = sweep.rests_until.max(now + rest_after(sweep.steps));
        }
        sweep.steps = 0;
        if now < sweep.rests_until || !(sweep.reached.is_some() || std::mem::take(&mut sweep.another_round)) {
            return;
        }
        let start = sweep.reached.map_or(Bound::Unbounded, Bound::Excluded);
        let merged = self.queues.iter().map(|class| class.range((start, Bound::Unbounded))).kmerge();
        let slice = merged.take(SWEEP_SLICE).collect_vec();
        sweep.reached = slice.get(SWEEP_SLICE - 1).map(|(position, _)| **position);
        sweep.rests_until = now + LEAST_SWEEP_REST;
        self.to_try.extend(slice.into_iter().filter(|(_, waiter)| self.requests[waiter].is_stale(&self.changes)));
    }

    fn note_change(&mut self) -> Version {
        self.is_front_due = true;
        self.sweep.another_round |= self.queues.iter().any(|class| class.len() > FRONT_LENGTH);
        self.changes.latest += 1;
        self.changes.latest
    }

    fn note_freed(&mut self, resources: &Resources) {
        let version = self.note_change();
        for (resource, _) in resources.iter() {
            self.changes.freed.insert(resource.clone(), version);
            self.changes.awaited.remove(resource);
        }
    }

    fn request_mut(&mut self, waiter: Waiter) -> &mut Request {
        self.requests.get_mut(&waiter).expect("the waiter is queued")
    }
}
