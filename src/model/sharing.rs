//! How namespaces share a cluster: quotas, and the eviction of preemptible work.

use std::time::Duration;

use super::{Error, Failure, FailureKind, Resources, Result, limits};

/// The time that evicted work gets between TERM and KILL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grace(pub Duration);

impl Default for Grace {
    fn default() -> Self {
        Self(Duration::from_secs(30))
    }
}

/// An order to end work, so that other work can have its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    /// This is a phrase such as "preempted by job-1".
    pub cause: String,
    pub grace: Grace,
}

impl Eviction {
    pub fn failure(&self) -> Failure {
        FailureKind::Preempted.because(&self.cause)
    }
}

/// What a namespace may book on the nodes. A resource that it does not name has no guarantee and no limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// Other namespaces can take this only with preemptible work, which is evicted when this one wants it.
    pub guarantee: Resources,
    pub limit: Resources,
}

impl Quota {
    pub fn is_empty(&self) -> bool {
        self.guarantee.is_empty() && self.limit.is_empty()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let kinds = self.guarantee.named().count().max(self.limit.named().count());
        limits::check("kinds of resource in a quota", kinds, limits::RESOURCES_PER_QUOTA)?;
        let Some((resource, limit)) = self.limit.named().find(|(it, limit)| self.guarantee.get(it) > *limit) else {
            return Ok(());
        };
        let [guarantee, limit] = [self.guarantee.get(resource), limit].map(|amount| resource.show(amount.to_f64()));
        Err(Error::invalid(format!("the guarantee of {resource}={guarantee} is above the limit of {resource}={limit}")))
    }
}
