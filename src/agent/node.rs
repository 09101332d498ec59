//! A running agent: the ledger behind its lock, the stream that feeds it and the timer that ticks it.

use std::{
    collections::BTreeMap,
    net::TcpListener,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Signals,
    directory::Directory,
    guardian::Guardian,
    handler::Handler,
    ledger::{Ledger, Order},
    process::IdleProcesses,
    worker::Workers,
};
use crate::{
    client::{
        Link, Settings,
        session::{self, Backoff, Session},
    },
    model::{
        ErrorKind, JobId, LeaseId, NodeId, NodeSpec, Parent, Resource, Result, Time,
        messages::{FromNode, ToNode},
    },
    wire::{self, Token, api, values::random_id},
};

/// How often the few waits that have no event of their own look again.
const POLL: Duration = Duration::from_millis(10);

pub struct State {
    pub ledger: Ledger,
    pub workers: Workers,
    pub processes: IdleProcesses,
    /// When the timer will next tick the ledger.
    alarm: Time,
    /// Whether the stream has been woken since it last pulled.
    is_awake: bool,
}

pub struct Node {
    pub spec: Arc<NodeSpec>,
    pub settings: Settings,
    pub handlers: BTreeMap<String, Handler>,
    pub directory: Directory,
    pub guardian: Guardian,
    pub state: Mutex<State>,
    /// Signalled when a log may have room again, or a task is interrupted.
    pub room: Condvar,
    /// Held while idle worker processes are being ended.
    ending_processes: Mutex<()>,
    /// The token that the last server knew.
    token: Mutex<Option<Token>>,
    drain_timeout: Duration,
    started: Instant,
    wake: Arc<Notify>,
    timer: Notify,
    joined: OnceLock<CancellationToken>,
    runtime: tokio::runtime::Handle,
    pub this: Weak<Self>,
}

/// Ends the tasks and the workers, also when the agent's future is dropped.
struct Retirement<'a>(&'a Node);

impl Drop for Retirement<'_> {
    fn drop(&mut self) {
        self.0.update(|ledger| ledger.hear(ToNode::Dismissed("the agent has stopped".into()), self.0.now()));
        self.0.state.lock().workers.close();
    }
}

impl Node {
    pub fn new(
        spec: Arc<NodeSpec>,
        settings: Settings,
        handlers: BTreeMap<String, Handler>,
        directory: Directory,
        guardian: Guardian,
        drain_timeout: Duration,
    ) -> Arc<Self> {
        let ledger = Ledger::new(NodeId(random_id()), spec.clone(), drain_timeout);
        let processes = IdleProcesses::new(spec.resources.get(&Resource::Cpu).ceiling());
        Arc::new_cyclic(|this| Self {
            spec,
            settings,
            handlers,
            directory,
            guardian,
            state: Mutex::new(State {
                ledger,
                workers: Workers::default(),
                processes,
                alarm: Time::ZERO,
                is_awake: false,
            }),
            room: Condvar::new(),
            ending_processes: Mutex::new(()),
            token: Mutex::new(None),
            drain_timeout,
            started: Instant::now(),
            wake: Arc::default(),
            timer: Notify::new(),
            joined: OnceLock::new(),
            runtime: tokio::runtime::Handle::current(),
            this: this.clone(),
        })
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    /// Names a running task to the clients that it starts.
    pub fn parent(&self, lease: LeaseId, job: JobId, index: u64) -> Parent {
        let ledger = &self.state.lock().ledger;
        let cluster = ledger.membership().expect("tasks come only after a welcome").cluster;
        Parent { cluster, node: ledger.node(), lease, job, index }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state.ledger);
        self.follow_up(&mut state);
        outcome
    }

    /// Does what a change to the ledger calls for.
    pub fn follow_up(&self, state: &mut State) {
        while let Some(order) = state.ledger.orders.pop() {
            self.obey(order, state);
        }
        state.workers.rouse(state.ledger.runnable(), self);
        if state.ledger.next_tick < state.alarm {
            state.alarm = state.ledger.next_tick;
            self.timer.notify_one();
        }
        if !state.is_awake && state.ledger.has_urgent() {
            state.is_awake = true;
            self.wake.notify_one();
        }
    }

    fn obey(&self, order: Order, state: &mut State) {
        let Some(node) = self.this.upgrade() else { return };
        match order {
            Order::Interrupt(lease) => {
                state.workers.interrupt(lease);
                self.room.notify_all();
            }
            Order::FindPort(lease) => {
                // Port 0 makes the ranks fail with the system's own reason.
                let port = TcpListener::bind("0.0.0.0:0")
                    .and_then(|listener| listener.local_addr())
                    .map_or(0, |address| address.port());
                state.ledger.say(FromNode::Port { lease, port: port.into() });
            }
            Order::Read { read, range } => drop(self.runtime.spawn_blocking(move || {
                let data =
                    node.directory.read_output(range).map_err(|error| format!("it cannot be read there: {error}"));
                node.update(|ledger| ledger.say(FromNode::Data { read, data }));
            })),
            Order::DeleteOutput(job) => self.clean_up(job, move || node.directory.delete_output(job)),
            Order::DeleteRun(job, run) => self.clean_up(job, move || node.directory.delete_run(job, run)),
        }
    }

    /// Ends the idle processes that are stale at this time. Returns only when they are gone, whoever took them.
    pub fn end_stale_processes(&self, now: Time) {
        let _turn = self.ending_processes.lock();
        let take = || {
            let state = &mut *self.state.lock();
            state.processes.take_stale(&state.ledger, now)
        };
        std::iter::from_fn(take).for_each(|mut process| process.end());
    }

    fn clean_up(&self, job: JobId, delete: impl FnOnce() -> std::io::Result<()> + Send + 'static) {
        self.runtime.spawn_blocking(move || {
            delete().unwrap_or_else(|error| tracing::warn!(%job, %error, "cannot delete output"))
        });
    }

    pub async fn run(self: Arc<Self>, signals: Signals) -> anyhow::Result<()> {
        self.joined.get_or_init(|| signals.joined.clone());
        let _retirement = Retirement(&self);
        let outcome = tokio::select! {
            outcome = self.stay_connected() => outcome,
            () = self.keep_time(&signals) => Ok(()),
        };
        self.until(|ledger| !ledger.is_running_tasks()).await;
        let node = self.clone();
        tokio::task::spawn_blocking(move || node.end_stale_processes(Time::MAX)).await?;
        self.guardian.dismiss();
        tracing::info!("stopped");
        Ok(outcome?)
    }

    async fn until(&self, condition: impl Fn(&Ledger) -> bool) {
        while !condition(&self.state.lock().ledger) {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Ticks the ledger and passes signals on. Ends when a drain is over and no server can be told.
    async fn keep_time(self: &Arc<Self>, signals: &Signals) {
        let (mut is_draining, mut is_hurrying, mut has_said_why) = (false, false, false);
        loop {
            let now = self.now();
            let alarm = {
                let mut state = self.state.lock();
                state.ledger.tick(now);
                let ledger = &state.ledger;
                if state.processes.has_stale(ledger, now) && !self.ending_processes.is_locked() {
                    let node = self.clone();
                    self.runtime.spawn_blocking(move || node.end_stale_processes(now));
                }
                let has_nothing_to_tell = ledger.is_draining() && ledger.heartbeat.is_none() && !ledger.holds_results();
                if has_nothing_to_tell || (ledger.is_overdue(now) && !ledger.is_running_tasks()) {
                    return;
                }
                let waits_for_server = ledger.is_draining() && ledger.heartbeat.is_none() && !ledger.is_running_tasks();
                if waits_for_server && !std::mem::replace(&mut has_said_why, true) {
                    tracing::info!("waiting until the drain's end for a server to take the last results");
                }
                state.alarm = state.ledger.next_tick;
                self.follow_up(&mut state);
                state.alarm
            };
            tokio::select! {
                () = tokio::time::sleep_until((self.started + alarm).into()) => {}
                () = self.timer.notified() => {}
                () = signals.drain.cancelled(), if !is_draining => is_draining = true,
                () = signals.hurry.cancelled(), if !is_hurrying => is_hurrying = true,
            }
            self.update(|ledger| match (is_draining, is_hurrying) {
                (_, true) => ledger.hurry(self.now()),
                (true, _) => ledger.drain(self.now()),
                _ => {}
            });
        }
    }

    async fn stay_connected(self: &Arc<Self>) -> Result<()> {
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
        if token.as_ref().is_none_or(|token| token.text() != link.token.text()) {
            let path = self.directory.token_file();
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
        self.update(|ledger| {
            for message in messages {
                if matches!(message, ToNode::Drain) {
                    tracing::info!("the server has this node drain");
                }
                if let ToNode::Welcome(welcome) = &message {
                    tracing::info!(node = %ledger.node(), cluster = %welcome.membership.cluster, "joined");
                    if ledger.membership().is_none() {
                        ledger.kept_jobs = self.directory.enter(welcome.membership.cluster);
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
