//! Whose each booking in a pool is, with the sums that fair shares, quotas and evictions need.

use std::{cmp::Reverse, collections::BTreeSet, sync::LazyLock};

use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::account::Account;
use crate::{
    model::{ActorId, GroupId, JobSpec, LeaseId, OwnerId, Quota, Resource, records::GroupRecord},
    scheduler::capacity::{Share, Slot, Sums},
};

/// A namespace, and a root owner in it. All detached work of a namespace counts as one program.
pub type ProgramId = (SmolStr, Option<OwnerId>);

/// Whom a request or a booking is for.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub namespace: SmolStr,
    pub program: Option<OwnerId>,
    pub priority: i32,
    pub is_preemptible: bool,
}

impl Tenant {
    pub fn of_job(spec: &JobSpec, program: Option<OwnerId>) -> Self {
        let namespace = spec.namespace.as_str().into();
        Self { namespace, program, priority: spec.priority, is_preemptible: spec.preemptible.is_some() }
    }

    pub fn of_group(GroupRecord { spec, owner, .. }: &GroupRecord) -> Self {
        let namespace = spec.namespace.as_str().into();
        Self { namespace, program: *owner, priority: spec.priority, is_preemptible: spec.preemptible.is_some() }
    }

    pub fn program_id(&self) -> ProgramId {
        (self.namespace.clone(), self.program)
    }
}

/// What has booked a share of a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Occupant {
    Lease(LeaseId),
    Bundle(GroupId, u32),
    /// The one object of an actor, or a rank of a gang.
    Member(ActorId, u32),
    PoolMember(ActorId, u32),
}

impl Occupant {
    /// Whether evicting one of the two evicts the other.
    pub fn is_evicted_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Bundle(one, _), Self::Bundle(other, _)) => one == other,
            (Self::Member(one, _), Self::Member(other, _)) => one == other,
            _ => self == other,
        }
    }

    /// All ids come from one rising sequence, so a newer occupant has a higher number.
    fn number(self) -> u64 {
        match self {
            Self::Lease(LeaseId(number))
            | Self::Bundle(GroupId(number), _)
            | Self::Member(ActorId(number), _)
            | Self::PoolMember(ActorId(number), _) => number,
        }
    }
}

#[derive(Debug)]
pub struct Holding {
    pub tenant: Tenant,
    pub slot: Slot,
    pub share: Share,
}

#[derive(Default)]
pub struct Ledger {
    holdings: FxHashMap<Occupant, Holding>,
    accounts: FxHashMap<SmolStr, Account>,
    programs: FxHashMap<ProgramId, Sums>,
    /// What cannot be preempted and the unused guarantees, of all namespaces together.
    committed: Sums,
    guaranteed: Sums,
    /// The preemptible occupants in the order in which they are evicted: the lowest priority and the newest first.
    evictable: BTreeSet<(i32, Reverse<u64>, Occupant)>,
    /// The occupants that have been told to end.
    leaving: BTreeSet<Occupant>,
}

impl Ledger {
    pub fn account(&self, namespace: &str) -> &Account {
        static EMPTY: LazyLock<Account> = LazyLock::new(Account::default);
        self.accounts.get(namespace).unwrap_or(&EMPTY)
    }

    pub fn accounts(&self) -> impl Iterator<Item = (&SmolStr, &Account)> {
        self.accounts.iter()
    }

    pub fn of_program(&self, program: &ProgramId, resource: &Resource) -> i128 {
        self.programs.get(program).map_or(0, |sums| sums.get(resource))
    }

    pub fn guaranteed(&self) -> &Sums {
        &self.guaranteed
    }

    pub fn has_preemptible(&self) -> bool {
        !self.evictable.is_empty()
    }

    pub fn evictable(&self) -> impl Iterator<Item = (Occupant, &Holding)> {
        self.evictable.iter().map(|(.., occupant)| (*occupant, &self.holdings[occupant]))
    }

    pub fn leaving(&self) -> impl Iterator<Item = &Holding> {
        self.leaving.iter().map(|occupant| &self.holdings[occupant])
    }

    /// Finds a resource of which `need` would take what is guaranteed to others. `capacity` is what the hosts offer.
    pub fn guarantee_taken_by(&self, tenant: &Tenant, need: &Sums, capacity: &Sums) -> Option<&Resource> {
        let account = self.account(&tenant.namespace);
        let is_taken = |resource: &&Resource| {
            let beyond_own = need.get(resource) - account.unused_guarantee(resource);
            let is_owed_to_others = self.guaranteed.get(resource) > account.guarantee(resource);
            is_owed_to_others && beyond_own > 0 && self.committed.get(resource) + beyond_own > capacity.get(resource)
        };
        self.guaranteed.iter().filter(|_| !tenant.is_preemptible).map(|(resource, _)| resource).find(is_taken)
    }

    fn change_account(&mut self, namespace: &SmolStr, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(namespace.clone()).or_default();
        let mut count = |account: &Account, sign| {
            self.committed.add(&account.firm, sign);
            self.guaranteed.add_resources(&account.quota.guarantee, sign);
            for (resource, _) in account.quota.guarantee.iter() {
                self.committed.add_one(resource, sign * account.unused_guarantee(resource));
            }
        };
        count(account, -1);
        change(account);
        count(account, 1);
        if account.is_empty() {
            self.accounts.remove(namespace);
        }
    }

    pub fn set_quota(&mut self, namespace: &SmolStr, quota: Quota) {
        self.change_account(namespace, |account| account.quota = quota);
    }

    /// Counts capacity that is held for a request as if it were booked. A negative `times` takes that back.
    pub fn count_held(&mut self, tenant: &Tenant, need: &Sums, times: i128) {
        self.change_account(&tenant.namespace, |account| {
            account.total.add(need, times);
            account.held.add(need, times);
            account.firm.add(need, if tenant.is_preemptible { 0 } else { times });
        });
    }

    fn count(&mut self, occupant: Occupant, Holding { tenant, share, .. }: &Holding, sign: i128) {
        let amounts = &Sums::from(&share.resources);
        self.change_account(&tenant.namespace, |account| {
            account.total.add(amounts, sign);
            account.firm.add(amounts, if tenant.is_preemptible { 0 } else { sign });
            account.lasting.add(amounts, if matches!(occupant, Occupant::Lease(_)) { 0 } else { sign });
        });
        let of_program = self.programs.entry(tenant.program_id()).or_default();
        of_program.add(amounts, sign);
        if of_program.is_empty() {
            self.programs.remove(&tenant.program_id());
        }
    }

    pub fn insert(&mut self, occupant: Occupant, holding: Holding) {
        self.count(occupant, &holding, 1);
        if holding.tenant.is_preemptible {
            self.evictable.insert((holding.tenant.priority, Reverse(occupant.number()), occupant));
        }
        self.holdings.insert(occupant, holding);
    }

    pub fn remove(&mut self, occupant: Occupant) -> Option<Holding> {
        let holding = self.holdings.remove(&occupant)?;
        if self.leaving.remove(&occupant) {
            self.count_leaving(&holding.tenant.namespace, &holding.share, -1);
        }
        self.evictable.remove(&(holding.tenant.priority, Reverse(occupant.number()), occupant));
        self.count(occupant, &holding, -1);
        Some(holding)
    }

    pub fn mark_leaving(&mut self, occupant: Occupant) {
        let Some(Holding { tenant, share, .. }) = self.holdings.get(&occupant) else { return };
        if self.leaving.insert(occupant) {
            self.evictable.remove(&(tenant.priority, Reverse(occupant.number()), occupant));
            self.count_leaving(&tenant.namespace.clone(), &share.clone(), 1);
        }
    }

    fn count_leaving(&mut self, namespace: &SmolStr, share: &Share, sign: i128) {
        self.change_account(namespace, |account| account.leaving.add_resources(&share.resources, sign));
    }

    #[cfg(test)]
    pub fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.holdings.values()
    }
}
