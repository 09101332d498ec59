//! Capacity, and the queue of requests for it. The cluster is a pool of nodes, and each group is a pool of bundles.
//!
//! When capacity changes, only the requests at the front of the queue are tried at once. A *sweep* tries the others in
//! slices, and waits twenty times as long as it has worked, so that a long queue cannot slow anything else.
//!
//! | File | Job |
//! | --- | --- |
//! | `hosts`, `find`, `devices` | The hosts, and which of them a demand gets |
//! | `attempt`, `claims`, `explain` | One try at a request, what it claims while it waits, and why it does |
//! | `ledger`, `account` | Whose each booking is |
//! | `shares`, `rivals`, `quotas` | Whose turn it is, when a lease gives way, and what a namespace may book |
//! | `eviction`, `holds` | What a request evicts, and the capacity that is then kept for it |

mod account;
mod attempt;
mod claims;
mod devices;
mod eviction;
mod explain;
mod find;
mod holds;
mod hosts;
mod ledger;
mod quotas;
mod rivals;
mod shares;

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
pub use ledger::{Holding, Occupant, Tenant};
pub use rivals::Incumbent;
use rustc_hash::{FxHashMap, FxHashSet};
pub use shares::Standing;

use self::{attempt::Search, claims::Claim, holds::Holds, ledger::Ledger, shares::Shares};
use super::{Demand, Share, Slot, Sums};
use crate::model::{ActorId, GroupId, Resource, Resources, Time};
use crate::scheduler::ids::KeyId;

/// What it costs the caller to start a lease or a member on one share of a booking.
const BOOKING_STEPS: u64 = 1500;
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
    /// Capacity is held for it.
    Evicting,
    /// A group has lost bundles.
    Repair,
    /// It is within its namespace's guarantee.
    Guaranteed,
    Ordinary,
}

/// Decides a request's position in the queue, before its time of arrival does. The lesser goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    pub purpose: Purpose,
    pub priority: Reverse<i32>,
    pub standing: Standing,
    /// A program's keys share evenly because the one with the fewest leases goes first.
    pub leases: usize,
}

impl Precedence {
    pub fn new(purpose: Purpose, priority: i32, leases: usize) -> Self {
        Self { purpose, priority: Reverse(priority), standing: Standing::LAST, leases }
    }
}

/// What serving a pool's queue has come to.
pub enum Served {
    Booked(Waiter, Booking),
    /// The request does not fit, and there is work that it might evict.
    MayEvict(Waiter),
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
    OverQuota,
}

/// Counts the changes to a pool. Comparing versions shows whether anything has changed since a request was last tried.
type Version = u64;

struct Request {
    /// The precedence that it was queued with. Fair shares and holds move its position forward from there.
    precedence: Precedence,
    position: QueuePosition,
    tenant: Tenant,
    demand: Arc<Demand>,
    /// The demand's total.
    need: Sums,
    keeps_turn: bool,
    /// How many bookings its last plan of evictions was for, and when it may make another.
    planned_for: usize,
    plans_after: Time,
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
    ledger: Ledger,
    shares: Shares,
    holds: Holds,
    requests: FxHashMap<Waiter, Request>,
    queues: [BTreeMap<QueuePosition, Waiter>; 4],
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
        self.drop_holds_on(slot);
        let claims = self.hosts.remove(slot).into_iter().flat_map(|host| host.claims);
        claims.map(|claim| claim.waiter).dedup().for_each(|waiter| self.drop_claim(waiter));
        self.changes.hosts = self.note_change();
    }

    pub fn set_presence(&mut self, slot: Slot, presence: Presence) {
        self.drop_holds_on(slot);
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

    /// Records whose a booked share is.
    pub fn occupy(&mut self, occupant: Occupant, holding: Holding) {
        if holding.share.resources.iter().next().is_some() {
            self.shares.note_change(&holding.tenant.program_id());
            self.ledger.insert(occupant, holding);
        }
    }

    /// Takes an occupant out of the ledger. Its share is released separately, unless its host is gone.
    pub fn vacate(&mut self, occupant: Occupant) {
        if let Some(holding) = self.ledger.remove(occupant) {
            self.shares.note_change(&holding.tenant.program_id());
        }
    }

    /// Takes note that the occupant has been told to end, so that nothing else is evicted in its place.
    pub fn mark_leaving(&mut self, occupant: Occupant) {
        self.ledger.mark_leaving(occupant);
    }

    /// Queues a request, in place of any earlier one of the waiter's.
    pub fn request(&mut self, waiter: Waiter, tenant: Tenant, demand: Arc<Demand>, precedence: Precedence) {
        self.dequeue(waiter);
        let need = Sums::from(&demand.total);
        if self.holds.is_for_other_need(waiter, &need) {
            self.keep_holds(waiter, 0);
        }
        self.arrivals += 1;
        let position = QueuePosition { precedence, arrival: self.arrivals };
        let class = waiter.class();
        let request = Request {
            precedence,
            position,
            tenant,
            demand,
            need,
            keeps_turn: false,
            planned_for: 0,
            plans_after: Time::ZERO,
            class,
            tried_at: 0,
            classified_at: 0,
            rests_until: Time::ZERO,
            claim: Claim::default(),
            search: Search::default(),
        };
        self.shares.insert(waiter, &request);
        self.requests.insert(waiter, request);
        self.queues[class as usize].insert(position, waiter);
        self.to_try.insert(position, waiter);
        self.update_position(waiter);
    }

    pub fn withdraw(&mut self, waiter: Waiter) {
        self.dequeue(waiter);
        self.keep_holds(waiter, 0);
    }

    fn dequeue(&mut self, waiter: Waiter) {
        self.drop_claim(waiter);
        if let Some(request) = self.requests.remove(&waiter) {
            for queue in [&mut self.queues[request.class as usize], &mut self.to_try, &mut self.searching] {
                queue.remove(&request.position);
            }
            // Another request may have moved up to the front.
            self.is_front_due |= self.queues[request.class as usize].len() >= FRONT_LENGTH;
            self.shares.remove(&request);
            if request.class == QueueClass::OverQuota {
                self.wake_those_behind(&request.demand);
            }
        }
    }

    fn move_in_queue(&mut self, waiter: Waiter, precedence: Precedence) {
        let request = self.requests.get_mut(&waiter).expect("the waiter is queued");
        let before = request.position;
        request.position.precedence = precedence;
        for queue in [&mut self.queues[request.class as usize], &mut self.to_try, &mut self.searching] {
            if queue.remove(&before).is_some() {
                queue.insert(request.position, waiter);
            }
        }
        if request.position < before {
            self.try_again(waiter);
        } else if request.class == QueueClass::OverQuota || !request.claim.booking.is_empty() {
            let demand = request.demand.clone();
            self.wake_those_behind(&demand);
        }
        self.move_claim(waiter);
    }

    /// Has the requests tried again that one with this demand may have held back.
    fn wake_those_behind(&mut self, demand: &Demand) {
        demand.shapes.iter().for_each(|shape| self.note_freed(&shape.bundle.resources));
    }

    fn try_again(&mut self, waiter: Waiter) {
        if let Some(request) = self.requests.get_mut(&waiter) {
            request.tried_at = 0;
            self.to_try.insert(request.position, waiter);
        }
    }

    fn try_in_next_sweep(&mut self, waiter: Waiter) {
        self.request_mut(waiter).tried_at = 0;
        self.sweep.another_round = true;
    }

    /// Whether the request would fit once present tasks have ended, if these bundles were gone. Returns its place then.
    pub fn place_without(&mut self, waiter: Waiter, bundles: &[(Slot, Share)]) -> Option<Booking> {
        bundles.iter().for_each(|(slot, share)| self.hosts.adjust(*slot, share, Use::Bundle, 1));
        let found =
            self.hosts.find(&self.requests[&waiter].demand, View::Unreserved(self.requester(waiter)), 0, &mut 0);
        bundles.iter().for_each(|(slot, share)| self.hosts.adjust(*slot, share, Use::Bundle, -1));
        found.booking()
    }

    /// Lists the groups under repair that would fit idle hosts, in the order of the queue.
    pub fn repairs(&self) -> impl Iterator<Item = Waiter> {
        let first = self.queues[QueueClass::Groups as usize]
            .iter()
            .take_while(|(at, _)| at.precedence.purpose <= Purpose::Repair);
        first.filter(|(at, _)| at.precedence.purpose == Purpose::Repair).map(|(_, waiter)| *waiter)
    }

    pub fn precedence(&self, waiter: Waiter) -> Option<Precedence> {
        self.requests.get(&waiter).map(|request| request.precedence)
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
    pub fn serve(&mut self, now: Time, steps: &mut u64, limit: u64) -> Option<Served> {
        self.review_claims(now, steps, limit);
        while *steps < limit {
            self.update_fronts(steps);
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
            let Some(booking) = booking else {
                let request = &self.requests[&waiter];
                if request.class != QueueClass::Infeasible && self.may_evict(request) {
                    return Some(Served::MayEvict(waiter));
                }
                continue;
            };
            booking.iter().for_each(|(slot, share)| self.book(*slot, share, waiter.usage()));
            *steps += BOOKING_STEPS * booking.len() as u64;
            self.dequeue(waiter);
            self.use_hold(waiter, &booking);
            return Some(Served::Booked(waiter, booking));
        }
        None
    }

    /// When `serve` next has something to do, if nothing changes.
    pub fn deadline(&self) -> Option<Time> {
        if self.requests.is_empty() {
            return None;
        }
        if self.is_front_due || self.shares.has_changed() || !self.to_try.is_empty() || !self.searching.is_empty() {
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

    /// Checks that all that is booked is in the ledger, and that the requests are listed where they belong.
    #[cfg(test)]
    pub fn check(&self) {
        let mut free: BTreeMap<_, _> =
            self.hosts.iter().map(|(slot, host)| (slot, host.total.amounts.clone())).collect();
        for Holding { slot, share, .. } in self.ledger.holdings() {
            free.get_mut(slot).expect("an occupant has a host").add(&share.resources, -1);
        }
        assert!(
            self.hosts.iter().all(|(slot, host)| host.free.amounts.trimmed() == free[&slot].trimmed()),
            "the ledger"
        );
        let held = self.hosts.iter().map(|(_, host)| host.holds.len()).sum::<usize>();
        assert_eq!(held, self.holds.all().flatten().count());
        assert!(self.requests.iter().all(|(waiter, it)| self.queues[it.class as usize][&it.position] == *waiter));
        self.check_shares();
    }

    fn request_mut(&mut self, waiter: Waiter) -> &mut Request {
        self.requests.get_mut(&waiter).expect("the waiter is queued")
    }
}
