//! An owned job, as a program uses it.

use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::{Deref, Range},
    sync::Arc,
    task::Poll,
};

use bytes::Bytes;

use super::{connection::Lifetime, future::Future, open_job::Event};
use crate::{
    client::OutputAssembler,
    model::{Channel, Detail, ErrorKind, JobId, JobSpec, OutputChunk, Result, TaskResult, limits},
    wire::{api, values::random_id},
};

/// An owned job. Dropping it ends its tasks.
///
/// Submitting never waits: tasks past the server's credit queue up in this process. Reading is what paces the work. An
/// owner with 32 MiB of unread events, in all of its jobs together, gets no more until some are read.
pub struct Job {
    submitter: Submitter,
    events: VecDeque<Event>,
    /// What `result` has gathered for unfinished tasks.
    output: OutputAssembler<OutputChunk>,
}

/// Adds tasks to a [`Job`] and cancels them. Once the job is dropped, these calls do nothing.
#[derive(Clone)]
pub struct Submitter {
    id: JobId,
    lifetime: Arc<Lifetime>,
}

fn check_payload(payload: &Bytes) -> Result<()> {
    limits::check("bytes in a payload", payload.len(), limits::PAYLOAD_BYTES)
}

impl Submitter {
    pub fn id(&self) -> JobId {
        self.id
    }

    /// Adds a task and returns its index. Indexes count from 0.
    pub fn submit(&self, payload: impl Into<Bytes>) -> Result<u64> {
        let payload = payload.into();
        check_payload(&payload)?;
        Ok(self.lifetime.0.update(|locked| locked.state.submit(self.id, [payload])).start)
    }

    /// Adds a task for each payload, all or none, and returns their indexes.
    pub fn submit_all(&self, payloads: impl IntoIterator<Item = impl Into<Bytes>>) -> Result<Range<u64>> {
        let payloads: Vec<Bytes> = payloads.into_iter().map(Into::into).collect();
        payloads.iter().try_for_each(check_payload)?;
        Ok(self.lifetime.0.update(|locked| locked.state.submit(self.id, payloads)))
    }

    /// Adds a task that runs once its inputs are ready, and returns its future. The job gets no event for its end.
    ///
    /// The handler, which must be written in Rust, finds the results in [`Call::inputs`](crate::Call::inputs). If an
    /// input fails, so does the task, with the same cause. The payload and the result may have any size.
    pub fn spawn(&self, payload: impl AsRef<[u8]>, inputs: &[&Future]) -> Result<Future> {
        let payload =
            self.lifetime.0.store(&[payload.as_ref()]).map_err(|it| ErrorKind::Exhausted.because(it.message))?;
        let inputs = Future::ids(inputs, &self.lifetime)?;
        let id = self.lifetime.0.update(|locked| locked.state.spawn(self.id, payload, inputs))?;
        Ok(Future::new(id, &self.lifetime))
    }

    /// Like `spawn`, but returns the task's index, and its result comes as an event.
    #[doc(hidden)]
    pub fn submit_with_inputs(&self, payload: Bytes, inputs: &[&Future]) -> Result<u64> {
        check_payload(&payload)?;
        let inputs = Future::ids(inputs, &self.lifetime)?;
        Ok(self.lifetime.0.update(|locked| locked.state.submit_with_inputs(self.id, payload, inputs)).unwrap_or(0))
    }

    /// The future of an unfinished task. If a result is a reference, the first caller still gets its future afterwards.
    #[doc(hidden)]
    pub fn future(&self, index: u64) -> Option<Future> {
        let id = self.lifetime.0.update(|locked| locked.state.future_of((self.id, index)))?;
        Some(Future::new(id, &self.lifetime))
    }

    /// Cancels one task. The task still gets a result, which is its real result if it had just finished.
    pub fn cancel(&self, index: u64) {
        self.lifetime.0.update(|locked| locked.state.cancel(self.id, index));
    }

    /// Cancels those of the tasks that have not started, and lets the others finish.
    pub fn cancel_unstarted(&self, indexes: impl IntoIterator<Item = u64>) {
        self.lifetime.0.update(|locked| locked.state.cancel_unstarted(self.id, indexes));
    }

    /// Cancels every unfinished task, and any that are submitted later.
    pub fn cancel_all(&self) {
        self.lifetime.0.update(|locked| locked.state.cancel_all(self.id));
    }
}

impl Deref for Job {
    type Target = Submitter;

    fn deref(&self) -> &Submitter {
        &self.submitter
    }
}

impl Job {
    pub(crate) fn open(lifetime: Arc<Lifetime>, spec: &JobSpec) -> Result<Self> {
        let spec: JobSpec = api::JobSpec::from(spec).try_into()?;
        let id = JobId(random_id());
        lifetime.0.update(|locked| locked.state.open(id, Arc::new(spec)));
        Ok(Self { submitter: Submitter { id, lifetime }, events: VecDeque::new(), output: OutputAssembler::default() })
    }

    /// A handle for another thread or task to submit with, while this one reads.
    pub fn submitter(&self) -> Submitter {
        self.submitter.clone()
    }

    /// The next event. Fails only when the owner has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        poll_fn(|context| {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Ok(event));
            }
            let Submitter { id, lifetime } = &self.submitter;
            lifetime.0.update(|locked| {
                locked.state.take_events(*id, &mut self.events);
                locked.ready_or_wait(*id, self.events.pop_front(), context)
            })
        })
        .await
    }

    /// The next task's result, with all of its output in it. To handle output as it comes, use [`Job::next`] instead.
    pub async fn result(&mut self) -> Result<TaskResult> {
        loop {
            match self.next().await? {
                Event::Finished(result) if self.output.is_empty() => return Ok(result),
                Event::Finished(result) => return Ok(self.with_whole_output(result)),
                Event::Output(chunk) => self.output.add(chunk.index, chunk.run, chunk),
                Event::Waiting(_) | Event::NodeAvoided(_) => {}
            }
        }
    }

    fn with_whole_output(&mut self, mut result: TaskResult) -> TaskResult {
        let chunks = self.output.finish(&result).counted;
        if let Some(detail) = result.detail.as_mut().filter(|_| !chunks.is_empty()) {
            let Detail { stdout, stderr, .. } = Arc::make_mut(detail);
            for (channel, end) in [(Channel::Stdout, stdout), (Channel::Stderr, stderr)] {
                let start = chunks.iter().filter(|chunk| chunk.channel == channel);
                *end = start.map(|chunk| &chunk.data[..]).chain([&end[..]]).collect::<Vec<_>>().concat().into();
            }
        }
        result
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.lifetime.0.update(|locked| {
            locked.readers.remove(&self.id);
            locked.state.close(self.id);
        });
    }
}
