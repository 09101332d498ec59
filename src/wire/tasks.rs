//! Batches of tasks and results on the wire, as columns.

use std::sync::Arc;

use super::{api, values::*};
use crate::model::{
    Channel, Detail, DirectoryId, Error, JobId, NodeId, OutputChunk, Result, Task, TaskResult, limits,
    messages::{Report, ReportBody, ValuePiece},
};

pub fn tasks_to(job: JobId, tasks: Vec<Task>) -> api::TaskBatch {
    let has_retries = tasks.iter().any(|task| task.attempt != 1);
    api::TaskBatch {
        job: job.0,
        indexes: tasks.iter().map(|task| task.index).collect(),
        attempts: if has_retries { tasks.iter().map(|task| task.attempt).collect() } else { Vec::new() },
        payloads: tasks.into_iter().map(|task| task.payload).collect(),
    }
}

pub fn tasks_from(api::TaskBatch { job, indexes, payloads, attempts }: api::TaskBatch) -> Result<(JobId, Vec<Task>)> {
    if payloads.len() != indexes.len() || !(attempts.is_empty() || attempts.len() == indexes.len()) {
        return Err(Error::invalid("the columns of a batch of tasks differ in length"));
    }
    let mut tasks: Vec<_> =
        indexes.into_iter().zip(payloads).map(|(index, payload)| Task::new(index, payload)).collect();
    tasks.iter_mut().zip(attempts).for_each(|(task, attempt)| task.attempt = attempt.max(1));
    Ok((JobId(job), tasks))
}

pub fn results_to(results: &[TaskResult]) -> api::ResultBatch {
    let shares_detail =
        |a: &TaskResult, b: &TaskResult| a.detail.as_ref().map(Arc::as_ptr) == b.detail.as_ref().map(Arc::as_ptr);
    let mut details = Vec::new();
    let mut first = 0;
    for run in results.chunk_by(shares_detail) {
        details.extend(run[0].detail.as_deref().cloned().map(|detail| api::result_batch::Detail {
            first,
            count: run.len() as u32,
            failure: detail.failure.map(Into::into),
            stdout: detail.stdout,
            stderr: detail.stderr,
            run: detail.run,
            attempt: detail.attempt,
            node_name: detail.node_name,
            kept_in: detail.kept_in.map_or(0, |directory| directory.0),
        }));
        first += run.len() as u32;
    }
    let indexes = results.iter().map(|result| result.index).collect();
    api::ResultBatch { indexes, values: results.iter().map(|result| result.value.clone()).collect(), details }
}

pub fn results_from(api::ResultBatch { indexes, values, details }: api::ResultBatch) -> Result<Vec<TaskResult>> {
    let malformed = || Error::invalid("the columns of a batch of results do not match");
    if values.len() != indexes.len() {
        return Err(malformed());
    }
    let mut results: Vec<_> =
        indexes.into_iter().zip(values).map(|(index, value)| TaskResult { index, value, detail: None }).collect();
    let mut end = 0;
    for api::result_batch::Detail { first, count, failure, stdout, stderr, run, attempt, node_name, kept_in } in details
    {
        let positions = first as usize..first as usize + count as usize;
        let sharing = results.get_mut(positions.clone()).filter(|_| positions.start >= end).ok_or_else(malformed)?;
        let failure = failure.map(Into::into);
        let kept_in = DirectoryId::new(kept_in);
        let detail = Arc::new(Detail { failure, stdout, stderr, run, attempt, node_name, kept_in });
        sharing.iter_mut().for_each(|result| result.detail = Some(detail.clone()));
        end = positions.end;
    }
    Ok(results)
}

impl From<Report> for api::Report {
    fn from(Report { job, node, sequence, acknowledge_now, body }: Report) -> Self {
        let body = match body {
            ReportBody::Results(results) => api::report::Body::Results(results_to(&results)),
            ReportBody::Items(items) => api::report::Body::Items(results_to(&items)),
            ReportBody::NotCancelled(index) => api::report::Body::NotCancelled(index),
            ReportBody::Output(OutputChunk { index, run, channel, data }) => {
                api::report::Body::Output(api::OutputChunk {
                    index,
                    run,
                    channel: channel_to(channel),
                    data,
                    remaining: 0,
                })
            }
            ReportBody::Value(ValuePiece { index, run, data, remaining }) => {
                let channel = channel_to(Channel::Value);
                let remaining = remaining as u64;
                api::report::Body::Output(api::OutputChunk { index, run, channel, data, remaining })
            }
        };
        Self { job: job.0, node: node.map_or(0, |node| node.0), sequence, acknowledge_now, body: Some(body) }
    }
}

impl TryFrom<api::Report> for Report {
    type Error = Error;

    fn try_from(api::Report { job, node, sequence, acknowledge_now, body }: api::Report) -> Result<Self> {
        let body = match required(body, "a report's body")? {
            api::report::Body::Results(results) => ReportBody::Results(Arc::new(results_from(results)?)),
            api::report::Body::Items(items) => ReportBody::Items(Arc::new(results_from(items)?)),
            api::report::Body::NotCancelled(index) => ReportBody::NotCancelled(index),
            api::report::Body::Output(chunk) => {
                let channel = channel_from(chunk.channel());
                let api::OutputChunk { index, run, data, remaining, .. } = chunk;
                limits::check("bytes in a value", remaining as usize, limits::PAYLOAD_BYTES)?;
                match channel {
                    Channel::Value => ReportBody::Value(ValuePiece { index, run, data, remaining: remaining as usize }),
                    _ => ReportBody::Output(OutputChunk { index, run, channel, data }),
                }
            }
        };
        Ok(Self { job: JobId(job), node: NodeId::new(node), sequence, acknowledge_now, body })
    }
}
