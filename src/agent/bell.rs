//! Calls an idle worker. Around very short tasks both sides spin for a moment, which costs less than sleeping.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::{Condvar, MutexGuard};

use crate::spin;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker whose tasks took less than this stays awake for that long: enough for a nearby owner to send the next.
const ALERTNESS: Duration = Duration::from_micros(300);
/// A worker whose tasks took less than this is waited for that long, by the thread that is to send its results.
const PROMPTNESS: Duration = Duration::from_micros(40);

#[derive(Default)]
pub struct Bell {
    has_rung: AtomicBool,
    is_prompt: AtomicBool,
    sleeper: Condvar,
}

impl Bell {
    pub fn ring(&self) {
        self.has_rung.store(true, Relaxed);
        self.sleeper.notify_one();
    }

    pub fn has_rung(&self) -> bool {
        self.has_rung.load(Relaxed)
    }

    /// Whether the worker is awake, and likely to be back at once if it is called.
    pub fn is_prompt(&self) -> bool {
        self.is_prompt.load(Relaxed)
    }

    /// Returns at the next ring, or when the worker has been idle for too long. Whoever rings holds the same lock.
    pub fn wait<T>(&self, lock: &mut MutexGuard<T>, worked: Duration) {
        self.has_rung.store(false, Relaxed);
        self.is_prompt.store(worked < PROMPTNESS, Relaxed);
        if worked < ALERTNESS {
            self.spin_until(true, ALERTNESS, lock);
        }
        if !self.has_rung() {
            self.is_prompt.store(false, Relaxed);
            self.sleeper.wait_for(lock, IDLE_TIMEOUT);
        }
    }

    /// Gives a worker that has been called a moment to fall idle again.
    pub fn wait_for_return<T>(&self, lock: &mut MutexGuard<T>) {
        self.spin_until(false, PROMPTNESS, lock);
    }

    fn spin_until<T>(&self, has_rung: bool, longest: Duration, lock: &mut MutexGuard<T>) {
        MutexGuard::unlocked(lock, || spin::until(longest, || self.has_rung() == has_rung));
    }
}
