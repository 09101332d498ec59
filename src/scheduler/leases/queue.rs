//! A scheduling key's queue, in which its jobs take turns.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::backlog::Backlog;
use crate::model::{JobId, Selection, Task};

#[derive(Default)]
pub struct Queue {
    tasks: FxHashMap<JobId, Backlog>,
    /// The jobs in the order of their turns. A job whose tasks were removed stays here until its turn.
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
        self.tasks.get(&job).map_or(0, Backlog::len)
    }

    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.turns.iter().copied().filter(|job| self.len_of(*job) > 0)
    }

    pub fn push(&mut self, job: JobId, tasks: Vec<Task>) {
        self.len += tasks.len();
        let queued = self.tasks.entry(job).or_insert_with(|| {
            self.turns.push_back(job);
            Backlog::default()
        });
        queued.push(tasks);
    }

    #[cfg(test)]
    pub fn tasks_of(&self, job: JobId) -> impl Iterator<Item = &Task> {
        self.tasks.get(&job).into_iter().flat_map(Backlog::tasks)
    }

    /// The first task of the next batch.
    pub fn first(&self) -> Option<&Task> {
        self.turns.iter().find_map(|job| self.tasks[job].first())
    }

    /// Takes a batch from the job whose turn it is.
    pub fn pop(&mut self, count: usize, bytes: usize) -> Option<(JobId, Vec<Task>)> {
        loop {
            let job = self.turns.pop_front()?;
            let queued = self.tasks.get_mut(&job).expect("each job with a turn has a queue");
            let tasks = queued.pop(count, bytes);
            if queued.len() == 0 {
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

    pub fn remove(&mut self, job: JobId, tasks: Selection<&FxHashSet<u64>>) -> Vec<Task> {
        let removed = self.tasks.get_mut(&job).map_or(Vec::new(), |queued| queued.remove(tasks));
        self.len -= removed.len();
        removed
    }
}
