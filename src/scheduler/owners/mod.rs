//! The owners: their streams, their credit, and the reports on their way to them.

mod deliveries;
mod programs;
mod transfers;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use deliveries::{Acknowledgement, Receipt};
pub use programs::Programs;

use self::deliveries::Deliveries;
use super::{effects::Effects, outbox::Commit};
use crate::model::{
    JobId, NodeId, OwnerId, Parent, limits,
    messages::{Report, ToOwner, Urgency, Welcome},
};

struct Owner {
    parent: Option<Parent>,
    /// It is from before this server, and has not yet sent all of its unfinished tasks again.
    is_recovering: bool,
    stream: Stream,
    silence: Duration,
    /// The credit that it was last told of.
    credit: usize,
    deliveries: Deliveries,
}

enum Stream {
    /// The owner is opening its jobs and handles again, and has opened these so far. Reports wait meanwhile.
    Resuming(BTreeSet<JobId>),
    Open,
}

#[derive(Default)]
pub struct OwnerTable {
    owners: BTreeMap<OwnerId, Owner>,
    /// Each node with each owner that it has sent reports for.
    senders: BTreeSet<(NodeId, OwnerId)>,
}

impl OwnerTable {
    pub fn len(&self) -> usize {
        self.owners.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = OwnerId> {
        self.owners.keys().copied()
    }

    pub fn contains(&self, id: OwnerId) -> bool {
        self.owners.contains_key(&id)
    }

    pub fn parent_of(&self, id: OwnerId) -> Option<Parent> {
        self.owners.get(&id)?.parent
    }

    pub fn is_recovering(&self, id: OwnerId) -> bool {
        self.owners.get(&id).is_some_and(|owner| owner.is_recovering)
    }

    /// Whether the owner has been sent all reports so far on its present stream.
    pub fn has_resumed(&self, id: OwnerId) -> bool {
        self.owners.get(&id).is_some_and(|owner| matches!(owner.stream, Stream::Open))
    }

    /// How many nodes share the owner's credit for reports.
    pub fn sender_count(&self, id: OwnerId) -> Option<usize> {
        Some(self.owners.get(&id)?.deliveries.senders().len())
    }

    pub fn served_by(&self, node: NodeId) -> Vec<OwnerId> {
        self.senders.range((node, OwnerId(0))..=(node, OwnerId(u64::MAX))).map(|(_, owner)| *owner).collect()
    }

    fn owner_mut(&mut self, id: OwnerId) -> &mut Owner {
        self.owners.get_mut(&id).expect("only live owners are changed")
    }

    pub fn insert(&mut self, id: OwnerId, parent: Option<Parent>, is_recovering: bool) {
        let owner = Owner {
            parent,
            is_recovering,
            stream: Stream::Resuming(BTreeSet::new()),
            silence: Duration::ZERO,
            credit: 0,
            deliveries: Deliveries::default(),
        };
        self.owners.insert(id, owner);
    }

    /// Returns the acknowledgements that let each node drop all of its reports for the owner.
    pub fn remove(&mut self, id: OwnerId) -> Vec<Acknowledgement> {
        let deliveries = self.owners.remove(&id).expect("only live owners are removed").deliveries;
        for node in deliveries.senders() {
            self.senders.remove(&(node, id));
        }
        deliveries.acknowledge_all()
    }

    /// Starts a new stream for the owner.
    pub fn welcome(&mut self, id: OwnerId, welcome: Welcome, effects: &mut Effects) {
        let credit = self.credit_of_each();
        let owner = self.owner_mut(id);
        owner.stream = Stream::Resuming(BTreeSet::new());
        owner.silence = Duration::ZERO;
        owner.credit = credit;
        owner.deliveries.restart_count();
        effects.send(id, ToOwner::Welcome(welcome));
        effects.send(id, ToOwner::Credit(credit));
    }

    pub fn note_opened(&mut self, id: OwnerId, job: JobId) {
        if let Stream::Resuming(jobs) = &mut self.owner_mut(id).stream {
            jobs.insert(job);
        }
    }

    /// Sends the reports that have waited. Returns the jobs that the owner still has, unless it has resumed before.
    pub fn resume(&mut self, id: OwnerId, effects: &mut Effects) -> Option<BTreeSet<JobId>> {
        let owner = self.owner_mut(id);
        let Stream::Resuming(jobs) = std::mem::replace(&mut owner.stream, Stream::Open) else { return None };
        owner.is_recovering = false;
        for report in owner.deliveries.unacknowledged() {
            effects.send(id, ToOwner::Report(report.clone()));
        }
        Some(jobs)
    }

    /// Takes note of a node's report with this sequence number.
    pub fn receive(&mut self, id: OwnerId, node: NodeId, sequence: u64) -> Receipt {
        let Some(owner) = self.owners.get_mut(&id) else { return Receipt::OwnerGone };
        if owner.deliveries.add_sender(node) {
            self.senders.insert((node, id));
        }
        owner.deliveries.receive(node, sequence)
    }

    /// Sends a report once the commit is durable. Returns acknowledgements for the nodes that may now send a value.
    pub fn deliver(
        &mut self,
        id: OwnerId,
        report: Report,
        after: Commit,
        effects: &mut Effects,
    ) -> Vec<Acknowledgement> {
        let Some(owner) = self.owners.get_mut(&id) else { return Vec::new() };
        if matches!(owner.stream, Stream::Open) {
            effects.send_after(after, id, ToOwner::Report(report.clone()));
        }
        owner.deliveries.add(report)
    }

    /// Takes the owner's count of the reports that it has had, and calls `on_report` with each that this acknowledges.
    pub fn acknowledge(&mut self, id: OwnerId, count: u64, on_report: impl FnMut(&Report)) -> Vec<Acknowledgement> {
        let owner = self.owner_mut(id);
        match owner.stream {
            Stream::Open => owner.deliveries.acknowledge(count, on_report),
            Stream::Resuming(_) => Vec::new(),
        }
    }

    /// Gives the node's turn at sending a value to the next. Returns acknowledgements as `deliver` does.
    pub fn end_transfer(&mut self, id: OwnerId, node: NodeId) -> Vec<Acknowledgement> {
        self.owner_mut(id).deliveries.end_transfer(node)
    }

    /// Removes the node from each owner's senders, so that it no longer takes a share of the credit for reports.
    pub fn forget_node(&mut self, node: NodeId) {
        for id in self.served_by(node) {
            self.senders.remove(&(node, id));
            self.owner_mut(id).deliveries.remove_sender(node);
        }
    }

    pub fn heard_from(&mut self, id: OwnerId) {
        if let Some(owner) = self.owners.get_mut(&id) {
            owner.silence = Duration::ZERO;
        }
    }

    /// Adds a tick to every owner's silence. Returns the owners that have now been silent for too long.
    pub fn count_silence(&mut self, tick: Duration, timeout: Duration) -> Vec<OwnerId> {
        let mut silent = Vec::new();
        for (id, owner) in &mut self.owners {
            owner.silence += tick;
            if owner.silence > timeout {
                silent.push(*id);
            }
        }
        silent
    }

    /// Tells each owner its credit, if that has changed with the number of owners.
    pub fn update_credit(&mut self, effects: &mut Effects) {
        let credit = self.credit_of_each();
        for (id, owner) in self.owners.iter_mut().filter(|(_, owner)| owner.credit != credit) {
            owner.credit = credit;
            effects.send_with(Urgency::Later, *id, ToOwner::Credit(credit));
        }
    }

    /// The result is a power of two, so that it changes seldom as owners come and go.
    fn credit_of_each(&self) -> usize {
        let share = limits::ALL_OWNERS_CREDIT_BYTES / self.owners.len().next_power_of_two();
        share.clamp(limits::FRAME_BYTES, limits::OWNER_CREDIT_BYTES)
    }

    #[cfg(test)]
    pub fn check(&self, is_node: impl Fn(NodeId) -> bool) {
        let senders = self.owners.iter().flat_map(|(id, owner)| owner.deliveries.senders().map(|node| (node, *id)));
        assert_eq!(senders.collect::<BTreeSet<_>>(), self.senders);
        assert!(self.senders.iter().all(|(node, _)| is_node(*node)), "a lost node still has a share of some credit");
    }
}
