//! What this server is just now, and what its services share.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{HeaderValue, Request, Response, Version};
use tokio::sync::watch;
use tonic::body::Body;
use tower::ServiceExt;

use super::{
    Options,
    driver::{Driver, Handle},
    health::Health,
    metrics::Metrics,
};
use crate::{
    model::{Address, Error, ErrorKind, Result},
    wire::dial::Connection,
};

/// How long a call waits for a server that is starting or has no leader, before it is refused.
const PATIENCE: Duration = Duration::from_secs(1);
/// Marks a call that a standby has forwarded, so that two standbys cannot pass it back and forth.
const FORWARDED: &str = "billet-forwarded";

#[derive(Clone)]
pub enum Role {
    /// Loading its store, or without a leader.
    Starting,
    Leader(Handle),
    Standby(Arc<Leader>),
    Stopping,
}

/// The leader, as a standby knows it.
pub struct Leader {
    pub address: Address,
    pub term: i64,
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

pub struct Shared {
    pub options: Options,
    pub advertise: Address,
    pub role: watch::Sender<Role>,
    pub health: Health,
    pub metrics: Metrics,
    pub started: SystemTime,
}

impl Shared {
    /// The role, once it is known or the patience for that has run out.
    pub async fn settled_role(&self) -> Role {
        let mut roles = self.role.subscribe();
        _ = tokio::time::timeout(PATIENCE, roles.wait_for(|role| !matches!(role, Role::Starting))).await.is_ok();
        roles.borrow().clone()
    }

    pub fn handle(&self) -> Result<Handle> {
        match &*self.role.borrow() {
            Role::Leader(handle) => Ok(handle.clone()),
            role => Err(role.refusal()),
        }
    }

    /// See [`Handle::call`].
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Driver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.handle()?.call(work).await
    }
}
