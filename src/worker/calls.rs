//! The part of a worker that hosts an actor: results by id, cancels, and streams that wait for their readers.

use std::{collections::BTreeMap, io, os::unix::net::UnixStream};

use bytes::Bytes;

use super::{State, Step, Worker};
use crate::{
    model::{ValueRef, limits},
    wire::api::{from_worker, to_worker},
};

/// The streaming calls that have not finished, by their ids.
#[derive(Default)]
pub struct Streams(BTreeMap<u64, Stream>);

#[derive(Default)]
struct Stream {
    sent: u64,
    consumed: u64,
    is_cancelled: bool,
}

impl Streams {
    pub fn end(&mut self, id: u64) {
        self.0.remove(&id);
    }
}

/// Whether a stream may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Its reader is behind.
    Full,
    /// Nobody wants more items.
    Cancelled,
}

impl Worker {
    fn send(&self, message: from_worker::Message) -> io::Result<()> {
        self.0.state.lock().send(&self.0.socket, message)
    }

    /// Reports that the object is made. `queues_calls` promises to finish each call before taking the next step.
    pub fn constructed(&self, queues_calls: bool) -> io::Result<()> {
        self.0.state.lock().queues_calls = queues_calls;
        self.send(from_worker::Message::Constructed(from_worker::Constructed { queues_calls, ..Default::default() }))
    }

    pub fn fail_construction(&self, value: Bytes, error: String) -> io::Result<()> {
        let failed = from_worker::Constructed { error: Some(error), value, queues_calls: false };
        self.send(from_worker::Message::Constructed(failed))
    }

    /// Reports a call's value, and its error if it failed.
    pub fn finish_call(&self, id: u64, value: Bytes, error: Option<String>) -> io::Result<()> {
        let (value, error) = match check_value(&value) {
            Ok(()) => (value, error),
            Err(problem) => (Bytes::new(), Some(problem.to_string())),
        };
        self.send_result(from_worker::Result { value, error, id, cancelled: false })
    }

    pub fn finish_cancelled(&self, id: u64) -> io::Result<()> {
        self.send_result(cancelled(id))
    }

    pub fn refuse_cancel(&self, id: u64) -> io::Result<()> {
        self.send(from_worker::Message::NotCancelled(id))
    }

    /// Sends output as that of one call.
    pub fn print(&self, id: u64, is_stderr: bool, data: Bytes) -> io::Result<()> {
        for piece in data.chunks(limits::BATCH_BYTES) {
            let data = data.slice_ref(piece);
            self.send(from_worker::Message::Printed(from_worker::Printed { id, is_stderr, data }))?;
        }
        Ok(())
    }

    /// Sends an item of a streaming call, and returns whether the next may follow.
    pub fn send_item(&self, id: u64, value: Bytes) -> io::Result<Flow> {
        check_value(&value)?;
        let mut state = self.0.state.lock();
        if let Some(stream) = state.streams.0.get_mut(&id) {
            stream.sent += ValueRef::size_of(&value) as u64 + limits::ITEM_OVERHEAD_BYTES;
            state.send(&self.0.socket, from_worker::Message::Item(from_worker::Item { id, value }))?;
        }
        Ok(state.flow(id))
    }

    pub fn flow(&self, id: u64) -> Flow {
        self.0.state.lock().flow(id)
    }

    /// Waits for as long as the stream is `Full`.
    pub fn wait_for_room(&self, id: u64) -> Flow {
        let mut state = self.0.state.lock();
        self.0.has_read.wait_while(&mut state, |state| state.flow(id) == Flow::Full);
        state.flow(id)
    }
}

/// The agent would end a worker that sent a larger one.
fn check_value(value: &Bytes) -> io::Result<()> {
    limits::check("bytes in the call's value", value.len(), limits::PAYLOAD_BYTES).map_err(io::Error::other)
}

fn cancelled(id: u64) -> from_worker::Result {
    from_worker::Result { id, cancelled: true, ..Default::default() }
}

impl State {
    fn flow(&self, id: u64) -> Flow {
        match self.streams.0.get(&id).filter(|stream| !stream.is_cancelled && !self.is_closed) {
            Some(stream) if stream.sent.saturating_sub(stream.consumed) < limits::STREAM_WINDOW_BYTES => Flow::Open,
            Some(_) => Flow::Full,
            None => Flow::Cancelled,
        }
    }

    pub(super) fn add_calls(&mut self, calls: Vec<to_worker::Call>) {
        self.streams.0.extend(calls.iter().filter(|call| call.stream).map(|call| (call.id, Stream::default())));
        self.steps.extend(calls.into_iter().map(Step::Call));
    }

    pub(super) fn cancel(&mut self, socket: &UnixStream, id: u64) -> io::Result<()> {
        if let Some(queued) = self.steps.iter().position(|step| matches!(step, Step::Call(call) if call.id == id)) {
            self.steps.remove(queued);
            self.streams.end(id);
            return self.send(socket, from_worker::Message::Result(cancelled(id)));
        }
        let stream = self.streams.0.get_mut(&id).map(|stream| stream.is_cancelled = true);
        if !self.queues_calls {
            self.steps.push_back(Step::Cancel(id));
        } else if stream.is_none() {
            self.send(socket, from_worker::Message::NotCancelled(id))?;
        }
        Ok(())
    }

    pub(super) fn note_consumed(&mut self, to_worker::Consumed { id, bytes }: to_worker::Consumed) {
        if let Some(stream) = self.streams.0.get_mut(&id) {
            stream.consumed = stream.consumed.max(bytes);
            if !self.queues_calls {
                self.steps.push_back(Step::Resume(id));
            }
        }
    }
}
