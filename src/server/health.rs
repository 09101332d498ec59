//! The one source of truth about health: a watchdog on the loop, which `CheckAlive` and `grpc.health.v1` both read.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::role::{Role, Shared};
use crate::wire::{
    api::{agent_service_server, cluster_service_server, job_service_server, placement_group_service_server},
    health::{Reporter, State},
};

pub const SERVICES: [&str; 4] = [
    agent_service_server::SERVICE_NAME,
    cluster_service_server::SERVICE_NAME,
    job_service_server::SERVICE_NAME,
    placement_group_service_server::SERVICE_NAME,
];

/// Looks are counted, and not time, so that a pause of the whole process does not make the loop seem stuck.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const LOOKS_UNTIL_STUCK: u32 = 7;

#[derive(Default)]
pub struct Health {
    turns: AtomicU64,
    is_stuck: AtomicBool,
}

impl Health {
    /// The loop calls this on every turn, and turns at least four times a second.
    pub fn pulse(&self) {
        self.turns.fetch_add(1, Relaxed);
    }

    pub fn turns(&self) -> u64 {
        self.turns.load(Relaxed)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    pub fn is_ready(&self, role: &Role) -> bool {
        role.takes_calls() && !self.is_stuck()
    }
}

/// Runs until shutdown begins, after which nothing can report the server as ready again.
pub async fn watch(shared: Arc<Shared>, reporter: Reporter) {
    let (health, mut roles) = (&shared.health, shared.role.subscribe());
    let (mut last_turns, mut looks_without_turn) = (0, 0);
    loop {
        let role = roles.borrow_and_update().clone();
        let turns = health.turns();
        let has_stood_still = std::mem::replace(&mut last_turns, turns) == turns && matches!(role, Role::Leader(_));
        looks_without_turn = if has_stood_still { looks_without_turn + 1 } else { 0 };
        let is_stuck = looks_without_turn >= LOOKS_UNTIL_STUCK;
        if health.is_stuck.swap(is_stuck, Relaxed) != is_stuck {
            tracing::warn!("the loop {}", if is_stuck { "is stuck" } else { "turns again" });
        }
        reporter.report(State { is_live: !is_stuck, is_ready: health.is_ready(&role) });
        if matches!(role, Role::Stopping) {
            return;
        }
        drop(role);
        _ = tokio::time::timeout(LOOK_INTERVAL, roles.changed()).await;
    }
}
