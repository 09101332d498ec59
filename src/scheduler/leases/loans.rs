//! Loans of CPU to keys for which their pool has none.
//!
//! A task lends to its descendants, since it might otherwise wait for them for ever. It does so whether or not it is
//! waiting, which the server cannot know. A *blocked* lease, whose task waits for its owner to read, lends to other
//! owners' keys.

use std::collections::{BTreeSet, VecDeque};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    LeaseManager,
    lease::{Loan, Place},
};
use crate::{
    model::{Amount, LeaseId, NodeId, Resource, Resources, Time, limits},
    scheduler::{
        capacity::{Demand, Tenant},
        ids::{Ids, KeyId, PoolId},
    },
};

/// At most this many blocked leases are considered as lenders, for one key or in one tick.
const BLOCKED_LENDERS: usize = 64;

#[derive(Default)]
pub struct Loans {
    blocked: BTreeSet<LeaseId>,
    /// The keys that are to look for a loan in the next pass.
    candidates: VecDeque<KeyId>,
    /// The keys that found CPU to borrow, but lacked something else on its node.
    refused: BTreeSet<KeyId>,
    /// For each lender with no CPU to spare, the keys that wait for it to be repaid.
    waiting_borrowers: FxHashMap<LeaseId, VecDeque<KeyId>>,
    /// The same pairs of lender and key, so that no key is queued twice.
    waiting_pairs: FxHashSet<(LeaseId, KeyId)>,
    /// The lenders that have been repaid since the last pass.
    repaid: Vec<LeaseId>,
}

impl Loans {
    pub fn unblock(&mut self, lease: LeaseId) {
        self.blocked.remove(&lease);
    }

    fn next_borrower(&mut self, lender: LeaseId) -> Option<KeyId> {
        let key = self.waiting_borrowers.get_mut(&lender)?.pop_front()?;
        self.waiting_pairs.remove(&(lender, key));
        Some(key)
    }
}

/// Asks the caller to book the rest of the borrower's resources on the lender's node.
pub struct LoanRequest<'a> {
    pub key: KeyId,
    pub lease: LeaseId,
    pub tenant: &'a Tenant,
    pub pool: PoolId,
    pub demand: &'a Demand,
    pub lender: &'a Place,
    pub rest: Resources,
}

impl LeaseManager {
    pub fn mark_blocked(&mut self, node: NodeId, lease: LeaseId) {
        if self.entry_on(node, lease).is_some() {
            self.loans.blocked.insert(lease);
        }
    }

    /// Has the next pass look for a loan for the key, if there is any lease that it could borrow from.
    pub fn queue_for_loan(&mut self, key: KeyId) {
        if !self.loans.blocked.is_empty() || self.ancestors(self.entries[&key].key.owner).next().is_some() {
            self.loans.candidates.push_back(key);
        }
    }

    pub fn add_loan_candidates(&mut self, keys: impl IntoIterator<Item = KeyId>) {
        self.loans.candidates.extend(keys);
    }

    /// Retries the keys that were refused, since nothing wakes them when the other resource that they need is freed.
    pub fn retry_loans(&mut self) {
        self.loans.candidates.extend(std::mem::take(&mut self.loans.refused));
    }

    /// Lists the pools in which a blocked lease has CPU to lend.
    pub fn pools_with_blocked_cpu(&self) -> Vec<PoolId> {
        let lenders = self.loans.blocked.iter().filter(|id| self.spare_cpu(**id) > Amount::ZERO).take(BLOCKED_LENDERS);
        lenders.filter_map(|id| self.lease(*id)).map(|lease| lease.place.pool).unique().collect()
    }

    /// The CPU that the lease has not lent.
    pub fn spare_cpu(&self, lender: LeaseId) -> Amount {
        self.entry_of(lender).map_or(Amount::ZERO, |entry| Amount(entry.key.cpu().0 - entry.leases[&lender].lent.0))
    }

    /// Starts leases on borrowed CPU, from one lender or for one key. Returns false if there is none to start.
    pub fn arrange_loans(
        &mut self,
        ids: &mut Ids,
        now: Time,
        mut book: impl FnMut(LoanRequest) -> Option<Place>,
    ) -> bool {
        let mut borrow = |manager: &mut Self, key, lender| {
            let id = LeaseId(ids.next());
            let Some((place, loan)) = manager.book_loan(key, id, lender, &mut book) else { return false };
            manager.start_lease(key, id, place, Some(loan), now);
            true
        };
        while let Some(lender) = self.loans.repaid.pop() {
            if self.lend_to_waiting(lender, &mut borrow) {
                return true;
            }
        }
        while let Some(key) = self.loans.candidates.pop_front() {
            let lenders = self.lenders_for(key);
            if lenders.iter().any(|lender| borrow(self, key, *lender)) {
                return true;
            }
            if lenders.iter().any(|lender| self.spare_cpu(*lender) > Amount::ZERO) {
                self.loans.refused.insert(key);
            }
            for lender in lenders {
                self.wait_for_repayment(key, lender);
            }
        }
        false
    }

    fn lenders_for(&self, key: KeyId) -> Vec<LeaseId> {
        let Some(entry) = self.entry(key).filter(|entry| entry.leases_wanted > 0 && entry.key.can_borrow_cpu()) else {
            return Vec::new();
        };
        let blocked = self.loans.blocked.iter().copied().filter(|lease| {
            // A blocked lease does not lend to its own owner, whose other tasks would block too.
            self.entry_of(*lease).is_some_and(|lender| lender.key.owner != entry.key.owner)
                && self.loans_in_a_row(*lease) < limits::LOANS_IN_A_ROW
        });
        self.ancestors(entry.key.owner).map(|(id, _)| id).chain(blocked.take(BLOCKED_LENDERS)).collect()
    }

    /// How many leases the CPU has passed through on its way to this one.
    fn loans_in_a_row(&self, lease: LeaseId) -> usize {
        std::iter::successors(Some(lease), |lease| Some(self.lease(*lease)?.borrowed?.lender)).count() - 1
    }

    fn wait_for_repayment(&mut self, key: KeyId, lender: LeaseId) {
        let has_lent = self.lease(lender).is_some_and(|lender| lender.lent > Amount::ZERO);
        if has_lent && self.loans.waiting_pairs.insert((lender, key)) {
            self.loans.waiting_borrowers.entry(lender).or_default().push_back(key);
        }
    }

    /// Lends to the waiting keys in turn, for as long as the lender has CPU to spare. Returns whether it lent any.
    fn lend_to_waiting(&mut self, lender: LeaseId, mut borrow: impl FnMut(&mut Self, KeyId, LeaseId) -> bool) -> bool {
        let mut has_lent = false;
        let mut refused = Vec::new();
        while self.spare_cpu(lender) > Amount::ZERO
            && let Some(key) = self.loans.next_borrower(lender)
        {
            if self.entry(key).is_none_or(|entry| entry.leases_wanted == 0) {
                continue;
            }
            if borrow(self, key, lender) {
                has_lent = true;
            } else {
                refused.push(key);
            }
        }
        for key in refused {
            self.loans.refused.insert(key);
            self.wait_for_repayment(key, lender);
        }
        has_lent
    }

    fn book_loan(
        &self,
        key: KeyId,
        borrower: LeaseId,
        lender: LeaseId,
        book: impl FnOnce(LoanRequest) -> Option<Place>,
    ) -> Option<(Place, Loan)> {
        let entry = self.entry(key).filter(|_| self.room_under_cap(key) != Some(0))?;
        let lease = self.lease(lender).filter(|lease| !lease.pipeline.is_empty())?;
        let loan = Some(self.loan_for(entry.key.cpu(), lender)).filter(|loan| loan.cpu > Amount::ZERO)?;
        let rest = loan.remaining_need(&entry.key.need.resources);
        let (tenant, pool, demand) = (&entry.tenant, entry.key.pool, &*entry.demand);
        let place = book(LoanRequest { key, lease: borrower, tenant, pool, demand, lender: &lease.place, rest })?;
        Some((place, loan))
    }

    /// As much of the wanted CPU as the lender can spare.
    pub fn loan_for(&self, wanted: Amount, lender: LeaseId) -> Loan {
        Loan { lender, cpu: self.spare_cpu(lender).min(wanted) }
    }

    pub(super) fn lend(&mut self, Loan { lender, cpu }: Loan) {
        if let Some(lease) = self.lease_mut(lender) {
            lease.lent.0 += cpu.0;
        }
        self.mark_changed(lender);
    }

    /// Removes an ended lease from the lenders, and repays the CPU that it had borrowed.
    pub(super) fn end_loans_of(&mut self, id: LeaseId, borrowed: Option<Loan>) {
        self.loans.unblock(id);
        for key in self.loans.waiting_borrowers.remove(&id).unwrap_or_default() {
            self.loans.waiting_pairs.remove(&(id, key));
        }
        if let Some(Loan { lender, cpu }) = borrowed
            && let Some(lease) = self.lease_mut(lender)
        {
            lease.lent.0 -= cpu.0;
            self.loans.repaid.push(lender);
            self.mark_changed(lender);
        }
    }
}

impl Loan {
    /// What a task with this need must still book.
    pub fn remaining_need(self, need: &Resources) -> Resources {
        let mut rest = need.clone();
        rest.add(&Resources::of(Resource::Cpu, self.cpu), -1);
        rest
    }
}
