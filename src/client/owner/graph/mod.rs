//! An owner's futures. It holds each task until its inputs are ready, so the server sees only tasks that can run.
//!
//! A task whose result is a value leaves its recipe here, which names its inputs in turn. That lineage is how a lost
//! value is made again. Only tasks that have inputs, are inputs or make values are here, so others pay nothing.
//!
//! All work goes through a queue, since a chain of futures may be far longer than the stack is deep.

mod lineage;
mod node;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    task::{Poll, Waker},
};

use bytes::Bytes;
use rustc_hash::FxHashMap;

pub use self::node::{FutureId, Recipe, Slot, TaskRecipe};
use self::node::{Node, State};
use crate::model::{Arguments, Failed, Failure, JobId, JobSpec, Location, TaskResult, ValueId, ValueRef, limits};

/// What the caller must do.
pub enum Action {
    /// Send this task in a slot of the job or of a stand-in for it, and then call `note_sent`.
    Send { future: FutureId, job: JobId, spec: Arc<JobSpec>, payload: Bytes },
    /// Let the call go, with these inputs.
    Release(Slot, Vec<Bytes>),
    /// The task or call in this slot has ended.
    Report(Slot, TaskResult),
}

enum Step {
    Start(FutureId),
    Settle(FutureId, TaskResult),
    /// Drop what nobody needs of it.
    Collect(FutureId),
}

#[derive(Default)]
pub struct Graph {
    nodes: FxHashMap<FutureId, Node>,
    last_id: u64,
    /// The slots of unfinished tasks, and of results whose futures nobody has asked for yet.
    by_slot: BTreeMap<Slot, FutureId>,
    by_value: FxHashMap<ValueId, FutureId>,
    /// The lineage, the heaviest part last.
    lineage: BTreeSet<(usize, FutureId)>,
    lineage_bytes: usize,
    argument_bytes: usize,
    steps: VecDeque<Step>,
    actions: VecDeque<Action>,
}

impl Graph {
    pub fn argument_bytes(&self) -> usize {
        self.argument_bytes
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let bytes = self.lineage_bytes + self.argument_bytes;
        self.nodes.is_empty() && self.by_slot.is_empty() && self.by_value.is_empty() && bytes == 0
    }

    fn node(&mut self, id: FutureId) -> &mut Node {
        self.nodes.get_mut(&id).expect("a node lasts as long as anything needs it")
    }

    fn add(&mut self, node: Node) -> FutureId {
        self.last_id += 1;
        let id = FutureId(self.last_id);
        if let Some(slot) = node.slot {
            self.by_slot.insert(slot, id);
        }
        self.nodes.insert(id, node);
        id
    }

    /// Returns a future with one user, which `resolve` settles.
    pub fn promise(&mut self, is_argument: bool) -> FutureId {
        self.add(Node { users: 1, is_argument, ..Node::new(State::Promised) })
    }

    pub fn resolve(&mut self, id: FutureId, result: TaskResult) {
        self.steps.push_back(Step::Settle(id, result));
    }

    /// Adds a task or a call, which is let go once its inputs are ready. Its future has no user yet.
    pub fn submit(&mut self, slot: Slot, recipe: Recipe, is_reported: bool) -> FutureId {
        for input in &recipe.inputs {
            self.node(*input).mentions += 1;
        }
        let id = self.add(Node { recipe: Some(recipe), slot: Some(slot), is_reported, ..Node::new(State::Promised) });
        self.begin(id);
        id
    }

    /// Adds a task or a call that has been sent without the graph, unless it is here already.
    pub fn follow(&mut self, slot: Slot) {
        if !self.by_slot.contains_key(&slot) {
            self.add(Node { slot: Some(slot), ..Node::new(State::Running(slot)) });
        }
    }

    /// Returns the future of a slot, with one more user. Of a task that has ended, only the first caller gets it.
    pub fn take_future(&mut self, slot: Slot) -> Option<FutureId> {
        let id = *self.by_slot.get(&slot)?;
        match self.node(id).slot {
            Some(_) => self.add_user(id),
            None => _ = self.by_slot.remove(&slot),
        }
        Some(id)
    }

    pub fn add_user(&mut self, id: FutureId) {
        self.node(id).users += 1;
        self.charge(id);
    }

    pub fn remove_user(&mut self, id: FutureId) {
        self.node(id).users -= 1;
        self.steps.push_back(Step::Collect(id));
    }

    pub fn note_sent(&mut self, id: FutureId, slot: Slot) {
        self.node(id).state = State::Running(slot);
        self.by_slot.insert(slot, id);
    }

    /// The slot by which the program knows the task that was sent in this one.
    pub fn known_as(&self, sent: Slot) -> Option<Slot> {
        self.nodes[self.by_slot.get(&sent)?].slot
    }

    /// The indexes of the job's tasks that are here.
    pub fn indexes_of(&self, job: JobId) -> Vec<u64> {
        self.by_slot.range((job, 0)..=(job, u64::MAX)).map(|((_, index), _)| *index).collect()
    }

    /// The slot in which the program's task has been sent. It is `None` while the task waits for inputs.
    pub fn sent_as(&self, slot: Slot) -> Option<Slot> {
        match self.by_slot.get(&slot).map(|id| &self.nodes[id]).filter(|node| node.slot.is_some()) {
            Some(Node { state: State::Running(sent), .. }) => Some(*sent),
            Some(_) => None,
            None => Some(slot),
        }
    }

    /// Cancels the task if it waits for inputs. Otherwise returns the slot in which the caller must cancel it.
    pub fn cancel(&mut self, slot: Slot) -> Option<Slot> {
        let sent = self.sent_as(slot);
        match self.by_slot.get(&slot).copied() {
            Some(_) if sent.is_none() => self.abandon(slot),
            Some(id) if self.node(id).slot.is_some() => self.node(id).is_cancelled = true,
            _ => {}
        }
        sent
    }

    /// Ends the slot's task as cancelled, or lets go of its result.
    pub fn abandon(&mut self, slot: Slot) {
        match self.by_slot.get(&slot).copied() {
            Some(id) if self.node(id).slot.is_some() => {
                self.settle(id, TaskResult::failed(Failure::cancelled(), Bytes::new()));
            }
            Some(id) => {
                self.by_slot.remove(&slot);
                self.remove_user(id);
            }
            None => {}
        }
    }

    /// Takes the result of what was sent in this slot. `task` is how to run it again, if it was sent without the graph.
    pub fn finish(&mut self, slot: Slot, result: TaskResult, task: Option<TaskRecipe>) {
        let Some(&id) = self.by_slot.get(&slot) else { return };
        let node = self.node(id);
        let is_task = node.recipe.get_or_insert(Recipe { inputs: Vec::new(), task }).task.is_some();
        let is_own_slot = node.slot == Some(slot);
        // What an owner has put is never made again, so trying the task again would not help.
        let lacked = ValueRef::decode(&result.value).filter(|value| matches!(value.origin, Location::Node(_)));
        if let Some((value, failure)) = lacked.zip(result.failure()) {
            self.lose(value.id, |_| failure.clone());
            if is_task && self.node(id).is_cancelled {
                return self.resolve(id, TaskResult::failed(Failure::cancelled(), Bytes::new()));
            } else if is_task {
                if !is_own_slot {
                    self.by_slot.remove(&slot);
                }
                self.node(id).state = State::Waiting(0);
                return self.steps.push_back(Step::Start(id));
            }
        }
        self.steps.push_back(Step::Settle(id, result));
    }

    /// Notes that a value is gone. It is made again only when it is next needed.
    pub fn lose(&mut self, value: ValueId, why: impl FnOnce(ValueRef) -> Failure) {
        let Some(&id) = self.by_value.get(&value) else { return };
        let value = self.node(id).stored().expect("it is listed by its value");
        self.set_state(id, State::Absent(why(value)));
    }

    pub fn poll(&mut self, id: FutureId, reader: &Waker) -> Poll<Result<Bytes, Failed>> {
        let outcome = self.result_or_rerun(id);
        let readers = &mut self.node(id).readers;
        if outcome.is_pending() && !readers.iter().any(|known| known.will_wake(reader)) {
            readers.push(reader.clone());
        }
        outcome
    }

    pub fn wake_readers(&mut self) {
        self.nodes.values_mut().flat_map(|node| node.readers.drain(..)).for_each(Waker::wake);
    }

    /// Returns the result, and has it made again if it is absent.
    fn result_or_rerun(&mut self, id: FutureId) -> Poll<Result<Bytes, Failed>> {
        let node = self.node(id);
        match &node.state {
            State::Ready(value) => return Poll::Ready(Ok(value.clone())),
            State::Failed(failed) => return Poll::Ready(Err(failed.clone())),
            State::Absent(why) if !node.can_run_again() => return Poll::Ready(Err((why.clone(), Bytes::new()))),
            State::Absent(_) => {
                node.recipe.iter_mut().flat_map(|recipe| &mut recipe.task).for_each(|task| task.reruns += 1);
                self.begin(id);
            }
            State::Waiting(_) | State::Running(_) | State::Promised => {}
        }
        Poll::Pending
    }

    fn begin(&mut self, id: FutureId) {
        self.set_state(id, State::Waiting(0));
        for input in self.node(id).inputs() {
            self.node(input).tasks += 1;
            self.add_user(input);
        }
        self.steps.push_back(Step::Start(id));
    }

    /// Does the queued work until there is something for the caller to do.
    pub fn next_action(&mut self) -> Option<Action> {
        while self.actions.is_empty() {
            match self.steps.pop_front() {
                Some(Step::Start(id)) => self.start(id),
                Some(Step::Settle(id, result)) => self.settle(id, result),
                Some(Step::Collect(id)) => self.collect(id),
                None if self.lineage_bytes > limits::LINEAGE_BYTES => self.forget_heaviest(),
                None => break,
            }
        }
        self.actions.pop_front()
    }

    fn start(&mut self, id: FutureId) {
        let Some(node) = self.nodes.get(&id).filter(|node| matches!(node.state, State::Waiting(_))) else { return };
        let mut inputs = Vec::new();
        let mut missing = 0;
        for input in node.inputs() {
            match self.result_or_rerun(input) {
                Poll::Ready(Ok(value)) => inputs.push(value),
                Poll::Ready(Err((failure, value))) => return self.settle(id, TaskResult::failed(failure, value)),
                Poll::Pending => {
                    missing += 1;
                    self.node(input).dependents.push(id);
                }
            }
        }
        let node = self.node(id);
        node.state = State::Waiting(missing);
        let action = match (node.recipe.as_ref().and_then(|recipe| recipe.task.as_ref()), node.slot) {
            _ if missing > 0 => return,
            (Some(TaskRecipe { job, spec, payload, takes_inputs, .. }), _) => {
                let payload = payload.clone();
                let payload = if *takes_inputs { Arguments { payload, inputs }.encode() } else { payload };
                Action::Send { future: id, job: *job, spec: spec.clone(), payload }
            }
            (None, slot) => {
                let slot = slot.expect("a call runs only once");
                node.state = State::Running(slot);
                Action::Release(slot, inputs)
            }
        };
        self.actions.push_back(action);
    }

    fn settle(&mut self, id: FutureId, result: TaskResult) {
        let is_open = |node: &&mut Node| node.is_under_way() || matches!(node.state, State::Promised);
        let Some(node) = self.nodes.get_mut(&id).filter(is_open) else { return };
        node.is_cancelled = false;
        let (slot, dependents) = (node.slot.take(), std::mem::take(&mut node.dependents));
        let sent = if let State::Running(sent) = node.state { Some(sent) } else { None };
        node.readers.drain(..).for_each(Waker::wake);
        for input in node.inputs() {
            self.node(input).tasks -= 1;
            self.remove_user(input);
        }
        for slot in slot.into_iter().chain(sent) {
            self.by_slot.remove(&slot);
        }
        let (failure, value) = (result.failure().cloned(), result.value.clone());
        for dependent in dependents {
            let Some(Node { state: State::Waiting(missing), .. }) = self.nodes.get_mut(&dependent) else { continue };
            *missing -= 1;
            match &failure {
                Some(failure) => self.resolve(dependent, TaskResult::failed(failure.clone(), value.clone())),
                None if *missing == 0 => self.steps.push_back(Step::Start(dependent)),
                None => {}
            }
        }
        self.set_state(id, failure.map_or(State::Ready(value.clone()), |failure| State::Failed((failure, value))));

        let node = self.node(id);
        if let Some(slot) = slot.filter(|_| node.is_reported) {
            // The future of a value that nobody has asked for waits for the reader of the event.
            if node.users == 0 && node.stored().is_some() && node.recipe.as_ref().is_some_and(|it| it.task.is_some()) {
                node.users = 1;
                self.by_slot.insert(slot, id);
            }
            self.actions.push_back(Action::Report(slot, result));
        }
        self.steps.push_back(Step::Collect(id));
    }

    fn set_state(&mut self, id: FutureId, state: State) {
        let node = self.node(id);
        let before = node.stored();
        node.state = state;
        let after = node.stored();
        if let Some(before) = before {
            self.by_value.remove(&before.id);
        }
        if let Some(after) = after {
            self.by_value.insert(after.id, id);
        }
        self.charge(id);
    }
}
