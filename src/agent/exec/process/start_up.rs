//! Estimates what a worker process took to become useful, which is what ending it would waste.

use std::time::Duration;

use crate::model::JobId;

/// A job's first task may include set-up, such as loading a model. The estimate of that set-up is how much longer the
/// first task took than the next.
#[derive(Default)]
pub struct StartUp {
    proven: Duration,
    /// The latest job, and the time of its first task until it has had a second.
    latest: Option<(JobId, Duration)>,
}

impl StartUp {
    /// Records how long a task took. For the process's first task, that includes starting the process.
    pub fn measure(&mut self, job: JobId, took: Duration) {
        match &mut self.latest {
            Some((latest, first)) if *latest == job => {
                self.proven = self.proven.max(std::mem::take(first).saturating_sub(took));
            }
            latest => {
                // Jobs of one task each are compared with each other.
                let previous = latest.map_or(Duration::ZERO, |(_, first)| first);
                self.proven = self.proven.max(previous.saturating_sub(took));
                *latest = Some((job, took));
            }
        }
    }

    pub fn cost(&self) -> Duration {
        self.proven.max(self.latest.map_or(Duration::ZERO, |(_, first)| first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost_after(tasks: &[(u64, u64)]) -> u128 {
        let mut start_up = StartUp::default();
        for (job, millis) in tasks {
            start_up.measure(JobId(*job), Duration::from_millis(*millis));
        }
        start_up.cost().as_millis()
    }

    #[test]
    fn a_slow_first_task_counts_and_tasks_that_are_all_slow_do_not() {
        assert_eq!(cost_after(&[(1, 2050)]), 2050);
        assert_eq!(cost_after(&[(1, 2050), (1, 50), (1, 900), (1, 50)]), 2000);
        assert_eq!(cost_after(&[(1, 2050), (1, 2000)]), 50);
        assert_eq!(cost_after(&[(1, 40), (2, 2050), (3, 50), (4, 50)]), 2000);
    }
}
