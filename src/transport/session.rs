//! The client's end of a two-way stream, which owners and agents share.

use std::{pin::pin, sync::Arc, time::Duration};

use http::uri::PathAndQuery;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tonic::{Request, client::Grpc};
use tonic_prost::ProstCodec;

use super::{
    frames::{self, Frame, Inbox, Pulled},
    settings::{Link, Settings},
};
use crate::{
    model::{ErrorKind, Result, limits},
    wire::Decode,
};

/// The stream is closed once the server misses this many heartbeats. That leaves two more heartbeats' time to reach
/// another server.
const SILENT_HEARTBEATS: u32 = 2;

/// The state that outlives each stream.
pub trait Session: Send + Sync + 'static {
    type Outgoing: Into<<Self::Request as Frame>::Message> + Send;
    type Incoming: Send;
    type Request: Frame + prost::Message;
    type Response: Frame<Message: Decode<Self::Incoming>> + prost::Message;
    const PATH: &str;

    /// Notified when `take_outgoing` has something urgent.
    fn wake(&self) -> &Arc<Notify>;
    fn begin(&self, link: &Link) -> Result<()>;
    fn take_outgoing(&self) -> Vec<Self::Outgoing>;
    /// Returns false to end the stream.
    fn receive(&self, messages: Vec<Self::Incoming>) -> bool;
    /// `None` until this stream's Welcome.
    fn heartbeat(&self) -> Option<Duration>;
    fn end(&self);
}

/// Connects, and runs one stream until it breaks or the session ends it. The connection is closed on return.
pub async fn run<S: Session>(session: &Arc<S>, settings: &Settings) -> Result<()> {
    let link = settings.connect().await?;
    session.begin(&link)?;
    // `source` is cleared when this stream ends, since the connection may poll `frames` after the next stream begins.
    let source = Arc::new(Mutex::new(Some(session.clone())));
    let frames = frames::frames::<S::Request, _>(session.wake().clone(), {
        let source = source.clone();
        move || match &*source.lock() {
            Some(session) => Pulled {
                messages: session.take_outgoing(),
                heartbeat: session.heartbeat().or(Some(limits::LONGEST_HEARTBEAT)),
            },
            None => Pulled { messages: Vec::new(), heartbeat: None },
        }
    });
    let silent = || ErrorKind::Unavailable.because("the server has gone silent");
    let exchange = async {
        let mut grpc = Grpc::new(link.service());
        grpc.ready().await.map_err(|error| ErrorKind::Unavailable.because(error.to_string()))?;
        let call = grpc.streaming(
            Request::new(frames),
            PathAndQuery::from_static(S::PATH),
            ProstCodec::<S::Request, S::Response>::new(),
        );
        // A server sends heartbeats before its Welcome too, while it waits for a commit.
        let timeout_length = || session.heartbeat().unwrap_or(limits::LONGEST_HEARTBEAT) * SILENT_HEARTBEATS;
        let mut inbox = Inbox::new(timeout(timeout_length(), call).await.map_err(|_| silent())??.into_inner());
        // Resetting one timer costs less than making a new one for each frame.
        let mut silence = pin!(sleep(timeout_length()));
        loop {
            silence.as_mut().reset(Instant::now() + timeout_length());
            let messages = tokio::select! {
                biased;
                messages = inbox.next() => messages?,
                () = &mut silence => return Err(silent()),
            };
            if !session.receive(messages) {
                return Ok(());
            }
        }
    };
    let outcome = exchange.await;
    *source.lock() = None;
    session.wake().notify_waiters();
    session.end();
    outcome
}

/// The waits between attempts to connect. They are short at first, since a restart is quick. They never grow so long
/// that a new server would time the peer out.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub async fn wait(&mut self) {
        let longest = Duration::from_millis(400).min(Duration::from_millis(5) * (1 << self.0.min(10)));
        self.0 += 1;
        tokio::time::sleep(longest.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}
