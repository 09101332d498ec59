//! What a running task can ask of its node.

use std::time::Duration;

use crate::{
    agent::state::Context,
    model::{Failure, JobId, LeaseId, OutputChunk, Parent, Task, messages::ValuePiece},
};

pub trait TaskControl: Sync {
    /// Returns the id by which clients that the task starts name it as their parent.
    fn parent(&self, context: &Context, index: u64) -> Parent;

    /// The time-out is paused while the task is kept from running, as when its worker process starts.
    fn set_timeout_paused(&self, lease: LeaseId, is_paused: bool);

    /// Ends idle worker processes until the lease's share of its GPUs is free, and waits until they are gone.
    fn wait_for_gpus(&self, context: &Context);

    /// Waits while the task's owner is behind with reading. Returns false if there is no room and the task must end.
    fn wait_for_room(&self, context: &Context) -> bool;

    fn send_output(&self, context: &Context, chunk: OutputChunk);

    /// Sends a piece of a large value, once the report buffer has room and no other lease is sending a value to the
    /// owner. Returns false, without sending, if the task must end first.
    fn send_value(&self, context: &Context, piece: ValuePiece) -> bool;

    /// Says which process runs the lease's tasks, so that its memory can be measured.
    fn note_process(&self, lease: LeaseId, pid: u32);

    /// The time between TERM and KILL for the lease's task or member.
    fn grace(&self, lease: LeaseId) -> Duration;

    /// Whether the lease's task or member has been told to end.
    fn must_end(&self, lease: LeaseId) -> bool;

    /// Tells the server what the node is doing before it can start the job, for the waiting reason.
    fn report_preparation(&self, job: JobId, activity: Option<String>);

    fn has_timed_out(&self, lease: LeaseId) -> bool;

    /// Makes the lease's running task end with this failure.
    fn stop(&self, lease: LeaseId, failure: &Failure);

    /// Clears the task's interrupt, and returns what to tell its worker process, with new tasks only if `takes_more`.
    fn take_pipelined(&self, lease: LeaseId, takes_more: bool) -> Pipelined;

    /// Says that the worker process has no task behind the running one any more.
    fn confirm_recall(&self, lease: LeaseId);
}

/// The state of the tasks behind a running one.
pub struct Pipelined {
    /// More tasks to hand to the worker process.
    pub tasks: Vec<Task>,
    /// How many tasks the process has behind the running one, including `tasks`.
    pub handed: usize,
    pub wants_recall: bool,
    /// Whether the running task must end.
    pub is_stopped: bool,
}
