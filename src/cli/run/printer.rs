//! Prints tasks' output whole and unmixed. It has a thread of its own, so that a stalled reader cannot block Ctrl-C.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    sync::Arc,
};

use bytes::Bytes;
use indicatif::{ProgressBar, ProgressDrawTarget};

use super::{
    print::Print,
    print_queue::QueuedPrints,
    spool::{Piece, Spool},
    tag::Tagger,
};
use crate::{
    cli::output::{note, write_json},
    client::{Lines, OutputAssembler},
    model::{Channel, OutputChunk, TaskResult},
    wire::{api, stored_result},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// A single task's output is printed as it comes.
    Live,
    /// A gang's output is printed as it comes, in whole lines.
    Lines,
    /// Each task's output is printed when the task has finished.
    Whole,
    /// Each task's output is printed when the task has finished, in the order of the items.
    Ordered,
}

pub struct Printer {
    mode: Mode,
    json: bool,
    tag: bool,
    stdout: BufWriter<Stdout>,
    spool: Spool,
    /// The output of the tasks that have not finished.
    held: OutputAssembler<(Channel, Piece)>,
    /// All that is to be printed for each finished task that waits for earlier ones.
    finished: BTreeMap<u64, Vec<(Channel, Piece)>>,
    next: u64,
    /// The run whose output each task has last printed live.
    live_runs: BTreeMap<u64, u64>,
    lines: Lines,
}

impl Printer {
    pub fn new(mode: Mode, json: bool, tag: bool) -> Self {
        Self {
            mode,
            json,
            tag,
            stdout: BufWriter::new(io::stdout()),
            spool: Spool::default(),
            held: OutputAssembler::default(),
            finished: BTreeMap::new(),
            next: 0,
            live_runs: BTreeMap::new(),
            lines: Lines::default(),
        }
    }

    pub fn run(mut self, mut prints: QueuedPrints, bar: &ProgressBar) -> io::Result<()> {
        let mut batch = Vec::new();
        while prints.next_batch(&mut batch) {
            // The bar is hidden once output leaves a line unfinished, since it would be drawn into that line.
            if io::stdout().is_terminal() && batch.iter().any(Print::leaves_line_open) {
                bar.finish_and_clear();
                bar.set_draw_target(ProgressDrawTarget::hidden());
            }

            let is_visible =
                self.json || !self.held.is_empty() || !self.finished.is_empty() || batch.iter().any(Print::has_output);
            let mut print =
                || batch.drain(..).try_for_each(|print| self.take(print)).and_then(|()| self.stdout.flush());
            if is_visible { bar.suspend(print)? } else { print()? }
        }
        // After an interruption, what did finish is still printed.
        std::mem::take(&mut self.finished).into_values().try_for_each(|pieces| self.print_pieces(pieces))?;
        self.stdout.flush()
    }

    fn take(&mut self, print: Print) -> io::Result<()> {
        let (mut result, item) = match print {
            Print::Output(chunk) => return self.take_output(chunk),
            Print::Finished(result, item) => (result, item),
        };
        if let Some(detail) = result
            .detail
            .as_mut()
            .filter(|detail| !(detail.stdout.is_empty() && detail.stderr.is_empty()))
            .map(Arc::make_mut)
        {
            for (channel, data) in [(Channel::Stdout, &mut detail.stdout), (Channel::Stderr, &mut detail.stderr)] {
                self.take_output(OutputChunk {
                    index: result.index,
                    run: detail.run,
                    channel,
                    data: std::mem::take(data),
                })?;
            }
        }
        let index = result.index;
        self.print_open_lines(index, result.detail.as_ref().map_or(0, |detail| detail.run))?;
        let (mut pieces, ending) = self.text_of(result, item)?;
        if self.mode == Mode::Ordered && index != self.next {
            if !ending.is_empty() {
                pieces.push((Channel::Stdout, self.spool.hold(ending)?));
            }
            self.finished.insert(index, pieces);
            return Ok(());
        }
        self.print_pieces(pieces)?;
        self.stdout.write_all(&ending)?;
        self.next += 1;
        while let Some(pieces) = self.finished.remove(&self.next) {
            self.print_pieces(pieces)?;
            self.next += 1;
        }
        Ok(())
    }

    fn take_output(&mut self, OutputChunk { index, run, channel, data }: OutputChunk) -> io::Result<()> {
        let is_live = matches!(self.mode, Mode::Live | Mode::Lines) && !data.is_empty();
        if is_live && self.live_runs.insert(index, run).is_some_and(|earlier| earlier != run) {
            self.print_open_lines(index, run)?;
            self.stdout.flush()?;
            note(format_args!("task {index} is running again, and what it printed so far was from an earlier attempt"));
        }
        match self.mode {
            _ if data.is_empty() => Ok(()),
            Mode::Live => write_to(&mut self.stdout, channel, |writer| writer.write_all(&data)),
            Mode::Lines => {
                let ready = self.lines.add(index, run, channel, &data);
                write_to(&mut self.stdout, channel, |writer| writer.write_all(&ready))
            }
            Mode::Whole | Mode::Ordered => {
                self.held.add(index, run, (channel, self.spool.hold(data)?));
                Ok(())
            }
        }
    }

    fn print_open_lines(&mut self, index: u64, run: u64) -> io::Result<()> {
        for channel in [Channel::Stdout, Channel::Stderr] {
            let rest = self.lines.finish(index, run, channel, &[]);
            if !rest.is_empty() {
                write_to(&mut self.stdout, channel, |writer| writer.write_all(&rest))?;
            }
        }
        Ok(())
    }

    /// Returns what to print for a finished task: its final run's output and then its value, or a line of JSON.
    fn text_of(&mut self, result: TaskResult, item: Bytes) -> io::Result<(Vec<(Channel, Piece)>, Bytes)> {
        let output = self.held.finish(&result);
        for (_, piece) in output.discarded {
            self.spool.release(piece, io::sink())?;
        }
        if self.tag && !self.json {
            return self.tagged(output.counted, &result.value, &item);
        }
        if !self.json {
            return Ok((output.counted, result.value));
        }
        let mut gathered = [Vec::new(), Vec::new()];
        for (channel, piece) in output.counted {
            self.spool.release(piece, &mut gathered[usize::from(channel == Channel::Stderr)])?;
        }
        let [stdout, stderr] = gathered.map(Bytes::from);
        let mut line = Vec::new();
        write_json(&mut line, &api::TaskResult { stdout, stderr, ..stored_result(item, result) })?;
        Ok((Vec::new(), line.into()))
    }

    fn tagged(
        &mut self,
        pieces: Vec<(Channel, Piece)>,
        value: &[u8],
        item: &[u8],
    ) -> io::Result<(Vec<(Channel, Piece)>, Bytes)> {
        let mut taggers = [Tagger::new(item), Tagger::new(item)];
        let mut tagged = Vec::new();
        for (channel, piece) in pieces {
            let mut data = Vec::new();
            self.spool.release(piece, &mut data)?;
            tagged
                .push((channel, self.spool.hold(taggers[usize::from(channel == Channel::Stderr)].tag(&data).into())?));
        }
        Ok((tagged, taggers[0].tag(value).into()))
    }

    fn print_pieces(&mut self, pieces: Vec<(Channel, Piece)>) -> io::Result<()> {
        for (channel, piece) in pieces {
            write_to(&mut self.stdout, channel, |writer| self.spool.release(piece, writer))?;
        }
        Ok(())
    }
}

/// Flushes stdout before writing to stderr, so that the two stay in order when they go to the same place.
fn write_to(
    stdout: &mut BufWriter<Stdout>,
    channel: Channel,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    if channel == Channel::Stderr { stdout.flush().and_then(|()| write(&mut io::stderr())) } else { write(stdout) }
}
