//! Calls about quotas.

use super::{Client, REPLY_BYTES, Service};
use crate::{
    model::{Quota, Result},
    wire::{
        api::{self, cluster_service_client::ClusterServiceClient},
        quota_to,
    },
};

fn stub(service: Service) -> ClusterServiceClient<Service> {
    ClusterServiceClient::new(service).max_decoding_message_size(REPLY_BYTES)
}

impl Client {
    /// Replaces the namespace's quota. An empty one removes it.
    pub async fn set_quota(&self, namespace: &str, quota: &Quota) -> Result<api::Quota> {
        let response = self.call(|service| async { stub(service).set_quota(quota_to(namespace, quota)).await });
        Ok(response.await?.quota.unwrap_or_default())
    }

    /// All quotas, with what each namespace has booked.
    pub async fn quotas(&self) -> Result<Vec<api::Quota>> {
        Ok(self.call(|service| async { stub(service).list_quotas(api::ListQuotasRequest {}).await }).await?.quotas)
    }
}
