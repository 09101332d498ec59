//! One future: its result, who needs it, and how it is made.

use std::{sync::Arc, task::Waker};

use bytes::Bytes;

use crate::model::{Failed, Failure, JobId, JobSpec, ValueRef, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FutureId(pub(super) u64);

/// A job and the index of a task, or a handle and the number of a call.
pub type Slot = (JobId, u64);

pub enum State {
    /// It lacks this many inputs.
    Waiting(usize),
    /// Its task has been sent in this slot.
    Running(Slot),
    /// The program will give the result.
    Promised,
    /// The data, or a reference that keeps it.
    Ready(Bytes),
    Failed(Failed),
    /// The value was freed or lost. The failure applies if it is needed again, and cannot be made again.
    Absent(Failure),
}

/// What makes a result.
pub struct Recipe {
    pub inputs: Vec<FutureId>,
    /// This is `None` for a call to an actor, which its handle keeps and which never runs again.
    pub task: Option<TaskRecipe>,
}

pub struct TaskRecipe {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub payload: Bytes,
    /// Whether the payload goes into [`Arguments`](crate::model::Arguments), even if there are no inputs.
    pub takes_inputs: bool,
    pub reruns: u32,
    /// Its part of the job's context, which all recipes of the job keep together.
    pub context_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Weights {
    /// The bytes that are kept only so that lost values can be made again.
    pub lineage: usize,
    /// The bytes that are an unfinished task's own large argument.
    pub argument: usize,
}

pub struct Node {
    pub state: State,
    /// How many handles and unfinished tasks need the result.
    pub users: usize,
    /// How many of those users are tasks.
    pub tasks: usize,
    /// How many recipes name it as an input.
    pub mentions: usize,
    pub recipe: Option<Recipe>,
    /// The slot by which the program knows its task, until that has ended.
    pub slot: Option<Slot>,
    /// Whether that task's job gets an event when it ends.
    pub is_reported: bool,
    /// Whether it is a task's own large argument, which counts toward the owner's backlog.
    pub is_argument: bool,
    /// Whether the program has cancelled its task, which must then not be sent again.
    pub is_cancelled: bool,
    pub charged: Weights,
    pub dependents: Vec<FutureId>,
    pub readers: Vec<Waker>,
}

impl Node {
    pub fn new(state: State) -> Self {
        Self {
            state,
            users: 0,
            tasks: 0,
            mentions: 0,
            recipe: None,
            slot: None,
            is_reported: true,
            is_argument: false,
            is_cancelled: false,
            charged: Weights::default(),
            dependents: Vec::new(),
            readers: Vec::new(),
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.state, State::Waiting(_) | State::Running(_))
    }

    pub fn inputs(&self) -> Vec<FutureId> {
        self.recipe.as_ref().map_or(Vec::new(), |recipe| recipe.inputs.clone())
    }

    pub fn stored(&self) -> Option<ValueRef> {
        if let State::Ready(value) = &self.state { ValueRef::decode(value) } else { None }
    }

    pub fn can_run_again(&self) -> bool {
        let task = self.recipe.as_ref().and_then(|recipe| recipe.task.as_ref());
        task.is_some_and(|task| task.reruns < task.spec.retries && task.spec.gang.is_none())
    }

    pub fn weights(&self) -> Weights {
        let value = match &self.state {
            State::Ready(value) | State::Failed((_, value)) => ValueRef::size_of(value),
            _ => 0,
        };
        let recipe = self.recipe.as_ref().filter(|_| !self.is_under_way()).map_or(0, |recipe| {
            let payload = recipe.task.as_ref().map_or(0, |task| ValueRef::size_of(&task.payload) + task.context_bytes);
            payload + recipe.inputs.len() * size_of::<FutureId>() + size_of::<Self>() + limits::TASK_OVERHEAD_BYTES
        });
        Weights {
            lineage: if self.users == 0 { recipe + value } else { recipe },
            argument: if self.is_argument && self.tasks > 0 { value } else { 0 },
        }
    }
}
