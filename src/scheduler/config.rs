//! The scheduler's settings.

use std::time::Duration;

use crate::model::limits;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub node_timeout: Duration,
    pub owner_timeout: Duration,
    /// No window is larger than this. 1 turns pipelining off.
    pub max_tasks_in_flight_per_worker: usize,
    /// Keeps every window at `max_tasks_in_flight_per_worker`, and recalls no task.
    pub fixed_window: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_timeout: Duration::from_secs(10),
            owner_timeout: Duration::from_secs(30),
            max_tasks_in_flight_per_worker: 4096,
            fixed_window: false,
        }
    }
}

impl Config {
    /// How often both ends of a stream send a frame, for peers with this time-out.
    pub(crate) fn heartbeat(timeout: Duration) -> Duration {
        (timeout / 5).min(limits::LONGEST_HEARTBEAT)
    }

    /// A peer's silence is counted in ticks of this length. The clock would also count the server's own pauses.
    pub(super) fn tick(&self) -> Duration {
        (self.node_timeout.min(self.owner_timeout) / 10).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }
}
