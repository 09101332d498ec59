//! `billet run`: its arguments, and the job that they describe.

mod attached;
mod habits;
mod items;
mod print;
mod print_queue;
mod printer;
mod progress;
mod scripts;
mod spool;
mod summary;
mod tag;

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use clap::Args;
pub use summary::{describe_failure, task_name};

use self::{
    attached::Printing,
    items::{Array, Items},
};
use super::{ExitCode, SUCCESS, Usage, duration::parse_duration, job, output::Output, placement::Placement};
use crate::{
    client::Client,
    model::{Gang, JobSpec, Program, Strategy, limits, template},
    wire::api,
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  billet run -- hostname
  find . -name '*.png' | billet run --each-line - -- optipng {}
  ls *.wav | billet run --each-line - -j 8 --tag -- lame {} {.}.mp3
  billet run --array 1-100 --detach -- sh -c './simulate --seed \"$BILLET_ITEM\"'
  billet run --gang 8 --resources CPU=4,GPU=1 -- python train.py
  billet run --upload . --package polars -- python report.py

In the command, {} is the item, {.} the item without its extension, {/} its file name, {//} its directory, {/.} its file
name without the extension, and {#} its number. '\\{}' is a plain {}.")]
pub struct Run {
    /// Run once for each line of the file, or with - of standard input. The line replaces {}, or is the last argument
    #[arg(long, value_name = "FILE", group = "tasks")]
    each_line: Option<PathBuf>,
    /// Items end with a NUL byte and not a newline, as from `find -print0`
    #[arg(long, short = '0', requires = "each_line")]
    null: bool,
    /// Run once for each number, as in 1-100, 0-90:10 or 1,5,7-9. The number replaces {}
    #[arg(long, value_name = "RANGES", group = "tasks")]
    array: Option<Array>,
    /// Run N ranks at once in one group, with torchrun's variables
    #[arg(long, value_name = "N", group = "tasks", value_parser = clap::value_parser!(u32).range(1..))]
    gang: Option<u32>,
    /// The strategy of the group that is made for a gang: pack, spread, strict-pack or strict-spread
    #[arg(long, requires = "gang")]
    strategy: Option<Strategy>,
    /// What lists call the job. `ps`, `logs` and `stack` take it in place of the id [default: the command]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    placement: Placement,
    /// Run at most this many tasks at once
    #[arg(long, short = 'j', visible_alias = "jobs", value_name = "N", conflicts_with = "gang", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// How often a task runs again after a crash or the loss of its node. 0 means at most once
    #[arg(long, value_name = "N", default_value_t = JobSpec::DEFAULT_RETRIES)]
    retries: u32,
    /// Retry an exit status other than 0 and a time-out too
    #[arg(long)]
    retry_failed: bool,
    /// Stop once this many tasks have failed
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_failures: Option<u64>,
    /// How long each attempt may run
    #[arg(long, visible_alias = "time", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// Print output in the order of the items, and not as tasks finish
    #[arg(long, short, conflicts_with = "detach")]
    keep_order: bool,
    /// Put the item and a tab before each line of its output
    #[arg(long, requires = "tasks", conflicts_with_all = ["detach", "gang"])]
    tag: bool,
    /// Print the commands, and run nothing
    #[arg(long, conflicts_with = "handler")]
    dry_run: bool,
    /// Start once these detached jobs have succeeded, and not at all if one has not
    #[arg(long, value_name = "NAME-OR-ID", value_delimiter = ',')]
    after: Vec<String>,
    /// Store the job on the server, print its id and return. See `billet job`
    #[arg(long)]
    detach: bool,
    /// Run a handler that nodes offer, and not a command. Each item is a payload, and each value is printed
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    handler: Option<String>,
    #[arg(long = "colsep", short = 'a', short_aliases = ['N', 'I'], hide = true, num_args = 0..=1, action = clap::ArgAction::Append, default_missing_value = "",
          aliases = ["arg-file", "halt", "joblog", "resume", "pipe", "dependency", "gres", "mem", "cpus-per-task"])]
    options_of_others: Vec<String>,
    /// The program and its arguments. No shell is added
    #[arg(required_unless_present = "handler", trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl Run {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        anyhow::ensure!(self.options_of_others.is_empty(), Usage(habits::OTHERS_OPTION.into()));
        let items = match (&self.each_line, &self.array) {
            (Some(path), _) => Some(
                Items::lines(path, self.null)
                    .map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?,
            ),
            (None, Some(array)) => Some(array.items()),
            (None, None) => None,
        };
        habits::check(&self.command, items.is_some(), &self.placement)?;
        if self.dry_run {
            return print_commands(&self.command, self.each_line.is_some(), items);
        }
        let mut after = Vec::new();
        for name in &self.after {
            after.push(job::find(client, name).await?);
        }
        if !self.detach {
            for id in after.drain(..) {
                let has_succeeded = job::wait(client, id).await?.state() == api::job::State::Succeeded;
                anyhow::ensure!(has_succeeded, "{id} did not succeed, so nothing was run");
            }
        }
        let spec = JobSpec { after, ..self.spec(client, items.is_none() && !output.json).await? };
        if self.detach {
            detach(client, spec, items, output).await
        } else {
            attached::run(client, spec, items, Printing { keep_order: self.keep_order, tag: self.tag }, output).await
        }
    }

    async fn spec(&self, client: &Client, live_output: bool) -> anyhow::Result<JobSpec> {
        let command = || Program::Command { args: self.command.clone(), append_item: self.each_line.is_some() };
        let spec = JobSpec {
            retries: self.retries,
            retry_failed: self.retry_failed,
            max_failures: self.max_failures,
            timeout: self.timeout,
            gang: self.gang.map(|size| Gang { size, strategy: self.strategy.unwrap_or_default() }),
            live_output,
            max_running: self.max_running,
            name: self.name.clone().unwrap_or_default(),
            ..JobSpec::new(self.handler.clone().map_or_else(command, Program::Handler))
        };
        self.placement.apply(spec, client).await
    }
}

/// Prints each task's command, as a shell would take it.
fn print_commands(args: &[String], append_item: bool, items: Option<Items>) -> anyhow::Result<ExitCode> {
    let mut stdout = io::stdout().lock();
    let only_task = items.is_none().then(|| Ok(Bytes::new()));
    for (index, item) in (0..).zip(items.into_iter().flatten().chain(only_task)) {
        let command = template::expand(args, append_item, &item?, index);
        writeln!(stdout, "{}", shell_words::join(command.iter().map(|word| word.to_string_lossy())))?;
    }
    Ok(SUCCESS)
}

async fn detach(client: &Client, spec: JobSpec, items: Option<Items>, output: Output) -> anyhow::Result<ExitCode> {
    let has_items = items.is_some();
    let mut payloads = Vec::new();
    let mut bytes = 0;
    for item in items.into_iter().flatten() {
        let item = item?;
        bytes += item.len() + 4;
        limits::check("bytes of items for one detached job", bytes, limits::SUBMISSION_BYTES)?;
        limits::check("items for one detached job", payloads.len() + 1, limits::DETACHED_TASKS)?;
        payloads.push(item);
    }
    anyhow::ensure!(!has_items || !payloads.is_empty(), "there are no items, so no job was submitted");
    let job = client.submit(spec, payloads).await?;
    let id = job.id.clone();
    output.print(&api::SubmitResponse { job: Some(job) }, |_| id)?;
    Ok(SUCCESS)
}
