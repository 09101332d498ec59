//! Servers and their commits. Each is driven as the real loop drives it: by events, and by its own deadline.

use std::collections::BTreeSet;

use super::World;
use crate::{
    model::{
        ClusterId, Time,
        messages::{ToNode, Urgency},
        records::Write,
    },
    scheduler::{Commit, Config, Scheduler},
    wire::api,
};

pub struct Server {
    pub id: u64,
    pub scheduler: Scheduler,
    commit: Option<(Time, Commit, Vec<Write>)>,
    /// Another has taken over, so none of its writes get through.
    pub is_deposed: bool,
    pub frozen_until: Time,
    /// It has had an event since its last pass.
    pub is_woken: bool,
}

impl World {
    pub(super) fn start_server(&mut self) {
        let mut scheduler =
            Scheduler::load(self.config, self.store.values().cloned().collect(), ClusterId(7), self.now);
        let (commit, writes) = scheduler.effects.take_writes().unwrap();
        self.write(writes);
        scheduler.committed(commit);
        let id = self.next_id();
        self.trace(format_args!("server {id} starts"));
        self.servers.push(Server {
            id,
            scheduler,
            commit: None,
            is_deposed: false,
            frozen_until: Time::ZERO,
            is_woken: true,
        });
    }

    fn write(&mut self, writes: Vec<Write>) {
        for write in writes {
            match write {
                Write::Put(record) => {
                    self.history.note(&record);
                    self.store.insert(record.key(), record)
                }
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

    pub(super) fn has_server(&self, id: u64) -> bool {
        self.servers.iter().any(|server| server.id == id)
    }

    pub(super) fn is_durable(&self, id: u64, commit: Commit) -> bool {
        self.servers.iter().any(|server| server.id == id && server.scheduler.effects.durable_commit() >= commit)
    }

    /// For an event.
    pub(super) fn server(&mut self, id: u64) -> Option<&mut Scheduler> {
        let server = self.servers.iter_mut().find(|server| server.id == id)?;
        server.is_woken = true;
        Some(&mut server.scheduler)
    }

    /// The server that a new stream reaches. A frozen one never answers first.
    pub(super) fn some_server(&mut self) -> Option<u64> {
        let awake = self.servers.iter().filter(|server| server.frozen_until <= self.now);
        self.random.choice(awake.map(|server| server.id).collect::<Vec<_>>())
    }

    pub(super) fn step_server(&mut self, at: usize) {
        let (now, id, arrival) = (self.now, self.servers[at].id, self.arrival());
        if now < self.servers[at].frozen_until {
            return;
        }
        self.servers[at].scheduler.advance(now);
        let is_store_up = now >= self.store_stalled_until;
        if let Some((_, commit, writes)) = self.servers[at].commit.take_if(|(time, ..)| *time <= now && is_store_up) {
            self.write(writes);
            self.server(id).unwrap().committed(commit);
        }
        (0..self.nodes.len()).for_each(|node| self.deliver_from_node(node, id));
        (0..self.owners.len()).for_each(|owner| self.deliver_from_owner(owner, id));

        let Server { scheduler, commit, is_deposed, is_woken, .. } = &mut self.servers[at];
        let (is_due, written) =
            (std::mem::take(is_woken) || scheduler.deadline() <= now, scheduler.effects.latest_commit());
        scheduler.pass();
        if is_due {
            scheduler.check();
            scheduler.check_counts();
        } else {
            let effects = &scheduler.effects;
            let is_idle = effects.nodes.ready.is_empty() && effects.owners.ready.is_empty();
            assert!(
                is_idle && effects.latest_commit() == written,
                "the server had work, and nothing would have woken it"
            );
        }
        if commit.is_none() && !*is_deposed {
            *commit = scheduler.effects.take_writes().map(|(commit, writes)| (arrival, commit, writes));
        }
        let effects = &mut scheduler.effects;
        (effects.changed_groups, effects.changed_actors, effects.changed_jobs) = Default::default();
        let losses = effects.events.drain(..).filter(|event| event.kind == crate::model::history::EventKind::NodeLost);
        self.lost
            .extend(losses.filter_map(|loss| loss.node).map(|(node, _)| node).filter(|node| !self.left.contains(node)));
        self.send_to_nodes(at);
        self.send_to_owners(at);
    }

    fn send_to_nodes(&mut self, at: usize) {
        let id = self.servers[at].id;
        let mut urgent = BTreeSet::new();
        for (node, message, urgency) in std::mem::take(&mut self.servers[at].scheduler.effects.nodes.ready) {
            self.trace_message::<api::ToNode>(format_args!("server {id} to {node}"), &message);
            self.history.check_to_node(node, &message, &self.store);
            let known = self.nodes.iter_mut().find(|known| known.state.node() == node);
            let Some((is_welcome, Some(stream))) = known.map(|it| (it.state.heartbeat().is_some(), &mut it.stream))
            else {
                continue;
            };
            if stream.server == id && stream.is_greeted {
                if is_welcome && self.overtakes && matches!(message, ToNode::Stop { .. }) {
                    stream.told.add_early(message.clone());
                }
                stream.told.add([message]);
                if urgency == Urgency::Now {
                    urgent.insert(node);
                }
            }
        }
        let heartbeat = Config::heartbeat(self.config.node_timeout);
        for position in 0..self.nodes.len() {
            let (arrival, node) = (self.arrival(), &mut self.nodes[position]);
            let Some(stream) = node.stream.as_mut().filter(|stream| stream.server == id) else { continue };
            let has_beaten = stream.told.beat(heartbeat, self.now, arrival);
            if urgent.contains(&node.state.node()) || (has_beaten && self.heartbeats_carry_messages) {
                stream.told.send(arrival);
            }
        }
    }

    fn send_to_owners(&mut self, at: usize) {
        let id = self.servers[at].id;
        let mut urgent = BTreeSet::new();
        for (owner, message, urgency) in std::mem::take(&mut self.servers[at].scheduler.effects.owners.ready) {
            self.trace_message::<api::ToOwner>(format_args!("server {id} to {owner}"), &message);
            self.history.check_to_owner(owner, &message, &self.store);
            let stream = self.owners.iter_mut().find(|known| known.id == owner).and_then(|owner| owner.stream.as_mut());
            if let Some(stream) = stream.filter(|stream| stream.server == id && stream.is_greeted) {
                stream.told.add([message]);
                if urgency == Urgency::Now {
                    urgent.insert(owner);
                }
            }
        }
        let heartbeat = Config::heartbeat(self.config.owner_timeout);
        for position in 0..self.owners.len() {
            if self.owners[position].stream.as_ref().is_none_or(|stream| stream.server != id) {
                continue;
            }
            let (arrival, owner) = (self.arrival(), &mut self.owners[position]);
            let told = &mut owner.stream.as_mut().unwrap().told;
            let has_beaten = told.beat(heartbeat, self.now, arrival);
            if urgent.contains(&owner.id) || (has_beaten && self.heartbeats_carry_messages) {
                told.send(arrival);
            }
        }
    }
}
