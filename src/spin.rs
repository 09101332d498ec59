//! Waiting for another thread without sleeping, which saves a wake-up while there are CPUs to spare.
//!
//! Once all are busy it does harm: a thread that gives way loses a whole time slice, where one that sleeps is run as
//! soon as it is woken. So spinning rests after each such loss.

use std::{
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Less than any time slice, and more than passing on a short task takes.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// How many times longer than the loss a rest is, which bounds the losses to a small part of the time.
const REST_FACTOR: u32 = 50;
/// For a process that was stopped meanwhile.
const LONGEST_REST: Duration = Duration::from_secs(1);

/// Returns when the condition holds or the time is up, and during a rest at once.
pub fn until(longest: Duration, condition: impl FnMut() -> bool) {
    // What one thread learns of the machine holds for the others.
    static SPINNER: Spinner = Spinner { rests_until: Mutex::new(None) };
    SPINNER.until(longest, condition);
}

struct Spinner {
    rests_until: Mutex<Option<Instant>>,
}

impl Spinner {
    fn until(&self, longest: Duration, mut condition: impl FnMut() -> bool) {
        let started = Instant::now();
        if self.rests_until.lock().is_some_and(|end| started < end) {
            return;
        }
        let mut now = started;
        while now - started < longest && !condition() {
            thread::yield_now();
            let away = now.elapsed();
            now += away;
            if away > LOST_SLICE {
                *self.rests_until.lock() = Some(now + (away * REST_FACTOR).min(LONGEST_REST));
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_lost_time_slice_starts_a_rest() {
        let (spinner, started) = (Spinner { rests_until: None.into() }, Instant::now());
        spinner.until(HOUR, || {
            thread::sleep(2 * LOST_SLICE);
            false
        });
        assert!(spinner.rests_until.lock().unwrap() > started + LOST_SLICE * REST_FACTOR);
    }

    #[test]
    fn it_looks_only_once_the_rest_is_over() {
        for (rest, expected_looks) in [(HOUR, 0), (Duration::ZERO, 1)] {
            let (spinner, mut looks) = (Spinner { rests_until: Some(Instant::now() + rest).into() }, 0);
            spinner.until(HOUR, || {
                looks += 1;
                true
            });
            assert_eq!(looks, expected_looks);
        }
    }
}
