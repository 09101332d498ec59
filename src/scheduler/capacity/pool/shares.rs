//! Fair shares. At one priority the namespace that has least goes first, and in it the program that has least.
//!
//! Moving all of a program's requests with each lease would take too long. So only a few requests of each namespace,
//! its *front*, are placed in the queue by what their namespace and program have now. The others stand behind all fronts.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    ops::Bound,
};

use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smol_str::SmolStr;

use super::{Pool, Purpose, QueueClass, Request, Waiter, ledger::ProgramId};
use crate::{
    model::{OwnerId, Resource},
    scheduler::capacity::Sums,
};

/// A front has requests of this many programs, and for each this many kinds of request. With only one, a request that
/// cannot be served would keep the others from their turn.
const FRONT_WIDTH: usize = 4;

/// A part of a pool, in which all of the pool is 2^40.
pub type Fraction = u64;

/// What a request's namespace and program have. Less goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing(pub(super) Fraction, pub(super) Fraction);

impl Standing {
    pub(super) const FIRST: Self = Self(0, 0);
    pub const LAST: Self = Self(Fraction::MAX, Fraction::MAX);
}

/// Requests with the same priority and the same digest of their demand are of one kind.
type Kind = (Reverse<i32>, u64);
/// Programs that have equally much take turns by the second number.
type Turn = (Fraction, u64);

#[derive(Default)]
pub(super) struct Shares {
    /// Each program's requests, by their kind, their leases and their arrival.
    waiting: BTreeMap<(ProgramId, Kind, (usize, u64)), Waiter>,
    /// The programs that have requests, with how many.
    programs: BTreeMap<ProgramId, (Turn, usize)>,
    by_turn: BTreeSet<(SmolStr, Turn, Option<OwnerId>)>,
    last_turn: u64,
    fronts: FxHashMap<SmolStr, Vec<Waiter>>,
    changed: BTreeSet<ProgramId>,
}

fn key_of(Request { tenant, demand, need, precedence, position, .. }: &Request) -> (ProgramId, Kind, (usize, u64)) {
    let selector = demand.shapes.first().map(|shape| &shape.bundle.selector);
    let digest = FxBuildHasher.hash_one((need, selector, &demand.handler, tenant.is_preemptible));
    (tenant.program_id(), (precedence.priority, digest), (precedence.leases, position.arrival))
}

impl Shares {
    pub fn is_contested(&self) -> bool {
        self.programs.len() > 1
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn front(&self, namespace: &str) -> &[Waiter] {
        self.fronts.get(namespace).map_or(&[], Vec::as_slice)
    }

    pub fn note_change(&mut self, program: &ProgramId) {
        if !self.waiting.is_empty() {
            self.changed.insert(program.clone());
        }
    }

    pub fn insert(&mut self, waiter: Waiter, request: &Request) {
        let program = request.tenant.program_id();
        self.waiting.insert(key_of(request), waiter);
        self.programs.entry(program.clone()).or_default().1 += 1;
        self.note_new_count(program);
    }

    pub fn remove(&mut self, request: &Request) {
        let program = request.tenant.program_id();
        self.waiting.remove(&key_of(request));
        let (turn, count) = self.programs.get_mut(&program).expect("its request was counted");
        *count -= 1;
        if *count == 0 {
            self.by_turn.remove(&(program.0.clone(), *turn, program.1));
            self.programs.remove(&program);
        }
        self.note_new_count(program);
    }

    /// A contest may have begun or ended, which concerns the other program too.
    fn note_new_count(&mut self, program: ProgramId) {
        if self.programs.len() <= 2 {
            self.changed.extend(self.programs.keys().cloned());
        }
        self.changed.insert(program);
    }

    fn set_fraction(&mut self, program: &ProgramId, fraction: Fraction) {
        let Some((turn, _)) = self.programs.get_mut(program) else { return };
        let was_listed = self.by_turn.remove(&(program.0.clone(), *turn, program.1));
        if !was_listed || turn.0 != fraction {
            self.last_turn += 1;
            *turn = (fraction, self.last_turn);
        }
        self.by_turn.insert((program.0.clone(), *turn, program.1));
    }

    fn choose_front(&self, namespace: &SmolStr) -> Vec<Waiter> {
        let programs = self.by_turn.range((namespace.clone(), Turn::default(), None)..);
        let programs = programs.take_while(|(of, ..)| of == namespace).take(FRONT_WIDTH);
        programs.flat_map(|(.., program)| self.first_of_each_kind((namespace.clone(), *program))).collect()
    }

    fn first_of_each_kind(&self, program: ProgramId) -> impl Iterator<Item = Waiter> {
        let first_from = |start| self.waiting.range((start, Bound::Unbounded)).next();
        let first = first_from(Bound::Included((program.clone(), (Reverse(i32::MAX), 0), (0, 0))));
        let firsts = std::iter::successors(first, move |((program, kind, _), _)| {
            first_from(Bound::Excluded((program.clone(), *kind, (usize::MAX, u64::MAX))))
        });
        firsts.take_while(move |((of, ..), _)| *of == program).take(FRONT_WIDTH).map(|(_, waiter)| *waiter)
    }
}

impl Pool {
    /// The largest part of the pool that `amount` gives for any of the resources. Counting only those that are in
    /// question keeps a team that has many GPUs from being last in line for CPUs.
    pub(super) fn fraction(&self, resources: &Sums, amount: impl Fn(&Resource) -> i128) -> Fraction {
        let capacity = self.hosts.capacity();
        let parts = resources.iter().map(|(it, _)| amount(it) as f64 / capacity.get(it).max(1) as f64);
        (parts.fold(0.0, f64::max) * (1u64 << 40) as f64) as Fraction
    }

    pub(super) fn standing(&self, program: &ProgramId, resources: &Sums) -> Standing {
        let account = self.ledger.account(&program.0);
        let of_program = self.fraction(resources, |resource| self.ledger.of_program(program, resource));
        Standing(self.fraction(resources, |resource| account.total.get(resource)), of_program)
    }

    /// Chooses a new front for each namespace that has changed.
    pub(super) fn update_fronts(&mut self, steps: &mut u64) {
        while let Some(program) = self.shares.changed.pop_first() {
            let namespace = &program.0;
            let needs_front = self.shares.is_contested() || !self.ledger.account(namespace).quota.is_empty();
            if needs_front {
                self.update_turns(&program);
            }
            if self.shares.changed.first().is_none_or(|(next, _)| next != namespace) {
                let front = if needs_front { self.shares.choose_front(namespace) } else { Vec::new() };
                *steps += 50 * front.len() as u64;
                self.replace_front(namespace, front);
            }
        }
    }

    fn update_turns(&mut self, program: &ProgramId) {
        // Turns are not kept up while one program waits alone without a quota, so that one may lack its turn.
        let alone = self.shares.programs.keys().next().filter(|_| !self.shares.is_contested()).cloned();
        let program = alone.as_ref().unwrap_or(program);
        let used = &self.ledger.account(&program.0).total;
        self.shares.set_fraction(program, self.standing(program, used).1);
    }

    fn replace_front(&mut self, namespace: &SmolStr, front: Vec<Waiter>) {
        let before = match front.is_empty() {
            true => self.shares.fronts.remove(namespace),
            false => self.shares.fronts.insert(namespace.clone(), front.clone()),
        };
        for waiter in before.into_iter().flatten().chain(front).sorted().dedup() {
            self.update_position(waiter);
            // What its namespace has freed may be all that it has waited for.
            if let Some(request) = self.requests.get(&waiter)
                && request.class == QueueClass::OverQuota
                && request.is_stale(&self.changes)
            {
                self.to_try.insert(request.position, waiter);
            }
        }
    }

    /// Moves a request to where it now belongs in the queue.
    pub(super) fn update_position(&mut self, waiter: Waiter) {
        let Some(request @ Request { tenant, need, .. }) = self.requests.get(&waiter) else { return };
        let is_in_front = self.shares.is_contested() && self.shares.front(&tenant.namespace).contains(&waiter);
        let mut precedence = request.precedence;
        if self.holds.has(waiter) {
            precedence.purpose = Purpose::Evicting;
        } else if precedence.purpose == Purpose::Ordinary {
            if is_in_front && self.ledger.account(&tenant.namespace).is_entitled_to(need) {
                precedence.purpose = Purpose::Guaranteed;
            }
            if request.keeps_turn {
                precedence.standing = Standing::FIRST;
            } else if is_in_front {
                precedence.standing = self.standing(&tenant.program_id(), need);
            }
        }
        if precedence != request.position.precedence {
            self.move_in_queue(waiter, precedence);
        }
    }

    #[cfg(test)]
    pub(super) fn check_shares(&self) {
        let listed: BTreeMap<_, _> = self.requests.iter().map(|(waiter, it)| (key_of(it), *waiter)).collect();
        assert_eq!(listed, self.shares.waiting);
        assert!(self.shares.by_turn.len() <= self.shares.programs.len());
        let mut fronts = self.shares.fronts.values().flatten();
        assert!(self.shares.has_changed() || fronts.all(|waiter| self.requests.contains_key(waiter)));
    }
}
