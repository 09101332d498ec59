//! Agents: the real ledger, with workers that only pretend to run tasks.

use std::sync::Arc;

use super::{
    World, ms,
    owners::{Behaviour, Work},
    resources,
    servers::{Stream, arrived},
};
use crate::{
    agent::ledger::{Assignment, Ledger, Order, Outcome},
    model::{
        Channel, DirectoryId, FailureKind, JobId, LeaseId, NodeId, NodeSpec, OutputChunk, Parent, Resource, Time,
        messages::{FromNode, Rank, ToNode},
    },
};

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
    assignment: Assignment,
    work: Work,
    started: Time,
    ends: Time,
    pieces_written: u8,
    child: Option<(usize, JobId)>,
    is_interrupted: bool,
}

pub struct Node {
    pub ledger: Ledger,
    pub spec: Arc<NodeSpec>,
    pub stream: Option<Stream<FromNode, ToNode>>,
    pub running: Vec<Running>,
    pub is_dead: bool,
    pub cut_off_until: Time,
    /// It fails every task at once.
    pub is_broken: bool,
}

/// The output of a task that prints.
pub fn piece(number: u8) -> Vec<u8> {
    vec![number; 20_000]
}

impl World {
    /// `offer` is resources, and after an `@` a label.
    pub(super) fn add_node(&mut self, offer: &str) -> NodeId {
        let ((amounts, label), id) = (offer.split_once('@').unwrap_or((offer, "")), self.next_id());
        let spec = Arc::new(NodeSpec {
            name: format!("n{}", self.nodes.len()),
            resources: resources(amounts),
            labels: label.split_once('=').map(|(key, value)| (key.into(), value.into())).into_iter().collect(),
            gpus: (0..resources(amounts).get(&Resource::Gpu).ceiling()).map(|gpu| gpu.to_string()).collect(),
            handlers: ["work".into(), "other".into()].into(),
            advertise: format!("host{}", self.nodes.len()),
            directory: DirectoryId(id),
        });
        let ledger = Ledger::new(NodeId(id), spec.clone(), ms(100));
        self.nodes.push(Node {
            ledger,
            spec,
            stream: None,
            running: Vec::new(),
            is_dead: false,
            cut_off_until: Time::ZERO,
            is_broken: false,
        });
        NodeId(id)
    }

    pub(super) fn kill_node(&mut self, at: usize) {
        self.cut_node(at);
        self.nodes[at].is_dead = true;
        for running in std::mem::take(&mut self.nodes[at].running) {
            if let Some((owner, _)) = running.child {
                self.kill_owner(owner);
            }
        }
    }

    /// The server may or may not notice.
    pub(super) fn cut_node(&mut self, at: usize) {
        let (id, is_noticed) = (self.nodes[at].ledger.node(), self.random.bool());
        self.trace(format_args!("{id} has no stream"));
        self.nodes[at].ledger.disconnect();
        if let Some(stream) = self.nodes[at].stream.take().filter(|stream| stream.is_greeted && is_noticed)
            && let Some(server) = self.server(stream.server)
        {
            server.node_disconnected(id);
        }
    }

    pub(super) fn deliver_from_node(&mut self, at: usize, server: u64) {
        let (id, now) = (self.nodes[at].ledger.node(), self.now);
        let Some(said) = self.nodes[at].stream.as_mut().and_then(|stream| stream.deliver_to(server, now)) else {
            return;
        };
        for message in said {
            self.trace(format_args!("{id} to server {server}: {message:?}"));
            let scheduler = self.server(server).unwrap();
            match message {
                FromNode::Hello(hello) if scheduler.node_hello(hello.clone()).is_err() => {
                    return self.nodes[at].stream = None;
                }
                message => scheduler.node_said(id, message),
            }
        }
        self.server(server).unwrap().heard_from_node(id);
    }

    pub(super) fn step_node(&mut self, at: usize) {
        if self.nodes[at].is_dead {
            return;
        }
        let now = self.now;
        if self.nodes[at].stream.as_ref().map(|stream| stream.server).is_none_or(|server| self.server(server).is_none())
        {
            self.cut_node(at);
            self.reconnect_node(at);
        }
        let node = &mut self.nodes[at];
        while let Some(message) = node.stream.as_mut().and_then(|stream| arrived(&mut stream.told, now)) {
            node.ledger.hear(message, now);
            node.stream.take_if(|_| node.ledger.dismissal().is_some());
        }
        if now >= node.ledger.next_tick {
            node.ledger.tick(now);
        }
        self.obey_orders(at);
        self.work(at);
        for message in self.nodes[at].ledger.pull() {
            let arrival = self.arrival();
            if let Some(stream) = &mut self.nodes[at].stream {
                stream.said.push_back((arrival, message));
            }
        }
        let node = &self.nodes[at];
        let own = node
            .running
            .iter()
            .map(|running| &running.assignment.context)
            .filter(|context| context.grant.lender.is_none());
        let cpu: i64 = own.map(|context| context.job.spec.resources.get(&Resource::Cpu).0).sum();
        assert!(
            cpu <= node.spec.resources.get(&Resource::Cpu).0,
            "node {} runs more than it has CPUs for",
            node.spec.name
        );
    }

    fn reconnect_node(&mut self, at: usize) {
        let (server, fresh_id) = (self.some_server(), NodeId(self.last_id + 1));
        let node = &mut self.nodes[at];
        if node.ledger.dismissal().is_some() && node.running.is_empty() {
            node.ledger = Ledger::new(fresh_id, node.spec.clone(), ms(100));
            self.last_id += 1;
        }
        if let Some(server) = server.filter(|_| node.ledger.dismissal().is_none() && self.now >= node.cut_off_until) {
            node.ledger.connect();
            node.stream = Some(Stream::to(server));
        }
    }

    fn obey_orders(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        for order in std::mem::take(&mut node.ledger.orders) {
            match order {
                Order::Interrupt(lease) if !node.ledger.is_stopped(lease) => {}
                Order::Interrupt(lease) => {
                    let running = node
                        .running
                        .iter_mut()
                        .find(|running| running.assignment.context.grant.lease == lease)
                        .unwrap();
                    (running.ends, running.is_interrupted) = (self.now + self.delay.max(ms(2)), true);
                }
                Order::FindPort(lease) => node.ledger.say(FromNode::Port { lease, port: 29_500 }),
                Order::EndWorkers(program) => node.ledger.say(FromNode::WorkersEnded(program)),
                Order::Read { .. } | Order::DeleteOutput(_) | Order::DeleteRun(..) => unreachable!("no output is kept"),
            }
        }
    }

    fn work(&mut self, at: usize) {
        while let Some(lease) = self.nodes[at].ledger.attend() {
            self.start_next(at, lease, self.now);
        }
        let mut position = 0;
        while position < self.nodes[at].running.len() {
            if !self.advance_task(at, position) {
                position += 1;
                continue;
            }
            let Running { assignment, work, started, ends, child, is_interrupted, pieces_written } =
                self.nodes[at].running.remove(position);
            let (lease, node) = (assignment.context.grant.lease, &self.nodes[at]);
            let failure = match work.behaviour {
                _ if node.is_broken => Some(FailureKind::Failed.because("no mount")),
                Behaviour::Fail => Some(FailureKind::Failed.because("failed")),
                Behaviour::Crash => Some(FailureKind::Crashed.because("crashed")),
                Behaviour::Flaky => self.random.bool().then(|| FailureKind::Crashed.because("crashed")),
                _ => None,
            };
            let start = self
                .starts
                .get_mut(&(assignment.context.job.job, assignment.task.index))
                .unwrap()
                .iter_mut()
                .rfind(|start| start.lease == lease);
            start.unwrap().was_cut_off = failure.is_some() || is_interrupted;
            match child {
                Some((owner, _)) if is_interrupted => self.kill_owner(owner),
                Some((owner, _)) => self.owners[owner].book.leave(),
                None => {}
            }
            if is_interrupted || failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Crashed) {
                // A process that is gone has no tasks.
                self.nodes[at].ledger.confirm_recall(lease);
            }
            let outcome = Outcome {
                failure,
                value: assignment.task.payload.clone(),
                has_overflowed: pieces_written > 0,
                ..Outcome::default()
            };
            // Tasks that take no time follow each other within one step.
            let end = if ends == started { ends } else { self.now };
            self.nodes[at].ledger.finish(assignment, outcome, end);
            self.start_next(at, lease, end);
        }
    }

    /// Returns whether the task is over.
    fn advance_task(&mut self, at: usize, position: usize) -> bool {
        let Node { ledger, running, .. } = &mut self.nodes[at];
        let Running { assignment, work, ends, pieces_written, child, is_interrupted, .. } = &mut running[position];
        let lease = assignment.context.grant.lease;
        if self.hands_over && self.random.bool() {
            match ledger.wants_recall(lease) {
                true => ledger.confirm_recall(lease),
                false => drop(ledger.hand_over(lease)),
            }
        }
        let pieces = if let (Behaviour::Print(pieces), Some(_)) = (work.behaviour, assignment.context.job.owner) {
            pieces
        } else {
            0
        };
        if *pieces_written < pieces && ledger.has_room(&assignment.context) {
            let chunk = OutputChunk {
                index: assignment.task.index,
                run: assignment.run,
                channel: Channel::Stdout,
                data: piece(*pieces_written).into(),
            };
            ledger.add_output(&assignment.context, chunk);
            *pieces_written += 1;
        }
        let has_child_ended =
            child.is_none_or(|(owner, job)| self.owners[owner].has_ended() || self.owners[owner].jobs[&job].is_done());
        self.now >= *ends && (*is_interrupted || (*pieces_written == pieces && has_child_ended))
    }

    fn start_next(&mut self, at: usize, lease: LeaseId, now: Time) {
        let Some(assignment) = self.nodes[at].ledger.start(lease, now) else { return };
        let (context, index, ledger) = (assignment.context.clone(), assignment.task.index, &self.nodes[at].ledger);
        let parent = Parent {
            cluster: ledger.membership().unwrap().cluster,
            node: ledger.node(),
            lease,
            job: context.job.job,
            index,
        };
        self.note_start(&assignment, parent);
        if let Some(program) = context.job.root_owner.filter(|_| self.hands_over) {
            self.nodes[at].ledger.add_program(program);
        }
        let work = Work::from_payload(&assignment.task.payload, &context.job.spec.context);
        let child = if let Behaviour::Parent(children) = work.behaviour {
            Some(self.spawn_children(parent, &context.job.spec, children))
        } else {
            None
        };
        let ends = now + if self.nodes[at].is_broken { ms(0) } else { ms(work.millis.into()) };
        self.nodes[at].running.push(Running {
            assignment,
            work,
            started: now,
            ends,
            pieces_written: 0,
            child,
            is_interrupted: false,
        });
    }

    /// A task runs again only if its last run was cut off, or either run is on a node that was given up for lost.
    fn note_start(&mut self, assignment: &Assignment, Parent { node, lease, job, index, .. }: Parent) {
        let (context, earlier) = (&assignment.context, self.starts.entry((job, index)).or_default());
        assert!(
            earlier.is_empty() || !context.job.spec.is_at_most_once(),
            "task {index} of {job} ran twice, with no retries"
        );
        let was_lost = |start: &Start| self.lost.contains(&start.node);
        let may_repeat = context.job.spec.gang.is_some()
            || earlier.last().is_none_or(|last| last.was_cut_off)
            || earlier.iter().any(was_lost)
            || self.lost.contains(&node);
        assert!(may_repeat, "task {index} of {job} ran twice for no reason");
        let devices = context.grant.devices.to_vec();
        earlier.push(Start { node, lease, at: self.now, rank: context.rank.clone(), devices, was_cut_off: false });
    }
}
