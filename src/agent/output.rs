//! Where a task's output goes: with its result if it is short, and otherwise to its owner or to the data directory.

use std::{
    fs::File,
    io::{self, Write},
};

use bytes::Bytes;

use super::{
    ledger::{Assignment, Outcome},
    worker::Worker,
};
use crate::model::{Channel, Failure, FailureKind, OutputChunk, limits};

/// An owned task's output is sent on once this much has gathered.
const GATHERED_BYTES: usize = 64 << 10;

pub struct Sink<'a> {
    worker: &'a Worker,
    assignment: &'a Assignment,
    gathered: [Vec<u8>; 3],
    /// For a detached task, once its output is too long for the store.
    files: Vec<File>,
    has_overflowed: bool,
    problem: Option<io::Error>,
}

impl Outcome {
    pub fn failed(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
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
    pub fn new(worker: &'a Worker, assignment: &'a Assignment) -> Self {
        Self {
            worker,
            assignment,
            gathered: Default::default(),
            files: Vec::new(),
            has_overflowed: false,
            problem: None,
        }
    }

    pub fn deliver_value(worker: &'a Worker, assignment: &'a Assignment, mut value: Bytes) -> Outcome {
        if value.len() <= inline_bytes(assignment) {
            return Outcome { value, ..Outcome::default() };
        }
        let mut sink = Self::new(worker, assignment);
        while !value.is_empty() && sink.wait_for_room() {
            sink.pass_on(Channel::Value, value.split_to(value.len().min(limits::BATCH_BYTES)));
        }
        sink.finish(None)
    }

    /// Waits while the owner is behind with reading. Returns false, at once, if there is no room and the task must end.
    pub fn wait_for_room(&self) -> bool {
        if !self.has_overflowed {
            return true;
        }
        let mut state = self.worker.node.state.lock();
        while !state.ledger.has_room(&self.assignment.context) {
            if self.worker.interrupt.is_set() {
                return false;
            }
            self.worker.node.room.wait(&mut state);
        }
        true
    }

    pub fn write(&mut self, channel: Channel, data: &[u8]) {
        self.gathered[channel as usize].extend_from_slice(data);
        let job = &self.assignment.context.job;
        let is_live = job.owner.is_some() && job.spec.live_output;
        if is_live || self.gathered.iter().map(Vec::len).sum::<usize>() > inline_bytes(self.assignment) {
            self.flush();
        }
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

    pub fn finish(mut self, failure: Option<Failure>) -> Outcome {
        if self.has_overflowed && self.assignment.context.job.owner.is_none() {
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
