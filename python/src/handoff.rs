//! Hands the result of a job's only task straight to the thread that waits for it.
//!
//! Waking the session's thread, and from there the caller's, takes as long as all the rest of an empty task's round
//! trip. So the caller spins briefly instead.

use std::time::Duration;

use billet::{TaskResult, spin};
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

const SPIN_FOR_RESULT: Duration = Duration::from_millis(1);
/// After a wait that got no result, this many waits are skipped, so that longer tasks cost the caller next to no CPU.
const SKIPPED_WAITS: u32 = 16;

#[derive(Default)]
pub struct ResultHandoff(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many of the job's tasks have a result.
    finished: u64,
    is_waited_for: bool,
    /// The task that is waited for, until it has a result.
    wanted: Option<u64>,
    value: Option<Bytes>,
    skips_left: u32,
}

impl ResultHandoff {
    /// Gives the result back, unless it is a plain success that somebody waits for here.
    pub fn offer(&self, result: TaskResult) -> Option<TaskResult> {
        let mut state = self.0.lock();
        state.finished += 1;
        if state.wanted.take_if(|index| *index == result.index).is_none() || result.detail.is_some() {
            return Some(result);
        }
        state.value = Some(result.value);
        None
    }

    /// The task's value, if it is the job's only unfinished one and succeeds at once. Otherwise it comes as an event.
    pub fn wait(&self, index: u64) -> Option<Bytes> {
        let mut state = self.0.lock();
        state.skips_left = state.skips_left.saturating_sub(1);
        if state.finished != index || state.is_waited_for || state.skips_left > 0 {
            return None;
        }
        state.is_waited_for = true;
        state.wanted = Some(index);
        MutexGuard::unlocked(&mut state, || spin::until(SPIN_FOR_RESULT, || self.0.lock().wanted.is_none()));
        state.is_waited_for = false;
        state.skips_left = state.wanted.take().map_or(0, |_| SKIPPED_WAITS);
        state.value.take()
    }
}
