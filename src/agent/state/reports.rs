//! The reports for each recipient. They are sent only within its credit, and kept until they are acknowledged.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use crate::model::{
    JobId, LeaseId, NodeId, OwnerId, Recipient, TaskResult, limits,
    messages::{FromNode, JobDefinition, Report, ReportBody},
};

/// With this much waiting for credit, the owner's tasks on this node pause.
const UNSENT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Batched {
    Results,
    Items,
}

struct Entry {
    lease: LeaseId,
    report: Report,
    busy: Duration,
    weight: usize,
}

struct Buffer {
    sent: VecDeque<Entry>,
    sent_bytes: usize,
    unsent: VecDeque<Entry>,
    unsent_bytes: usize,
    credit: usize,
    /// Leases that start no task until there is room.
    parked: Vec<LeaseId>,
    /// Leases whose running task waits to write.
    writers: BTreeSet<LeaseId>,
    /// The lease that is sending a large value. If several were sent at once, the owner would hold a part of each.
    value_sender: Option<LeaseId>,
    /// Whether the buffer was out of credit at the last call of `stalled_leases`, and has sent nothing since.
    was_stalled: bool,
    /// How many of the owner's jobs the node knows.
    jobs: isize,
}

impl Default for Buffer {
    fn default() -> Self {
        Self {
            sent: VecDeque::new(),
            sent_bytes: 0,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            credit: limits::LEAST_REPORT_CREDIT_BYTES,
            parked: Vec::new(),
            writers: BTreeSet::new(),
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

impl Buffer {
    fn can_send(&self) -> bool {
        !self.unsent.is_empty() && self.sent_bytes < self.credit
    }

    fn has_room(&self) -> bool {
        self.unsent_bytes < UNSENT_BYTES
    }
}

#[derive(Default)]
pub struct ReportBuffers {
    buffers: BTreeMap<Recipient, Buffer>,
    sendable: BTreeSet<Recipient>,
    last_sequence: u64,
}

impl ReportBuffers {
    pub fn count_job(&mut self, recipient: Recipient, change: isize) {
        self.buffers.entry(recipient).or_default().jobs += change;
        self.drop_if_unused(recipient);
    }

    fn drop_if_unused(&mut self, recipient: Recipient) {
        if self
            .buffers
            .get(&recipient)
            .is_some_and(|buffer| buffer.jobs == 0 && buffer.sent.is_empty() && buffer.unsent.is_empty())
        {
            self.buffers.remove(&recipient);
        }
    }

    pub fn has_room(&self, recipient: Recipient) -> bool {
        self.buffers.get(&recipient).is_none_or(Buffer::has_room)
    }

    /// Returns whether there is room. If not, the lease counts as waiting to write.
    pub fn request_room(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        let Some(full) = self.buffers.get_mut(&recipient).filter(|buffer| !buffer.has_room()) else { return true };
        full.writers.insert(lease);
        false
    }

    /// Returns whether the lease may send a large value. Only one lease at a time may, until it calls `end_value`.
    pub fn take_value_turn(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        let Some(buffer) = self.buffers.get_mut(&recipient) else { return true };
        let has_turn = *buffer.value_sender.get_or_insert(lease) == lease;
        if !has_turn {
            buffer.writers.insert(lease);
        }
        has_turn
    }

    /// Lets another lease send a large value. Returns whether this lease was the one sending.
    pub fn end_value(&mut self, recipient: Recipient, lease: LeaseId) -> bool {
        self.buffers
            .get_mut(&recipient)
            .is_some_and(|buffer| buffer.value_sender.take_if(|sender| *sender == lease).is_some())
    }

    /// Keeps a lease from starting tasks. `send` returns the lease once the buffer has room again.
    pub fn park(&mut self, recipient: Recipient, lease: LeaseId) {
        self.buffers.entry(recipient).or_default().parked.push(lease);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    #[cfg(test)]
    pub fn is_parked(&self, lease: LeaseId) -> bool {
        self.buffers.values().any(|buffer| buffer.parked.contains(&lease))
    }

    #[cfg(test)]
    pub fn check(&self) {
        let weight = |entries: &VecDeque<Entry>| entries.iter().map(|entry| entry.weight).sum::<usize>();
        for (recipient, buffer) in &self.buffers {
            assert_eq!((buffer.sent_bytes, buffer.unsent_bytes), (weight(&buffer.sent), weight(&buffer.unsent)));
            assert!(
                !buffer.can_send() || self.sendable.contains(recipient),
                "a report has credit and will not be sent"
            );
            assert!(buffer.parked.is_empty() || !buffer.has_room(), "a lease is parked although there is room");
            assert!(
                buffer.sent_bytes <= limits::MOST_REPORT_CREDIT_BYTES + limits::FRAME_BYTES,
                "the credit is exceeded"
            );
            assert!(buffer.unsent_bytes <= 4 * UNSENT_BYTES, "tasks have not paused");
        }
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.buffers.values().any(|buffer| !buffer.sent.is_empty())
    }

    pub fn has_unsent(&self) -> bool {
        self.buffers.values().any(|buffer| !buffer.unsent.is_empty())
    }

    pub fn can_send(&self) -> bool {
        !self.sendable.is_empty()
    }

    pub fn append(&mut self, job: &JobDefinition, lease: LeaseId, body: ReportBody, busy: Duration) {
        self.append_for(job.recipient, job.job, lease, body, busy);
    }

    /// Adds a call's result or item to the latest report if that is a batch of such, and otherwise starts one.
    pub fn add_to_batch(
        &mut self,
        recipient: Recipient,
        job: JobId,
        lease: LeaseId,
        kind: Batched,
        result: TaskResult,
    ) {
        if let Some(buffer) = self.buffers.get_mut(&recipient)
            && let Some(last) = buffer.unsent.back_mut()
            && last.report.job == job
            && last.weight < limits::BATCH_BYTES
            && let (Batched::Results, ReportBody::Results(batch)) | (Batched::Items, ReportBody::Items(batch)) =
                (kind, &mut last.report.body)
        {
            last.weight += result.weight();
            buffer.unsent_bytes += result.weight();
            return Arc::make_mut(batch).push(result);
        }
        let body = if kind == Batched::Items { ReportBody::Items } else { ReportBody::Results };
        self.append_for(recipient, job, lease, body(vec![result].into()), Duration::ZERO);
    }

    /// Lets all that now waits for the owner be sent, whatever its credit.
    pub fn waive_credit(&mut self, owner: OwnerId) {
        let recipient = Recipient::Owner(owner);
        if let Some(buffer) = self.buffers.get_mut(&recipient).filter(|buffer| !buffer.unsent.is_empty()) {
            buffer.credit = buffer.credit.max(buffer.sent_bytes + buffer.unsent_bytes);
            self.sendable.insert(recipient);
        }
    }

    pub fn append_for(&mut self, recipient: Recipient, job: JobId, lease: LeaseId, body: ReportBody, busy: Duration) {
        self.last_sequence += 1;
        let buffer = self.buffers.entry(recipient).or_default();
        let weight = body.weight();
        let report = Report { job, node: None, sequence: self.last_sequence, acknowledge_now: false, body };
        buffer.unsent_bytes += weight;
        buffer.unsent.push_back(Entry { lease, report, busy, weight });
        if buffer.can_send() {
            self.sendable.insert(recipient);
        }
    }

    /// Sends what the credit allows. Returns the parked leases that can go on.
    pub fn send(&mut self, node: NodeId, outgoing: &mut Vec<FromNode>) -> Vec<LeaseId> {
        let mut unparked = Vec::new();
        while let Some(recipient) = self.sendable.pop_first() {
            let Some(buffer) = self.buffers.get_mut(&recipient) else { continue };
            while buffer.can_send()
                && let Some(mut entry) = buffer.unsent.pop_front()
            {
                buffer.unsent_bytes -= entry.weight;
                buffer.sent_bytes += entry.weight;
                entry.report.node = Some(node);
                // An acknowledgement is asked for once a quarter of the credit is used, so that it does not run out.
                entry.report.acknowledge_now = buffer.sent_bytes >= buffer.credit / 4;
                outgoing.push(entry.message(recipient));
                buffer.sent.push_back(entry);
                buffer.was_stalled = false;
            }
            if buffer.has_room() {
                unparked.append(&mut buffer.parked);
                buffer.writers.clear();
            }
        }
        unparked
    }

    pub fn send_again(&self, outgoing: &mut Vec<FromNode>) {
        outgoing.extend(
            self.buffers
                .iter()
                .flat_map(|(recipient, buffer)| buffer.sent.iter().map(|entry| entry.message(*recipient))),
        );
    }

    pub fn acknowledge(&mut self, recipient: Recipient, sequence: u64, credit: usize) {
        let Some(buffer) = self.buffers.get_mut(&recipient) else { return };
        while let Some(entry) = buffer.sent.pop_front_if(|entry| entry.report.sequence <= sequence) {
            buffer.sent_bytes -= entry.weight;
        }
        buffer.credit = credit.max(1);
        if buffer.can_send() {
            self.sendable.insert(recipient);
        }
        self.drop_if_unused(recipient);
    }

    /// The lease, job and index of each result that waits for credit.
    pub fn unsent_results(&self) -> impl Iterator<Item = (LeaseId, (JobId, u64))> {
        let entries = self.buffers.values().flat_map(|buffer| &buffer.unsent);
        entries.flat_map(|entry| {
            entry.report.body.results().iter().map(|result| (entry.lease, (entry.report.job, result.index)))
        })
    }

    /// The leases that have had reports waiting for credit since the last call, and whether their buffer is full.
    pub fn stalled_leases(&mut self) -> BTreeMap<LeaseId, bool> {
        let mut stalled = BTreeMap::new();
        for buffer in self.buffers.values_mut() {
            let is_stalled = buffer.sent_bytes >= buffer.credit;
            if std::mem::replace(&mut buffer.was_stalled, is_stalled) && is_stalled {
                let leases = buffer.unsent.iter().map(|entry| entry.lease).chain(buffer.parked.iter().copied());
                stalled.extend(leases.chain(buffer.writers.iter().copied()).map(|lease| (lease, !buffer.has_room())));
            }
        }
        stalled
    }
}
