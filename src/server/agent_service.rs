//! `AgentService`.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};

use super::{
    context::Shared,
    streams::{self, Replies},
};
use crate::{
    model::NodeId,
    wire::api::{self, agent_service_server::AgentService},
};

pub struct Agents(pub Arc<Shared>);

#[tonic::async_trait]
impl AgentService for Agents {
    type JoinStream = Replies<api::JoinResponse>;

    async fn join(&self, request: Request<Streaming<api::JoinRequest>>) -> Result<Response<Self::JoinStream>, Status> {
        Ok(Response::new(streams::serve::<NodeId>(&self.0, request.into_inner())?))
    }
}
