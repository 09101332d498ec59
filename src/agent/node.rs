//! A running agent: the ledger behind its lock, what a change to it calls for, and the timer that ticks it.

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
    kept_output::KeptOutput,
    ledger::{Ledger, Order},
    process::{Pool, Process},
    shortage,
    worker::Workers,
};
use crate::{
    client::Settings,
    model::{
        JobId, LeaseId, NodeId, NodeSpec, OwnerId, Parent, Resource, Time,
        messages::{FromNode, ToNode},
    },
    wire::{Token, values::random_id},
};

/// How often the few waits that have no event of their own look again.
const POLL: Duration = Duration::from_millis(10);

pub struct State {
    pub ledger: Ledger,
    pub workers: Workers,
    pub processes: Pool,
    /// When the timer will next tick the ledger.
    alarm: Time,
    /// Whether the stream needs no waking: it has been woken since it last pulled, or is waiting for a worker.
    pub is_awake: bool,
}

pub struct Options {
    pub settings: Settings,
    pub handlers: BTreeMap<String, Handler>,
    pub drain_timeout: Duration,
    pub spare_interpreters: usize,
    pub has_gpus_in_bus_order: bool,
}

pub struct Node {
    pub spec: Arc<NodeSpec>,
    pub settings: Settings,
    pub handlers: BTreeMap<String, Handler>,
    pub has_gpus_in_bus_order: bool,
    pub directory: Directory,
    pub kept_output: KeptOutput,
    pub guardian: Guardian,
    pub state: Mutex<State>,
    /// Signalled when a log may have room again, or a task is interrupted.
    pub room: Condvar,
    pub process_exited: Condvar,
    /// The token that the last server knew.
    pub token: Mutex<Option<Token>>,
    pub drain_timeout: Duration,
    started: Instant,
    pub wake: Arc<Notify>,
    timer: Notify,
    pub joined: OnceLock<CancellationToken>,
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
        options: Options,
        directory: Directory,
        kept_output: KeptOutput,
        guardian: Guardian,
    ) -> Arc<Self> {
        let Options { settings, handlers, drain_timeout, spare_interpreters, has_gpus_in_bus_order } = options;
        let ledger = Ledger::new(NodeId(random_id()), spec.clone(), drain_timeout);
        let cpus = spec.resources.get(&Resource::Cpu).ceiling();
        let pythons =
            handlers.iter().filter(|(_, handler)| matches!(handler, Handler::Process(launch) if launch.is_python));
        let spares = pythons.map(|(name, _)| (name.clone(), spare_interpreters.min(cpus)));
        let processes = Pool::new(cpus, spec.gpus.len(), spares);
        Arc::new_cyclic(|this| Self {
            spec,
            settings,
            handlers,
            has_gpus_in_bus_order,
            directory,
            kept_output,
            guardian,
            state: Mutex::new(State {
                ledger,
                workers: Workers::default(),
                processes,
                alarm: Time::ZERO,
                is_awake: false,
            }),
            room: Condvar::new(),
            process_exited: Condvar::new(),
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
        let cluster = ledger.epoch().expect("tasks come only after a welcome").cluster;
        Parent { cluster, node: ledger.node(), lease, job, index }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state.ledger);
        self.follow_up(&mut state);
        outcome
    }

    /// As `update`, but waits a moment for a prompt worker's results, so that no other thread must wake the stream.
    pub fn update_for_stream<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        let (outcome, prompt) = (change(&mut state.ledger), state.workers.prompt());
        self.follow_up(&mut state);
        if let Some(bell) = prompt.filter(|bell| bell.has_rung() && !state.is_awake) {
            state.is_awake = true;
            bell.wait_for_return(&mut state);
            state.is_awake = false;
            self.follow_up(&mut state);
        }
        outcome
    }

    /// Does what a change to the ledger calls for.
    pub fn follow_up(&self, state: &mut State) {
        while let Some(order) = state.ledger.orders.pop() {
            self.obey(order, state);
        }
        while let Some(process) = state.processes.next_retired() {
            self.end_process(process);
        }
        if let Err(error) = state.workers.rouse(state.ledger.runnable(), self) {
            // The leases that have a worker on its way keep their tasks.
            state.ledger.give_back_runnable(state.workers.coming(), shortage::of(&error).unwrap_or("threads"));
        }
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
            Order::WakeWriters => _ = self.room.notify_all(),
            Order::FindPort(lease) => drop(self.runtime.spawn_blocking(move || {
                let address = shortage::wait_out(|| TcpListener::bind("0.0.0.0:0")?.local_addr());
                // Port 0 makes the ranks fail with the system's own reason.
                let port = address.map_or(0, |address| address.port().into());
                node.update(|ledger| ledger.say(FromNode::Port { lease, port }));
            })),
            Order::Read { read, range } => drop(self.runtime.spawn_blocking(move || {
                let data = node.kept_output.read(range).map_err(|error| format!("it cannot be read there: {error}"));
                node.update(|ledger| ledger.say(FromNode::Data { read, data }));
            })),
            Order::DeleteOutput(job) => self.clean_up(job, move || node.kept_output.delete_job(job)),
            Order::DeleteRun(job, run) => self.clean_up(job, move || node.kept_output.delete_run(job, run)),
            Order::EndWorkers(program) => {
                state.processes.retire_unwanted(&state.ledger, self.now());
                self.report_if_ended(program, state);
            }
        }
    }

    fn end_process(&self, process: Process) {
        let Some(node) = self.this.upgrade() else { return };
        self.runtime.spawn_blocking(move || {
            let id = process.id();
            process.end();
            let state = &mut *node.state.lock();
            if let Some(program) = state.processes.note_exit(id) {
                node.report_if_ended(program, state);
            }
            node.follow_up(state);
            node.process_exited.notify_all();
        });
    }

    fn report_if_ended(&self, program: OwnerId, state: &mut State) {
        if !state.ledger.has_program(program) && !state.processes.is_exiting_for(program) {
            state.ledger.say(FromNode::WorkersEnded(program));
            state.processes.refill_now();
            self.timer.notify_one();
        }
    }

    fn end_all_processes(&self) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.processes.close(&state.ledger, self.now());
        self.follow_up(state);
        self.process_exited.wait_while(&mut guard, |state| !state.processes.is_empty());
    }

    fn start_spare(self: Arc<Self>, handler: String) {
        self.runtime.clone().spawn_blocking(move || {
            let Some(Handler::Process(launch)) = self.handlers.get(&handler) else { return };
            // A task that finds no spare starts its own interpreter, and reports why that fails.
            let spare = launch.start_spare(&self.directory, &self.guardian).ok();
            self.state.lock().processes.add_spare(&handler, spare, self.now());
        });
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
        tokio::task::spawn_blocking(move || node.end_all_processes()).await?;
        self.guardian.dismiss();
        tracing::info!("stopped");
        Ok(outcome?)
    }

    pub async fn until(&self, condition: impl Fn(&Ledger) -> bool) {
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
                let state = &mut *self.state.lock();
                state.ledger.tick(now);
                state.processes.retire_unwanted(&state.ledger, now);
                while let Some(handler) = state.processes.next_missing_spare(now) {
                    self.clone().start_spare(handler);
                }
                let ledger = &state.ledger;
                let has_nothing_to_tell = ledger.heartbeat.is_none() && ledger.may_leave();
                if has_nothing_to_tell || (ledger.is_overdue(now) && !ledger.is_running_tasks()) {
                    return;
                }
                let waits_for_server = ledger.is_draining() && ledger.heartbeat.is_none() && !ledger.is_running_tasks();
                if waits_for_server && !std::mem::replace(&mut has_said_why, true) {
                    tracing::info!("waiting until the drain's end for a server to take the last results");
                }
                state.alarm = state.ledger.next_tick;
                self.follow_up(state);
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
}
