//! Agents: the real `NodeState`, driven as the real agent drives it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{World, members::Process, ms, resources, streams::Stream, tasks::Running, value_stores::Store};
use crate::{
    agent::state::{Action, NodeState},
    model::{
        DirectoryId, JobId, Location, NodeId, NodeSpec, Resource, Time, limits,
        messages::{FromNode, ToNode},
    },
    wire::api,
};

pub struct Node {
    pub state: NodeState,
    pub spec: Arc<NodeSpec>,
    pub values: Store,
    pub stream: Option<Stream<FromNode, ToNode>>,
    pub running: Vec<Running>,
    pub members: Vec<Process>,
    /// The runs whose output is in its data directory.
    pub kept: BTreeSet<(JobId, u64)>,
    pub is_dead: bool,
    pub cut_off_until: Time,
    pub frozen_until: Time,
    /// It can start no process until then.
    pub short_until: Time,
    /// It fails every task at once.
    pub is_broken: bool,
    /// It offers the handler "other", and cannot start it.
    pub cannot_start_other: bool,
    drain_timeout: Duration,
    drain_ends: Option<Time>,
}

impl World {
    /// `offer` is resources, and after an `@` a label.
    pub(super) fn add_node(&mut self, offer: &str) -> NodeId {
        self.add_node_with(offer, &["work", "other"], ms(100))
    }

    pub(super) fn add_node_with(&mut self, offer: &str, handlers: &[&str], drain_timeout: Duration) -> NodeId {
        let ((amounts, label), id) = (offer.split_once('@').unwrap_or((offer, "")), self.next_id());
        let spec = Arc::new(NodeSpec {
            name: format!("n{}", self.nodes.len()),
            resources: resources(amounts),
            labels: label.split_once('=').map(|(key, value)| (key.into(), value.into())).into_iter().collect(),
            gpus: (0..resources(amounts).get(&Resource::Gpu).ceiling()).map(|gpu| gpu.to_string()).collect(),
            handlers: handlers.iter().map(|name| name.to_string()).collect(),
            advertise: format!("host{}", self.nodes.len()),
            directory: DirectoryId(id),
        });
        self.nodes.push(Node {
            state: NodeState::new(NodeId(id), spec.clone(), drain_timeout),
            spec,
            values: Store::default(),
            stream: None,
            running: Vec::new(),
            members: Vec::new(),
            kept: BTreeSet::new(),
            is_dead: false,
            cut_off_until: Time::ZERO,
            frozen_until: Time::ZERO,
            short_until: Time::ZERO,
            is_broken: false,
            cannot_start_other: false,
            drain_timeout,
            drain_ends: None,
        });
        NodeId(id)
    }

    pub(super) fn kill_node(&mut self, at: usize) {
        self.cut_node(at);
        self.nodes[at].is_dead = true;
        self.nodes[at].members.clear();
        for running in std::mem::take(&mut self.nodes[at].running) {
            if let Some((owner, _)) = running.child {
                self.kill_owner(owner);
            }
        }
    }

    pub(super) fn drain_node(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        node.drain_ends.get_or_insert(self.now + node.drain_timeout);
        node.state.drain(self.now);
    }

    /// The server may or may not notice.
    pub(super) fn cut_node(&mut self, at: usize) {
        let (id, is_noticed) = (self.nodes[at].state.node(), self.random.bool());
        self.trace(format_args!("{id} has no stream"));
        self.nodes[at].state.disconnect();
        self.nodes[at].values.disconnect();
        if let Some(stream) = self.nodes[at].stream.take().filter(|stream| stream.is_greeted && is_noticed)
            && let Some(server) = self.server(stream.server)
        {
            server.node_disconnected(id);
        }
    }

    pub(super) fn deliver_from_node(&mut self, at: usize, server: u64) {
        let id = self.nodes[at].state.node();
        let Some(stream) = self.nodes[at].stream.as_mut().filter(|stream| stream.server == server) else { return };
        let Some(said) = stream.said.receive(self.now) else { return };
        stream.is_greeted = true;
        for message in said {
            self.trace_message::<api::FromNode>(format_args!("{id} to server {server}"), &message);
            let scheduler = self.server(server).unwrap();
            match message {
                FromNode::Hello(hello) if scheduler.node_hello(hello.clone()).is_err() => {
                    return self.nodes[at].stream = None;
                }
                message => scheduler.node_message(id, message),
            }
        }
        self.server(server).unwrap().heard_from_node(id);
    }

    pub(super) fn step_node(&mut self, at: usize) {
        let (now, node) = (self.now, &mut self.nodes[at]);
        if node.is_dead || now < node.frozen_until {
            return;
        }
        for message in node.stream.as_mut().and_then(|stream| stream.told.receive(now)).into_iter().flatten() {
            if node.state.dismissal().is_none() {
                match &message {
                    ToNode::Welcome(_) => node.values.welcome(Location::Node(node.state.node())),
                    ToNode::Values(message) => node.values.receive(message.clone()),
                    ToNode::Dismissed(_) => node.values = Store::default(),
                    _ => {}
                }
                node.state.receive(message, now);
            }
        }
        node.state.set_keeps_values(node.values.keeps_any());
        let heartbeat = node.state.heartbeat();
        node.stream.take_if(|_| node.state.dismissal().is_some());
        let server =
            node.stream.as_ref().filter(|stream| !stream.is_silent(heartbeat, now)).map(|stream| stream.server);
        if server.is_none_or(|server| !self.has_server(server)) {
            self.cut_node(at);
            self.reconnect_node(at);
        }
        if now >= self.nodes[at].state.next_tick() {
            self.nodes[at].state.tick(now);
        }
        self.obey_orders(at);
        self.work(at);
        self.step_members(at);
        self.obey_orders(at);
        self.send_from_node(at);

        let node = &self.nodes[at];
        node.state.check();
        let contexts = node.running.iter().map(|running| &running.assignment.context);
        let own = contexts.filter(|context| context.grant.lender.is_none());
        let cpu: i64 = own.map(|context| context.job.spec.resources.get(&Resource::Cpu).0).sum();
        let name = &node.spec.name;
        assert!(cpu <= node.spec.resources.get(&Resource::Cpu).0, "node {name} runs more than it has CPUs for");
    }

    fn send_from_node(&mut self, at: usize) {
        let (arrival, Node { state, values, stream, .. }) = (self.arrival(), &mut self.nodes[at]);
        let Some(Stream { said, is_greeted, .. }) = stream else { return };
        let heartbeat = state.heartbeat().unwrap_or(limits::LONGEST_HEARTBEAT);
        let has_beaten = *is_greeted && said.beat(heartbeat, self.now, arrival);
        state.set_keeps_values(values.keeps_any());
        if state.has_urgent() || values.has_outgoing() || (has_beaten && self.heartbeats_carry_messages) {
            let messages = state.take_outgoing();
            let is_leaving = messages.iter().any(|message| matches!(message, FromNode::Goodbye));
            said.add(values.take_outgoing().into_iter().map(FromNode::Values));
            said.add(messages);
            said.send(arrival);
            if is_leaving {
                self.note_leaving(at);
            }
        }
    }

    fn note_leaving(&mut self, at: usize) {
        let node = &self.nodes[at];
        let is_in_time = node.drain_ends.is_some_and(|end| self.now < end);
        if is_in_time { &mut self.left } else { &mut self.lost }.insert(node.state.node());
    }

    /// An agent that has left or was dismissed is followed by another on its data directory.
    fn reconnect_node(&mut self, at: usize) {
        let (server, state) = (self.some_server(), &self.nodes[at].state);
        let has_exited = state.may_leave() || state.is_overdue(self.now);
        if (has_exited || state.dismissal().is_some())
            && self.nodes[at].running.is_empty()
            && self.nodes[at].members.is_empty()
        {
            if has_exited {
                self.note_leaving(at);
            }
            let (id, node) = (NodeId(self.next_id()), &mut self.nodes[at]);
            node.state = NodeState::new(id, node.spec.clone(), node.drain_timeout);
            node.state.set_kept_jobs(node.kept.iter().map(|(job, _)| *job).collect());
            node.values = Store::default();
            node.drain_ends = None;
        }
        let node = &mut self.nodes[at];
        if let Some(server) = server.filter(|_| node.state.dismissal().is_none() && self.now >= node.cut_off_until) {
            node.state.connect();
            node.stream = Some(Stream::to(server, self.now));
        }
    }

    fn obey_orders(&mut self, at: usize) {
        for order in self.nodes[at].state.take_actions() {
            // Each round of a gang has a port of its own.
            let (port, node) = (self.last_id as u32, &mut self.nodes[at]);
            match order {
                Action::Interrupt(lease) if !node.state.is_stopped(lease) => {}
                Action::Interrupt(lease) => {
                    let mut running = node.running.iter_mut();
                    let running = running.find(|running| running.assignment.context.grant.lease == lease).unwrap();
                    let checkpoint = (self.checkpoint_time)(&running.assignment).min(node.state.grace(lease));
                    running.interrupt(self.now + self.delay.max(ms(2)).max(checkpoint));
                }
                Action::FindPort(lease) => {
                    node.state.send(FromNode::Port { lease, port });
                    self.last_id += 1;
                }
                Action::EndWorkers(program) => node.state.send(FromNode::WorkersEnded(program)),
                Action::DeleteOutput(job) => node.kept.retain(|(kept, _)| *kept != job),
                Action::DeleteRun(job, run) => assert!(node.kept.remove(&(job, run))),
                Action::StartMember(member) => node.members.push(Process::start(&member, &mut node.state, self.now)),
                Action::WakeMember(lease) => {
                    node.members.iter_mut().filter(|it| it.lease == lease).for_each(|it| it.is_woken = true)
                }
                Action::WakeWriters | Action::Read { .. } | Action::Inspect(_) => {}
            }
        }
    }
}
