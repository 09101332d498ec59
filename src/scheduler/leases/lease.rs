//! One lease and its pipeline.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashSet;

use crate::{
    model::{Amount, Eviction, JobId, LeaseId, NodeId, OwnerId, Task, Time, limits},
    scheduler::{
        capacity::{Share, Slot},
        ids::PoolId,
    },
};

/// A lease is kept at least this long before it gives way to others who wait, since changing hands costs a round trip.
pub const TERM: Duration = Duration::from_millis(100);
/// A term lasts this many times its worker's start-up, so that loading takes no more than a tenth of the time.
const TERM_PER_START_UP: u32 = 10;

pub struct Lease {
    pub place: Place,
    pub pipeline: VecDeque<(JobId, Task)>,
    /// The order that its node has been sent, which is repeated on a new stream.
    pub eviction: Option<Box<Eviction>>,
    pub(super) status: Status,
    pub(super) borrowed: Option<Loan>,
    /// The CPU that it has lent to other leases.
    pub(super) lent: Amount,
    pub(super) children: Vec<Child>,
    pub(super) term_ends: Time,
    /// When tasks were sent to it while it had none. Their first report measures the round trip.
    pub(super) sent_when_idle: Option<Time>,
    /// The pipeline length that is its key in the entry's `with_room`, or `None` if it is not listed there.
    pub(super) listed_length: Option<usize>,
    granted: Time,
    pipeline_bytes: usize,
}

/// What is booked for a lease, and where.
pub struct Place {
    pub node: NodeId,
    pub pool: PoolId,
    pub slot: Slot,
    /// This is what its tasks need, less any CPU that it has borrowed.
    pub share: Share,
}

impl Place {
    /// Returns the host in `pool` on which a borrower would run beside the lease. `node_slot` is the slot of the
    /// lease's node in the cluster's pool.
    pub fn slot_in(&self, pool: PoolId, node_slot: Slot) -> Option<Slot> {
        match pool {
            PoolId::Cluster => Some(node_slot),
            PoolId::Group(_) | PoolId::Actor(_) => (self.pool == pool).then_some(self.slot),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Open,
    /// Its running task is far longer than expected, so nothing is put behind that one.
    Slow,
    /// It gets no more tasks, and is returned when its pipeline is empty.
    Retiring,
}

#[derive(Clone, Copy)]
pub struct Loan {
    pub lender: LeaseId,
    pub cpu: Amount,
}

/// An owner that runs inside one of the lease's tasks.
pub struct Child {
    pub owner: OwnerId,
    pub job: JobId,
    pub index: u64,
}

impl Lease {
    pub(super) fn new(place: Place, borrowed: Option<Loan>, now: Time) -> Self {
        Self {
            place,
            pipeline: VecDeque::new(),
            eviction: None,
            status: Status::Open,
            borrowed,
            lent: Amount::ZERO,
            children: Vec::new(),
            term_ends: now + TERM,
            sent_when_idle: None,
            listed_length: None,
            granted: now,
            pipeline_bytes: 0,
        }
    }

    pub(super) fn set_start_up(&mut self, cost: Duration) {
        self.term_ends = self.granted + (cost * TERM_PER_START_UP).max(TERM);
    }

    /// Whether nothing runs on it, or on CPU that it has lent.
    pub(super) fn is_idle(&self) -> bool {
        self.pipeline.is_empty() && self.lent == Amount::ZERO
    }

    /// How many more tasks the pipeline takes.
    pub(super) fn room(&self, window: usize) -> usize {
        if self.status == Status::Retiring || self.lent > Amount::ZERO || self.bytes_left() == 0 {
            return 0;
        }
        // A task with children may wait for them for any length of time.
        let takes_one_at_a_time = self.status == Status::Slow
            || !self.children.is_empty()
            || self.pipeline.front().is_some_and(|(_, task)| task.must_run_alone());
        let window = if takes_one_at_a_time { 1 } else { window };
        window.saturating_sub(self.pipeline.len())
    }

    pub(super) fn bytes_left(&self) -> usize {
        limits::PIPELINE_BYTES.saturating_sub(self.pipeline_bytes)
    }

    pub fn tasks_of(&self, job: JobId) -> impl Iterator<Item = &Task> {
        self.pipeline.iter().filter(move |(of, _)| *of == job).map(|(_, task)| task)
    }

    pub fn indexes_among(&self, job: JobId, wanted: &FxHashSet<u64>) -> impl Iterator<Item = u64> {
        self.tasks_of(job).map(|task| task.index).filter(|index| wanted.contains(index))
    }

    pub(super) fn push(&mut self, job: JobId, tasks: &[Task]) {
        self.pipeline_bytes += tasks.iter().map(Task::weight).sum::<usize>();
        self.pipeline.extend(tasks.iter().map(|task| (job, task.clone())));
    }

    pub(super) fn change_tasks_of(&mut self, job: JobId, mut change: impl FnMut(&mut Task)) {
        for (_, task) in self.pipeline.iter_mut().filter(|(of, _)| *of == job) {
            self.pipeline_bytes -= task.weight();
            change(task);
            self.pipeline_bytes += task.weight();
        }
    }

    /// Takes these tasks out of the pipeline. Finished and recalled tasks are near the front, so searches are short.
    pub(super) fn take(&mut self, job: JobId, indexes: impl Iterator<Item = u64>) -> Vec<Task> {
        let mut tasks = Vec::with_capacity(indexes.size_hint().0);
        for index in indexes {
            let taken = match self.pipeline.iter().position(|(of, task)| task.index == index && *of == job) {
                Some(0) => self.pipeline.pop_front(),
                Some(position) => self.pipeline.remove(position),
                None => None,
            };
            if let Some((_, task)) = taken {
                self.pipeline_bytes -= task.weight();
                tasks.push(task);
            }
        }
        tasks
    }

    /// Returns the owners whose parent task has left the pipeline.
    pub(super) fn take_orphans(&mut self) -> Vec<OwnerId> {
        let has_parent =
            |child: &Child| self.pipeline.iter().any(|(job, task)| (*job, task.index) == (child.job, child.index));
        self.children.extract_if(.., |child| !has_parent(child)).map(|child| child.owner).collect()
    }
}
