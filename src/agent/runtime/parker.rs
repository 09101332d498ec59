//! Lets an idle thread wait for work. When tasks are very short, the thread spins briefly for the next task, and the
//! stream for the next result. Spinning then costs less than sleeping.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::{Condvar, MutexGuard};

use crate::spin;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A thread whose last tasks were quick spins for this long, so a nearby owner has time to send another task.
const SPIN_FOR_TASK: Duration = Duration::from_micros(300);
/// Tasks are quick if they took less than this. The stream then spins for this long for that thread's next results.
const SPIN_FOR_RESULT: Duration = Duration::from_micros(40);

#[derive(Default)]
pub struct Parker {
    is_unparked: AtomicBool,
    is_quick: AtomicBool,
    sleeper: Condvar,
}

impl Parker {
    /// The caller must hold the lock that was passed to `park`.
    pub fn unpark(&self) {
        self.is_unparked.store(true, Relaxed);
        self.sleeper.notify_one();
    }

    pub fn is_unparked(&self) -> bool {
        self.is_unparked.load(Relaxed)
    }

    /// Whether the thread is spinning, and is likely to finish its next task at once.
    pub fn is_quick(&self) -> bool {
        self.is_quick.load(Relaxed)
    }

    /// Returns after `unpark`, or when the thread has been idle for too long. `worked` is how long its last tasks took.
    pub fn park<T>(&self, lock: &mut MutexGuard<T>, worked: Duration) {
        self.is_unparked.store(false, Relaxed);
        self.is_quick.store(worked < SPIN_FOR_RESULT, Relaxed);
        if self.is_quick() {
            MutexGuard::unlocked(lock, || spin::until(SPIN_FOR_TASK, || self.is_unparked()));
        }
        if !self.is_unparked() {
            self.is_quick.store(false, Relaxed);
            self.sleeper.wait_for(lock, IDLE_TIMEOUT);
        }
    }

    /// Gives an unparked thread a moment to finish its task and park again.
    pub fn spin_until_parked<T>(&self, lock: &mut MutexGuard<T>) {
        MutexGuard::unlocked(lock, || spin::until(SPIN_FOR_RESULT, || !self.is_unparked()));
    }
}
