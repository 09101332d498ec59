//! How many tasks a pipeline may hold. It is one until tasks are measured as short, and then enough to keep the worker
//! busy for a few round trips. That length of time is the *cover*.

use std::time::Duration;

use crate::scheduler::Config;

/// The cover is never shorter than this. On a machine whose CPUs are all busy, answering a result can take a whole time
/// slice.
const LEAST_COVER: Duration = Duration::from_millis(6);
/// Tasks that are this many times longer than the cover are not pipelined, since that would gain next to nothing.
const LONG_TASK_COVERS: u32 = 4;
/// Each measured task lets the window grow by this many, so that one quick task does not open it wide.
const GROWTH_PER_TASK: usize = 4;

const FIRST_ROUND_TRIP: Duration = Duration::from_micros(500);
/// Samples are capped at this, since a longer one is more likely due to a slow start than to the network.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(200);

/// The estimate of how long a message takes to reach a node and be answered.
pub struct RoundTrip(Duration);

impl Default for RoundTrip {
    fn default() -> Self {
        Self(FIRST_ROUND_TRIP)
    }
}

impl RoundTrip {
    pub fn estimate(&self) -> Duration {
        self.0
    }

    /// The estimate falls at once and rises slowly, since a sample can only be too long.
    pub fn measure(&mut self, sample: Duration) {
        let sample = sample.min(LONGEST_ROUND_TRIP);
        self.0 = sample.min((self.0 * 3 + sample) / 4);
    }
}

/// The estimate of how long a key's tasks take.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskLengthEstimate {
    length: Duration,
    measured: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub tasks: usize,
    /// How long an unstarted task may wait in the pipeline before the agent gives it back.
    pub recall_after: Option<Duration>,
}

impl TaskLengthEstimate {
    /// Takes note that `tasks` tasks ran for `busy` together. The old estimate counts as at most three tasks, so a
    /// change shows at once.
    pub fn measure(&mut self, tasks: usize, busy: Duration) {
        if tasks > 0 {
            let past = self.measured.min(3) as u32;
            self.length = (self.length * past).saturating_add(busy) / (past + tasks as u32);
            self.measured = self.measured.saturating_add(tasks);
        }
    }

    pub fn window(&self, round_trip: Duration, config: &Config) -> Window {
        let cap = config.max_tasks_in_flight_per_worker;
        if config.fixed_window {
            return Window { tasks: cap, recall_after: None };
        }
        // Two round trips would keep the worker busy. The cover is twice that, since an agent reports only when half of
        // the pipeline has run.
        let cover = (round_trip * 4).max(LEAST_COVER);
        let waiting_tasks = match self.length {
            long if long > cover * LONG_TASK_COVERS => 0,
            length => cover.as_nanos().div_ceil(length.as_nanos().max(1)) as usize,
        };
        let tasks = cap.min(1 + waiting_tasks.min(self.measured.saturating_mul(GROWTH_PER_TASK)));
        Window { tasks, recall_after: (tasks > 1).then(|| (cover + self.length) * 3) }
    }
}
