//! Workers that only pretend to run tasks, and the check that no task runs again without cause.

use bytes::Bytes;
use itertools::Itertools;

use super::{
    World,
    futures::combine,
    ms,
    nodes::Node,
    owners::{Behaviour, Work},
};
use crate::{
    agent::state::{Assignment, Outcome},
    model::{
        Arguments, Channel, Failure, FailureKind, JobId, LeaseId, NodeId, OutputChunk, Parent, Time,
        messages::{Rank, ValuePiece},
    },
};

/// What each piece of a large value claims to be followed by, so that a few of them fill an owner's budget.
const CLAIMED_BYTES: usize = 8 << 20;

pub struct Start {
    pub node: NodeId,
    pub lease: LeaseId,
    pub at: Time,
    pub rank: Option<Box<Rank>>,
    pub devices: Vec<u16>,
    /// It ended in a way that allows another.
    was_cut_off: bool,
}

pub struct Running {
    pub assignment: Assignment,
    work: Work,
    started: Time,
    ends: Time,
    pieces_written: u8,
    pub child: Option<(usize, JobId)>,
    is_interrupted: bool,
    inputs: Vec<Bytes>,
    /// The inputs that it has opened, and the one that is lost.
    opened: Vec<u64>,
    lost: Option<(Failure, Bytes)>,
}

impl Running {
    pub fn job(&self) -> JobId {
        self.assignment.context.job.job
    }

    pub fn interrupt(&mut self, ends: Time) {
        self.ends = ends;
        self.is_interrupted = true;
    }
}

/// A piece of the output or the value of a task.
pub fn piece(number: u8) -> Vec<u8> {
    vec![number; 20_000]
}

impl World {
    pub(super) fn work(&mut self, at: usize) {
        while let Some(lease) = self.nodes[at].state.next_runnable() {
            self.start_next(at, lease, self.now);
        }
        let mut position = 0;
        while position < self.nodes[at].running.len() {
            if self.nodes[at].running[position].work.behaviour == Behaviour::KillNode {
                return self.kill_node(at);
            }
            if self.advance_task(at, position) {
                let running = self.nodes[at].running.remove(position);
                self.end_task(at, running);
            } else {
                position += 1;
            }
        }
    }

    fn end_task(&mut self, at: usize, running: Running) {
        let Running { assignment, work, started, ends, child, is_interrupted, pieces_written, opened, lost, .. } =
            running;
        let (lease, job) = (assignment.context.grant.lease, assignment.context.job.job);
        let failure = match work.behaviour {
            _ if self.nodes[at].is_broken => Some(FailureKind::Failed.because("no mount")),
            Behaviour::Combine(_) => lost.as_ref().map(|(failure, _)| failure.clone()),
            Behaviour::Fail => Some(FailureKind::Failed.because("failed")),
            Behaviour::Crash => Some(FailureKind::Crashed.because("crashed")),
            Behaviour::Flaky => self.random.bool().then(|| FailureKind::Crashed.because("crashed")),
            _ => None,
        };
        let is_stopped = self.nodes[at].state.is_stopped(lease);
        let mut starts = self.starts.get_mut(&(job, assignment.task.index)).unwrap().iter_mut();
        starts.rfind(|start| start.lease == lease).unwrap().was_cut_off = failure.is_some() || is_stopped;
        match child {
            Some((owner, _)) if is_interrupted => self.kill_owner(owner),
            Some((owner, _)) => self.owners[owner].state.leave(),
            None => {}
        }
        if is_interrupted || failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Crashed) {
            // A process that is gone has no tasks.
            self.nodes[at].state.confirm_recall(lease);
        }
        let value = match (work.behaviour, lost) {
            (_, Some((_, reference))) => reference,
            (Behaviour::Combine(0), _) => combine(opened).to_be_bytes().to_vec().into(),
            (Behaviour::Combine(_), _) => {
                let id = self.next_id();
                self.nodes[at].values.put(id, combine(opened)).unwrap_or_default()
            }
            _ => assignment.task.payload.clone(),
        };
        let is_value =
            matches!(work.behaviour, Behaviour::Return(_)) && assignment.context.job.recipient.owner().is_some();
        let outcome = Outcome { failure, value, has_overflowed: pieces_written > 0 || is_value, ..Outcome::default() };
        // Tasks that take no time follow each other within one step.
        let end = if ends == started { ends } else { self.now };
        self.nodes[at].state.finish(assignment, outcome, end);
        self.start_next(at, lease, end);
    }

    /// Returns whether the task is over.
    fn advance_task(&mut self, at: usize, position: usize) -> bool {
        let Node { state, values, running, kept, .. } = &mut self.nodes[at];
        let Running { assignment, work, ends, pieces_written, child, is_interrupted, inputs, opened, lost, .. } =
            &mut running[position];
        let (context, index, run) = (&assignment.context, assignment.task.index, assignment.run);
        if self.hands_over && self.random.bool() {
            match state.wants_recall(context.grant.lease) {
                true => state.confirm_recall(context.grant.lease),
                false => drop(state.hand_over(context.grant.lease)),
            }
        }
        while let Some(input) = inputs.get(opened.len()).filter(|_| lost.is_none() && !*is_interrupted) {
            match values.open(input) {
                Some(Ok(number)) => opened.push(number),
                Some(Err(failure)) => *lost = Some((failure, input.clone())),
                None => return false,
            }
        }
        let pieces = if let Behaviour::Print(pieces) | Behaviour::Return(pieces) = work.behaviour { pieces } else { 0 };
        if *pieces_written < pieces {
            let data = || piece(*pieces_written).into();
            match work.behaviour {
                _ if context.job.recipient.owner().is_none() => _ = kept.insert((context.job.job, run)),
                Behaviour::Print(_) if state.request_room(context) => {
                    state.add_output(context, OutputChunk { index, run, channel: Channel::Stdout, data: data() });
                }
                Behaviour::Return(_) if state.request_room_for_value(context) => {
                    let remaining = usize::from(pieces - *pieces_written - 1).min(3) * CLAIMED_BYTES;
                    state.add_value(context, ValuePiece { index, run, data: data(), remaining });
                }
                _ => return *is_interrupted && self.now >= *ends,
            }
            *pieces_written += 1;
        }
        let has_child_ended =
            child.is_none_or(|(owner, job)| self.owners[owner].has_ended() || self.owners[owner].jobs[&job].is_done());
        self.now >= *ends && (*is_interrupted || (*pieces_written == pieces && has_child_ended))
    }

    fn start_next(&mut self, at: usize, lease: LeaseId, now: Time) {
        let node = &mut self.nodes[at];
        let assignment = loop {
            let Some(assignment) = node.state.start(lease, now) else { return };
            let is_other = assignment.context.job.spec.program.handler() == Some("other");
            if self.now < node.short_until && !assignment.is_handed_over {
                node.state.give_back_unstarted(assignment, "file descriptors");
            } else if is_other && node.cannot_start_other {
                node.state.finish(assignment, Outcome::failed(FailureKind::CannotStart.because("cannot start")), now);
            } else {
                break assignment;
            }
        };
        let (context, index, state) = (assignment.context.clone(), assignment.task.index, &node.state);
        let cluster = state.epoch().unwrap().cluster;
        let parent = Parent { cluster, node: state.node(), lease, job: context.job.job, index };
        self.note_start(&assignment, parent);
        if let Some(program) = context.job.root_owner.filter(|_| self.hands_over) {
            self.nodes[at].state.add_program(program);
        }
        let plain = Arguments { payload: assignment.task.payload.clone(), inputs: Vec::new() };
        let Arguments { payload, inputs } = Arguments::decode(&plain.payload).unwrap_or(plain);
        let work = Work::from_payload(&payload, &context.job.spec.context);
        let child = match work.behaviour {
            Behaviour::Parent(children) => Some(self.spawn_children(parent, &context.job.spec, children)),
            _ => None,
        };
        let ends = now + if self.nodes[at].is_broken { ms(0) } else { ms(work.millis.into()) };
        let running = Running {
            assignment,
            work,
            started: now,
            ends,
            pieces_written: 0,
            child,
            is_interrupted: false,
            inputs,
            opened: Vec::new(),
            lost: None,
        };
        self.nodes[at].running.push(running);
    }

    /// A task runs again only if its last run was cut off, or either run is on a node that was given up for lost. A rank
    /// does only if no round of its gang was free of those.
    fn note_start(&mut self, assignment: &Assignment, Parent { node, lease, job, index, .. }: Parent) {
        let (context, earlier) = (&assignment.context, self.starts.get(&(job, index)).map_or(&[][..], Vec::as_slice));
        let spec = &context.job.spec;
        assert!(earlier.is_empty() || !spec.is_at_most_once(), "task {index} of {job} ran twice, with no retries");
        let was_lost = |start: &Start| self.lost.contains(&start.node);
        let may_repeat = match spec.gang {
            _ if self.lost.contains(&node) => true,
            Some(gang) => {
                let sound = self.starts_of(job).filter(|start| !start.was_cut_off && !was_lost(start));
                let rounds = sound.counts_by(|start| start.rank.as_ref().unwrap().master_port);
                rounds.values().all(|ranks| *ranks < gang.size as usize)
            }
            None => earlier.last().is_none_or(|last| last.was_cut_off) || earlier.iter().any(was_lost),
        };
        assert!(may_repeat, "task {index} of {job} ran twice for no reason");
        let (rank, devices) = (context.rank.clone(), context.grant.devices.to_vec());
        let start = Start { node, lease, at: self.now, rank, devices, was_cut_off: false };
        self.starts.entry((job, index)).or_default().push(start);
    }
}
