//! `grpc.health.v1`, as servers and agents both serve it.

use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use crate::model::limits;

pub const LIVENESS: &str = "liveness";
pub const READINESS: [&str; 2] = ["", "readiness"];

pub fn service(reporter: &HealthReporter) -> HealthServer<HealthService> {
    HealthServer::new(HealthService::from_health_reporter(reporter.clone()))
        .max_decoding_message_size(limits::OPEN_CALL_BYTES)
}

pub async fn report(reporter: &HealthReporter, names: &[&str], is_serving: bool) {
    let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in names {
        reporter.set_service_status(name, status).await;
    }
}
