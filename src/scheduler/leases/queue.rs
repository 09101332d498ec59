//! A scheduling key's queue, in which its jobs take turns.

use std::collections::VecDeque;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{
    JobId, Task,
    messages::{take_batch, take_task},
};

/// Above this, one sweep over a queue is quicker than a search for each index.
const FEW_INDEXES: usize = 8;

#[derive(Default)]
pub struct Queue {
    /// Each in the order of the indexes, so tasks that come back go first.
    tasks: FxHashMap<JobId, VecDeque<Task>>,
    /// Each job of `tasks` once. A job whose tasks were removed stays until its turn.
    turns: VecDeque<JobId>,
    len: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len_of(&self, job: JobId) -> usize {
        self.tasks.get(&job).map_or(0, VecDeque::len)
    }

    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.turns.iter().copied().filter(|job| self.len_of(*job) > 0)
    }

    pub fn push(&mut self, job: JobId, mut tasks: Vec<Task>) {
        self.len += tasks.len();
        let queued = self.tasks.entry(job).or_insert_with(|| {
            self.turns.push_back(job);
            VecDeque::new()
        });
        tasks.sort_by_key(|task| task.index);
        match (queued.back(), tasks.first(), tasks.last()) {
            (None, ..) => *queued = tasks.into(),
            (Some(back), Some(first), Some(last)) if first.index < back.index => {
                let earlier: Vec<_> = queued.drain(..queued.partition_point(|task| task.index < last.index)).collect();
                let merged = earlier.into_iter().rev().merge_by(tasks.into_iter().rev(), |a, b| a.index > b.index);
                merged.for_each(|task| queued.push_front(task));
            }
            _ => queued.extend(tasks),
        }
    }

    /// A batch of the job whose turn it is.
    pub fn pop(&mut self, count: usize, bytes: usize) -> Option<(JobId, Vec<Task>)> {
        loop {
            let job = self.turns.pop_front()?;
            let queued = self.tasks.get_mut(&job).expect("each job with a turn has a queue");
            let tasks = take_batch(queued, count, bytes);
            if queued.is_empty() {
                self.tasks.remove(&job);
            } else {
                self.turns.push_back(job);
            }
            self.len -= tasks.len();
            if !tasks.is_empty() {
                return Some((job, tasks));
            }
        }
    }

    /// Takes out these of the job's tasks, or with `None` all.
    pub fn remove(&mut self, job: JobId, indexes: Option<&FxHashSet<u64>>) -> Vec<Task> {
        let Some(queued) = self.tasks.get_mut(&job) else { return Vec::new() };
        let removed: Vec<_> = match indexes {
            None => std::mem::take(queued).into(),
            Some(indexes) if indexes.len() <= FEW_INDEXES => {
                indexes.iter().filter_map(|index| take_task(queued, *index)).collect()
            }
            Some(indexes) => {
                let (removed, kept): (Vec<_>, Vec<_>) =
                    queued.drain(..).partition(|task| indexes.contains(&task.index));
                *queued = kept.into();
                removed
            }
        };
        self.len -= removed.len();
        removed
    }
}
