//! Waiting for another thread without sleeping, which saves a wake-up while there are CPUs to spare.
//!
//! Once all are busy it does harm: a thread that gives way loses a whole time slice, where one that sleeps is run as
//! soon as it is woken. So a thread rests from spinning after each such loss.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

/// Less than any time slice, and more than passing on a short task takes.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// How many times longer than the loss a rest is, which bounds the losses to a small part of the time.
const REST_FACTOR: u32 = 50;
/// For a process that was stopped meanwhile.
const LONGEST_REST: Duration = Duration::from_secs(1);

thread_local! {
    static RESTS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns when the condition holds or the time is up, and during a rest at once.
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
