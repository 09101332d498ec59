//! A node's stream to the server, opened again for as long as the agent runs.

use std::{sync::Arc, time::Duration};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{ledger::Ledger, node::Node};
use crate::{
    client::{
        Link,
        session::{self, Backoff, Session},
    },
    model::{
        ErrorKind, NodeId, Result,
        messages::{FromNode, ToNode},
    },
    wire::{self, Token, api, values::random_id},
};

impl Node {
    pub async fn stay_connected(self: &Arc<Self>) -> Result<()> {
        let (mut backoff, mut complaint) = (Backoff::default(), None);
        loop {
            let outcome = session::run(self, &self.settings).await;
            let (dismissal, was_leaving) =
                self.update(|ledger| (ledger.dismissal().map(str::to_owned), ledger.was_asked_to_leave));
            match (dismissal, outcome) {
                (Some(_), _) if was_leaving => return Ok(()),
                (Some(reason), _) => {
                    tracing::warn!(reason, "this node was dismissed; stopping its tasks and joining as a new one");
                    self.start_afresh().await;
                }
                (None, Err(error)) if error.kind != ErrorKind::Unavailable && !self.has_joined() => return Err(error),
                (None, outcome) => {
                    let error = outcome.err().map(|error| error.message);
                    if complaint != error {
                        tracing::warn!(error, "no server; trying again");
                        (backoff, complaint) = (Backoff::default(), error);
                    }
                }
            }
            backoff.wait().await;
        }
    }

    fn has_joined(&self) -> bool {
        self.joined.get().is_some_and(CancellationToken::is_cancelled)
    }

    async fn start_afresh(&self) {
        self.until(|ledger| !ledger.is_running_tasks()).await;
        self.update(|ledger| *ledger = Ledger::new(NodeId(random_id()), self.spec.clone(), self.drain_timeout));
    }
}

impl Session for Node {
    type Said = FromNode;
    type Heard = ToNode;
    type Request = api::JoinRequest;
    type Response = api::JoinResponse;
    const PATH: &str = "/billet.v1.AgentService/Join";

    fn wake(&self) -> &Arc<Notify> {
        &self.wake
    }

    fn begin(&self, link: &Link) -> Result<()> {
        let mut token = self.token.lock();
        let path = self.directory.token_file();
        // Reading first saves a write, which a full disk would refuse.
        if token.is_none() {
            *token = Token::read(&path).ok();
        }
        if token.as_ref().is_none_or(|token| token.text() != link.token.text()) {
            wire::write_private(&path, link.token.text(), true)
                .map_err(|error| ErrorKind::Other.because(format!("cannot write {}: {error}", path.display())))?;
            *token = Some(link.token.clone());
        }
        self.update(|ledger| {
            if self.spec.advertise.is_empty() {
                ledger.advertise(link.connection.local_ip.to_string());
            }
            ledger.connect();
        });
        Ok(())
    }

    fn pull(&self) -> Vec<FromNode> {
        let mut state = self.state.lock();
        let messages = state.ledger.pull();
        state.is_awake = false;
        self.follow_up(&mut state);
        self.room.notify_all();
        messages
    }

    fn hear(&self, messages: Vec<ToNode>) -> bool {
        let now = self.now();
        self.update_for_stream(|ledger| {
            for message in messages {
                if matches!(message, ToNode::Drain) {
                    tracing::info!("the server has this node drain");
                }
                if let ToNode::Welcome(welcome) = &message {
                    tracing::info!(node = %ledger.node(), cluster = %welcome.epoch.cluster, "joined");
                    if ledger.epoch().is_none() {
                        ledger.kept_jobs = self.kept_output.enter(welcome.epoch.cluster);
                    }
                    if let Some(joined) = self.joined.get() {
                        joined.cancel();
                    }
                }
                ledger.hear(message, now);
            }
            ledger.dismissal().is_none()
        })
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.state.lock().ledger.heartbeat
    }

    fn end(&self) {
        self.update(Ledger::disconnect);
    }
}
