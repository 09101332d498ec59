//! Counts of what has happened since this server began to lead, for metrics and the status page.

use std::{collections::VecDeque, time::Duration};

use crate::{
    model::{OutcomeCounts, TaskResult, Time, overview::Sample, views::Counts},
    scheduler::capacity::Hosts,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES: usize = 301;

#[derive(Default)]
pub struct Counters {
    pub counts: Counts,
    pub(super) samples: VecDeque<Sample>,
}

impl Counters {
    pub fn count_results(&mut self, results: &[TaskResult]) {
        self.counts.ended.count(results.iter().map(TaskResult::failure_kind));
    }

    pub fn sample(&mut self, now: Time, hosts: &Hosts) {
        if self.samples.back().is_some_and(|last| now < last.time + SAMPLE_INTERVAL) {
            return;
        }
        let booked = Sample::RESOURCES.map(|resource| {
            let total = Some(hosts.capacity().get(&resource)).filter(|total| *total > 0)?;
            let free: i128 = hosts.iter().map(|(_, host)| i128::from(host.free.amounts.get(&resource).0)).sum();
            Some(1.0 - free as f64 / total as f64)
        });
        let OutcomeCounts { succeeded, failed, .. } = self.counts.ended;
        self.samples.drain(..(self.samples.len() + 1).saturating_sub(SAMPLES));
        self.samples.push_back(Sample { time: now, succeeded, failed, booked });
    }
}
