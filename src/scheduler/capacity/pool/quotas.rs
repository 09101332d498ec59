//! Keeps each namespace within its limit, and off what is guaranteed to the others.

use std::fmt::Write;

use smol_str::SmolStr;

use super::{Pool, QueueClass, Request, Tenant, Waiter};
use crate::{
    model::{Amount, Quota, Resource, Shortage, WaitingKind, WaitingReason, views::QuotaView},
    scheduler::capacity::Sums,
};

/// Why a quota holds a request back.
pub(super) enum Refusal<'a> {
    Limit(&'a Resource),
    /// A request ahead of it waits for room under the limit, and would never get that if small ones kept taking it.
    Behind(&'a Resource),
    Guarantee(&'a Resource),
}

impl Pool {
    pub fn set_quota(&mut self, namespace: &SmolStr, quota: Quota) {
        self.ledger.set_quota(namespace, quota);
        self.shares.note_change(&(namespace.clone(), None));
        self.changes.hosts = self.note_change();
    }

    pub fn quota(&self, namespace: &str) -> QuotaView {
        let account = self.ledger.account(namespace);
        let mut used = account.total.clone();
        used.add(&account.held, -1);
        QuotaView { namespace: namespace.into(), quota: account.quota.clone(), used: used.to_amounts() }
    }

    pub fn namespaces_with_quota(&self) -> impl Iterator<Item = &SmolStr> {
        self.ledger.accounts().filter(|(_, account)| !account.quota.is_empty()).map(|(namespace, _)| namespace)
    }

    /// The guarantees of all namespaces together.
    pub fn guaranteed(&self) -> &Sums {
        self.ledger.guaranteed()
    }

    pub fn over_quota_count(&self) -> usize {
        self.queues[QueueClass::OverQuota as usize].len()
    }

    /// Whether the quotas let the tenant book this much more.
    pub fn admits(&self, tenant: &Tenant, need: &Sums) -> bool {
        self.refusal_of(tenant, need).is_none()
    }

    fn refusal_of(&self, tenant: &Tenant, need: &Sums) -> Option<Refusal<'_>> {
        let account = self.ledger.account(&tenant.namespace);
        let limit = account.limit_passed_by(need, |resource| account.total.get(resource)).map(Refusal::Limit);
        limit.or_else(|| self.ledger.guarantee_taken_by(tenant, need, self.hosts.capacity()).map(Refusal::Guarantee))
    }

    pub(super) fn quota_refusal(&self, waiter: Waiter) -> Option<Refusal<'_>> {
        let request @ Request { tenant, need, .. } = &self.requests[&waiter];
        if self.holds.has(waiter) {
            // What is held for it has been counted already. It may still wait for its own namespace's victims.
            let account = self.ledger.account(&tenant.namespace);
            return account.limit_passed_by(need, |resource| account.booked(resource)).map(Refusal::Limit);
        }
        self.refusal_of(tenant, need).or_else(|| {
            let mut ahead = self.waiting_for_limit(&tenant.namespace);
            let awaited = ahead
                .find(|(other, resource)| self.requests[other].position < request.position && need.get(resource) > 0);
            awaited.map(|(_, resource)| Refusal::Behind(resource))
        })
    }

    /// Lists the namespace's first requests that its limit holds back only until leases end, with what they lack.
    pub(super) fn waiting_for_limit(&self, namespace: &str) -> impl Iterator<Item = (Waiter, &Resource)> {
        let account = self.ledger.account(namespace);
        let front = if account.quota.limit.is_empty() { &[] } else { self.shares.front(namespace) };
        front.iter().filter_map(move |waiter| {
            let Request { need, class, .. } = self.requests.get(waiter)?;
            let lacking = account.limit_passed_by(need, |resource| account.total.get(resource))?;
            let would_fit = account.limit_passed_by(need, |resource| account.lasting.get(resource)).is_none();
            (*class == QueueClass::OverQuota && would_fit).then_some((*waiter, lacking))
        })
    }

    pub(super) fn explain_quota(&self, waiter: Waiter) -> Option<WaitingReason> {
        let Request { tenant, need, .. } = &self.requests[&waiter];
        let account = self.ledger.account(&tenant.namespace);
        let refusal = self.quota_refusal(waiter)?;
        let (Refusal::Limit(resource) | Refusal::Behind(resource) | Refusal::Guarantee(resource)) = refusal;
        let show = |steps| format!("{resource}={}", resource.show(Amount::sum_to_f64(steps)));
        let (needed, used) = (need.get(resource), account.total.get(resource));
        let limit = account.quota.limit.get(resource).0.into();
        let mut message = format!("waiting for quota: it needs {}, and ", show(needed));
        let namespace = &tenant.namespace;
        _ = match refusal {
            Refusal::Limit(_) if needed > limit => {
                write!(message, "namespace {namespace:?} may never have more than {}", show(limit))
            }
            Refusal::Limit(_) => {
                write!(message, "namespace {namespace:?} has {} of its limit of {}", show(used), show(limit))
            }
            Refusal::Behind(_) => {
                write!(message, "a larger request of namespace {namespace:?} is ahead in line for its limit")
            }
            Refusal::Guarantee(_) => {
                let to_others = show(self.guaranteed().get(resource) - account.guarantee(resource));
                write!(message, "{to_others} is guaranteed to other namespaces; only preemptible work may borrow that")
            }
        };
        let left = if matches!(refusal, Refusal::Limit(_)) { (limit - used).max(0) } else { 0 };
        let [needed, available] = [needed, left].map(Amount::sum_to_f64);
        let shortage = Some(Shortage { resource: resource.clone(), needed, available });
        Some(WaitingReason { shortage, ..WaitingKind::Quota.because(message) })
    }
}
