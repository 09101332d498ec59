//! The threads that run leases: which are busy, which are idle, and how many are on their way to a lease.

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;

use super::parker::Parker;
use crate::{agent::task::Interrupt, model::LeaseId};

#[derive(Default)]
pub struct Threads {
    busy: FxHashMap<LeaseId, Arc<Interrupt>>,
    /// The last to become idle is the first to be woken, so that the others can time out.
    idle: Vec<Arc<Parker>>,
    /// How many have been woken or started, and have not yet looked for a lease.
    waking: usize,
    is_closed: bool,
}

impl Threads {
    /// Wakes idle threads, and then starts new ones, until one is on its way for each of `wanted` leases.
    pub fn wake(&mut self, wanted: usize, start_thread: impl Fn() -> io::Result<()>) -> io::Result<()> {
        while self.waking < wanted && !self.is_closed {
            match self.idle.pop() {
                Some(parker) => parker.unpark(),
                None => start_thread()?,
            }
            self.waking += 1;
        }
        Ok(())
    }

    pub fn waking(&self) -> usize {
        self.waking
    }

    pub fn note_awake(&mut self) {
        self.waking -= 1;
    }

    pub fn set_busy(&mut self, lease: LeaseId, interrupt: Arc<Interrupt>) {
        self.busy.insert(lease, interrupt);
    }

    pub fn clear_busy(&mut self, lease: LeaseId) {
        self.busy.remove(&lease);
    }

    pub fn interrupt_of(&self, lease: LeaseId) -> Option<&Interrupt> {
        self.busy.get(&lease).map(Arc::as_ref)
    }

    /// Returns false if the thread must exit instead.
    pub fn add_idle(&mut self, parker: &Arc<Parker>) -> bool {
        if !self.is_closed {
            self.idle.push(parker.clone());
        }
        !self.is_closed
    }

    /// Returns whether the thread was still idle. `wake` removes the threads that it has work for.
    pub fn remove_idle(&mut self, parker: &Arc<Parker>) -> bool {
        let position = self.idle.iter().position(|idle| Arc::ptr_eq(idle, parker));
        position.map(|position| self.idle.remove(position)).is_some()
    }

    /// The thread that would be woken next, if it is likely to finish a task at once.
    pub fn next_if_quick(&self) -> Option<Arc<Parker>> {
        self.idle.last().filter(|parker| parker.is_quick()).cloned()
    }

    /// Makes each thread exit once it is idle.
    pub fn close(&mut self) {
        self.is_closed = true;
        for parker in &self.idle {
            parker.unpark();
        }
    }
}
