//! One job's queued tasks, in the order of their indexes.

use std::collections::VecDeque;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::model::{
    Selection, Task,
    messages::{take_batch, take_task},
};

/// A piece with fewer tasks than this is joined with the next.
const PIECE_TASKS: usize = 1024;
/// To remove more tasks than this, one pass over the queue is quicker than a search for each.
const FEW_INDEXES: usize = 8;

/// The tasks are kept in pieces, so that a long queue is never copied to grow, and gives its memory back as it shrinks.
#[derive(Default)]
pub struct Backlog {
    /// No piece is empty.
    pieces: VecDeque<VecDeque<Task>>,
    len: usize,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, mut tasks: Vec<Task>) {
        tasks.sort_by_key(|task| task.index);
        let Some(first) = tasks.first() else { return };
        self.len += tasks.len();
        match self.pieces.back_mut() {
            Some(back) if first.index < back[back.len() - 1].index => self.put_back(tasks),
            Some(back) if back.len() < PIECE_TASKS => back.extend(tasks),
            _ => self.pieces.push_back(tasks.into()),
        }
    }

    /// Tasks that come back belong near the front, so few others are moved for them.
    fn put_back(&mut self, tasks: Vec<Task>) {
        let last = tasks[tasks.len() - 1].index;
        let mut earlier = Vec::new();
        while let Some(piece) = self.pieces.front_mut().filter(|piece| piece[0].index < last) {
            earlier.extend(piece.drain(..piece.partition_point(|task| task.index < last)));
            self.pieces.pop_front_if(|piece| piece.is_empty());
        }
        self.pieces.push_front(earlier.into_iter().merge_by(tasks, |a, b| a.index < b.index).collect());
    }

    #[cfg(test)]
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.pieces.iter().flatten()
    }

    pub fn first(&self) -> Option<&Task> {
        self.pieces.front()?.front()
    }

    pub fn pop(&mut self, count: usize, bytes: usize) -> Vec<Task> {
        let tasks = self.pieces.front_mut().map_or(Vec::new(), |piece| take_batch(piece, count, bytes));
        self.pieces.pop_front_if(|piece| piece.is_empty());
        self.len -= tasks.len();
        tasks
    }

    pub fn remove(&mut self, tasks: Selection<&FxHashSet<u64>>) -> Vec<Task> {
        let mut removed = Vec::new();
        match tasks {
            Selection::All => removed.extend(self.pieces.drain(..).flatten()),
            Selection::Only(indexes) if indexes.len() <= FEW_INDEXES => {
                removed.extend(indexes.iter().filter_map(|index| self.take(*index)))
            }
            Selection::Only(indexes) => self.pieces.retain_mut(|piece| {
                let mut kept = Vec::from(std::mem::take(piece));
                removed.extend(kept.extract_if(.., |task| indexes.contains(&task.index)));
                *piece = kept.into();
                !piece.is_empty()
            }),
        }
        self.len -= removed.len();
        removed
    }

    fn take(&mut self, index: u64) -> Option<Task> {
        let at = self.pieces.partition_point(|piece| piece[0].index <= index).checked_sub(1)?;
        let task = take_task(&mut self.pieces[at], index);
        if self.pieces[at].is_empty() {
            self.pieces.remove(at);
        }
        task
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set_whatever_is_added_returned_and_removed() {
        let tasks = |indexes: &[u64]| indexes.iter().map(|index| Task::new(*index, Default::default())).collect();
        let indexes = |tasks: Vec<Task>| tasks.into_iter().map(|task| task.index).collect_vec();
        let mut random = fastrand::Rng::with_seed(0);
        let mut backlog = Backlog::default();
        let mut expected = BTreeSet::new();
        let mut next = 0;
        let mut taken = Vec::new();
        for _ in 0..2000 {
            let count = 1 << random.usize(..12);
            match random.u8(..4) {
                choice @ (0 | 1) => {
                    random.shuffle(&mut taken);
                    let new = if choice == 0 {
                        (next..next + count as u64).collect()
                    } else {
                        taken.split_off(taken.len() / 2)
                    };
                    next += count as u64;
                    backlog.push(tasks(&new));
                    expected.extend(new);
                }
                2 => {
                    let popped = indexes(backlog.pop(count, usize::MAX));
                    assert!(popped.len() <= count && popped.is_empty() == expected.is_empty());
                    popped.iter().for_each(|index| assert_eq!(expected.pop_first(), Some(*index)));
                    taken.extend(popped);
                }
                _ => {
                    let wanted: FxHashSet<_> = (0..count).map(|_| random.u64(..=next)).collect();
                    let removed = indexes(backlog.remove(Selection::Only(&wanted))).into_iter().sorted().collect_vec();
                    assert_eq!(
                        removed,
                        wanted.into_iter().filter(|index| expected.remove(index)).sorted().collect_vec()
                    );
                }
            }
            assert_eq!(backlog.len(), expected.len());
        }
        assert_eq!(indexes(backlog.remove(Selection::All)), Vec::from_iter(expected));
    }
}
