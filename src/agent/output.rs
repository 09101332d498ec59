//! Where a task's output goes: with its result if it is short, and otherwise to its owner or to the data directory.

use std::{
    fs::File,
    io::{self, Write},
};

use bytes::Bytes;

use super::{
    child::Outlet,
    handler::Call,
    ledger::{Assignment, Outcome},
    worker::Worker,
};
use crate::model::{Channel, Failure, FailureKind, OutputChunk, limits, shorten};

/// An owned task's output is sent on once this much has gathered.
const GATHERED_BYTES: usize = 64 << 10;

/// An error's text goes into every report and record of the task.
const MESSAGE_BYTES: usize = 16 << 10;
const LAST_WORDS_BYTES: usize = 500;

pub struct Sink<'a> {
    worker: &'a Worker,
    assignment: &'a Assignment,
    gathered: [Vec<u8>; 3],
    /// For a detached task, once its output is too long for the store.
    files: Vec<File>,
    has_overflowed: bool,
    /// The latest piece of standard error that has been passed on.
    last_complaint: Bytes,
    problem: Option<io::Error>,
}

/// How much output can go with the task's result.
fn inline_bytes(assignment: &Assignment) -> usize {
    match assignment.context.job.owner {
        Some(_) => GATHERED_BYTES,
        None if assignment.keeps_all_output => 0,
        None => limits::STORED_OUTPUT_BYTES,
    }
}

impl<'a> Sink<'a> {
    pub fn new(&Call { worker, assignment }: &Call<'a>) -> Self {
        Self {
            worker,
            assignment,
            gathered: Default::default(),
            files: Vec::new(),
            has_overflowed: false,
            last_complaint: Bytes::new(),
            problem: None,
        }
    }

    /// Waits while the owner is behind with reading. Returns false, at once, if there is no room and the task must end.
    pub fn wait_for_owner(&self) -> bool {
        let (context, node) = (&self.assignment.context, &self.worker.node);
        let (lease, mut state) = (context.grant.lease, node.state.lock());
        while !state.ledger.has_room(context) {
            if state.ledger.is_stopped(lease) {
                return false;
            }
            let was_excused = state.ledger.excuse(lease, true, node.now());
            node.room.wait(&mut state);
            state.ledger.excuse(lease, was_excused, node.now());
        }
        true
    }

    /// The end of standard error, to follow a message that is all that the owner will see.
    pub fn last_words(&self) -> String {
        let stderr = [&self.last_complaint[..], &self.gathered[Channel::Stderr as usize]].concat();
        let end = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(LAST_WORDS_BYTES)..]);
        if end.trim().is_empty() { String::new() } else { format!(", after printing: {}", end.trim()) }
    }

    fn gathered_bytes(&self) -> usize {
        self.gathered.iter().map(Vec::len).sum()
    }

    /// Whether the output goes to the data directory, in which case all of it does.
    fn is_kept(&self) -> bool {
        self.has_overflowed && self.assignment.context.job.owner.is_none()
    }

    fn flush(&mut self) {
        for (channel, data) in
            Channel::ALL.into_iter().zip(std::mem::take(&mut self.gathered)).filter(|(_, data)| !data.is_empty())
        {
            self.pass_on(channel, data.into());
        }
    }

    fn pass_on(&mut self, channel: Channel, data: Bytes) {
        let Assignment { context, task, run, .. } = self.assignment;
        self.has_overflowed = true;
        if channel == Channel::Stderr {
            self.last_complaint = data.clone();
        }
        if context.job.owner.is_some() {
            let chunk = OutputChunk { index: task.index, run: *run, channel, data };
            self.worker.node.update(|ledger| ledger.add_output(context, chunk));
        } else if self.problem.is_none() {
            self.problem = self.keep(channel, &data).err();
        }
    }

    /// Makes a file for every channel, so that one that is missing later was lost and not just empty.
    fn keep(&mut self, channel: Channel, data: &[u8]) -> io::Result<()> {
        let (job, node) = (self.assignment.context.job.job, &self.worker.node);
        for channel in &Channel::ALL[self.files.len()..] {
            self.files.push(node.directory.create_output(job, self.assignment.run, *channel)?);
        }
        self.files[channel as usize].write_all(data)
    }

    /// Ends the output with a handler's value.
    pub fn finish_with(mut self, mut value: Bytes, failure: Option<Failure>) -> Outcome {
        if let Err(error) = limits::check("bytes in the task's value", value.len(), limits::PAYLOAD_BYTES) {
            return self.finish(Some(FailureKind::Failed.because(error.message)));
        }
        if self.is_kept() || self.gathered_bytes() + value.len() > inline_bytes(self.assignment) {
            while !value.is_empty() && self.wait_for_room() {
                self.pass_on(Channel::Value, value.split_to(value.len().min(limits::BATCH_BYTES)));
            }
            value.clear();
        }
        let failure = failure.map(|failure| Failure { message: shorten(&failure.message, MESSAGE_BYTES), ..failure });
        Outcome { value, ..self.finish(failure) }
    }

    pub fn finish(mut self, failure: Option<Failure>) -> Outcome {
        if self.is_kept() {
            self.flush();
            // The result is about to be stored, and must not outlast the output in a power cut.
            self.problem = self.problem.take().or_else(|| self.files.iter().try_for_each(File::sync_data).err());
        }
        let lost = self.problem.map(|error| {
            FailureKind::Failed.because(format!("node {} cannot keep its output: {error}", self.worker.node.spec.name))
        });
        let [stdout, stderr, value] = self.gathered.map(Bytes::from);
        Outcome { failure: lost.or(failure), value, stdout, stderr, has_overflowed: self.has_overflowed }
    }
}

impl Outlet for Sink<'_> {
    fn wait_for_room(&self) -> bool {
        !self.has_overflowed || self.wait_for_owner()
    }

    fn write(&mut self, channel: Channel, data: &[u8]) {
        self.gathered[channel as usize].extend_from_slice(data);
        let job = &self.assignment.context.job;
        if (job.owner.is_some() && job.spec.live_output) || self.gathered_bytes() > inline_bytes(self.assignment) {
            self.flush();
        }
    }
}
