//! `billet run`: its arguments, and the job that they describe.

mod attached;
mod items;
mod print;
mod print_queue;
mod printer;
mod progress;
mod spool;
mod summary;

use std::{path::PathBuf, time::Duration};

use clap::Args;
pub use summary::{describe_failure, task_name};

use self::items::{Array, Items};
use super::{ExitCode, SUCCESS, Usage, output::Output, placement::Placement};
use crate::{
    client::Client,
    model::{Gang, JobSpec, Program, Strategy, limits},
    wire::api,
};

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "fish"];

#[derive(Args)]
#[command(after_help = "\
Examples:
  billet run -- hostname
  find . -name '*.png' | billet run --each-line - -- optipng {}
  billet run --array 1-100 --detach -- sh -c './simulate --seed \"$BILLET_ITEM\"'
  billet run --gang 8 --resources CPU=4,GPU=1 -- python train.py")]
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
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// Print output in the order of the items, and not as tasks finish
    #[arg(long, short, conflicts_with = "detach")]
    keep_order: bool,
    /// Store the job on the server, print its id and return. See `billet job`
    #[arg(long)]
    detach: bool,
    /// Run a handler that nodes offer, and not a command. Each item is a payload, and each value is printed
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    handler: Option<String>,
    /// The program and its arguments. No shell is added
    #[arg(required_unless_present = "handler", trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl Run {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        let items = match (&self.each_line, &self.array) {
            (Some(path), _) => Some(
                Items::lines(path, self.null)
                    .map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?,
            ),
            (None, Some(array)) => Some(array.items()),
            (None, None) => None,
        };
        if items.is_some() {
            refuse_item_in_script(&self.command)?;
        }
        let spec = self.spec(client, items.is_none() && !output.json).await?;
        if self.detach {
            detach(client, spec, items, output).await
        } else {
            attached::run(client, spec, items, self.keep_order, output).await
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

/// An item that is pasted into a shell's script is run as code, and breaks on the first space or quote.
fn refuse_item_in_script(command: &[String]) -> Result<(), Usage> {
    let is_shell = |arg: &String| arg.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let is_script_flag = |arg: &String| arg.starts_with('-') && !arg.starts_with("--") && arg.contains('c');
    let after_flag = command.iter().skip_while(|arg| !is_shell(arg)).skip_while(|arg| !is_script_flag(arg));
    if after_flag
        .into_iter()
        .find(|arg| !arg.starts_with('-'))
        .is_some_and(|script| script.contains(Program::PLACEHOLDER))
    {
        return Err(Usage(
            "{} in a shell's script would run the item as code; write \"$BILLET_ITEM\" there instead".into(),
        ));
    }
    Ok(())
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
