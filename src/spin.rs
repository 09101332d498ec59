//! Waits for another thread without sleeping, which saves a wake-up while there are CPUs to spare.
//!
//! Spinning does harm in three cases, and a thread then stops for a while or for good:
//!
//! - All CPUs are busy. A thread that yields loses a whole time slice, while one that sleeps runs as soon as it is woken.
//! - What it waits for comes too late, as under a modest load. The spin only burns CPU.
//! - The process has a CPU quota, which the spin would use up.

use std::{
    cell::Cell,
    sync::LazyLock,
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
/// One spin that times out can be chance, so the rest starts with this many in a row.
const MISSES_BEFORE_REST: u32 = 2;

/// The standard library counts the quota, and the affinity does not.
static HAS_QUOTA: LazyLock<bool> = LazyLock::new(|| {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(0, |cpus| cpus.count() as usize);
    thread::available_parallelism().is_ok_and(|usable| usable.get() < allowed)
});

thread_local! {
    static RESTS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    static MISSES: Cell<u32> = const { Cell::new(0) };
}

/// Returns when the condition holds or the time is up. Returns at once if the thread has stopped spinning.
pub fn until(longest: Duration, condition: impl FnMut() -> bool) {
    if !*HAS_QUOTA {
        spin_unless_resting(longest, condition);
    }
}

fn spin_unless_resting(longest: Duration, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    if RESTS_UNTIL.get().is_some_and(|end| started < end) {
        return;
    }
    let mut now = started;
    while !condition() {
        if now - started >= longest {
            MISSES.update(|misses| misses.saturating_add(1));
            if MISSES.get() >= MISSES_BEFORE_REST {
                rest(now, longest);
            }
            return;
        }
        thread::yield_now();
        let away = now.elapsed();
        now += away;
        if away > LOST_SLICE {
            return rest(now, away);
        }
    }
    MISSES.set(0);
}

fn rest(now: Instant, lost: Duration) {
    RESTS_UNTIL.set(Some(now + (lost * REST_FACTOR).min(LONGEST_REST)));
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_lost_time_slice_starts_a_rest() {
        let started = Instant::now();
        spin_unless_resting(MINUTE, || {
            thread::sleep(2 * LOST_SLICE);
            false
        });
        assert!(RESTS_UNTIL.get().unwrap() > started + LOST_SLICE * REST_FACTOR);
    }

    #[test]
    fn only_misses_in_a_row_start_a_rest() {
        for (is_met, rests) in [(false, false), (true, false), (false, false), (false, true)] {
            spin_unless_resting(Duration::ZERO, || is_met);
            assert_eq!(RESTS_UNTIL.get().is_some(), rests);
        }
    }

    #[test]
    fn it_looks_only_once_the_rest_is_over() {
        for (rest, expected_looks) in [(MINUTE, 0), (Duration::ZERO, 1)] {
            RESTS_UNTIL.set(Some(Instant::now() + rest));
            let mut looks = 0;
            spin_unless_resting(MINUTE, || {
                looks += 1;
                true
            });
            assert_eq!(looks, expected_looks);
        }
    }
}
