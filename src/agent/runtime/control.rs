//! Serves running tasks' requests, each under the node's lock.

use std::time::Duration;

use super::node::Node;
use crate::{
    agent::{
        exec::process::{IdleProcesses, Process, WorkerKey},
        state::{Context, NodeState},
        task::{Pipelined, TaskControl},
    },
    model::{
        Failure, JobId, LeaseId, OutputChunk, OwnerId, Parent,
        messages::{FromNode, Grant, ValuePiece},
    },
};

impl Node {
    /// Waits until `request` succeeds, with the task's time-out paused. Returns false if the task must end first.
    fn wait_to_write(&self, context: &Context, request: fn(&mut NodeState, &Context) -> bool) -> bool {
        let lease = context.grant.lease;
        let mut locked = self.locked.lock();
        while !request(&mut locked.state, context) {
            if locked.state.is_stopped(lease) {
                return false;
            }
            let was_paused = locked.state.set_timeout_paused(lease, true, self.now());
            self.room.wait(&mut locked);
            locked.state.set_timeout_paused(lease, was_paused, self.now());
        }
        true
    }
}

impl TaskControl for Node {
    fn parent(&self, context: &Context, index: u64) -> Parent {
        let state = &self.locked.lock().state;
        let cluster = state.epoch().expect("tasks come only after a welcome").cluster;
        Parent { cluster, node: state.node(), lease: context.grant.lease, job: context.job.job, index }
    }

    fn set_timeout_paused(&self, lease: LeaseId, is_paused: bool) {
        self.update(|state| state.set_timeout_paused(lease, is_paused, self.now()));
    }

    fn wait_for_gpus(&self, context: &Context) {
        let Grant { lease, devices, .. } = &*context.grant;
        let mut guard = self.locked.lock();
        let locked = &mut *guard;
        locked.processes.make_room_on(devices, &locked.state);
        locked.state.set_timeout_paused(*lease, true, self.now());
        self.follow_up(locked);
        self.process_exited.wait_while(&mut guard, |locked| locked.processes.is_exiting_on(devices));
        drop(guard);
        self.set_timeout_paused(*lease, false);
    }

    fn wait_for_room(&self, context: &Context) -> bool {
        self.wait_to_write(context, NodeState::request_room)
    }

    fn send_output(&self, context: &Context, chunk: OutputChunk) {
        self.update(|state| state.add_output(context, chunk));
    }

    fn send_value(&self, context: &Context, piece: ValuePiece) -> bool {
        let has_room = self.wait_to_write(context, NodeState::request_room_for_value);
        if has_room {
            self.update(|state| state.add_value(context, piece));
        }
        has_room
    }

    fn note_process(&self, lease: LeaseId, pid: u32) {
        self.locked.lock().state.note_process(lease, pid);
    }

    fn grace(&self, lease: LeaseId) -> Duration {
        self.locked.lock().state.grace(lease)
    }

    fn must_end(&self, lease: LeaseId) -> bool {
        let state = &self.locked.lock().state;
        state.is_stopped(lease) || state.is_member_ending(lease)
    }

    fn report_preparation(&self, job: JobId, activity: Option<String>) {
        self.update(|state| state.send(FromNode::Preparing(job, activity)));
    }

    fn has_timed_out(&self, lease: LeaseId) -> bool {
        self.locked.lock().state.has_timed_out(lease)
    }

    fn stop(&self, lease: LeaseId, failure: &Failure) {
        self.update(|state| state.stop_running(lease, failure));
    }

    fn take_pipelined(&self, lease: LeaseId, takes_more: bool) -> Pipelined {
        let locked = &mut *self.locked.lock();
        // Interrupts are set under this lock, so none can be missed between here and the reads below.
        if let Some(interrupt) = locked.threads.interrupt_of(lease) {
            interrupt.clear();
        }
        let state = &mut locked.state;
        let tasks = if takes_more { state.hand_over(lease) } else { Vec::new() };
        Pipelined {
            tasks,
            handed: state.handed(lease),
            wants_recall: state.wants_recall(lease),
            is_stopped: state.is_stopped(lease),
        }
    }

    fn confirm_recall(&self, lease: LeaseId) {
        self.update(|state| state.confirm_recall(lease));
    }
}

impl IdleProcesses for Node {
    fn take_warm(&self, key: &WorkerKey) -> Option<Process> {
        self.locked.lock().processes.take(key)
    }

    fn add_program(&self, program: OwnerId) {
        self.update(|state| state.add_program(program));
    }

    fn report_start_up(&self, grant: &Grant, cost: Duration) {
        let locked = &mut *self.locked.lock();
        // A process without GPUs stays warm after its lease, for as long as the pool has room.
        if !grant.devices.is_empty() || locked.processes.is_full() {
            locked.state.send(FromNode::StartUp { lease: grant.lease, cost });
        }
    }
}
