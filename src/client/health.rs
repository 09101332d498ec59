//! The health check, which needs no token.

use std::time::Duration;

use super::Settings;
use crate::{
    model::Result,
    wire::{
        api::{CheckAliveRequest, CheckAliveResponse, cluster_service_client::ClusterServiceClient},
        check_revision,
        dial::Connection,
    },
};

/// Asks the addresses in turn whether a server there is ready, all within `timeout`.
pub async fn check_alive(settings: &Settings, timeout: Duration) -> Result<CheckAliveResponse> {
    let share = timeout / settings.addresses.len().max(1) as u32;
    settings
        .try_each(share, |address| async move {
            let connection = Connection::open(address, &settings.security).await?;
            match ClusterServiceClient::new(connection.channel.clone()).check_alive(CheckAliveRequest::default()).await
            {
                Ok(response) => Ok(response.into_inner()),
                Err(status) => Err(connection.diagnose(status).await),
            }
        })
        .await
}

impl CheckAliveResponse {
    /// Fails if the server speaks another revision of the protocol than this release.
    pub fn check_compatible(&self) -> Result<()> {
        check_revision(&format!("the server, version {},", self.version.escape_debug()), self.protocol_revision)
    }
}
