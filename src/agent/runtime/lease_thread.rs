//! A thread that takes a lease, runs its tasks one after another, and then waits for the next lease.

use std::{io, sync::Arc, thread, time::Instant};

use parking_lot::MutexGuard;

use super::{
    node::{Locked, Node},
    parker::Parker,
};
use crate::{
    agent::{
        exec,
        task::{Call, Interrupt},
    },
    model::LeaseId,
    system::shortage::Shortage,
};

/// Handlers are ordinary code, so they get as much stack as a main thread has.
pub const STACK_BYTES: usize = 8 << 20;

impl Node {
    pub(super) fn start_thread(&self) -> io::Result<()> {
        let node = self.this.upgrade().ok_or(io::ErrorKind::NotFound)?;
        let interrupt = Arc::new(Interrupt::new()?);
        thread::Builder::new()
            .name("lease".into())
            .stack_size(STACK_BYTES)
            .spawn(move || node.run_leases(&interrupt))?;
        Ok(())
    }

    fn run_leases(&self, interrupt: &Arc<Interrupt>) {
        let parker = Arc::<Parker>::default();
        let mut locked = self.locked.lock();
        loop {
            locked.threads.note_awake();
            let started = Instant::now();
            while let Some(lease) = locked.state.next_runnable() {
                self.run_tasks(lease, interrupt, &mut locked);
            }
            if !locked.threads.add_idle(&parker) {
                return;
            }
            parker.park(&mut locked, started.elapsed());
            if locked.threads.remove_idle(&parker) {
                return;
            }
        }
    }

    fn run_tasks(&self, lease: LeaseId, interrupt: &Arc<Interrupt>, locked: &mut MutexGuard<Locked>) {
        locked.threads.set_busy(lease, interrupt.clone());
        let mut now = self.now();
        let mut process = None;
        while let Some(assignment) = locked.state.start(lease, now) {
            if locked.state.must_wait_for_memory(&assignment) {
                locked.state.give_back_unstarted(assignment, "memory");
                continue;
            }
            interrupt.clear();
            self.follow_up(locked);
            let call = Call { assignment: &assignment, node: &self.setup, interrupt, control: self, arguments: None };
            let outcome;
            (outcome, now) =
                MutexGuard::unlocked(locked, || (exec::run(&call, &self.handlers, self, &mut process), self.now()));
            match outcome {
                Ok(outcome) => {
                    outcome.failure.as_ref().inspect(|failure| self.blame_kernel_if_due(lease, failure, locked));
                    locked.state.finish(assignment, outcome, now);
                }
                Err(Shortage(lacking)) => locked.state.give_back_unstarted(assignment, lacking),
            }
        }
        locked.threads.clear_busy(lease);
        if let Some(process) = process {
            locked.processes.add(*process, lease, now);
        }
        self.follow_up(locked);
    }
}
