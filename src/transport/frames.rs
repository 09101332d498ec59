//! Messages on a two-way stream. They are batched into frames, and split if large. An idle stream sends heartbeats.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures_util::Stream;
use prost::{Message, Name};
use tokio::{sync::Notify, time};
use tonic::Streaming;

use crate::{
    model::{Error, ErrorKind, Result, limits},
    wire::{Decode, api, entries, pieces::Pieces},
};

/// The windows are fixed and large, so that neither a long round trip nor many small unread frames stall a connection.
pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
pub const HTTP_FRAME_BYTES: u32 = 256 << 10;
/// The most bytes of messages in one frame. The rest is left for the frame's own tags and lengths.
const CONTENT_BYTES: usize = limits::FRAME_BYTES - 64;
const LARGEST_MESSAGE_BYTES: usize = limits::PAYLOAD_BYTES + 2 * limits::COMMAND_BYTES;

pub trait Frame: Default + Send + 'static {
    type Message: Name + Default + Clone;

    fn new(messages: Vec<Self::Message>, fragment: Option<api::Fragment>) -> Self;
    fn into_parts(self) -> (Vec<Self::Message>, Option<api::Fragment>);
    /// Whether a copy of the message may be sent ahead of large payloads. It is still sent in its turn too.
    fn overtakes(message: &Self::Message) -> bool;
}

macro_rules! frame {
    ($frame:ty, $message:ty, $overtakes:pat) => {
        impl Frame for $frame {
            type Message = $message;

            fn new(messages: Vec<$message>, fragment: Option<api::Fragment>) -> Self {
                Self { messages, fragment }
            }

            fn into_parts(self) -> (Vec<$message>, Option<api::Fragment>) {
                (self.messages, self.fragment)
            }

            fn overtakes(message: &$message) -> bool {
                matches!(message.message, $overtakes)
            }
        }
    };
}

frame!(api::OwnRequest, api::FromOwner, Some(api::from_owner::Message::Cancel(_)));
frame!(api::OwnResponse, api::ToOwner, Some(api::to_owner::Message::Waiting(_)));
frame!(api::JoinRequest, api::FromNode, Some(api::from_node::Message::Draining(_)));
frame!(api::JoinResponse, api::ToNode, Some(api::to_node::Message::Stop(_)));

struct Outbox<F: Frame> {
    /// Each message comes with its encoded size.
    queue: VecDeque<(F::Message, usize)>,
    queued_bytes: usize,
    /// Copies of urgent messages, such as cancels, that would otherwise wait behind large payloads.
    early: VecDeque<(F::Message, usize)>,
    /// The rest of the message that is being cut up.
    rest: Pieces,
    total: u64,
}

impl<F: Frame> Outbox<F> {
    fn new() -> Self {
        Self { queue: VecDeque::new(), queued_bytes: 0, early: VecDeque::new(), rest: Pieces::default(), total: 0 }
    }

    fn push(&mut self, message: F::Message) {
        let size = message.encoded_len() + 8;
        let would_wait = self.queued_bytes > CONTENT_BYTES || !self.rest.is_empty();
        if would_wait && size < CONTENT_BYTES / 2 && F::overtakes(&message) {
            self.early.push_back((message.clone(), size));
        }
        self.queued_bytes += size;
        self.queue.push_back((message, size));
    }

    fn next_frame(&mut self) -> Option<F> {
        let mut messages = Vec::new();
        let mut room = CONTENT_BYTES;
        while let Some((message, size)) = self.early.pop_front_if(|(_, size)| *size <= room) {
            room -= size;
            messages.push(message);
        }
        while self.rest.is_empty()
            && let Some((message, size)) = self.queue.pop_front_if(|(_, size)| *size <= room || *size > CONTENT_BYTES)
        {
            self.queued_bytes -= size;
            if size > room {
                self.rest.append(&message);
                self.total = message.encoded_len() as u64;
            } else {
                room -= size;
                messages.push(message);
            }
        }
        let data = self.rest.first().map(|piece| piece.split_to(room.min(piece.len())));
        let fragment = data.map(|data| api::Fragment { data, last: self.rest.is_empty(), total: self.total });
        (fragment.is_some() || !messages.is_empty()).then(|| F::new(messages, fragment))
    }
}

/// What a stream's source has to send just now.
pub struct Pulled<M> {
    pub messages: Vec<M>,
    /// `None` ends the stream after these messages.
    pub heartbeat: Option<Duration>,
}

/// The frames of an outgoing stream. `pull` is called when the connection can take more, so a batch is whatever is
/// ready by then. A source notifies `wake` only for what is urgent.
pub fn frames<F: Frame, M: Into<F::Message> + Send>(
    wake: Arc<Notify>,
    mut pull: impl FnMut() -> Pulled<M> + Send + 'static,
) -> impl Stream<Item = F> + Send + 'static {
    async_stream::stream! {
        let mut outbox = Outbox::<F>::new();
        let mut beat = Box::pin(time::sleep(Duration::ZERO));
        let mut interval = Duration::ZERO;
        let mut is_beat_due = false;
        loop {
            let Pulled { messages, heartbeat } = pull();
            for message in messages { outbox.push(message.into()); }
            let is_beat_due_now = std::mem::take(&mut is_beat_due);
            if let Some(frame) = outbox.next_frame().or_else(|| is_beat_due_now.then(F::default)) {
                yield frame;
                continue;
            }
            let Some(heartbeat) = heartbeat else { break };
            if std::mem::replace(&mut interval, heartbeat) != heartbeat || beat.is_elapsed() {
                beat.as_mut().reset(time::Instant::now() + heartbeat);
            }
            tokio::select! {
                biased;
                () = wake.notified() => {}
                () = &mut beat => is_beat_due = true,
            }
        }
    }
}

/// The messages of an incoming stream.
pub struct Inbox<F> {
    stream: Streaming<F>,
    partial: BytesMut,
}

impl<F: Frame> Inbox<F> {
    pub fn new(stream: Streaming<F>) -> Self {
        Self { stream, partial: BytesMut::new() }
    }

    /// The messages of the next frame, which may be none. Those of a kind that this release does not know are dropped.
    pub async fn next<M>(&mut self) -> Result<Vec<M>>
    where
        F::Message: Decode<M>,
    {
        let frame = self.stream.message().await?.ok_or_else(|| ErrorKind::Unavailable.because("the stream ended"))?;
        let (mut messages, fragment) = frame.into_parts();
        if let Some(api::Fragment { data, last, total }) = fragment {
            let total = (total as usize).max(self.partial.len() + data.len());
            limits::check("bytes in a message", total, LARGEST_MESSAGE_BYTES)?;
            self.partial.reserve(total - self.partial.len());
            self.partial.extend_from_slice(&data);
            if last {
                entries::check::<F::Message>(&self.partial)?;
                let whole = Message::decode(std::mem::take(&mut self.partial).freeze());
                messages
                    .push(whole.map_err(|error| Error::invalid(format!("fragments do not make a message: {error}")))?);
            }
        }
        messages.into_iter().filter_map(|message| Decode::decode(message).transpose()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{JobId, Selection, Task, messages::FromOwner};

    #[test]
    fn a_cancel_overtakes_a_large_payload_and_also_keeps_its_turn() {
        let mut outbox = Outbox::<api::OwnRequest>::new();
        let job = JobId(1);
        let submit =
            api::FromOwner::from(FromOwner::Submit { job, tasks: vec![Task::new(0, vec![7; 5 << 20].into())] });
        let cancel = api::FromOwner::from(FromOwner::Cancel { job, tasks: Selection::Only(vec![0]) });
        outbox.push(submit.clone());
        let mut frames = vec![outbox.next_frame().unwrap()];
        outbox.push(cancel.clone());
        frames.extend(std::iter::from_fn(|| outbox.next_frame()));

        assert!(frames.iter().all(|frame| frame.encoded_len() <= limits::FRAME_BYTES));
        assert_eq!((&frames[1].messages, &frames.last().unwrap().messages), (&vec![cancel.clone()], &vec![cancel]));
        let whole: Vec<u8> =
            frames.iter().flat_map(|frame| &frame.fragment).flat_map(|piece| piece.data.to_vec()).collect();
        assert!(whole == submit.encode_to_vec());
    }
}
