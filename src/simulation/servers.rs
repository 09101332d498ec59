//! Servers, their commits, and the streams that lead to them.

use std::collections::{BTreeSet, VecDeque};

use super::World;
use crate::{
    model::{
        ClusterId, NodeId, Time,
        records::{Key, Write},
    },
    scheduler::{Commit, Scheduler},
};

pub struct Server {
    pub id: u64,
    pub scheduler: Scheduler,
    commit: Option<(Time, Commit, Vec<Write>)>,
    /// Another has taken over, so none of its writes get through.
    pub is_deposed: bool,
    known_nodes: BTreeSet<NodeId>,
}

/// Messages arrive in order, each after its own delay.
pub struct Stream<Said, Told> {
    pub server: u64,
    pub said: VecDeque<(Time, Said)>,
    pub told: VecDeque<(Time, Told)>,
    pub is_greeted: bool,
}

impl<Said, Told> Stream<Said, Told> {
    pub fn to(server: u64) -> Self {
        Self { server, said: VecDeque::new(), told: VecDeque::new(), is_greeted: false }
    }

    /// What has reached the server by now. `None` unless the peer has got through to that server.
    pub fn deliver_to(&mut self, server: u64, now: Time) -> Option<Vec<Said>> {
        let said: Vec<_> =
            std::iter::from_fn(|| (self.server == server).then(|| arrived(&mut self.said, now))?).collect();
        self.is_greeted |= !said.is_empty();
        (self.server == server && self.is_greeted).then_some(said)
    }
}

pub fn arrived<M>(queue: &mut VecDeque<(Time, M)>, now: Time) -> Option<M> {
    queue.pop_front_if(|(time, _)| *time <= now).map(|(_, message)| message)
}

impl World {
    pub(super) fn start_server(&mut self) {
        let mut scheduler =
            Scheduler::load(self.config, self.store.values().cloned().collect(), ClusterId(7), self.now);
        let (commit, writes) = scheduler.effects.take_writes().unwrap();
        self.write(writes);
        scheduler.committed(commit);
        let stored = self.store.keys().filter_map(|key| if let Key::Node(node) = key { Some(*node) } else { None });
        let (known_nodes, id) = (stored.collect(), self.next_id());
        self.trace(format_args!("server {id} starts"));
        self.servers.push(Server { id, scheduler, commit: None, is_deposed: false, known_nodes });
    }

    fn write(&mut self, writes: Vec<Write>) {
        for write in writes {
            match write {
                Write::Put(record) => self.store.insert(record.key(), record),
                Write::Delete(key) => self.store.remove(&key),
            };
        }
    }

    /// Cuts the leader off from the store. Any prefix of its commit in progress gets through.
    pub(super) fn depose(&mut self) {
        let Some(server) = self.servers.last_mut().filter(|server| !server.is_deposed) else { return };
        server.is_deposed = true;
        if let Some((.., mut writes)) = server.commit.take() {
            writes.truncate(self.random.usize(0..=writes.len()));
            self.write(writes);
        }
    }

    pub(super) fn crash(&mut self) {
        self.depose();
        self.servers.clear();
    }

    pub(super) fn server(&mut self, id: u64) -> Option<&mut Scheduler> {
        self.servers.iter_mut().find(|server| server.id == id).map(|server| &mut server.scheduler)
    }

    /// The server that a new stream reaches.
    pub(super) fn some_server(&mut self) -> Option<u64> {
        self.random.choice(&self.servers).map(|server| server.id)
    }

    pub(super) fn step_server(&mut self, at: usize) {
        let (now, id, arrival) = (self.now, self.servers[at].id, self.arrival());
        self.servers[at].scheduler.advance(now);
        if let Some((_, commit, writes)) = self.servers[at].commit.take_if(|(time, ..)| *time <= now) {
            self.write(writes);
            self.servers[at].scheduler.committed(commit);
        }
        (0..self.nodes.len()).for_each(|node| self.deliver_from_node(node, id));
        (0..self.owners.len()).for_each(|owner| self.deliver_from_owner(owner, id));

        let Server { scheduler, commit, is_deposed, known_nodes, .. } = &mut self.servers[at];
        scheduler.pass();
        scheduler.check();
        self.lost.extend(known_nodes.extract_if(.., |node| !scheduler.is_alive(*node)));
        known_nodes.extend(self.nodes.iter().map(|node| node.ledger.node()).filter(|node| scheduler.is_alive(*node)));
        if commit.is_none() && !*is_deposed {
            *commit = scheduler.effects.take_writes().map(|(commit, writes)| (arrival, commit, writes));
        }
        let effects = &mut scheduler.effects;
        (effects.changed_groups, effects.changed_jobs) = Default::default();
        let (to_nodes, to_owners) =
            (std::mem::take(&mut effects.nodes.ready), std::mem::take(&mut effects.owners.ready));
        for (node, message, _) in to_nodes {
            self.trace(format_args!("server {id} to {node}: {message:?}"));
            let arrival = self.arrival();
            let stream =
                self.nodes.iter_mut().find(|known| known.ledger.node() == node).and_then(|node| node.stream.as_mut());
            if let Some(stream) = stream.filter(|stream| stream.server == id && stream.is_greeted) {
                stream.told.push_back((arrival, message));
            }
        }
        for (owner, message, _) in to_owners {
            self.trace(format_args!("server {id} to {owner}: {message:?}"));
            let arrival = self.arrival();
            let stream = self.owners.iter_mut().find(|known| known.id == owner).and_then(|owner| owner.stream.as_mut());
            if let Some(stream) = stream.filter(|stream| stream.server == id && stream.is_greeted) {
                stream.told.push_back((arrival, message));
            }
        }
    }
}
