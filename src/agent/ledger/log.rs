//! Each owner's reports, kept until they are acknowledged and sent only within that owner's credit.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use crate::model::{
    JobId, LeaseId, NodeId, Recipient, limits,
    messages::{FromNode, JobDefinition, Report, ReportBody},
};

/// With this much waiting for credit, the owner's tasks on this node pause.
const UNSENT_BYTES: usize = 1 << 20;

struct Entry {
    lease: LeaseId,
    report: Report,
    busy: Duration,
    weight: usize,
}

struct Log {
    sent: VecDeque<Entry>,
    sent_bytes: usize,
    unsent: VecDeque<Entry>,
    unsent_bytes: usize,
    credit: usize,
    /// Leases that start no task until there is room.
    parked: Vec<LeaseId>,
    /// Leases whose running task waits to write.
    writers: BTreeSet<LeaseId>,
    /// The lease that is sending a large value. Were several sent at once, the owner would hold a part of each.
    value_sender: Option<LeaseId>,
    /// Whether it has been out of credit since the last tick.
    was_stalled: bool,
    /// How many of the owner's jobs the node knows.
    jobs: isize,
}

impl Default for Log {
    fn default() -> Self {
        let (sent, unsent, parked, writers) = Default::default();
        Self {
            sent,
            sent_bytes: 0,
            unsent,
            unsent_bytes: 0,
            credit: limits::LEAST_REPORT_CREDIT_BYTES,
            parked,
            writers,
            value_sender: None,
            was_stalled: false,
            jobs: 0,
        }
    }
}

impl Entry {
    fn message(&self, recipient: Recipient) -> FromNode {
        FromNode::Reported { recipient, lease: self.lease, report: self.report.clone(), busy: self.busy }
    }
}

impl Log {
    fn can_send(&self) -> bool {
        !self.unsent.is_empty() && self.sent_bytes < self.credit
    }

    fn has_room(&self) -> bool {
        self.unsent_bytes < UNSENT_BYTES
    }
}

#[derive(Default)]
pub struct Logs {
    logs: BTreeMap<Recipient, Log>,
    sendable: BTreeSet<Recipient>,
    last_sequence: u64,
}

impl Logs {
    pub fn count_job(&mut self, recipient: Recipient, change: isize) {
        self.logs.entry(recipient).or_default().jobs += change;
        self.drop_if_unused(recipient);
    }

    fn drop_if_unused(&mut self, recipient: Recipient) {
        if self.logs.get(&recipient).is_some_and(|log| log.jobs == 0 && log.sent.is_empty() && log.unsent.is_empty()) {
            self.logs.remove(&recipient);
        }
    }

    pub fn has_room_to_write(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        self.logs.get_mut(&recipient).filter(|log| !log.has_room()).map(|log| log.writers.insert(lease)).is_none()
    }

    /// Whether the lease may send a large value. It keeps that turn until `end_value`.
    pub fn take_value_turn(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        let Some(log) = self.logs.get_mut(&recipient) else { return true };
        let has_turn = *log.value_sender.get_or_insert(lease) == lease;
        if !has_turn {
            log.writers.insert(lease);
        }
        has_turn
    }

    /// Returns whether the lease had the turn.
    pub fn end_value(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        self.logs.get_mut(&recipient).is_some_and(|log| log.value_sender.take_if(|sender| *sender == lease).is_some())
    }

    /// Without room, the lease is given back by the `send` that makes some.
    pub fn has_room_or_park(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        self.logs.get_mut(&recipient).filter(|log| !log.has_room()).map(|log| log.parked.push(lease)).is_none()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.logs.is_empty()
    }

    #[cfg(test)]
    pub fn is_parked(&self, lease: LeaseId) -> bool {
        self.logs.values().any(|log| log.parked.contains(&lease))
    }

    #[cfg(test)]
    pub fn check(&self) {
        let weight = |entries: &VecDeque<Entry>| entries.iter().map(|entry| entry.weight).sum::<usize>();
        for (recipient, log) in &self.logs {
            assert_eq!((log.sent_bytes, log.unsent_bytes), (weight(&log.sent), weight(&log.unsent)));
            assert!(!log.can_send() || self.sendable.contains(recipient), "a report has credit and will not be sent");
            assert!(log.parked.is_empty() || !log.has_room(), "a lease is parked although there is room");
            assert!(log.sent_bytes <= limits::MOST_REPORT_CREDIT_BYTES + limits::FRAME_BYTES, "the credit is exceeded");
            assert!(log.unsent_bytes <= 4 * UNSENT_BYTES, "tasks have not paused");
        }
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.logs.values().any(|log| !log.sent.is_empty())
    }

    pub fn has_unsent(&self) -> bool {
        self.logs.values().any(|log| !log.unsent.is_empty())
    }

    pub fn can_send(&self) -> bool {
        !self.sendable.is_empty()
    }

    pub fn append(&mut self, job: &JobDefinition, lease: LeaseId, body: ReportBody, busy: Duration) {
        self.last_sequence += 1;
        let (log, weight) = (self.logs.entry(job.recipient).or_default(), body.weight());
        let report = Report { job: job.job, node: None, sequence: self.last_sequence, acknowledge_now: false, body };
        log.unsent_bytes += weight;
        log.unsent.push_back(Entry { lease, report, busy, weight });
        self.sendable.extend(log.can_send().then_some(job.recipient));
    }

    /// Sends what the credit allows. Returns the parked leases that can go on.
    pub fn send(&mut self, node: NodeId, outgoing: &mut Vec<FromNode>) -> Vec<LeaseId> {
        let mut unparked = Vec::new();
        while let Some(recipient) = self.sendable.pop_first() {
            let Some(log) = self.logs.get_mut(&recipient) else { continue };
            while log.can_send()
                && let Some(mut entry) = log.unsent.pop_front()
            {
                (log.unsent_bytes, log.sent_bytes) = (log.unsent_bytes - entry.weight, log.sent_bytes + entry.weight);
                (entry.report.node, entry.report.acknowledge_now) = (Some(node), log.sent_bytes >= log.credit / 4);
                outgoing.push(entry.message(recipient));
                log.sent.push_back(entry);
                log.was_stalled = false;
            }
            if log.has_room() {
                unparked.append(&mut log.parked);
                log.writers.clear();
            }
        }
        unparked
    }

    pub fn send_again(&self, outgoing: &mut Vec<FromNode>) {
        outgoing.extend(
            self.logs.iter().flat_map(|(recipient, log)| log.sent.iter().map(|entry| entry.message(*recipient))),
        );
    }

    pub fn acknowledge(&mut self, recipient: Recipient, sequence: u64, credit: usize) {
        let Some(log) = self.logs.get_mut(&recipient) else { return };
        while let Some(entry) = log.sent.pop_front_if(|entry| entry.report.sequence <= sequence) {
            log.sent_bytes -= entry.weight;
        }
        log.credit = credit.max(1);
        self.sendable.extend(log.can_send().then_some(recipient));
        self.drop_if_unused(recipient);
    }

    /// The lease, job and index of each result that waits for credit.
    pub fn unsent_results(&self) -> impl Iterator<Item = (LeaseId, (JobId, u64))> {
        let entries = self.logs.values().flat_map(|log| &log.unsent);
        entries.flat_map(|entry| {
            entry.report.body.results().iter().map(|result| (entry.lease, (entry.report.job, result.index)))
        })
    }

    /// The leases that have had reports waiting for credit since the last call, and whether their log is full.
    pub fn stalled_leases(&mut self) -> BTreeMap<LeaseId, bool> {
        let mut stalled = BTreeMap::new();
        for log in self.logs.values_mut() {
            let is_stalled = log.sent_bytes >= log.credit;
            if std::mem::replace(&mut log.was_stalled, is_stalled) && is_stalled {
                let leases = log.unsent.iter().map(|entry| entry.lease).chain(log.parked.iter().copied());
                stalled.extend(leases.chain(log.writers.iter().copied()).map(|lease| (lease, !log.has_room())));
            }
        }
        stalled
    }
}
