//! An owner's copies of the tasks that it may have to send again.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::model::Task;

/// Tasks that have been sent and have no result, in the batches in which they were sent.
#[derive(Default)]
pub struct Unfinished(BTreeMap<u64, (Vec<Option<Bytes>>, usize)>);

impl Unfinished {
    pub fn insert(&mut self, tasks: &[Task]) {
        for run in tasks.chunk_by(|a, b| a.index + 1 == b.index) {
            self.0.insert(run[0].index, (run.iter().map(|task| Some(task.payload.clone())).collect(), run.len()));
        }
    }

    pub fn contains(&self, index: u64) -> bool {
        let batch = self.0.range(..=index).next_back();
        batch.is_some_and(|(first, (payloads, _))| payloads.get((index - first) as usize).is_some_and(Option::is_some))
    }

    pub fn remove(&mut self, index: u64) -> Option<Task> {
        let (&first, (payloads, left)) = self.0.range_mut(..=index).next_back()?;
        let payload = payloads.get_mut((index - first) as usize)?.take()?;
        *left -= 1;
        if *left == 0 {
            self.0.remove(&first);
        }
        Some(Task::new(index, payload))
    }

    pub fn tasks(&self) -> impl Iterator<Item = Task> {
        let all = self.0.iter().flat_map(|(first, (payloads, _))| (*first..).zip(payloads));
        all.filter_map(|(index, payload)| Some(Task::new(index, payload.clone()?)))
    }
}
