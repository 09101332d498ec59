//! The server's end of nodes' and owners' streams.

use std::{hash::Hash, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::oneshot;
use tonic::{Status, Streaming};

use super::{
    context::Shared,
    driver::{Driver, Handle},
    peers::{Mailbox, Peers, stepped_down},
};
use crate::{
    model::{
        Error, NodeId, OwnerId, Result,
        messages::{FromNode, FromOwner, ToNode, ToOwner},
    },
    scheduler::Config,
    transport::frames::{self, Frame, Inbox, Pulled},
    wire::{Decode, api},
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// How one kind of peer, named by its id, talks to the scheduler.
pub trait Peer: Hash + Eq + Copy + Send + Sync + 'static {
    type Incoming: Send + 'static;
    type Outgoing: Into<<Self::Response as Frame>::Message> + Send + 'static;
    type Request: Frame<Message: Decode<Self::Incoming>>;
    type Response: Frame;

    fn heartbeat(config: &Config) -> Duration;
    fn peers(driver: &mut Driver) -> &mut Peers<Self, Self::Outgoing>;
    fn connect(driver: &mut Driver, first: Self::Incoming) -> Result<Self>;
    fn receive(self, driver: &mut Driver, messages: Vec<Self::Incoming>);
    fn disconnect(self, driver: &mut Driver);
}

fn no_hello() -> Error {
    Error::invalid("a stream must begin with Hello")
}

impl Peer for NodeId {
    type Incoming = FromNode;
    type Outgoing = ToNode;
    type Request = api::JoinRequest;
    type Response = api::JoinResponse;

    fn heartbeat(config: &Config) -> Duration {
        Config::heartbeat(config.node_timeout)
    }

    fn peers(driver: &mut Driver) -> &mut Peers<Self, ToNode> {
        &mut driver.nodes
    }

    fn connect(driver: &mut Driver, first: FromNode) -> Result<Self> {
        let FromNode::Hello(hello) = first else { return Err(no_hello()) };
        let node = hello.node;
        tracing::info!(%node, name = hello.spec.name, resources = %hello.spec.resources, "node connected");
        driver.scheduler.node_hello(hello).map(|()| node)
    }

    fn receive(self, driver: &mut Driver, messages: Vec<FromNode>) {
        driver.scheduler.heard_from_node(self);
        for message in messages {
            match message {
                FromNode::Data { read, data } => driver.questions.answer(read, self, data),
                message => driver.scheduler.node_message(self, message),
            }
        }
    }

    fn disconnect(self, driver: &mut Driver) {
        tracing::info!(node = %self, "node disconnected");
        driver.scheduler.node_disconnected(self);
    }
}

impl Peer for OwnerId {
    type Incoming = FromOwner;
    type Outgoing = ToOwner;
    type Request = api::OwnRequest;
    type Response = api::OwnResponse;

    fn heartbeat(config: &Config) -> Duration {
        Config::heartbeat(config.owner_timeout)
    }

    fn peers(driver: &mut Driver) -> &mut Peers<Self, ToOwner> {
        &mut driver.owners
    }

    fn connect(driver: &mut Driver, first: FromOwner) -> Result<Self> {
        let FromOwner::Hello(hello) = first else { return Err(no_hello()) };
        let owner = hello.owner;
        driver.scheduler.owner_hello(hello).map(|()| owner)
    }

    fn receive(self, driver: &mut Driver, messages: Vec<FromOwner>) {
        driver.scheduler.heard_from_owner(self);
        for message in messages {
            driver.scheduler.owner_message(self, message);
        }
    }

    fn disconnect(self, _: &mut Driver) {}
}

pub type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// Starts serving a stream, and returns its outgoing half.
pub fn serve<P: Peer>(shared: &Shared, incoming: Streaming<P::Request>) -> Result<Replies<P::Response>> {
    let handle = shared.handle()?;
    let heartbeat = P::heartbeat(&shared.options.scheduler);
    let mailbox = Mailbox::new();
    let (report, mut problem) = oneshot::channel();
    // `alive` is dropped with the outgoing half, and `ended` then stops the reader.
    let (alive, ended) = oneshot::channel::<()>();
    tokio::spawn({
        let mailbox = mailbox.clone();
        async move {
            _ = report.send(read::<P>(handle, Inbox::new(incoming), &mailbox, ended).await);
            mailbox.close();
        }
    });
    let frames = frames::frames::<P::Response, _>(mailbox.wake.clone(), move || {
        let (messages, is_open) = mailbox.take();
        Pulled { messages, heartbeat: is_open.then_some(heartbeat) }
    });
    let last = futures_util::stream::once(async move {
        drop(alive);
        problem.try_recv().ok().and_then(Result::err).map(|error| Err(error.into()))
    });
    Ok(frames.map(Ok).chain(last.filter_map(std::future::ready)).boxed())
}

/// Feeds the loop until either half of the stream ends.
async fn read<P: Peer>(
    handle: Handle,
    mut inbox: Inbox<P::Request>,
    mailbox: &Arc<Mailbox<P::Outgoing>>,
    ended: oneshot::Receiver<()>,
) -> Result<()> {
    let first_messages = async {
        loop {
            let messages = inbox.next().await?;
            if !messages.is_empty() {
                return Result::<Vec<P::Incoming>>::Ok(messages);
            }
        }
    };
    let mut messages = tokio::time::timeout(HELLO_TIMEOUT, first_messages).await.map_err(|_| no_hello())??;
    let first = messages.remove(0);
    let own = mailbox.clone();
    // This uses `tell`, since `call` would wait for the next commit and leave the peer's heartbeats unread meanwhile.
    let (reply, greeted) = oneshot::channel();
    handle
        .tell(move |driver| {
            _ = reply.send(P::connect(driver, first).inspect(|peer| P::peers(driver).connect(*peer, own)))
        })
        .await?;
    let peer = greeted.await.map_err(|_| stepped_down())??;

    let feed = async {
        loop {
            let own = mailbox.clone();
            handle
                .tell(move |driver| {
                    if P::peers(driver).is_current(peer, &own) {
                        peer.receive(driver, messages)
                    }
                })
                .await?;
            messages = inbox.next().await?;
        }
    };
    let outcome = tokio::select! { biased; outcome = feed => outcome, _ = ended => Ok(()) };
    let own = mailbox.clone();
    let disconnect = move |driver: &mut Driver| {
        if P::peers(driver).is_current(peer, &own) {
            P::peers(driver).disconnect(peer);
            peer.disconnect(driver);
        }
    };
    // The loop is told later, so that the peer gets the error before its stream is closed.
    tokio::spawn(async move { handle.tell(disconnect).await });
    outcome
}
