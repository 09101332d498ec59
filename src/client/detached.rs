//! Calls about detached jobs.

use bytes::Bytes;
use futures_util::Stream;
use prost::Message;
use tonic::{Response, Status, Streaming};

use super::{Client, Outage, REPLY_BYTES, Service, new_request_id};
use crate::{
    model::{Channel, JobId, JobSpec, Result, limits},
    wire::{
        api::{self, job_service_client::JobServiceClient, list_items_request::Filter},
        values::channel_to,
    },
};

pub(super) fn stub(service: Service) -> JobServiceClient<Service> {
    JobServiceClient::new(service).max_decoding_message_size(REPLY_BYTES)
}

impl Client {
    /// Stores a detached job, with a task for each payload.
    pub async fn submit(&self, spec: JobSpec, payloads: Vec<Bytes>) -> Result<api::Job> {
        let spec = Some((&self.settings.place(spec)).into());
        let request = &api::SubmitRequest { spec, payloads, request_id: new_request_id() };
        limits::check("bytes in a submission", request.encoded_len(), limits::SUBMISSION_BYTES)?;
        Ok(self
            .call(|service| async move { stub(service).submit(request.clone()).await })
            .await?
            .job
            .unwrap_or_default())
    }

    pub async fn job(&self, id: JobId) -> Result<api::Job> {
        let response = self
            .call(|service| async move { stub(service).get(api::JobServiceGetRequest { id: id.to_string() }).await });
        Ok(response.await?.job.unwrap_or_default())
    }

    /// Lists open and stored jobs, the oldest first.
    pub async fn jobs(&self) -> Result<Vec<api::Job>> {
        self.list_jobs(false).await
    }

    /// Lists those and the history of finished ones.
    pub async fn all_jobs(&self) -> Result<Vec<api::Job>> {
        self.list_jobs(true).await
    }

    async fn list_jobs(&self, all: bool) -> Result<Vec<api::Job>> {
        let mut jobs = Self::all_pages(|page_token| async move {
            let request = &api::JobServiceListRequest { page_size: 0, page_token, all };
            let page = self.call(|service| async move { stub(service).list(request.clone()).await }).await?;
            Ok((page.jobs, page.next_page_token))
        })
        .await?;
        jobs.sort_by_key(|job| job.submit_time.map(|time| time.seconds));
        Ok(jobs)
    }

    pub async fn cancel_job(&self, id: JobId) -> Result<api::Job> {
        let response =
            self.call(|service| async move { stub(service).cancel(api::CancelRequest { id: id.to_string() }).await });
        Ok(response.await?.job.unwrap_or_default())
    }

    /// Deletes a detached job that has ended, with its results and the output that nodes keep. Returns it as it was.
    pub async fn delete_job(&self, id: JobId) -> Result<api::Job> {
        let response =
            self.call(|service| async move { stub(service).delete(api::DeleteRequest { id: id.to_string() }).await });
        Ok(response.await?.job.unwrap_or_default())
    }

    /// Returns one page of a job's items. An empty `page_token` asks for the first page.
    pub async fn items(&self, id: JobId, filter: Filter, page_token: String) -> Result<api::ListItemsResponse> {
        let request = &api::ListItemsRequest { id: id.to_string(), filter: filter.into(), page_token };
        self.call(|service| async move { stub(service).list_items(request.clone()).await }).await
    }

    /// Streams a job's results. Each comes once, even if the server restarts.
    pub fn results(
        &self,
        request: api::StreamResultsRequest,
    ) -> impl Stream<Item = Result<api::StreamResultsResponse>> {
        let open = |service, request| async move { stub(service).stream_results(request).await };
        self.clone()
            .resuming(request, open, |request, response: &api::StreamResultsResponse| request.cursor = response.cursor)
    }

    /// Streams a task's output from its node. Use this when the task's result says that the output is kept there.
    pub fn output(
        &self,
        id: JobId,
        index: u64,
        channel: Channel,
    ) -> impl Stream<Item = Result<api::ReadOutputResponse>> {
        let request = api::ReadOutputRequest { id: id.to_string(), index, channel: channel_to(channel), offset: 0 };
        let open = |service, request| async move { stub(service).read_output(request).await };
        self.clone().resuming(request, open, |request, response: &api::ReadOutputResponse| {
            request.offset += response.data.len() as u64
        })
    }

    /// A stream that is opened again when it breaks. `advance` moves the request past each response.
    pub(super) fn resuming<Q: Clone, R, F>(
        self,
        mut request: Q,
        open: impl Fn(Service, Q) -> F,
        advance: impl Fn(&mut Q, &R),
    ) -> impl Stream<Item = Result<R>>
    where
        F: Future<Output = Result<Response<Streaming<R>>, Status>>,
    {
        async_stream::try_stream! {
            let mut outage = Outage::default();
            'call: loop {
                let mut stream = self.call(|service| open(service, request.clone())).await?;
                let status = loop {
                    match stream.message().await {
                        Ok(Some(response)) => {
                            outage = Outage::default();
                            advance(&mut request, &response);
                            yield response;
                        }
                        Ok(None) => break 'call,
                        Err(status) => break status,
                    }
                };
                outage.wait_or_fail(status.into()).await?;
            }
        }
    }
}
