//! The watchdog on the loop. `CheckAlive` and `grpc.health.v1` both report what it finds.

use std::{sync::Arc, time::Duration};

use super::{context::Shared, role::Role};
use crate::{
    transport::health::{Reporter, State},
    wire::api::{
        actor_service_server, agent_service_server, cluster_service_server, job_service_server,
        placement_group_service_server, upload_service_server, value_service_server,
    },
};

pub const SERVICES: [&str; 7] = [
    actor_service_server::SERVICE_NAME,
    agent_service_server::SERVICE_NAME,
    cluster_service_server::SERVICE_NAME,
    job_service_server::SERVICE_NAME,
    placement_group_service_server::SERVICE_NAME,
    upload_service_server::SERVICE_NAME,
    value_service_server::SERVICE_NAME,
];

/// The watchdog counts checks instead of time, so that a pause of the whole process does not make the loop seem stuck.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const CHECKS_UNTIL_STUCK: u32 = 7;

/// Runs until shutdown begins, after which nothing can report the server as ready again.
pub async fn watch(shared: Arc<Shared>, reporter: Reporter) {
    let mut roles = shared.role.subscribe();
    let mut last_turns = 0;
    let mut checks_without_turn = 0;
    loop {
        let role = roles.borrow_and_update().clone();
        let turns = shared.monitor.turns();
        let has_stood_still = std::mem::replace(&mut last_turns, turns) == turns && matches!(role, Role::Leader(_));
        checks_without_turn = if has_stood_still { checks_without_turn + 1 } else { 0 };
        let is_stuck = checks_without_turn >= CHECKS_UNTIL_STUCK;
        if shared.monitor.set_stuck(is_stuck) {
            tracing::warn!("the loop {}", if is_stuck { "is stuck" } else { "turns again" });
        }
        reporter.report(State { is_live: !is_stuck, is_ready: shared.is_ready(&role) });
        if matches!(role, Role::Stopping) {
            return;
        }
        drop(role);
        _ = tokio::time::timeout(CHECK_INTERVAL, roles.changed()).await;
    }
}
