//! Owners: their streams, the reports on their way to them, and their end.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use rustc_hash::FxHashMap;

use super::{Commit, Scheduler, transfers::Transfers};
use crate::model::{
    GroupId, JobId, NodeId, OwnerId, Parent, Result, limits,
    messages::{FromOwner, OwnerHello, Report, ReportBody, ToNode, ToOwner, Urgency},
    records::{Key, Record},
};

#[derive(Default)]
pub struct Owner {
    pub parent: Option<Parent>,
    pub jobs: BTreeSet<JobId>,
    pub groups: BTreeSet<GroupId>,
    /// It is from before this server, and has not yet sent all of its unfinished tasks again.
    pub is_recovering: bool,
    /// Until it has resumed on its present stream, the jobs that it has opened there. Reports wait meanwhile.
    reopened: Option<BTreeSet<JobId>>,
    silence: Duration,
    unacknowledged: VecDeque<Report>,
    /// How many reports it has acknowledged on its present stream.
    acknowledged: u64,
    sequences: FxHashMap<NodeId, Sequences>,
    transfers: Transfers,
    /// Of the contexts of its jobs.
    pub context_bytes: usize,
    /// The weight of its unfinished tasks, and the credit that it was last given for them.
    pub weight: usize,
    credit: usize,
}

/// How far one node's reports for one owner have got.
#[derive(Default)]
struct Sequences {
    received: u64,
    acknowledged: u64,
}

impl Owner {
    #[cfg(test)]
    pub fn senders(&self) -> impl Iterator<Item = NodeId> {
        self.sequences.keys().copied()
    }

    pub fn stored(parent: Option<Parent>) -> Self {
        Self { parent, is_recovering: true, reopened: Some(BTreeSet::new()), ..Self::default() }
    }
}

impl Scheduler {
    /// Starts an owner's stream, in place of any other. An error fails the stream, and the client tries again.
    pub fn owner_hello(&mut self, OwnerHello { owner: id, membership, parent }: OwnerHello) -> Result<()> {
        let objection = self.objection(membership, self.owners.contains_key(&id))?;
        self.effects.owners.discard(id);
        if objection.is_none() && !self.owners.contains_key(&id) {
            // A task that calls another cluster is nobody's child there.
            let parent = parent.filter(|parent| parent.cluster == self.membership.cluster);
            self.effects.put(Record::Owner(id, parent));
            self.owners.insert(id, Owner { parent, ..Owner::default() });
            self.attach_to_parent(id);
        }
        let commit = self.effects.latest_commit();
        let (welcome, credit) = (self.welcome(self.config.owner_timeout), self.owner_credit());
        if let Some(reason) = objection {
            self.effects.owners.send_after(commit, id, ToOwner::Dismissed(reason));
        } else if let Some(owner) = self.owners.get_mut(&id) {
            (owner.reopened, owner.acknowledged) = (Some(BTreeSet::new()), 0);
            (owner.silence, owner.credit) = (Duration::ZERO, credit);
            self.effects.owners.send_after(commit, id, ToOwner::Welcome(welcome));
            self.effects.owners.send(id, ToOwner::Credit(credit));
        }
        self.clean_up();
        Ok(())
    }

    pub fn heard_from_owner(&mut self, id: OwnerId) {
        if let Some(owner) = self.owners.get_mut(&id) {
            owner.silence = Duration::ZERO;
        }
    }

    /// Takes a message from the owner's present stream.
    pub fn owner_said(&mut self, id: OwnerId, message: FromOwner) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        if let (FromOwner::Open { job, .. }, Some(reopened)) = (&message, &mut owner.reopened) {
            reopened.insert(*job);
        }
        let has_credit = owner.weight <= limits::OWNER_CREDIT_BYTES + limits::PAYLOAD_BYTES;
        let has_room_for_jobs = owner.jobs.len() < limits::JOBS_PER_OWNER;
        match message {
            FromOwner::Submit { .. } if !has_credit => self.end_owner(id, "it submitted far more than its credit"),
            FromOwner::Open { .. } if !has_room_for_jobs => self.end_owner(id, "it has too many open jobs"),
            FromOwner::Open { job, spec, ended } => self.open_job(id, job, spec, ended),
            FromOwner::Submit { job, tasks } if owner.jobs.contains(&job) => self.submit_tasks(job, tasks),
            FromOwner::Cancel { job, indexes } if owner.jobs.contains(&job) => self.cancel_tasks(job, indexes),
            FromOwner::CancelUnstarted { job, indexes } if owner.jobs.contains(&job) => {
                self.cancel_unstarted(job, indexes)
            }
            FromOwner::Close(job) if owner.jobs.contains(&job) => self.close_job(job),
            FromOwner::Resumed => self.resume_owner(id),
            FromOwner::Acknowledge(count) => self.pass_on_acknowledgement(id, count),
            FromOwner::Goodbye => self.end_owner(id, "it said goodbye"),
            FromOwner::Hello(_)
            | FromOwner::Submit { .. }
            | FromOwner::Cancel { .. }
            | FromOwner::CancelUnstarted { .. }
            | FromOwner::Close(_) => {}
        }
        self.clean_up();
    }

    fn resume_owner(&mut self, id: OwnerId) {
        let owner = self.owners.get_mut(&id).expect("it has just spoken");
        let Some(reopened) = owner.reopened.take() else { return };
        owner.is_recovering = false;
        for report in &owner.unacknowledged {
            self.effects.owners.send_after(self.effects.latest_commit(), id, ToOwner::Report(report.clone()));
        }
        let (jobs, groups) = (owner.jobs.clone(), owner.groups.clone());
        for job in jobs {
            if reopened.contains(&job) { self.settle_if_possible(job) } else { self.close_job(job) }
        }
        self.remove_groups_of_ended_gangs(groups);
    }

    /// Whether the owner has not had this report yet. One that nobody will acknowledge is acknowledged here.
    pub(super) fn is_news_to(&mut self, id: OwnerId, node: NodeId, sequence: u64) -> bool {
        let sequences = self.owners.get_mut(&id).map(|owner| {
            owner.sequences.entry(node).or_insert_with(|| {
                self.nodes.get_mut(&node).expect("it has just reported").owners.insert(id);
                Sequences::default()
            })
        });
        let Some(sequences) = sequences.filter(|sequences| sequence > sequences.acknowledged) else {
            // Were the owner back after a crash, it would still need the report.
            let commit = if self.owners.contains_key(&id) { 0 } else { self.effects.latest_commit() };
            self.acknowledge(commit, node, Some(id), sequence, Urgency::Now);
            return false;
        };
        let is_news = sequence > sequences.received;
        sequences.received = sequences.received.max(sequence);
        is_news
    }

    pub(super) fn deliver_to_owner(&mut self, id: OwnerId, report: Report, after: Commit) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        if owner.reopened.is_none() {
            self.effects.owners.send_after(after, id, ToOwner::Report(report.clone()));
        }
        let piece =
            if let ReportBody::Value(piece) = &report.body { report.node.zip(Some(piece.remaining)) } else { None };
        owner.unacknowledged.push_back(report);
        match piece {
            Some((node, 0)) => self.end_transfer(id, node),
            Some((node, remaining)) => owner.transfers.note(node, remaining),
            None => {}
        }
    }

    pub(super) fn end_transfer(&mut self, id: OwnerId, node: NodeId) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        for next in owner.transfers.end(node) {
            let sequence = self.owners[&id].sequences[&next].acknowledged;
            self.acknowledge(0, next, Some(id), sequence, Urgency::Now);
        }
    }

    /// For a node that is gone, and so needs no share of the owner's credit.
    pub(super) fn forget_sender(&mut self, id: OwnerId, node: NodeId) {
        self.end_transfer(id, node);
        if let Some(owner) = self.owners.get_mut(&id) {
            owner.sequences.remove(&node);
        }
    }

    fn pass_on_acknowledgement(&mut self, id: OwnerId, count: u64) {
        let Some(owner) = self.owners.get_mut(&id).filter(|owner| owner.reopened.is_none()) else { return };
        let newly = (count.saturating_sub(owner.acknowledged) as usize).min(owner.unacknowledged.len());
        owner.acknowledged += newly as u64;
        let mut by_node: FxHashMap<NodeId, (u64, bool)> = FxHashMap::default();
        for report in owner.unacknowledged.drain(..newly) {
            self.dispatches.forget_finished(&report, &mut self.effects);
            if let Some(node) = report.node
                && let Some(sequences) = owner.sequences.get_mut(&node)
            {
                let (sequence, is_urgent) = by_node.entry(node).or_default();
                (*sequence, *is_urgent) = (report.sequence, *is_urgent || report.acknowledge_now);
                sequences.acknowledged = report.sequence;
            }
        }
        by_node.retain(|node, _| !owner.transfers.must_wait(*node));
        for (node, (sequence, is_urgent)) in by_node {
            let is_urgent = is_urgent || self.nodes[&node].is_draining;
            self.acknowledge(0, node, Some(id), sequence, if is_urgent { Urgency::Now } else { Urgency::Later });
        }
    }

    /// Lets the node drop its reports up to `sequence`. `None` acknowledges for the store.
    pub(super) fn acknowledge(
        &mut self,
        after: Commit,
        node: NodeId,
        owner: Option<OwnerId>,
        sequence: u64,
        urgency: Urgency,
    ) {
        let senders = owner.and_then(|id| self.owners.get(&id)).map_or(self.nodes.len(), |owner| owner.sequences.len());
        let credit = (limits::ALL_NODES_REPORT_CREDIT_BYTES / senders.max(1))
            .clamp(limits::LEAST_REPORT_CREDIT_BYTES, limits::MOST_REPORT_CREDIT_BYTES);
        let keep_output = self.archive.is_short_of_room();
        self.effects.nodes.post(after, node, ToNode::Acknowledge { owner, sequence, credit, keep_output }, urgency);
    }

    /// A power of two, so that it changes seldom as owners come and go.
    fn owner_credit(&self) -> usize {
        let share = limits::ALL_OWNERS_CREDIT_BYTES / self.owners.len().next_power_of_two();
        share.clamp(limits::FRAME_BYTES, limits::OWNER_CREDIT_BYTES)
    }

    pub(super) fn lose_silent_owners(&mut self) {
        let (tick, timeout, credit) = (self.config.tick(), self.config.owner_timeout, self.owner_credit());
        let mut silent = Vec::new();
        for (id, owner) in &mut self.owners {
            owner.silence += tick;
            if owner.silence > timeout {
                silent.push(*id);
            } else if std::mem::replace(&mut owner.credit, credit) != credit {
                self.effects.owners.post(0, *id, ToOwner::Credit(credit), Urgency::Later);
            }
        }
        for id in silent {
            self.end_owner(id, &format!("it was silent for {}", humantime::format_duration(timeout)));
        }
    }

    pub(super) fn end_owner(&mut self, id: OwnerId, why: &str) {
        let Some(owner) = self.owners.remove(&id) else { return };
        // The groups' records must be written first: none may name an owner that is not stored.
        owner.groups.iter().for_each(|group| self.dissolve_group(*group));
        self.dispatches.forget_owner(id, &mut self.effects);
        let commit = self.effects.delete(Key::Owner(id));
        owner.jobs.iter().for_each(|job| self.close_job(*job));
        for (node, sequences) in owner.sequences {
            // Were the owner back after a crash, it would still need those reports.
            self.acknowledge(commit, node, Some(id), sequences.received, Urgency::Now);
            self.nodes.get_mut(&node).expect("a lost node is no sender").owners.remove(&id);
        }
        let is_connected = |node| self.nodes.get(&node).is_some_and(|node| node.has_reported);
        self.programs.end(id, why, is_connected, &mut self.effects);
    }
}
