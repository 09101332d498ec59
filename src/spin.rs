//! Waits for another thread without sleeping, which saves a wake-up while there are CPUs to spare.
//!
//! Once all CPUs are busy, spinning does harm. A thread that yields then loses a whole time slice, while one that
//! sleeps is run as soon as it is woken. So after each such loss, a thread stops spinning for a while.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

/// A yield that takes longer than this has lost a time slice. Handing over a short task takes less.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// A thread stops spinning for this many times as long as it has lost, which keeps the losses to a small part of the
/// time.
const REST_FACTOR: u32 = 50;
/// The limit matters if the whole process was stopped during a yield, which looks like a huge loss.
const LONGEST_REST: Duration = Duration::from_secs(1);

thread_local! {
    static RESTS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns when the condition holds or the time is up. Returns at once if the thread has stopped spinning.
pub fn until(longest: Duration, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    if RESTS_UNTIL.get().is_some_and(|end| started < end) {
        return;
    }
    let mut now = started;
    while now - started < longest && !condition() {
        thread::yield_now();
        let away = now.elapsed();
        now += away;
        if away > LOST_SLICE {
            return RESTS_UNTIL.set(Some(now + (away * REST_FACTOR).min(LONGEST_REST)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_lost_time_slice_starts_a_rest() {
        let started = Instant::now();
        until(MINUTE, || {
            thread::sleep(2 * LOST_SLICE);
            false
        });
        assert!(RESTS_UNTIL.get().unwrap() > started + LOST_SLICE * REST_FACTOR);
    }

    #[test]
    fn it_looks_only_once_the_rest_is_over() {
        for (rest, expected_looks) in [(MINUTE, 0), (Duration::ZERO, 1)] {
            RESTS_UNTIL.set(Some(Instant::now() + rest));
            let mut looks = 0;
            until(MINUTE, || {
                looks += 1;
                true
            });
            assert_eq!(looks, expected_looks);
        }
    }
}
