//! A node's stream to the server, opened again for as long as the agent runs.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::sync::Notify;

use super::node::Node;
use crate::{
    agent::state::NodeState,
    model::{
        ErrorKind, Location, NodeId, Result,
        messages::{FromNode, ToNode},
    },
    system,
    transport::{
        Link, Token,
        session::{self, Backoff, Session},
    },
    wire::{api, values::random_id},
};

const TOKEN_INTERVAL: Duration = Duration::from_secs(1);

impl Node {
    pub(super) async fn stay_connected(self: &Arc<Self>) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut last_error = None;
        loop {
            let outcome = session::run(self, &self.setup.settings).await;
            let (dismissal, was_leaving) =
                self.update(|state| (state.dismissal().map(str::to_owned), state.was_asked_to_leave()));
            match (dismissal, outcome) {
                (Some(_), _) if was_leaving => return Ok(()),
                (Some(reason), _) => {
                    tracing::warn!(reason, "this node was dismissed; stopping its tasks and joining as a new one");
                    self.start_afresh().await;
                }
                (None, Err(error)) if error.kind != ErrorKind::Unavailable && !self.joined.is_cancelled() => {
                    return Err(error);
                }
                (None, outcome) => {
                    let error = outcome.err().map(|error| error.message);
                    if last_error != error {
                        tracing::warn!(error, "no server; trying again");
                        backoff = Backoff::default();
                        last_error = error;
                    }
                }
            }
            backoff.wait().await;
        }
    }

    /// Keeps the tasks' copy of the token up to date while the agent's own is being changed.
    pub(super) async fn watch_token(&self) -> ! {
        loop {
            tokio::time::sleep(TOKEN_INTERVAL).await;
            // The next connection reports an error that lasts.
            _ = self.pass_token_to_tasks();
        }
    }

    fn pass_token_to_tasks(&self) -> Result<()> {
        let (text, path) = (self.setup.settings.token.read()?.as_file(), self.setup.directory.token_file());
        // An unchanged token is not written again, since a full disk would refuse that.
        if Token::read(&path).is_ok_and(|written| written.as_file() == text) {
            return Ok(());
        }
        system::write_private(&path, &text, true)
            .map_err(|error| ErrorKind::Other.because(format!("cannot write {}: {error}", path.display())))
    }

    async fn start_afresh(&self) {
        self.setup.values.clear();
        self.wait_for_running_tasks().await;
        self.update(|state| *state = NodeState::new(NodeId(random_id()), self.setup.spec.clone(), self.drain_timeout));
    }

    fn open_data_port(&self, link: &Link) -> Result<()> {
        let own = link.connection.local_ip;
        let advertised = Some(self.setup.spec.advertise.clone()).filter(|host| !host.is_empty());
        // An advertised host may belong to any of the machine's interfaces.
        let any: IpAddr = if own.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let address = self.data_listen.unwrap_or(SocketAddr::new(if advertised.is_some() { any } else { own }, 0));
        let host = address.ip().is_unspecified().then(|| advertised.unwrap_or(own.to_string()));
        let may_be_plaintext = address.ip().is_loopback() || self.setup.settings.security.allow_plaintext;
        let listening =
            self.setup.values.listen(address, host.as_deref(), link.connection.uses_tls || !may_be_plaintext);
        listening.map_err(|error| ErrorKind::Other.because(format!("cannot listen for values on {address}: {error}")))
    }
}

impl Session for Node {
    type Outgoing = FromNode;
    type Incoming = ToNode;
    type Request = api::JoinRequest;
    type Response = api::JoinResponse;
    const PATH: &str = "/billet.v1.AgentService/Join";

    fn wake(&self) -> &Arc<Notify> {
        &self.wake_stream
    }

    fn begin(&self, link: &Link) -> Result<()> {
        self.pass_token_to_tasks()?;
        self.open_data_port(link)?;
        self.update(|state| {
            if self.setup.spec.advertise.is_empty() {
                state.advertise(link.connection.local_ip.to_string());
            }
            state.connect();
        });
        Ok(())
    }

    fn take_outgoing(&self) -> Vec<FromNode> {
        let mut locked = self.locked.lock();
        if locked.state.is_draining() {
            locked.state.set_keeps_values(self.setup.values.keeps_any());
        }
        let mut messages = locked.state.take_outgoing();
        // The store's messages go first, since the server counts on knowing its values once it has the node's holdings.
        messages.splice(..0, self.setup.values.take_outgoing().into_iter().map(FromNode::Values));
        locked.is_stream_awake = false;
        self.follow_up(&mut locked);
        self.room.notify_all();
        messages
    }

    fn receive(&self, messages: Vec<ToNode>) -> bool {
        let now = self.now();
        self.update_from_stream(|state| {
            for message in messages {
                if matches!(message, ToNode::Drain) {
                    tracing::info!("the server has this node drain");
                }
                if let ToNode::Welcome(welcome) = &message {
                    tracing::info!(node = %state.node(), cluster = %welcome.epoch.cluster, "joined");
                    if state.epoch().is_none() {
                        state.set_kept_jobs(self.setup.kept_output.enter(welcome.epoch.cluster));
                    }
                    self.setup.values.welcome(Location::Node(state.node()));
                    self.joined.cancel();
                }
                match message {
                    ToNode::Values(message) => self.setup.values.receive(message),
                    message => state.receive(message, now),
                }
            }
            if state.is_draining() {
                state.set_keeps_values(self.setup.values.keeps_any());
            }
            state.dismissal().is_none()
        })
    }

    fn heartbeat(&self) -> Option<Duration> {
        self.locked.lock().state.heartbeat()
    }

    fn end(&self) {
        self.update(NodeState::disconnect);
        self.setup.values.disconnect();
    }
}
