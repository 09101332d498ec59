//! Hands the result of a job's only task straight to the thread that waits for it.
//!
//! Waking the session's thread, and from there the caller's, takes as long as all the rest of an empty task's round
//! trip. So the caller spins briefly instead.

use std::time::Duration;

use billet::spin;
use parking_lot::{Mutex, MutexGuard};

const SPIN_FOR_RESULT: Duration = Duration::from_millis(1);

/// `T` is a task's value, or the values of a call to an actor.
#[derive(Default)]
pub struct ResultHandoff<T>(Mutex<State<T>>);

#[derive(Default)]
struct State<T> {
    /// How many of the job's tasks have a result.
    finished: u64,
    is_waited_for: bool,
    /// The task that is waited for, until it has a result.
    wanted: Option<u64>,
    value: Option<T>,
}

impl<T: Default> ResultHandoff<T> {
    /// Counts a result. If somebody waits for it here, this takes `value` and returns true. `value` must be `None`
    /// unless the result is a success with no output.
    pub fn offer(&self, index: u64, value: Option<&mut T>) -> bool {
        let mut state = self.0.lock();
        state.finished += 1;
        let Some((_, value)) = state.wanted.take_if(|wanted| *wanted == index).zip(value) else { return false };
        state.value = Some(std::mem::take(value));
        true
    }

    /// The task's value, if it is the job's only unfinished one and succeeds at once. Otherwise it comes as an event.
    pub fn wait(&self, index: u64) -> Option<T> {
        let mut state = self.0.lock();
        if state.finished != index || state.is_waited_for {
            return None;
        }
        state.is_waited_for = true;
        state.wanted = Some(index);
        MutexGuard::unlocked(&mut state, || spin::until(SPIN_FOR_RESULT, || self.0.lock().wanted.is_none()));
        state.is_waited_for = false;
        state.wanted = None;
        state.value.take()
    }
}
