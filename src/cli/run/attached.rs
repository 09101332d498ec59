//! A run that owns its job: it feeds items in as results come out, and ends the tasks if it ends itself.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    pin::pin,
    time::Duration,
};

use bytes::Bytes;
use indicatif::ProgressBar;
use tokio::{sync::mpsc, time::timeout};

use super::{
    items::Items,
    print::Print,
    print_queue::{self, PrintQueue},
    printer::{Mode, Printer},
    progress::{self, Counts, Progress},
    summary::Summary,
};
use crate::{
    cli::{
        ExitCode, FAILURE, Interrupts, exit_with,
        output::{Output, note},
    },
    client::{Client, Event, Job, Owner},
    model::{Failure, FailureKind, JobSpec},
};

/// How far the items are read ahead of the results.
const UNFINISHED_ITEMS: usize = 50_000;
const UNFINISHED_BYTES: usize = 32 << 20;
/// With `--keep-order`, how far the items are read ahead of the oldest unfinished one.
const REORDERED_ITEMS: u64 = 200_000;
const LONG_RUN: Duration = Duration::from_secs(600);
/// How long an interrupted run waits for its remaining output to be read.
const LAST_PRINTS: Duration = Duration::from_secs(1);

pub struct Printing {
    pub keep_order: bool,
    pub tag: bool,
}

struct Attached {
    job: Job,
    mode: Mode,
    max_failures: u64,
    /// `None` once the last item has been read, or no more are wanted.
    input: Option<mpsc::Receiver<anyhow::Result<Bytes>>>,
    unfinished_bytes: usize,
    prints: PrintQueue,
    progress: Progress,
    tally: Tally,
}

/// What is left to say when the run is over.
struct Tally {
    is_single: bool,
    input_error: Option<anyhow::Error>,
    has_unread_input: bool,
    unfinished: BTreeMap<u64, Bytes>,
    submitted: u64,
    summary: Summary,
}

pub async fn run(
    client: &Client,
    spec: JobSpec,
    items: Option<Items>,
    Printing { keep_order, tag }: Printing,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let owner = client.owner().await?;
    let mut interrupts = Interrupts::catch()?;
    // There is no bar while items come from a terminal, since it would wipe out what is being typed.
    let wants_bar = items.as_ref().is_some_and(|items| !items.are_typed) && io::stderr().is_terminal();
    let bar = if wants_bar { progress::new_bar() } else { ProgressBar::hidden() };
    let spec = JobSpec { expected_tasks: items.as_ref().and_then(|items| items.total).unwrap_or(0), ..spec };
    bar.set_length(spec.expected_tasks);
    let mode = mode_of(&spec, keep_order);
    let (prints, queued_prints) = print_queue::new();
    let (progress, drawing) = Progress::start(bar.clone());
    let printing = tokio::task::spawn_blocking({
        let bar = bar.clone();
        move || Printer::new(mode, output.json, tag).run(queued_prints, &bar)
    });
    let mut run = match Attached::start(&owner, spec, items, mode, prints, progress.clone()) {
        Ok(run) => run,
        Err(error) => {
            owner.close().await;
            return Err(error);
        }
    };

    let outcome = tokio::select! {
        outcome = run.drive() => outcome.map(|()| None),
        status = interrupts.next() => Ok(Some(status)),
        () = remark(&owner, progress) => Ok(None),
    };
    owner.close().await;
    let tally = run.stop();
    let signal = outcome.as_ref().ok().copied().flatten();
    let longest_wait = if signal.is_some() { LAST_PRINTS } else { Duration::MAX };
    let ending = async {
        // The bar is cleared only after the printer ends, since a printer that is blocked on a write holds its lock.
        if let Ok(printed) = timeout(longest_wait, async { drawing.await.and(printing.await) }).await {
            tokio::task::spawn_blocking(move || bar.finish_and_clear()).await?;
            printed??;
        }
        // The summary gets a thread too, since its reader may be stuck as well.
        let concluding = tokio::task::spawn_blocking(move || tally.conclude(outcome));
        timeout(longest_wait, concluding).await.map_or(Ok(signal.unwrap_or(FAILURE)), |concluded| concluded?)
    };
    tokio::select! { status = ending => status, status = interrupts.next() => Ok(status) }
}

fn mode_of(spec: &JobSpec, keep_order: bool) -> Mode {
    match spec.gang {
        None if spec.live_output => Mode::Live,
        _ if keep_order => Mode::Ordered,
        Some(_) if spec.live_output => Mode::Lines,
        _ => Mode::Whole,
    }
}

impl Tally {
    /// Says how the run went. `outcome` has the exit status of a signal, if one ended it.
    fn conclude(self, outcome: anyhow::Result<Option<u8>>) -> anyhow::Result<ExitCode> {
        let Self { is_single, input_error, has_unread_input, unfinished, submitted, mut summary } = self;
        if is_single {
            return Ok(outcome?.unwrap_or_else(|| status_of_single(summary)));
        }
        unfinished.into_iter().try_for_each(|(index, item)| summary.add_unfinished(index, item))?;
        let is_success = summary.is_success();
        summary.print()?;
        if has_unread_input {
            note(format_args!("any items after the first {submitted} were not read"));
        }
        Ok(input_error.map_or(outcome, Err)?.unwrap_or(exit_with(is_success)))
    }
}

fn status_of_single(summary: Summary) -> u8 {
    let Some((failure, node_name)) = summary.last_failure else { return 0 };
    // A plain exit status is passed on and needs no note.
    if failure.exit_code.is_none_or(|code| failure != Failure::exited(code)) {
        note(super::describe_failure("the task", &node_name, &failure.message));
    }
    // A time-out gives 124, as coreutils' `timeout` does.
    failure.exit_code.map_or(if failure.kind == FailureKind::TimedOut { 124 } else { 1 }, |code| code as u8)
}

/// Reads on a thread of its own, since a pipe may block for any length of time.
fn read_ahead(mut items: Items) -> mpsc::Receiver<anyhow::Result<Bytes>> {
    let (sender, receiver) = mpsc::channel(128);
    std::thread::spawn(move || items.try_for_each(|item| sender.blocking_send(item)));
    receiver
}

/// Prints a note when the server is away or the run is long. It never returns.
async fn remark(owner: &Owner, progress: Progress) {
    let mut long_run = pin!(async {
        tokio::time::sleep(LONG_RUN).await;
        progress.note("this run ends if this process does; with --detach a job runs on by itself");
        std::future::pending::<()>().await;
    });
    let outages = async {
        loop {
            let error = owner.outage(Duration::from_secs(2)).await;
            progress.note(format_args!("lost the server, and trying again; running tasks go on ({error})"));
            owner.connected().await;
            progress.note("the server is back");
        }
    };
    tokio::select! { () = &mut long_run => {}, () = outages => {} }
}

impl Attached {
    fn start(
        owner: &Owner,
        spec: JobSpec,
        items: Option<Items>,
        mode: Mode,
        prints: PrintQueue,
        progress: Progress,
    ) -> anyhow::Result<Self> {
        let ranks = spec.gang.map(|gang| u64::from(gang.size));
        let max_failures = spec.max_failures.unwrap_or(u64::MAX);
        let job = owner.open(spec)?;
        let is_single = items.is_none() && ranks.is_none();
        let submitted = if is_single { job.submit(Bytes::new())? + 1 } else { ranks.unwrap_or(0) };
        let tally = Tally {
            is_single,
            input_error: None,
            has_unread_input: items.is_some(),
            unfinished: (0..submitted).map(|index| (index, Bytes::new())).collect(),
            submitted,
            summary: Summary::new(if ranks.is_some() { "rank" } else { "item" }),
        };
        Ok(Self { job, mode, max_failures, input: items.map(read_ahead), unfinished_bytes: 0, prints, progress, tally })
    }

    /// Drops the print queue, which lets the printer finish, and returns the tally.
    fn stop(self) -> Tally {
        self.tally
    }

    /// Returns when every item has a result, or when the printer has stopped.
    async fn drive(&mut self) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        while self.input.is_some() || !self.tally.unfinished.is_empty() {
            let wants_items = self.wants_items();
            let read = async {
                match self.input.as_mut().filter(|_| wants_items) {
                    Some(input) => input.recv_many(&mut batch, 128).await,
                    None => std::future::pending().await,
                }
            };
            // The wait for room comes first, so that no interruption comes between taking a result and printing it.
            let next = async {
                self.prints.wait_for_room().await;
                self.job.next().await
            };
            tokio::select! {
                count = read => self.submit(count, &mut batch)?,
                event = next => if let Some(print) = self.take(event?)? { self.prints.push(print) },
                () = self.prints.closed() => break,
            }
            let Tally { submitted, unfinished, summary, .. } = &self.tally;
            let finished = submitted - unfinished.len() as u64;
            self.progress.set(Counts { submitted: *submitted, finished, failed: summary.failures() });
        }
        Ok(())
    }

    fn wants_items(&self) -> bool {
        let oldest = self.tally.unfinished.first_key_value().map_or(self.tally.submitted, |(index, _)| *index);
        self.tally.unfinished.len() < UNFINISHED_ITEMS
            && self.unfinished_bytes < UNFINISHED_BYTES
            && (self.mode != Mode::Ordered || self.tally.submitted - oldest < REORDERED_ITEMS)
    }

    /// Submits the batch. A `count` of 0 means that the input has ended. After an input error, earlier items still run.
    fn submit(&mut self, count: usize, batch: &mut Vec<anyhow::Result<Bytes>>) -> anyhow::Result<()> {
        let items: Vec<_> =
            batch.drain(..).map_while(|item| item.map_err(|error| self.tally.input_error = Some(error)).ok()).collect();
        if count == 0 || self.tally.input_error.is_some() {
            self.input = None;
            self.tally.has_unread_input = count > 0;
        }
        let indexes = self.job.submit_all(items.clone())?;
        self.tally.submitted = indexes.end;
        self.unfinished_bytes += items.iter().map(Bytes::len).sum::<usize>();
        self.tally.unfinished.extend(indexes.zip(items));
        Ok(())
    }

    fn take(&mut self, event: Event) -> io::Result<Option<Print>> {
        match event {
            Event::Output(chunk) => return Ok(Some(Print::Output(chunk))),
            Event::Waiting(reason) => self.progress.note(reason),
            Event::NodeAvoided(name) => self.tally.summary.avoided_nodes.push(name),
            Event::Finished(result) => {
                let item = self.tally.unfinished.remove(&result.index).unwrap_or_default();
                self.unfinished_bytes -= item.len();
                self.tally.summary.add(&result, item.clone())?;
                // `billet run` cancels only whole jobs, so after one cancelled task no more items are wanted.
                if self.tally.summary.interruption.is_some() || self.tally.summary.failures() >= self.max_failures {
                    self.input = None;
                }
                return Ok(Some(Print::Finished(result, item)));
            }
        }
        Ok(None)
    }
}
