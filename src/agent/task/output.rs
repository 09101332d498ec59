//! Where a task's output goes: with its result if it is short, and otherwise to its owner or to the data directory.

use bytes::Bytes;

use super::Call;
use crate::{
    agent::{
        os::child::OutputSink,
        state::{Assignment, Outcome},
        storage::{LogWriter, RunFiles},
    },
    model::{
        Channel, Failure, FailureKind, OutputChunk, Recipient, after_printing, limits, messages::ValuePiece, shorten,
    },
};

/// An owned task's output is sent on once this much has gathered.
const GATHERED_BYTES: usize = 64 << 10;

pub struct TaskOutput<'a> {
    call: &'a Call<'a>,
    assignment: &'a Assignment,
    gathered: [Vec<u8>; 3],
    log: LogWriter<'a>,
    /// The files that take a detached task's output once it is too long for the store.
    files: Option<RunFiles>,
    has_overflowed: bool,
    /// The latest piece of standard error that has been passed on.
    last_stderr: Bytes,
    /// Why the output could not be kept.
    problem: Option<Failure>,
}

/// How much output can go with the task's result.
fn inline_bytes(assignment: &Assignment) -> usize {
    match assignment.context.job.recipient {
        Recipient::Owner(_) => GATHERED_BYTES,
        Recipient::Store if assignment.is_store_short_of_room => 0,
        Recipient::Store => limits::STORED_OUTPUT_BYTES,
    }
}

impl<'a> TaskOutput<'a> {
    pub fn new(call: &'a Call<'a>) -> Self {
        Self {
            call,
            assignment: call.assignment,
            gathered: Default::default(),
            log: call.node.logs.writer(call.assignment),
            files: None,
            has_overflowed: false,
            last_stderr: Bytes::new(),
            problem: None,
        }
    }

    /// Waits while the owner is behind with reading. Returns false, at once, if there is no room and the task must end.
    pub fn wait_for_owner(&self) -> bool {
        self.call.control.wait_for_room(&self.assignment.context)
    }

    /// The end of standard error, for the message of a failure whose output the owner will not see.
    pub fn stderr_tail(&self) -> String {
        after_printing(&[&self.last_stderr[..], &self.gathered[Channel::Stderr as usize]].concat())
    }

    fn gathered_bytes(&self) -> usize {
        self.gathered.iter().map(Vec::len).sum()
    }

    /// Whether the output goes to the data directory. Once any of it does, all of it does.
    fn is_kept(&self) -> bool {
        self.has_overflowed && self.assignment.context.job.recipient == Recipient::Store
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
            self.last_stderr = data.clone();
        }
        if context.job.recipient != Recipient::Store {
            let chunk = OutputChunk { index: task.index, run: *run, channel, data };
            self.call.control.send_output(context, chunk);
        } else if self.problem.is_none()
            && let Err(error) = self.keep(channel, &data)
        {
            let failure = self.cannot_keep(error);
            self.call.control.stop(context.grant.lease, &failure);
            self.problem = Some(failure);
        }
    }

    fn keep(&mut self, channel: Channel, data: &[u8]) -> anyhow::Result<()> {
        let kept = &self.call.node.kept_output;
        let files = match &mut self.files {
            Some(files) => files,
            None => self.files.insert(kept.create(self.assignment.context.job.job, self.assignment.run)?),
        };
        kept.append(files, channel, data)
    }

    fn cannot_keep(&self, error: anyhow::Error) -> Failure {
        FailureKind::Failed.because(format!("node {} cannot keep its output: {error}", self.call.node.spec.name))
    }

    fn send_value(&mut self, value: Bytes) {
        let Assignment { context, task, run, .. } = self.assignment;
        self.has_overflowed = true;
        for piece in ValuePiece::split(task.index, *run, value) {
            if !self.call.control.send_value(context, piece) {
                return;
            }
        }
    }

    /// Ends the output with a handler's value.
    pub fn finish_with(mut self, mut value: Bytes, failure: Option<Failure>) -> Outcome {
        if let Err(error) = limits::check("bytes in the task's value", value.len(), limits::PAYLOAD_BYTES) {
            return self.finish(Some(FailureKind::Failed.because(error.message)));
        }
        if self.is_kept() || self.gathered_bytes() + value.len() > inline_bytes(self.assignment) {
            match self.assignment.context.job.recipient {
                _ if value.is_empty() => {}
                Recipient::Owner(_) => self.send_value(std::mem::take(&mut value)),
                Recipient::Store => self.pass_on(Channel::Value, std::mem::take(&mut value)),
            }
        }
        let failure =
            failure.map(|failure| Failure { message: shorten(&failure.message, limits::MESSAGE_BYTES), ..failure });
        Outcome { value, ..self.finish(failure) }
    }

    pub fn finish(mut self, failure: Option<Failure>) -> Outcome {
        if self.is_kept() {
            self.flush();
            // The files are synced before the result is stored, so that a power cut cannot lose output that it names.
            if let (None, Some(Err(error))) = (&self.problem, self.files.as_ref().map(RunFiles::sync)) {
                self.problem = Some(self.cannot_keep(error.into()));
            }
        }
        let [stdout, stderr, value] = self.gathered.map(Bytes::from);
        Outcome {
            failure: self.problem.or(failure),
            value,
            stdout,
            stderr,
            has_overflowed: self.has_overflowed,
            stack: None,
        }
    }
}

impl OutputSink for TaskOutput<'_> {
    fn wait_for_room(&self) -> bool {
        !self.has_overflowed || self.wait_for_owner()
    }

    fn write(&mut self, channel: Channel, data: &[u8]) {
        self.log.write(channel, data);
        self.gathered[channel as usize].extend_from_slice(data);
        let job = &self.assignment.context.job;
        if (job.recipient != Recipient::Store && job.spec.live_output)
            || self.gathered_bytes() > inline_bytes(self.assignment)
        {
            self.flush();
        }
    }
}
