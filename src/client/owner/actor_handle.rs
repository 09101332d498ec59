//! A handle to one object or a gang, as a program uses it.

use std::{collections::VecDeque, future::poll_fn, ops::Deref, sync::Arc, task::Poll};

use super::{
    connection::Lifetime,
    future::Future,
    open_handle::OpenHandle,
    reply::{CallEvent, Reply},
};
use crate::{
    model::{ActorId, Channel, Error, ErrorKind, HandleId, JobId, MethodCall, Result, ValueRef, limits},
    wire::values::random_id,
};

/// Calls one object or a gang. Its calls start in the order in which they were submitted, and each runs exactly once
/// while the actor's process lives. Dropping it cancels the unfinished ones, and leaves the actor as it is.
pub struct ActorHandle {
    submitter: CallSubmitter,
    events: VecDeque<CallEvent>,
}

/// Adds calls to an [`ActorHandle`] and cancels them. Once the handle is dropped, these calls do nothing.
#[derive(Clone)]
pub struct CallSubmitter {
    id: HandleId,
    lifetime: Arc<Lifetime>,
}

fn check(call: &MethodCall) -> Result<()> {
    limits::check("bytes in a call's payloads", call.payload_bytes(), limits::PAYLOAD_BYTES)?;
    limits::check_name("method's name", &call.method)
}

impl CallSubmitter {
    pub fn id(&self) -> HandleId {
        self.id
    }

    fn change<T>(&self, change: impl FnOnce(&mut OpenHandle) -> T) -> Option<T> {
        self.lifetime.0.change_handle(self.id, change)
    }

    /// Adds a call and returns its number. It never waits.
    pub fn submit(&self, call: MethodCall) -> Result<u64> {
        check(&call)?;
        let (number, step) = self.change(|handle| handle.submit(call)).unwrap_or_default();
        if let Some(step) = step {
            self.lifetime.0.take_direct_step(self.id, step);
        }
        Ok(number)
    }

    /// Adds a call to one object or rank that starts once its inputs are ready, and returns its future. Later calls wait
    /// behind it. The actor, which must be written in Rust, finds the results in
    /// [`Request::inputs`](crate::worker::Request::inputs).
    pub fn spawn(&self, mut call: MethodCall, inputs: &[&Future]) -> Result<Future> {
        let [payload] = call.payloads.as_mut_slice() else {
            return Err(Error::invalid("a future has one result, so its call has one payload"));
        };
        *payload = self.lifetime.0.store(&[payload]).map_err(|it| ErrorKind::Exhausted.because(it.message))?;
        check(&call)?;
        let inputs = Future::ids(inputs, &self.lifetime)?;
        let id = self.lifetime.0.update(|locked| locked.state.spawn_call(self.id, call, inputs))?;
        Ok(Future::new(id, &self.lifetime))
    }

    /// Like `spawn`, but with inputs for each payload. It returns the call's number, and its reply comes as an event.
    #[doc(hidden)]
    pub fn submit_with_inputs(&self, call: MethodCall, inputs: &[Vec<&Future>]) -> Result<u64> {
        check(&call)?;
        let inputs = inputs.iter().map(|futures| Future::ids(futures, &self.lifetime)).collect::<Result<_>>()?;
        Ok(self.lifetime.0.update(|locked| locked.state.call_with_inputs(self.id, call, inputs)).unwrap_or(0))
    }

    /// The future of an unfinished call to one member. If its result is a value, its reply then has empty bytes.
    #[doc(hidden)]
    pub fn future(&self, call: u64) -> Option<Future> {
        let id = self.lifetime.0.update(|locked| locked.state.future_of((self.id, call)))?;
        Some(Future::new(id, &self.lifetime))
    }

    /// Drops the call if it has not started. A running one is cancelled only if its actor can do that and keep its
    /// state. The answer is the call's reply, or [`CallEvent::NotCancelled`].
    pub fn cancel(&self, call: u64) {
        self.change(|handle| handle.cancel(call));
    }

    /// Lets a stream go on, after [`ActorHandle::next_held`]. `bytes` is the length of the items together.
    pub fn consume(&self, call: u64, items: u64, bytes: u64) {
        self.change(|handle| handle.consume(call, bytes + items * limits::ITEM_OVERHEAD_BYTES));
    }
}

impl Deref for ActorHandle {
    type Target = CallSubmitter;

    fn deref(&self) -> &CallSubmitter {
        &self.submitter
    }
}

impl ActorHandle {
    pub(crate) fn open(lifetime: Arc<Lifetime>, actor: ActorId) -> Self {
        let id = JobId(random_id());
        lifetime.0.update(|locked| locked.state.open_handle(id, actor));
        Self { submitter: CallSubmitter { id, lifetime }, events: VecDeque::new() }
    }

    /// For another thread or task to submit with, while this one reads.
    pub fn submitter(&self) -> CallSubmitter {
        self.submitter.clone()
    }

    /// The next event. Fails only when the owner has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<CallEvent> {
        let event = self.next_held().await?;
        if let CallEvent::Item { call, value } = &event {
            self.consume(*call, 1, ValueRef::size_of(value) as u64);
        }
        Ok(event)
    }

    /// Like `next`, for a reader that passes items on. A stream pauses unless [`CallSubmitter::consume`] follows.
    pub async fn next_held(&mut self) -> Result<CallEvent> {
        poll_fn(|context| {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Ok(event));
            }
            let CallSubmitter { id, lifetime } = &self.submitter;
            lifetime.0.update(|locked| {
                locked.state.handles.change(*id, |handle| handle.take_events(&mut self.events));
                locked.ready_or_wait(*id, self.events.pop_front(), context)
            })
        })
        .await
    }

    /// Makes one call and waits for its reply. It drops all other events, so use it while no other call is unfinished.
    pub async fn call(&mut self, call: MethodCall) -> Result<Reply> {
        self.call_with_output(call, |_, _| {}).await
    }

    /// Like `call`, and passes what the call prints to `print`.
    pub async fn call_with_output(&mut self, call: MethodCall, mut print: impl FnMut(Channel, &[u8])) -> Result<Reply> {
        let number = self.submit(call)?;
        loop {
            match self.next().await? {
                CallEvent::Finished(reply) if reply.call == number => return Ok(reply),
                CallEvent::Output { call, channel, data, .. } if call == number => print(channel, &data),
                _ => {}
            }
        }
    }
}

impl Drop for ActorHandle {
    fn drop(&mut self) {
        self.lifetime.0.update(|locked| {
            locked.readers.remove(&self.id);
            locked.state.close_handle(self.id);
        });
    }
}
