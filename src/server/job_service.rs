//! `JobService`.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use itertools::Itertools;
use tonic::{Request, Response, Status, Streaming};

use super::{
    context::Shared,
    inspect,
    streams::{self, Replies},
};
use crate::{
    model::{
        Channel, ErrorKind, JobId, OwnerId, Result,
        messages::{OutputRange, ToNode},
        views::ItemFilter,
    },
    wire::{
        api::{self, job_service_server::JobService, list_items_request::Filter},
        stored_result, submission_from,
        values::{channel_from, id_text, page_start},
    },
};

const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Jobs(pub Arc<Shared>);

/// The next piece of output that a node keeps. It is empty at the end.
async fn fetch(shared: &Shared, job: JobId, index: u64, channel: Channel, offset: u64) -> Result<Bytes> {
    let ask = shared.call(move |driver| {
        let (node, run, node_name) = driver.scheduler.output_location(job, index)?;
        let range = OutputRange { job, run, channel, offset };
        Ok((node_name, node.map(|node| driver.ask([node], |read, _| ToNode::Read { read, range }))))
    });
    let (node_name, answers) = ask.await?;
    let data = match answers {
        None => Err("no agent is running on its data directory".into()),
        Some(mut answers) => {
            answers.next(READ_TIMEOUT).await?.map_or(Err("it does not answer".into()), |(_, data)| data)
        }
    };
    data.map_err(|why| {
        ErrorKind::OutputMissing.because(format!("the output of task {index} is kept on node {node_name}, and {why}"))
    })
}

#[tonic::async_trait]
impl JobService for Jobs {
    type OwnStream = Replies<api::OwnResponse>;
    type ReadOutputStream = Replies<api::ReadOutputResponse>;
    type StreamLogsStream = Replies<api::StreamLogsResponse>;
    type StreamResultsStream = Replies<api::StreamResultsResponse>;

    async fn submit(&self, request: Request<api::SubmitRequest>) -> Result<Response<api::SubmitResponse>, Status> {
        let (spec, payloads, request_id) = submission_from(request.into_inner())?;
        let job = self.0.call(|driver| driver.scheduler.submit(spec, payloads, request_id)).await?;
        Ok(Response::new(api::SubmitResponse { job: Some(job.into()) }))
    }

    async fn stream_results(
        &self,
        request: Request<api::StreamResultsRequest>,
    ) -> Result<Response<Self::StreamResultsStream>, Status> {
        let api::StreamResultsRequest { id, mut cursor, no_wait, peek } = request.into_inner();
        let (id, shared): (JobId, _) = (id.parse()?, self.0.clone());
        let pages = async_stream::try_stream! {
            loop {
                let read = shared.call(move |driver| {
                    let page = driver.scheduler.results(id, cursor)?;
                    let change = (page.results.is_empty() && !page.finished).then(|| driver.job_watchers.next_change(id));
                    Ok((page, change))
                });
                let (page, change) = read.await?;
                cursor = page.cursor;
                if !page.results.is_empty() {
                    let results = page.results.into_iter().map(|(payload, result)| stored_result(payload, result)).collect();
                    yield api::StreamResultsResponse { results, cursor };
                }
                if page.finished && !peek {
                    shared.handle()?.tell(move |driver| driver.scheduler.mark_read(id)).await?;
                }
                match change {
                    None if !page.finished => {}
                    Some(change) if !no_wait => change.await,
                    _ => break,
                }
            }
        };
        Ok(Response::new(pages.boxed()))
    }

    async fn read_output(
        &self,
        request: Request<api::ReadOutputRequest>,
    ) -> Result<Response<Self::ReadOutputStream>, Status> {
        let request = request.into_inner();
        let shared = self.0.clone();
        let job = request.id.parse()?;
        let channel = channel_from(request.channel());
        let mut offset = request.offset;
        let pieces = async_stream::try_stream! {
            while let Some(data) = Some(fetch(&shared, job, request.index, channel, offset).await?).filter(|data| !data.is_empty()) {
                offset += data.len() as u64;
                yield api::ReadOutputResponse { data };
            }
        };
        Ok(Response::new(pieces.boxed()))
    }

    async fn list_tasks(
        &self,
        request: Request<api::ListTasksRequest>,
    ) -> Result<Response<api::ListTasksResponse>, Status> {
        Ok(Response::new(inspect::list_tasks(&self.0, request.into_inner()).await?))
    }

    async fn stream_logs(
        &self,
        request: Request<api::StreamLogsRequest>,
    ) -> Result<Response<Self::StreamLogsStream>, Status> {
        Ok(Response::new(inspect::logs(self.0.clone(), request.into_inner()).err_into().boxed()))
    }

    async fn list_items(
        &self,
        request: Request<api::ListItemsRequest>,
    ) -> Result<Response<api::ListItemsResponse>, Status> {
        let request = request.into_inner();
        let id = request.id.parse()?;
        let first = page_start(&request.page_token)?;
        let filter = match request.filter() {
            Filter::Unspecified => ItemFilter::All,
            Filter::Failed => ItemFilter::Failed,
            Filter::Unfinished => ItemFilter::Unfinished,
        };
        let page = self.0.call(move |driver| driver.scheduler.items(id, first, filter)).await?;
        let (indexes, payloads) = page.items.into_iter().unzip();
        Ok(Response::new(api::ListItemsResponse { indexes, payloads, next_page_token: id_text(page.next) }))
    }

    async fn get(
        &self,
        request: Request<api::JobServiceGetRequest>,
    ) -> Result<Response<api::JobServiceGetResponse>, Status> {
        let id = request.get_ref().id.parse()?;
        let job = self.0.read_history(move |scheduler| scheduler.job(id)).await?;
        Ok(Response::new(api::JobServiceGetResponse { job: Some(job.into()) }))
    }

    async fn list(
        &self,
        request: Request<api::JobServiceListRequest>,
    ) -> Result<Response<api::JobServiceListResponse>, Status> {
        let first = page_start(&request.get_ref().page_token)?;
        let size = request.get_ref().page_size as usize;
        let all = request.get_ref().all;
        let page = self.0.read_history(move |scheduler| Ok(scheduler.jobs(first, size, all))).await?;
        Ok(Response::new(api::JobServiceListResponse {
            jobs: page.items.into_iter().map_into().collect(),
            next_page_token: id_text(page.next),
        }))
    }

    async fn cancel(&self, request: Request<api::CancelRequest>) -> Result<Response<api::CancelResponse>, Status> {
        let id = request.get_ref().id.parse()?;
        let job = self.0.call(move |driver| driver.scheduler.cancel_job(id)).await?;
        Ok(Response::new(api::CancelResponse { job: Some(job.into()) }))
    }

    async fn delete(&self, request: Request<api::DeleteRequest>) -> Result<Response<api::DeleteResponse>, Status> {
        let id = request.get_ref().id.parse()?;
        let job = self.0.call(move |driver| driver.scheduler.delete_job(id)).await?;
        Ok(Response::new(api::DeleteResponse { job: Some(job.into()) }))
    }

    async fn own(&self, request: Request<Streaming<api::OwnRequest>>) -> Result<Response<Self::OwnStream>, Status> {
        Ok(Response::new(streams::serve::<OwnerId>(&self.0, request.into_inner())?))
    }
}
