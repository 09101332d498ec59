//! Whether this server leads or stands by just now.

use std::sync::Arc;

use http::{HeaderValue, Request, Response, Version};
use tonic::body::Body;
use tower::ServiceExt;

use super::driver::Handle;
use crate::{
    model::{Address, Error, ErrorKind, Result},
    transport::dial::Connection,
};

/// Marks a call that a standby has forwarded, so that two standbys cannot pass it back and forth.
const FORWARDED: &str = "billet-forwarded";

#[derive(Clone)]
pub enum Role {
    /// The server is loading its store, or knows of no leader.
    Starting,
    Leader(Handle),
    Standby(Arc<Leader>),
    Stopping,
}

/// The leader, as a standby knows it.
pub struct Leader {
    pub address: Address,
    pub revision: i64,
    pub cluster_id: String,
    pub connection: Connection,
}

impl Role {
    pub fn takes_calls(&self) -> bool {
        matches!(self, Self::Leader(_) | Self::Standby(_))
    }

    /// Passes a request on to the leader.
    pub async fn forward(&self, mut request: Request<Body>) -> Result<Response<Body>> {
        let is_forwarded = request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1")).is_some();
        *request.version_mut() = Version::HTTP_2;
        match self {
            Self::Standby(leader) if !is_forwarded => {
                leader.connection.channel.clone().oneshot(request).await.map_err(|_| self.refusal())
            }
            _ => Err(self.refusal()),
        }
    }

    pub fn refusal(&self) -> Error {
        ErrorKind::Unavailable.because(match self {
            Self::Starting => "the server is loading its store or has no leader; try again",
            Self::Leader(_) => "the server's loop is stuck",
            Self::Standby(_) => "the leader is changing; try again",
            Self::Stopping => "the server is shutting down",
        })
    }
}
