//! One lease and its pipeline.

use std::{collections::VecDeque, time::Duration};

use super::KeyId;
use crate::{
    model::{Amount, Failure, JobId, LeaseId, NodeId, OwnerId, Task, Time, limits},
    scheduler::{
        placement::{Share, Slot},
        pools::PoolId,
    },
};

/// How long a lease is kept at least before it must give way to others who wait. Changing hands costs a round trip.
pub const TERM: Duration = Duration::from_millis(100);
/// A term is this many times its worker's start-up, so that loading takes no more than a tenth of the time.
const TERM_PER_START_UP: u32 = 10;

pub struct Lease {
    pub node: NodeId,
    /// Where its share is booked.
    pub pool: PoolId,
    pub slot: Slot,
    /// What it needs, less what it has borrowed.
    pub share: Share,
    pub borrowed: Option<(LeaseId, Amount)>,
    pub lent: Amount,
    /// Keys that would have borrowed from it, had it any CPU to spare.
    pub askers: VecDeque<KeyId>,
    pub pipeline: VecDeque<(JobId, Task)>,
    pub(super) weight: usize,
    /// The owners that run inside its tasks, with the job and the index of each one's parent.
    pub children: Vec<(JobId, u64, OwnerId)>,
    pub granted: Time,
    pub term_ends: Time,
    /// It gets no more tasks, and is returned when its pipeline is empty.
    pub is_retiring: bool,
    /// Its running task is far longer than expected, so nothing is put behind it.
    pub is_stuck: bool,
    /// When tasks were sent to it while it had none. Their first report measures the round trip.
    pub sent_when_idle: Option<Time>,
    /// The length under which its entry has it listed as having room.
    pub listed_at: Option<usize>,
    pub rank: RankState,
    pub rank_stop_sent: bool,
}

/// How far a rank of a gang has got.
#[derive(Clone, Debug, PartialEq)]
pub enum RankState {
    Running,
    Ended(Option<Failure>),
    Judged(Option<Failure>),
}

impl Lease {
    pub fn new(node: NodeId, pool: PoolId, slot: Slot, share: Share, now: Time) -> Self {
        Self {
            node,
            pool,
            slot,
            share,
            borrowed: None,
            lent: Amount::ZERO,
            askers: VecDeque::new(),
            pipeline: VecDeque::new(),
            weight: 0,
            children: Vec::new(),
            granted: now,
            term_ends: now + TERM,
            is_retiring: false,
            is_stuck: false,
            sent_when_idle: None,
            listed_at: None,
            rank: RankState::Running,
            rank_stop_sent: false,
        }
    }

    pub fn set_start_up(&mut self, cost: Duration) {
        self.term_ends = self.granted + (cost * TERM_PER_START_UP).max(TERM);
    }

    /// Nothing runs on it, and nothing on CPU that it has lent.
    pub fn is_idle(&self) -> bool {
        self.pipeline.is_empty() && self.lent == Amount::ZERO
    }

    /// How many more tasks the pipeline takes.
    pub fn room(&self, window: usize) -> usize {
        let is_closed = self.is_retiring || self.lent > Amount::ZERO || self.bytes_left() == 0;
        let runs_alone = self.pipeline.front().is_some_and(|(_, task)| task.must_run_alone());
        let window = if self.is_stuck || runs_alone || !self.children.is_empty() { 1 } else { window };
        if is_closed { 0 } else { window.saturating_sub(self.pipeline.len()) }
    }

    pub fn bytes_left(&self) -> usize {
        limits::PIPELINE_BYTES.saturating_sub(self.weight)
    }

    pub fn tasks_of(&self, job: JobId) -> impl Iterator<Item = &Task> {
        self.pipeline.iter().filter(move |(owner, _)| *owner == job).map(|(_, task)| task)
    }

    pub fn push(&mut self, job: JobId, tasks: &[Task]) {
        self.weight += tasks.iter().map(Task::weight).sum::<usize>();
        self.pipeline.extend(tasks.iter().map(|task| (job, task.clone())));
    }

    /// Tasks leave from the front or, when they are recalled, from just behind it, so the search is short.
    pub fn take(&mut self, job: JobId, indexes: impl Iterator<Item = u64>) -> Vec<Task> {
        let mut tasks = Vec::with_capacity(indexes.size_hint().0);
        for index in indexes {
            let position = self.pipeline.iter().position(|(of, task)| task.index == index && *of == job);
            let taken = if position == Some(0) {
                self.pipeline.pop_front()
            } else {
                position.and_then(|at| self.pipeline.remove(at))
            };
            tasks.extend(taken.map(|(_, task)| task));
        }
        // Adopted tasks get their payloads after they were weighed.
        self.weight = self.weight.saturating_sub(tasks.iter().map(Task::weight).sum());
        tasks
    }

    /// The children whose parent has left the pipeline.
    pub fn take_orphans(&mut self) -> Vec<OwnerId> {
        let is_held = |job: JobId, index: u64| self.pipeline.iter().any(|(of, task)| *of == job && task.index == index);
        self.children.extract_if(.., |(job, index, _)| !is_held(*job, *index)).map(|(.., owner)| owner).collect()
    }
}
