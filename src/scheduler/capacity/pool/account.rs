//! What one namespace has booked in a pool, measured against its quota.

use crate::{
    model::{Quota, Resource},
    scheduler::capacity::Sums,
};

#[derive(Default, PartialEq, Debug)]
pub struct Account {
    pub quota: Quota,
    /// All that it has booked, and what is held for its requests that have evicted others.
    pub total: Sums,
    /// The part of the total that is only held, and not booked yet.
    pub held: Sums,
    /// The part that cannot be preempted.
    pub firm: Sums,
    /// The part that bundles and actors have, which do not give way as leases do.
    pub lasting: Sums,
    /// The part whose work has been told to end.
    pub leaving: Sums,
}

impl Account {
    pub fn is_empty(&self) -> bool {
        self.quota.is_empty() && self.total.is_empty()
    }

    pub fn guarantee(&self, resource: &Resource) -> i128 {
        self.quota.guarantee.get(resource).0.into()
    }

    pub fn booked(&self, resource: &Resource) -> i128 {
        self.total.get(resource) - self.held.get(resource)
    }

    pub fn staying(&self, resource: &Resource) -> i128 {
        self.total.get(resource) - self.leaving.get(resource)
    }

    /// How much of the guarantee other namespaces must leave to its work that cannot be preempted.
    pub fn unused_guarantee(&self, resource: &Resource) -> i128 {
        (self.guarantee(resource) - self.firm.get(resource)).max(0)
    }

    /// Finds a resource whose limit `need` would pass, if the namespace had `used` already.
    pub fn limit_passed_by(&self, need: &Sums, used: impl Fn(&Resource) -> i128) -> Option<&Resource> {
        let mut limits = self.quota.limit.named().filter(|(resource, _)| need.get(resource) > 0);
        limits.find(|(it, limit)| used(it) + need.get(it) > limit.0.into()).map(|(resource, _)| resource)
    }

    /// Whether the guarantee names any of `resources`, and covers `used` for all of those that it names.
    pub fn is_within_guarantee(&self, resources: &Sums, used: impl Fn(&Resource) -> i128) -> bool {
        let mut named = self.quota.guarantee.iter().filter(|(resource, _)| resources.get(resource) > 0).peekable();
        named.peek().is_some() && named.all(|(resource, guarantee)| used(resource) <= guarantee.0.into())
    }

    /// Whether the namespace would still be within its guarantee with `need` added.
    pub fn is_entitled_to(&self, need: &Sums) -> bool {
        self.is_within_guarantee(need, |resource| self.staying(resource) + need.get(resource))
    }
}
