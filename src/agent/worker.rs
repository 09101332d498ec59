//! Workers: threads that each take a lease and run its tasks one after another, and stay warm for the next.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use super::{
    bell::Bell,
    command,
    handler::{self, Call, Handler},
    ledger::{Assignment, Outcome},
    node::{Node, State},
    process::{self, Assigned},
    shortage::Shortage,
};
use crate::model::{FailureKind, LeaseId, Program};

/// As much as a main thread has, since handlers are ordinary code.
const STACK_BYTES: usize = 8 << 20;

/// Tells a worker that the ledger wants something of it. Handlers read the flag, and the others poll the descriptor.
pub struct Interrupt {
    is_set: AtomicBool,
    pub descriptor: OwnedFd,
}

impl Interrupt {
    fn new() -> io::Result<Self> {
        Ok(Self {
            is_set: AtomicBool::new(false),
            descriptor: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Relaxed)
    }

    // Reading and writing an eventfd's counter cannot fail while it stays this small.
    fn set(&self) {
        self.is_set.store(true, Relaxed);
        _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        if self.is_set() {
            self.is_set.store(false, Relaxed);
            _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        }
    }
}

#[derive(Default)]
pub struct Workers {
    busy: FxHashMap<LeaseId, Arc<Interrupt>>,
    /// The last to fall idle is the first to be woken, so that the others can time out.
    idle: Vec<Arc<Bell>>,
    /// Woken or started, and not yet on a lease.
    coming: usize,
    is_closed: bool,
}

impl Workers {
    /// Makes sure that a worker is on its way for each of `wanted` leases.
    pub fn rouse(&mut self, wanted: usize, node: &Node) -> io::Result<()> {
        while self.coming < wanted && !self.is_closed {
            match self.idle.pop() {
                Some(worker) => worker.ring(),
                None => Self::start(node)?,
            }
            self.coming += 1;
        }
        Ok(())
    }

    /// How many workers are on their way to a lease.
    pub fn coming(&self) -> usize {
        self.coming
    }

    fn start(node: &Node) -> io::Result<()> {
        let node = node.this.upgrade().ok_or(io::ErrorKind::NotFound)?;

        let worker = Worker { node, interrupt: Arc::new(Interrupt::new()?) };
        thread::Builder::new().name("worker".into()).stack_size(STACK_BYTES).spawn(move || worker.work())?;

        Ok(())
    }

    /// The bell that is the next to be rung, if its worker is prompt.
    pub fn prompt(&self) -> Option<Arc<Bell>> {
        self.idle.last().filter(|bell| bell.is_prompt()).cloned()
    }

    pub fn interrupt(&self, lease: LeaseId) {
        if let Some(interrupt) = self.busy.get(&lease) {
            interrupt.set();
        }
    }

    /// Has each worker exit once it is idle.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.idle.iter().for_each(|worker| worker.ring());
    }
}

pub struct Worker {
    pub node: Arc<Node>,
    pub interrupt: Arc<Interrupt>,
}

impl Worker {
    fn work(self) {
        let (mut state, bell) = (self.node.state.lock(), Arc::<Bell>::default());
        loop {
            state.workers.coming -= 1;
            let started = Instant::now();
            while let Some(lease) = state.ledger.attend() {
                self.serve(lease, &mut state);
            }
            if state.workers.is_closed {
                return;
            }
            state.workers.idle.push(bell.clone());
            bell.wait(&mut state, started.elapsed());
            // Whoever rouses a worker takes it off the list.
            if let Some(position) = state.workers.idle.iter().position(|idle| Arc::ptr_eq(idle, &bell)) {
                state.workers.idle.remove(position);
                return;
            }
        }
    }

    fn serve(&self, lease: LeaseId, state: &mut MutexGuard<State>) {
        state.workers.busy.insert(lease, self.interrupt.clone());
        let (mut now, mut process) = (self.node.now(), None);
        while let Some(assignment) = state.ledger.start(lease, now) {
            self.interrupt.clear();
            self.node.follow_up(state);
            let outcome;
            (outcome, now) = MutexGuard::unlocked(state, || (self.run(&assignment, &mut process), self.node.now()));
            match outcome {
                Ok(outcome) => state.ledger.finish(assignment, outcome, now),
                Err(Shortage(lacking)) => state.ledger.give_back_unstarted(assignment, lacking),
            }
        }
        state.workers.busy.remove(&lease);
        if let Some(process) = process {
            state.processes.add(*process, lease, now);
        }
        self.node.follow_up(state);
    }

    fn run(&self, assignment: &Assignment, process: &mut Option<Box<Assigned>>) -> Result<Outcome, Shortage> {
        let call = Call { worker: self, assignment };
        match &assignment.context.job.spec.program {
            Program::Command { args, append_item } => command::run(&call, args, *append_item),
            Program::Handler(name) => match self.node.handlers.get(name) {
                Some(Handler::Function(function)) => Ok(handler::run(&call, function)),
                Some(Handler::Process(launch)) => process::run(&call, name, launch, process),
                None => Ok(Outcome::failed(
                    FailureKind::CannotStart.because(format!("node {} has no handler {name:?}", self.node.spec.name)),
                )),
            },
        }
    }
}
