//! Quotas and evictions on the wire.

use smol_str::SmolStr;

use super::{api, values::*};
use crate::model::{Error, Eviction, Grace, LeaseId, Quota, Resources, Result, limits, views::QuotaView};

/// Returns `None` for work that is not preemptible.
pub fn grace_from(is_preemptible: bool, grace: Option<prost_types::Duration>) -> Result<Option<Grace>> {
    match (is_preemptible, grace) {
        (false, None) => Ok(None),
        (false, Some(_)) => Err(Error::invalid("only preemptible work has a grace time")),
        (true, None) => Ok(Some(Grace::default())),
        (true, Some(_)) => Ok(Some(Grace(duration_from(grace, "the grace time")?.unwrap_or_default()))),
    }
}

pub fn grace_to(grace: Option<Grace>) -> Option<prost_types::Duration> {
    duration_to(grace.map(|grace| grace.0))
}

pub fn eviction_from(api::Eviction { lease, cause, grace }: api::Eviction) -> Result<(LeaseId, Eviction)> {
    Ok((LeaseId(lease), Eviction { cause, grace: grace_from(true, grace)?.unwrap_or_default() }))
}

pub fn eviction_to(lease: LeaseId, Eviction { cause, grace }: Eviction) -> api::Eviction {
    api::Eviction { lease: lease.0, cause, grace: grace_to(Some(grace)) }
}

pub fn quota_from(
    api::SetQuotaRequest { namespace, guarantee, limit }: api::SetQuotaRequest,
) -> Result<(SmolStr, Quota)> {
    limits::check_name("namespace", &namespace)?;
    let quota = Quota {
        guarantee: Resources::new(guarantee).map_err(|error| error.within("the guarantee"))?.trimmed(),
        limit: Resources::new(limit).map_err(|error| error.within("the limit"))?,
    };
    quota.check().map(|()| (namespace.into(), quota))
}

pub fn quota_to(namespace: &str, Quota { guarantee, limit }: &Quota) -> api::SetQuotaRequest {
    api::SetQuotaRequest { namespace: namespace.into(), guarantee: resources_to(guarantee), limit: resources_to(limit) }
}

impl From<QuotaView> for api::Quota {
    fn from(QuotaView { namespace, quota, used }: QuotaView) -> Self {
        let api::SetQuotaRequest { namespace, guarantee, limit } = quota_to(&namespace, &quota);
        let used = used.into_iter().map(|(resource, amount)| (resource.to_string(), amount)).collect();
        Self { namespace, guarantee, limit, used }
    }
}
