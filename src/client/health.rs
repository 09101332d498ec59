//! The health check, which needs no token.

use std::time::Duration;

use crate::{
    model::Result,
    transport::{Settings, dial::Connection, first_to_answer},
    wire::{
        api::{CheckAliveRequest, CheckAliveResponse, cluster_service_client::ClusterServiceClient},
        check_revision,
    },
};

/// Asks whether a server at any of the addresses is ready.
pub async fn check_alive(settings: &Settings, timeout: Duration) -> Result<CheckAliveResponse> {
    first_to_answer(&settings.addresses, timeout, |address, round| async move {
        let connection = Connection::open(address, &settings.security, round).await?;
        match ClusterServiceClient::new(connection.channel.clone()).check_alive(CheckAliveRequest::default()).await {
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
