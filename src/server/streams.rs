//! The server's end of nodes' and owners' streams.

use std::{hash::Hash, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::oneshot;
use tonic::{Status, Streaming};

use super::{
    driver::{Driver, Handle, stepped_down},
    peers::{Mailbox, Peers},
    role::Shared,
};
use crate::{
    model::{
        Error, NodeId, OwnerId, Result,
        messages::{FromNode, FromOwner, ToNode, ToOwner},
    },
    scheduler::Config,
    wire::{
        api,
        link::{self, Decode, Frame, Inbox, Pulled},
    },
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// How one kind of peer, named by its id, talks to the scheduler.
pub trait Peer: Hash + Eq + Copy + Send + Sync + 'static {
    type Said: Send + 'static;
    type Told: Into<<Self::Response as Frame>::Message> + Send + 'static;
    type Request: Frame<Message: Decode<Self::Said>>;
    type Response: Frame;

    fn heartbeat(config: &Config) -> Duration;
    fn peers(driver: &mut Driver) -> &mut Peers<Self, Self::Told>;
    fn greet(driver: &mut Driver, first: Self::Said) -> Result<Self>;
    fn hear(self, driver: &mut Driver, messages: Vec<Self::Said>);
    fn hang_up(self, driver: &mut Driver);
}

fn no_hello() -> Error {
    Error::invalid("a stream must begin with Hello")
}

impl Peer for NodeId {
    type Said = FromNode;
    type Told = ToNode;
    type Request = api::JoinRequest;
    type Response = api::JoinResponse;

    fn heartbeat(config: &Config) -> Duration {
        Config::heartbeat(config.node_timeout)
    }

    fn peers(driver: &mut Driver) -> &mut Peers<Self, ToNode> {
        &mut driver.nodes
    }

    fn greet(driver: &mut Driver, first: FromNode) -> Result<Self> {
        let FromNode::Hello(hello) = first else { return Err(no_hello()) };
        let node = hello.node;
        tracing::info!(%node, name = hello.spec.name, resources = %hello.spec.resources, "node connected");
        driver.scheduler.node_hello(hello).map(|()| node)
    }

    fn hear(self, driver: &mut Driver, messages: Vec<FromNode>) {
        driver.scheduler.heard_from_node(self);
        for message in messages {
            match message {
                FromNode::Data { read, data } => _ = driver.reads.remove(&read).map(|reader| reader.send(data)),
                message => driver.scheduler.node_message(self, message),
            }
        }
    }

    fn hang_up(self, driver: &mut Driver) {
        tracing::info!(node = %self, "node disconnected");
        driver.scheduler.node_disconnected(self);
    }
}

impl Peer for OwnerId {
    type Said = FromOwner;
    type Told = ToOwner;
    type Request = api::OwnRequest;
    type Response = api::OwnResponse;

    fn heartbeat(config: &Config) -> Duration {
        Config::heartbeat(config.owner_timeout)
    }

    fn peers(driver: &mut Driver) -> &mut Peers<Self, ToOwner> {
        &mut driver.owners
    }

    fn greet(driver: &mut Driver, first: FromOwner) -> Result<Self> {
        let FromOwner::Hello(hello) = first else { return Err(no_hello()) };
        let owner = hello.owner;
        driver.scheduler.owner_hello(hello).map(|()| owner)
    }

    fn hear(self, driver: &mut Driver, messages: Vec<FromOwner>) {
        driver.scheduler.heard_from_owner(self);
        for message in messages {
            driver.scheduler.owner_message(self, message);
        }
    }

    fn hang_up(self, _: &mut Driver) {}
}

pub type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// Starts serving a stream, and returns its outgoing half.
pub fn serve<P: Peer>(shared: &Shared, incoming: Streaming<P::Request>) -> Result<Replies<P::Response>> {
    let (handle, heartbeat) = (shared.handle()?, P::heartbeat(&shared.options.scheduler));
    let (mailbox, (report, mut problem)) = (Mailbox::new(), oneshot::channel());
    // The sender lives as long as the outgoing half.
    let (alive, ended) = oneshot::channel::<()>();
    tokio::spawn({
        let mailbox = mailbox.clone();
        async move {
            _ = report.send(read::<P>(handle, Inbox::new(incoming), &mailbox, ended).await);
            mailbox.close();
        }
    });
    let frames = link::frames::<P::Response, _>(mailbox.wake.clone(), move || {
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
    mailbox: &Arc<Mailbox<P::Told>>,
    ended: oneshot::Receiver<()>,
) -> Result<()> {
    let first_messages = async {
        loop {
            let messages = inbox.next().await?;
            if !messages.is_empty() {
                return Result::<Vec<P::Said>>::Ok(messages);
            }
        }
    };
    let mut messages = tokio::time::timeout(HELLO_TIMEOUT, first_messages).await.map_err(|_| no_hello())??;
    let (first, own) = (messages.remove(0), mailbox.clone());
    // Not a call, which would wait for the next commit while the peer's heartbeats go unread.
    let (reply, greeted) = oneshot::channel();
    handle
        .tell(move |driver| {
            _ = reply.send(P::greet(driver, first).inspect(|peer| P::peers(driver).connect(*peer, own)))
        })
        .await?;
    let peer = greeted.await.map_err(|_| stepped_down())??;

    let feed = async {
        loop {
            let own = mailbox.clone();
            handle
                .tell(move |driver| _ = P::peers(driver).is_current(peer, &own).then(|| peer.hear(driver, messages)))
                .await?;
            messages = inbox.next().await?;
        }
    };
    let outcome = tokio::select! { biased; outcome = feed => outcome, _ = ended => Ok(()) };
    let own = mailbox.clone();
    let hang_up = move |driver: &mut Driver| {
        if P::peers(driver).is_current(peer, &own) {
            P::peers(driver).disconnect(peer);
            peer.hang_up(driver);
        }
    };
    // Told later, so that the peer first gets the reason.
    tokio::spawn(async move { handle.tell(hang_up).await });
    outcome
}
