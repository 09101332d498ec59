//! Calls that show what runs, what it prints and what has happened.

use futures_util::Stream;

use super::{Client, REPLY_BYTES, detached::stub};
use crate::{
    model::Result,
    wire::api::{self, cluster_service_client::ClusterServiceClient},
};

impl Client {
    /// Names a job or an actor, or with `index` one of its tasks or members. An empty `id_or_name` stands for all work.
    pub fn target(&self, id_or_name: &str, index: Option<u64>) -> api::Target {
        api::Target { id_or_name: id_or_name.into(), namespace: self.settings.namespace.clone(), index }
    }

    /// Lists up to `limit` running tasks, calls and actors, the oldest first.
    pub async fn tasks(&self, target: api::Target, limit: u32) -> Result<api::ListTasksResponse> {
        self.list_tasks(api::ListTasksRequest { target: Some(target), limit, stacks: false }).await
    }

    /// Does what `tasks` does, and gets the stack of each too.
    pub async fn stacks(&self, target: api::Target, limit: u32) -> Result<api::ListTasksResponse> {
        self.list_tasks(api::ListTasksRequest { target: Some(target), limit, stacks: true }).await
    }

    async fn list_tasks(&self, request: api::ListTasksRequest) -> Result<api::ListTasksResponse> {
        let request = &request;
        self.call(|service| async move { stub(service).list_tasks(request.clone()).await }).await
    }

    /// Streams the latest output of a job or an actor, and with `follow` goes on until that has ended.
    pub fn logs(
        &self,
        target: api::Target,
        follow: bool,
    ) -> impl Stream<Item = Result<api::StreamLogsResponse>> + use<> {
        let request = api::StreamLogsRequest { target: Some(target), follow, ..Default::default() };
        let open = |service, request| async move { stub(service).stream_logs(request).await };
        self.clone().resuming(request, open, |request, response: &api::StreamLogsResponse| {
            request.positions.extend(response.positions.clone())
        })
    }

    /// Lists the latest events, the oldest first.
    pub async fn events(&self) -> Result<Vec<api::Event>> {
        let list = |service| async move {
            let mut stub = ClusterServiceClient::new(service).max_decoding_message_size(REPLY_BYTES);
            stub.list_events(api::ListEventsRequest {}).await
        };
        Ok(self.call(list).await?.events)
    }
}
