//! A scheduling key's queue, in which its jobs take turns.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::model::{JobId, Task, messages::take_batch};

#[derive(Clone, Copy)]
pub enum End {
    /// For tasks that have waited once already.
    Front,
    Back,
}

#[derive(Default)]
pub struct Queue {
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

    pub fn push(&mut self, job: JobId, tasks: Vec<Task>, end: End) {
        self.len += tasks.len();
        let queued = self.tasks.entry(job).or_insert_with(|| {
            self.turns.push_back(job);
            VecDeque::new()
        });
        match end {
            _ if queued.is_empty() => *queued = tasks.into(),
            End::Front => tasks.into_iter().rev().for_each(|task| queued.push_front(task)),
            End::Back => queued.extend(tasks),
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

    pub fn remove(&mut self, job: JobId, is_wanted: impl Fn(&Task) -> bool) -> Vec<Task> {
        let Some(queued) = self.tasks.get_mut(&job) else { return Vec::new() };
        let mut kept = Vec::from(std::mem::take(queued));
        let removed: Vec<_> = kept.extract_if(.., |task| is_wanted(task)).collect();
        if !kept.is_empty() {
            *queued = kept.into();
        }
        self.len -= removed.len();
        removed
    }
}
