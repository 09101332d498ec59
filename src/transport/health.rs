//! `grpc.health.v1`, as servers and agents both serve it.

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus};

use crate::model::limits;
use crate::wire::health::{
    HealthListRequest, HealthListResponse,
    health_server::{Health, HealthServer},
};

const LIVENESS: &str = "liveness";
const READINESS: [&str; 2] = ["", "readiness"];

#[derive(Clone, Copy, PartialEq)]
pub struct State {
    pub is_live: bool,
    pub is_ready: bool,
}

#[derive(Clone)]
pub struct Reporter {
    state: watch::Sender<State>,
    /// The names of services, which are ready when the process is.
    services: &'static [&'static str],
}

impl Reporter {
    /// Creates a reporter whose state is live and not ready.
    pub fn new(services: &'static [&'static str]) -> Self {
        Self { state: watch::Sender::new(State { is_live: true, is_ready: false }), services }
    }

    pub fn report(&self, state: State) {
        self.state.send_if_modified(|last| std::mem::replace(last, state) != state);
    }

    pub fn service(&self) -> HealthServer<Self> {
        HealthServer::new(self.clone()).max_decoding_message_size(limits::TOKENLESS_CALL_BYTES)
    }

    fn status(&self, name: &str) -> ServingStatus {
        let State { is_live, is_ready } = *self.state.borrow();
        let is_serving = match name {
            LIVENESS => is_live,
            _ if READINESS.contains(&name) || self.services.contains(&name) => is_ready,
            _ => return ServingStatus::ServiceUnknown,
        };
        if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing }
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl Health for Reporter {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        match self.status(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no service has this name")),
            status => Ok(Response::new(response(status))),
        }
    }

    async fn list(&self, _: Request<HealthListRequest>) -> Result<Response<HealthListResponse>, Status> {
        let names = [LIVENESS].iter().chain(&READINESS).chain(self.services);
        let statuses = names.map(|name| (name.to_string(), response(self.status(name)))).collect();
        Ok(Response::new(HealthListResponse { statuses }))
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let reporter = self.clone();
        let mut changes = self.state.subscribe();
        let statuses = async_stream::stream! {
            let mut last = None;
            loop {
                let status = reporter.status(&request.get_ref().service);
                if last.replace(status) != Some(status) {
                    yield Ok(response(status));
                }
                changes.changed().await.expect("this stream holds a sender");
            }
        };
        Ok(Response::new(statuses.boxed()))
    }
}
