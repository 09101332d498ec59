//! Jobs as text for people.

use bytesize::ByteSize;
use itertools::Itertools;

use super::output::{cell, indented, printable, word};
use crate::wire::api;

fn own_failures(job: &api::Job) -> u64 {
    job.failed.saturating_sub(job.cancelled)
}

pub fn describe(job: &Option<api::Job>) -> String {
    let Some(job) = job else { return String::new() };
    let queued = job.tasks.saturating_sub(job.succeeded + job.failed + job.in_flight);
    let cancelled = if job.cancelled > 0 { format!(" {} cancelled,", job.cancelled) } else { String::new() };
    let (tasks, succeeded, failed, in_flight) = (job.tasks, job.succeeded, own_failures(job), job.in_flight);
    let fields = [
        ("id", Some(job.id.clone())),
        ("name", (job.name != job.program).then(|| job.name.clone())),
        ("program", Some(job.program.clone())),
        ("namespace", Some(job.namespace.clone())),
        ("user", Some([&job.user, &job.host].into_iter().filter(|part| !part.is_empty()).join("@"))),
        ("state", Some(word(job.state().as_str_name()).into())),
        ("reason", job.waiting_reason.as_ref().map(|reason| reason.message.clone())),
        ("stopped", Some(job.stop_reason.clone())),
        (
            "tasks",
            Some(format!(
                "{tasks}: {succeeded} succeeded, {failed} failed,{cancelled} {in_flight} in flight, {queued} queued"
            )),
        ),
        ("retries", (job.retried > 0).then(|| job.retried.to_string())),
        ("peak memory", (job.peak_memory_bytes > 0).then(|| ByteSize(job.peak_memory_bytes).to_string())),
        ("group", Some(job.placement_group_id.clone())),
        ("owner", Some(job.owner_id.clone())),
        ("avoided nodes", Some(job.avoided_nodes.join(", "))),
        ("submitted", job.submit_time.map(|time| time.to_string())),
        ("ended", job.end_time.map(|time| time.to_string())),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}\t{}", printable(&value.filter(|it| !it.is_empty())?))));
    fields.chain(job.first_failures.iter().map(describe_failure)).join("\n")
}

fn describe_failure(api::FailedTask { index, node_name, attempt, failure }: &api::FailedTask) -> String {
    let place = if node_name.is_empty() {
        String::new()
    } else {
        format!(" on node {}, attempt {attempt}", printable(node_name))
    };
    format!("\ntask {index} failed{place}:\n{}", indented(failure.as_ref().map_or("", |failure| &failure.message)))
}

pub fn table(jobs: &[api::Job]) -> String {
    let rows = jobs.iter().map(|job| {
        let (state, submitted) = (word(job.state().as_str_name()), job.submit_time.unwrap_or_default());
        let [namespace, user, name] = [&job.namespace, &job.user, &job.name].map(|text| printable(cell(text)));
        format!(
            "{}\t{state}\t{}/{}\t{}\t{submitted}\t{namespace}\t{user}\t{name}\n",
            job.id,
            job.succeeded,
            job.tasks,
            own_failures(job)
        )
    });
    format!("ID\tSTATE\tSUCCEEDED\tFAILED\tSUBMITTED\tNAMESPACE\tUSER\tNAME\n{}", rows.format(""))
}
