//! Counts of what has happened since this server began to lead, for metrics and the status page.

use std::{collections::VecDeque, time::Duration};

use crate::model::{
    Failure, FailureKind, TaskResult, Time,
    views::{Counts, Loss},
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES: usize = 301;
const LOSSES: usize = 10;

#[derive(Default)]
pub struct Counters {
    pub counts: Counts,
    /// How many tasks had succeeded and failed by each of the last seconds.
    pub(super) history: VecDeque<(Time, u64, u64)>,
    pub(super) losses: VecDeque<Loss>,
}

impl Counters {
    pub fn count_results(&mut self, results: &[TaskResult]) {
        self.counts.ended.count(results.iter().map(TaskResult::failure_kind));
    }

    pub fn count_out_of_memory<'a>(&mut self, failures: impl IntoIterator<Item = &'a Failure>) {
        self.counts.out_of_memory +=
            failures.into_iter().filter(|it| it.kind == FailureKind::OutOfMemory).count() as u64;
    }

    pub fn count_loss(&mut self, loss: Loss) {
        self.counts.nodes_lost += 1;
        self.losses.push_front(loss);
        self.losses.truncate(LOSSES);
    }

    pub fn sample(&mut self, now: Time) {
        if self.history.back().is_none_or(|(last, ..)| now >= *last + SAMPLE_INTERVAL) {
            self.history.drain(..(self.history.len() + 1).saturating_sub(SAMPLES));
            self.history.push_back((now, self.counts.ended.succeeded, self.counts.ended.failed));
        }
    }
}
