//! The names in `grpc.health.v1` that servers and agents share.

use tonic_health::{ServingStatus, server::HealthReporter};

pub const LIVENESS: &str = "liveness";
pub const READINESS: [&str; 2] = ["", "readiness"];

pub async fn report(reporter: &HealthReporter, names: &[&str], is_serving: bool) {
    let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in names {
        reporter.set_service_status(name, status).await;
    }
}
