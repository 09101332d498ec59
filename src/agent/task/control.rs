//! What a running task can ask of its node.

use crate::{
    agent::state::Context,
    model::{Failure, LeaseId, OutputChunk, Parent, Task, messages::ValuePiece},
};

pub trait TaskControl: Sync {
    /// Names the task to the clients that it starts.
    fn parent(&self, context: &Context, index: u64) -> Parent;

    /// The time-out is paused while the task is kept from running, as when its worker process starts.
    fn set_timeout_paused(&self, lease: LeaseId, is_paused: bool);

    /// Ends the idle worker processes that are in the way on the lease's GPUs, and waits until they are gone.
    fn wait_for_gpus(&self, context: &Context);

    /// Waits while the task's owner is behind with reading. Returns false if there is no room and the task must end.
    fn wait_for_room(&self, context: &Context) -> bool;

    fn send_output(&self, context: &Context, chunk: OutputChunk);

    /// Waits for room and for the lease's turn. Returns false, without sending, if the task must end.
    fn send_value(&self, context: &Context, piece: ValuePiece) -> bool;

    /// Has the task end with this failure.
    fn stop(&self, lease: LeaseId, failure: &Failure);

    /// Clears the task's interrupt, and says what its worker process must be told. Tasks come only if it `takes_more`.
    fn take_pipelined(&self, lease: LeaseId, takes_more: bool) -> Pipelined;

    /// Says that the worker process has no task behind the running one any more.
    fn confirm_recall(&self, lease: LeaseId);
}

/// The state of the tasks behind a running one.
pub struct Pipelined {
    /// More tasks to hand to the worker process.
    pub tasks: Vec<Task>,
    /// How many it has behind the running one, with those.
    pub handed: usize,
    pub wants_recall: bool,
    /// Whether the running task must end.
    pub is_stopped: bool,
}
