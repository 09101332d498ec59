//! `billet job`.

use std::{
    io::{self, Write},
    pin::pin,
    time::Duration,
};

use anyhow::ensure;
use clap::Subcommand;
use futures_util::TryStreamExt;

use super::{
    ExitCode, SUCCESS, exit_with,
    job_text::{describe, table},
    output::{Output, Reasons, note, write_json},
    run::{describe_failure, task_name},
};
use crate::{
    client::Client,
    model::{Channel, Error, ErrorKind, JobId},
    wire::api::{self, list_items_request::Filter},
};

pub const EXAMPLES: &str = "\
Examples:
  id=$(billet run --detach --array 1-1000 -- ./simulate {})
  billet job wait $id
  billet job output $id
  billet job delete $id";

#[derive(Subcommand)]
pub enum JobCommand {
    /// List detached jobs, and the owned ones that are open
    List {
        /// Also list the last 1,000 jobs that have finished
        #[arg(long, short)]
        all: bool,
        /// Only this user's
        #[arg(long, short)]
        user: Option<String>,
    },
    /// Show how far a job has got, and its first failures
    Get {
        #[arg(value_name = "NAME-OR-ID")]
        job: String,
    },
    /// Wait for a detached job to end. Exits with 1 unless every task succeeded
    Wait {
        #[arg(value_name = "NAME-OR-ID")]
        job: String,
    },
    /// End a job's unfinished tasks
    Cancel { id: JobId },
    /// Delete detached jobs that have ended, with their results and the output that nodes keep
    Delete {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
    /// Print the output of a detached job's finished tasks, each whole, in the order in which they finished
    Output {
        #[arg(value_name = "NAME-OR-ID")]
        job: String,
        /// Go on until the job has ended
        #[arg(long, short)]
        follow: bool,
    },
    /// Print a detached job's items, as `billet run --each-line` reads them
    #[command(after_help = "Example:\n  billet job items ID --failed | billet run --each-line - -- ./convert")]
    Items {
        #[arg(value_name = "NAME-OR-ID")]
        job: String,
        /// Only those that ended without success, cancelled ones included
        #[arg(long, conflicts_with = "unfinished")]
        failed: bool,
        /// Only those that are still to end, or were cancelled
        #[arg(long)]
        unfinished: bool,
        /// End each item with a NUL byte, and not a newline
        #[arg(long, short = '0')]
        null: bool,
    },
}

impl JobCommand {
    pub async fn run(
        self,
        client: &Client,
        only_namespace: Option<String>,
        output: Output,
    ) -> anyhow::Result<ExitCode> {
        let show = |job| output.print(&api::JobServiceGetResponse { job: Some(job) }, |reply| describe(&reply.job));
        match self {
            Self::List { all, user } => {
                let mut jobs = if all { client.all_jobs().await? } else { client.jobs().await? };
                jobs.retain(|job| user.as_ref().is_none_or(|user| *user == job.user));
                jobs.retain(|job| only_namespace.as_ref().is_none_or(|namespace| *namespace == job.namespace));
                output.print(&api::JobServiceListResponse { jobs, ..Default::default() }, |list| table(&list.jobs))?;
            }
            Self::Get { job } => show(client.job(find(client, &job).await?).await?)?,
            Self::Wait { job } => {
                let job = wait(client, find(client, &job).await?).await?;
                let has_succeeded = job.state() == api::job::State::Succeeded;
                show(job)?;
                return Ok(exit_with(has_succeeded));
            }
            Self::Cancel { id } => output
                .print(&api::CancelResponse { job: Some(client.cancel_job(id).await?) }, |reply| {
                    describe(&reply.job)
                })?,
            Self::Delete { ids } => {
                for id in ids {
                    let reply = api::DeleteResponse { job: Some(client.delete_job(id).await?) };
                    output.print(&reply, |_| format!("deleted {id}"))?;
                }
            }
            Self::Output { job, follow } => {
                return print_output(client, find(client, &job).await?, follow, output).await.map(exit_with);
            }
            Self::Items { job, failed, unfinished, null } => {
                let filter = if failed {
                    Filter::Failed
                } else if unfinished {
                    Filter::Unfinished
                } else {
                    Filter::Unspecified
                };
                print_items(client, find(client, &job).await?, filter, null, output).await?;
            }
        }
        Ok(SUCCESS)
    }
}

/// A name stands for the newest job that has it. That is too little to go by for a cancel or a deletion.
pub async fn find(client: &Client, name_or_id: &str) -> Result<JobId, Error> {
    if let Ok(id) = name_or_id.parse() {
        return Ok(id);
    }
    let namespace = &client.settings().namespace;
    let is_match = |job: &api::Job| job.name == name_or_id && (namespace.is_empty() || *namespace == job.namespace);
    let newest = client.all_jobs().await?.into_iter().rfind(is_match);
    newest
        .ok_or_else(|| ErrorKind::NotFound.because(format!("no job has the id or the name {name_or_id:?}")))?
        .id
        .parse()
}

pub async fn wait(client: &Client, id: JobId) -> Result<api::Job, Error> {
    let cursor = client.job(id).await?.tasks.saturating_sub(1);
    let mut reasons = Reasons::default();
    let last = client.results(api::StreamResultsRequest { id: id.to_string(), cursor, no_wait: false, peek: true });
    let mut end = pin!(last.try_for_each(async |_| Ok(())));
    let explain = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            reasons.tell(client.job(id).await?.waiting_reason.as_ref());
        }
    };
    tokio::select! { outcome = &mut end => outcome?, outcome = explain => return outcome }
    client.job(id).await
}

/// Returns whether all of the output could be had.
async fn print_output(client: &Client, id: JobId, follow: bool, output: Output) -> anyhow::Result<bool> {
    let mut pages = pin!(client.results(api::StreamResultsRequest {
        id: id.to_string(),
        cursor: 0,
        no_wait: !follow,
        peek: false
    }));
    let mut stdout = io::BufWriter::new(io::stdout());
    let mut is_whole = true;
    while let Some(page) = pages.try_next().await? {
        for mut result in page.results {
            let index = result.index;
            let is_on_node = result.output_on_node;
            for (channel, data) in [
                (Channel::Stdout, &mut result.stdout),
                (Channel::Value, &mut result.value),
                (Channel::Stderr, &mut result.stderr),
            ] {
                let mut whole = Vec::new();
                let writer: &mut dyn Write = match channel {
                    _ if output.json => &mut whole,
                    Channel::Stderr => &mut io::stderr(),
                    _ => &mut stdout,
                };
                writer.write_all(data)?;
                if is_on_node && !copy_from_node(client, id, index, channel, writer).await? {
                    is_whole = false;
                    break;
                }
                *data = whole.into();
            }
            match &result.failure {
                _ if output.json => write_json(&mut stdout, &result)?,
                Some(failure) if failure.kind() != api::failure::Kind::Cancelled => {
                    stdout.flush()?;
                    note(describe_failure(
                        &task_name("task", index, &result.payload),
                        &result.node_name,
                        &failure.message,
                    ));
                }
                _ => {}
            }
        }
        stdout.flush()?;
    }
    Ok(is_whole)
}

/// If the output is missing, prints a note and returns false, so that the other tasks' output is still printed.
async fn copy_from_node(
    client: &Client,
    id: JobId,
    index: u64,
    channel: Channel,
    writer: &mut dyn Write,
) -> anyhow::Result<bool> {
    let mut pieces = pin!(client.output(id, index, channel));
    loop {
        match pieces.try_next().await {
            Ok(Some(piece)) => writer.write_all(&piece.data)?,
            Ok(None) => return Ok(true),
            Err(error) if error.kind == ErrorKind::OutputMissing => {
                note(error);
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
    }
}

async fn print_items(client: &Client, id: JobId, filter: Filter, null: bool, output: Output) -> anyhow::Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout());
    let mut token = Some(String::new());
    while let Some(page_token) = token {
        let page = client.items(id, filter, page_token).await?;
        if output.json {
            write_json(&mut stdout, &page)?;
        }
        for item in page.payloads.iter().filter(|_| !output.json) {
            ensure!(
                null || !(item.contains(&b'\n') || item.contains(&b'\r')),
                "the list stops at an item that has a line break in it; pass --null, here and to `billet run`"
            );
            stdout.write_all(item)?;
            stdout.write_all(if null { b"\0" } else { b"\n" })?;
        }
        token = Some(page.next_page_token).filter(|token| !token.is_empty());
    }
    Ok(stdout.flush()?)
}
