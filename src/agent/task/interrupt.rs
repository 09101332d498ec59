//! Wakes the thread that runs a task, when the task must end or its pipeline has changed.

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::event::{EventfdFlags, eventfd};

/// A Rust handler reads the flag. A thread that waits for a process polls the descriptor.
pub struct Interrupt {
    is_set: AtomicBool,
    pub descriptor: OwnedFd,
}

impl Interrupt {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            is_set: AtomicBool::new(false),
            descriptor: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Relaxed)
    }

    // Reading and writing an eventfd's counter cannot fail while it stays this small.
    pub fn set(&self) {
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
