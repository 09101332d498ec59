//! `billet ps` and `billet stack`.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use itertools::Itertools;

use super::{
    ExitCode, SUCCESS, exit_with,
    output::{Output, cell, indented, note, note_silent, printable, word},
};
use crate::{
    client::Client,
    model::shorten,
    wire::api::{ListTasksResponse, RunningTask, running_task::Kind},
};

#[derive(Args)]
pub struct Ps {
    /// The id or the name of a job or an actor, or the id of a node [default: all work]
    #[arg(value_name = "JOB-OR-ACTOR")]
    target: Option<String>,
    /// List at most this many
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl Ps {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        let list = client.tasks(client.target(&self.target.unwrap_or_default(), None), self.limit).await?;
        output.print(&list, |list| {
            let rows = list.tasks.iter().map(row).format("");
            format!("AGE\tKIND\tID\tNAME\tINDEX\tNODE\tPID\tATTEMPT\tMEMORY\tITEM\n{rows}")
        })?;
        note_missing(&list);
        Ok(SUCCESS)
    }
}

#[derive(Args)]
pub struct Stack {
    /// The id or the name of a job or an actor
    #[arg(value_name = "JOB-OR-ACTOR")]
    target: String,
    /// Only the task or the member with this index
    #[arg(long, value_name = "INDEX")]
    task: Option<u64>,
    /// Show at most this many, the oldest first
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl Stack {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        let list = client.stacks(client.target(&self.target, self.task), self.limit).await?;
        if output.json || !list.tasks.is_empty() {
            output.print(&list, |list| list.tasks.iter().map(describe_stack).join("\n\n"))?;
        } else if let Some(index) = self.task {
            note(format_args!("task {index} of {} is not running", self.target));
        } else {
            note(format_args!("nothing of {} is running", self.target));
        }
        note_missing(&list);
        Ok(exit_with(list.tasks.iter().any(|task| task.stack_error.is_empty())))
    }
}

fn note_missing(list: &ListTasksResponse) {
    note_silent(&list.silent_nodes);
    if list.total > list.tasks.len() as u64 {
        note(format_args!("these are {} of {}; see --limit", list.tasks.len(), list.total));
    }
}

fn age(task: &RunningTask) -> String {
    let seconds = task.age.map_or(0, |age| age.seconds.unsigned_abs());
    humantime::format_duration(Duration::from_secs(seconds)).to_string().split(' ').take(2).join("")
}

fn row(task: &RunningTask) -> String {
    let unless_zero = |number: u64, text: String| if number == 0 { String::new() } else { text };
    let cells = [
        age(task),
        word(task.kind().as_str_name()).to_lowercase(),
        task.id.clone(),
        shorten(&task.name, 40),
        task.index.to_string(),
        task.node_name.clone(),
        unless_zero(task.pid.into(), task.pid.to_string()),
        task.attempt.to_string(),
        unless_zero(task.memory_bytes, ByteSize(task.memory_bytes).to_string()),
        task.item.clone(),
    ];
    format!("{}\n", cells.iter().map(|text| printable(cell(text))).format("\t"))
}

fn describe_stack(task: &RunningTask) -> String {
    let RunningTask { index, name, id, node_name, pid, attempt, item, .. } = task;
    let part = if task.kind() == Kind::Task { "task" } else { "member" };
    let item = match task.kind() {
        Kind::Actor => ", idle".into(),
        _ if item.is_empty() => String::new(),
        _ => format!(", {item}"),
    };
    let title = format!(
        "{part} {index} of {name} ({id}){item}: node {node_name}, pid {pid}, attempt {attempt}, for {}",
        age(task)
    );
    let body = if task.stack_error.is_empty() { &task.stack } else { &format!("no stack: {}", task.stack_error) };
    format!("{}\n{}", printable(&title), indented(body))
}
