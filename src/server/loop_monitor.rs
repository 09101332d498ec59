//! What the loop tells the metrics, and the watchdog in `health`, about itself.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub struct LoopMonitor {
    pub commit_seconds: Histogram,
    pub turn_seconds: Histogram,
    turns: AtomicU64,
    is_stuck: AtomicBool,
}

impl Default for LoopMonitor {
    fn default() -> Self {
        // They go from 49 µs to 13 s, and one of them ends at 50 ms.
        let buckets = || Histogram::new(exponential_buckets(0.05 / 1024.0, 4.0, 10));
        Self {
            commit_seconds: buckets(),
            turn_seconds: buckets(),
            turns: AtomicU64::new(0),
            is_stuck: AtomicBool::new(false),
        }
    }
}

impl LoopMonitor {
    /// The loop turns at least four times a second.
    pub fn count_turn(&self) {
        self.turns.fetch_add(1, Relaxed);
    }

    pub fn turns(&self) -> u64 {
        self.turns.load(Relaxed)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// Returns whether this is a change.
    pub fn set_stuck(&self, is_stuck: bool) -> bool {
        self.is_stuck.swap(is_stuck, Relaxed) != is_stuck
    }
}
