//! The node's state behind its lock, and the steps that follow each change to it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{direct::DirectConnections, memory_watch::KernelKills, threads::Threads};
use crate::{
    agent::{
        exec::{
            Handler,
            process::{Pool, Process},
        },
        os::port,
        state::{Action, NodeState},
        task::NodeSetup,
    },
    model::{JobId, LeaseId, NodeId, OwnerId, Resource, Time, messages::FromNode},
    system::shortage,
    wire::values::random_id,
};

/// How often `wait_for_running_tasks` checks whether the tasks have ended.
const POLL: Duration = Duration::from_millis(10);

pub struct Options {
    pub handlers: BTreeMap<String, Handler>,
    pub drain_timeout: Duration,
    pub data_listen: Option<SocketAddr>,
    /// The value store notifies this too.
    pub wake_stream: Arc<Notify>,
    /// The node cancels this when a server has first welcomed it.
    pub joined: CancellationToken,
}

pub struct Node {
    pub(super) setup: NodeSetup,
    pub(super) handlers: BTreeMap<String, Handler>,
    pub(super) drain_timeout: Duration,
    pub(super) data_listen: Option<SocketAddr>,
    pub(super) joined: CancellationToken,
    pub(super) locked: Mutex<Locked>,
    /// This is notified when a report buffer may have room again, or a task is interrupted.
    pub(super) room: Condvar,
    pub(super) process_exited: Condvar,
    pub(super) kernel_kills: KernelKills,
    pub(super) direct: DirectConnections,
    pub(super) started: Instant,
    pub(super) wake_stream: Arc<Notify>,
    pub(super) wake_timer: Notify,
    pub(super) this: Weak<Self>,
    runtime: tokio::runtime::Handle,
}

pub(super) struct Locked {
    pub state: NodeState,
    pub threads: Threads,
    pub processes: Pool,
    /// How to wake the task of each live member of an actor.
    pub member_wakes: FxHashMap<LeaseId, Arc<Notify>>,
    /// When the timer will next tick the state.
    pub alarm: Time,
    /// Whether the stream needs no waking. It has been woken since it last sent, or is spinning for a result.
    pub is_stream_awake: bool,
}

impl Node {
    pub fn new(
        setup: NodeSetup,
        Options { handlers, drain_timeout, data_listen, wake_stream, joined }: Options,
    ) -> Arc<Self> {
        let cpus = setup.spec.resources.get(&Resource::Cpu).ceiling();
        let locked = Locked {
            state: NodeState::new(NodeId(random_id()), setup.spec.clone(), drain_timeout),
            threads: Threads::default(),
            processes: Pool::new(cpus, setup.spec.gpus.len()),
            member_wakes: FxHashMap::default(),
            alarm: Time::ZERO,
            is_stream_awake: false,
        };
        Arc::new_cyclic(|this| Self {
            setup,
            handlers,
            drain_timeout,
            data_listen,
            joined,
            locked: Mutex::new(locked),
            room: Condvar::new(),
            process_exited: Condvar::new(),
            kernel_kills: KernelKills::default(),
            direct: DirectConnections::default(),
            started: Instant::now(),
            wake_stream,
            wake_timer: Notify::new(),
            this: this.clone(),
            runtime: tokio::runtime::Handle::current(),
        })
    }

    pub(super) fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked.state);
        self.follow_up(&mut locked);
        outcome
    }

    /// Does what `update` does. If that wakes a thread whose last tasks were very short, this spins briefly for its
    /// results, so that the thread need not wake the stream.
    pub(super) fn update_from_stream<T>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked.state);
        let quick = locked.threads.next_if_quick();
        self.follow_up(&mut locked);
        if let Some(parker) = quick.filter(|parker| parker.is_unparked() && !locked.is_stream_awake) {
            locked.is_stream_awake = true;
            parker.spin_until_parked(&mut locked);
            locked.is_stream_awake = false;
            self.follow_up(&mut locked);
        }
        outcome
    }

    /// Every change to the state ends with this. It carries out the actions, and wakes whoever now has work.
    pub(super) fn follow_up(&self, locked: &mut Locked) {
        for action in locked.state.take_actions() {
            self.carry_out(action, locked);
        }
        while let Some(process) = locked.processes.next_retired() {
            self.end_process(process);
        }
        if let Err(error) = locked.threads.wake(locked.state.runnable(), || self.start_thread()) {
            // No thread could be started. Tasks are given back, except those of leases that a waking thread will take.
            locked.state.give_back_runnable(locked.threads.waking(), shortage::of(&error).unwrap_or("threads"));
        }
        if locked.state.next_tick() < locked.alarm {
            locked.alarm = locked.state.next_tick();
            self.wake_timer.notify_one();
        }
        if !locked.is_stream_awake && locked.state.has_urgent() {
            locked.is_stream_awake = true;
            self.wake_stream.notify_one();
        }
    }

    fn carry_out(&self, action: Action, locked: &mut Locked) {
        match action {
            Action::Interrupt(lease) => {
                if let Some(interrupt) = locked.threads.interrupt_of(lease) {
                    interrupt.set();
                }
                self.room.notify_all();
            }
            Action::WakeWriters => _ = self.room.notify_all(),
            Action::FindPort(lease) => self.spawn_blocking(move |node| {
                // Port 0 makes the ranks fail with the system's own reason.
                let port = shortage::wait_out(port::find_free).map_or(0, u32::from);
                node.update(|state| state.send(FromNode::Port { lease, port }));
            }),
            Action::Read { read, range } => self.spawn_blocking(move |node| {
                let data =
                    node.setup.kept_output.read(range).map_err(|error| format!("it cannot be read there: {error}"));
                node.update(|state| state.send(FromNode::Data { read, data }));
            }),
            Action::Inspect(about) => self.spawn_blocking(move |node| node.inspect(&about)),
            Action::DeleteOutput(job) => {
                self.spawn_blocking(move |node| warn_if_not_deleted(job, node.setup.kept_output.delete_job(job)))
            }
            Action::DeleteRun(job, run) => {
                self.spawn_blocking(move |node| warn_if_not_deleted(job, node.setup.kept_output.delete_run(job, run)))
            }
            Action::StartMember(assignment) => {
                let wake = locked.member_wakes.entry(assignment.context.grant.lease).or_default().clone();
                if let Some(node) = self.this.upgrade() {
                    self.runtime.spawn(node.run_member(assignment, wake));
                }
            }
            Action::WakeMember(lease) => {
                if let Some(wake) = locked.member_wakes.get(&lease) {
                    wake.notify_one();
                }
            }
            Action::EndWorkers(program) => {
                locked.processes.retire_unwanted(&locked.state, self.now());
                self.report_if_ended(program, locked);
            }
        }
    }

    /// Runs work that may block on another thread, outside the lock.
    pub(super) fn spawn_blocking(&self, work: impl FnOnce(&Self) + Send + 'static) {
        if let Some(node) = self.this.upgrade() {
            self.runtime.spawn_blocking(move || work(&node));
        }
    }

    fn end_process(&self, process: Process) {
        self.spawn_blocking(move |node| {
            let id = process.id();
            process.end();
            let locked = &mut *node.locked.lock();
            if let Some(program) = locked.processes.note_exit(id) {
                node.report_if_ended(program, locked);
            }
            node.follow_up(locked);
            node.process_exited.notify_all();
        });
    }

    fn report_if_ended(&self, program: OwnerId, locked: &mut Locked) {
        if !locked.state.has_program(program) && !locked.processes.is_exiting_for(program) {
            locked.state.send(FromNode::WorkersEnded(program));
        }
    }

    pub(super) async fn wait_for_running_tasks(&self) {
        while self.locked.lock().state.is_running_tasks() {
            tokio::time::sleep(POLL).await;
        }
    }
}

fn warn_if_not_deleted(job: JobId, deletion: std::io::Result<()>) {
    if let Err(error) = deletion {
        tracing::warn!(%job, %error, "cannot delete output");
    }
}
