//! What the server's services share.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::RwLock;
use tokio::sync::{Mutex, watch};

use super::{
    Options,
    driver::{Driver, Handle},
    loop_monitor::LoopMonitor,
    role::Role,
};
use crate::{
    model::{Address, Result, views::Totals},
    scheduler::Scheduler,
    transport::Token,
};

/// How long a call waits for a server that is starting or has no leader, before it is refused.
const ROLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Shared {
    pub options: Options,
    /// The present token. That in `options` is the one that the server started with.
    pub token: RwLock<Token>,
    pub advertise: Address,
    pub role: watch::Sender<Role>,
    pub monitor: Arc<LoopMonitor>,
    /// When the metrics last read the totals, and what they got.
    pub latest_totals: Mutex<Option<(Instant, Option<Totals>)>>,
    pub started: SystemTime,
}

impl Shared {
    /// Returns the role, after a short wait if it is not known yet.
    pub async fn settled_role(&self) -> Role {
        let mut roles = self.role.subscribe();
        _ = tokio::time::timeout(ROLE_TIMEOUT, roles.wait_for(|role| !matches!(role, Role::Starting))).await.is_ok();
        roles.borrow().clone()
    }

    pub fn is_ready(&self, role: &Role) -> bool {
        role.takes_calls() && !self.monitor.is_stuck()
    }

    pub fn handle(&self) -> Result<Handle> {
        match &*self.role.borrow() {
            Role::Leader(handle) => Ok(handle.clone()),
            role => Err(role.refusal()),
        }
    }

    /// Makes a call that may show some of the history. Its answer waits until the history is durable.
    pub async fn read_history<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Scheduler) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|driver| {
            driver.scheduler.store_history();
            read(&driver.scheduler)
        })
        .await
    }

    /// See [`Handle::call`].
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Driver) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.handle()?.call(work).await
    }
}
