//! Reports go to their job's owner or to the store, and acknowledgements go back to the nodes.

use std::sync::Arc;

use super::Cleanup;
use crate::{
    model::{
        Failure, JobId, NodeId, OwnerId, Recipient, Task, TaskResult, limits,
        messages::{Report, ReportBody, ToNode, Urgency, batches},
    },
    scheduler::{
        Commit, Scheduler,
        jobs::{Stop, weight_of},
        outbox::NO_WRITE,
        owners::{Acknowledgement, Receipt},
    },
};

impl Scheduler {
    /// Gives tasks that no node holds their final state.
    pub(super) fn fail_tasks(&mut self, id: JobId, tasks: Vec<Task>, failure: Failure) {
        let job = &self.jobs[id];
        let recipient = job.recipient;
        if job.is_closed() {
            return;
        }
        if !job.is_recovering() {
            self.jobs.release_credit(id, weight_of(&tasks));
        }
        let results = TaskResult::all_failed(tasks.into_iter().map(|task| task.index), failure);
        for batch in batches(results, |_| limits::TASK_OVERHEAD_BYTES) {
            let body = ReportBody::Results(Arc::new(batch));
            self.deliver(recipient, Report { job: id, node: None, sequence: 0, acknowledge_now: true, body });
        }
        if self.is_finished_gang(id) {
            self.forget_job_when_done(id);
        }
    }

    /// Delivers a node's report, unless the node has sent it before.
    pub(super) fn deliver_once(&mut self, node: NodeId, recipient: Recipient, report: Report) {
        let receipt = match recipient {
            Recipient::Owner(owner) => self.owners.receive(owner, node, report.sequence),
            // The table of detached jobs ignores results that it has recorded before.
            Recipient::Store => Receipt::New,
        };
        let acknowledgement = Acknowledgement { node, sequence: report.sequence, urgency: Urgency::Now };
        match receipt {
            Receipt::New => {
                let acknowledge_now = report.acknowledge_now || self.nodes[node].is_draining;
                self.deliver(recipient, Report { node: Some(node), acknowledge_now, ..report });
            }
            Receipt::Pending => {}
            Receipt::Acknowledged => self.acknowledge(NO_WRITE, recipient, [acknowledgement]),
            // The acknowledgement waits until the owner's removal is durable. A crash before then would restore the
            // owner, which would need the report.
            Receipt::OwnerGone => self.acknowledge(self.effects.latest_commit(), recipient, [acknowledgement]),
        }
    }

    fn deliver(&mut self, recipient: Recipient, report: Report) {
        let id = report.job;
        let results = report.body.results();
        let has_failures = results.iter().any(|result| result.failure().is_some());
        if self.handles.get(id).is_none() {
            self.counters.count_results(results);
        }
        if self.jobs.get(id).is_some_and(|job| job.recipient == recipient) {
            self.jobs.note_results(id, results);
            if has_failures {
                self.jobs.note_failures(id, results);
            }
        }
        match recipient {
            Recipient::Owner(owner) => {
                // A failure may be due to the job's stop, whose cause must be durable before the owner hears of it.
                let stop = self.jobs.get(id).and_then(|job| job.stop()).filter(|_| has_failures);
                self.send_report(owner, report, stop.map_or(NO_WRITE, |stop| stop.stored_by_commit));
            }
            Recipient::Store => self.store_results(report),
        }
        if has_failures {
            self.stop_if_past_failure_limit(id);
        }
    }

    fn send_report(&mut self, owner: OwnerId, report: Report, after: Commit) {
        let next_turns = self.owners.deliver(owner, report, after, &mut self.effects);
        self.acknowledge(NO_WRITE, Recipient::Owner(owner), next_turns);
    }

    /// Sends the owner an empty report that it must acknowledge at once, along with all before it.
    pub(super) fn request_acknowledgement(&mut self, owner: OwnerId) {
        let body = ReportBody::Results(Arc::default());
        self.send_report(
            owner,
            Report { job: JobId(0), node: None, sequence: 0, acknowledge_now: true, body },
            NO_WRITE,
        );
    }

    fn store_results(&mut self, report: Report) {
        let id = report.job;
        let results = report.body.results();
        let is_finished = self.detached.add_results(id, results, self.now, &mut self.effects);
        self.at_most_once.forget_finished(&report, &mut self.effects);
        if let Some(node) = report.node {
            if results.iter().any(|result| result.detail.as_ref().is_some_and(|detail| detail.kept_in.is_some())) {
                self.note_kept_output(id, node);
            }
            self.detached.acknowledge_after(self.effects.latest_commit(), node, report.sequence);
            self.acknowledge_stored_reports();
        }
        if self.jobs.get(id).is_some_and(|job| job.recipient == Recipient::Store) {
            if let Some(stored) = self.detached.find(id) {
                self.jobs.set_ended(id, stored.ended);
            }
            if is_finished {
                self.jobs.stop(id, Stop { failure: Failure::cancelled(), stored_by_commit: NO_WRITE });
                self.cleanups.push_back(Cleanup::CloseJob(id));
            }
        }
    }

    /// Records that the node keeps output of the job, or has it deleted if the job is gone. The output may be from a
    /// run that no stored result names.
    pub(super) fn note_kept_output(&mut self, id: JobId, node: NodeId) {
        if !self.detached.add_output_directory(id, self.nodes[node].spec.directory) {
            self.effects.send(node, ToNode::DeleteOutput(id));
        }
    }

    pub(super) fn acknowledge_stored_reports(&mut self) {
        let stored = self.detached.take_acknowledged(self.effects.durable_commit()).into_iter();
        let stored = stored.map(|(node, sequence)| Acknowledgement { node, sequence, urgency: Urgency::Now });
        self.acknowledge(NO_WRITE, Recipient::Store, stored);
    }

    pub(super) fn take_acknowledgement(&mut self, id: OwnerId, count: u64) {
        let mut acknowledgements =
            self.owners.acknowledge(id, count, |report| self.at_most_once.forget_finished(report, &mut self.effects));
        // A draining agent is waiting for these before it leaves.
        for acknowledgement in acknowledgements.iter_mut().filter(|it| self.nodes[it.node].is_draining) {
            acknowledgement.urgency = Urgency::Now;
        }
        self.acknowledge(NO_WRITE, Recipient::Owner(id), acknowledgements);
    }

    /// Lets other nodes send their large values, since this node cannot finish sending its values.
    pub(super) fn end_transfers_from(&mut self, node: NodeId) {
        for owner in self.owners.served_by(node) {
            let next_turns = self.owners.end_transfer(owner, node);
            self.acknowledge(NO_WRITE, Recipient::Owner(owner), next_turns);
        }
    }

    /// Lets nodes drop their reports, and tells each how many bytes of reports it may now have unacknowledged.
    pub(super) fn acknowledge(
        &mut self,
        after: Commit,
        recipient: Recipient,
        all: impl IntoIterator<Item = Acknowledgement>,
    ) {
        for Acknowledgement { node, sequence, urgency } in all {
            let senders = recipient.owner().and_then(|id| self.owners.sender_count(id)).unwrap_or(self.nodes.len());
            let credit = (limits::ALL_NODES_REPORT_CREDIT_BYTES / senders.max(1))
                .clamp(limits::LEAST_REPORT_CREDIT_BYTES, limits::MOST_REPORT_CREDIT_BYTES);
            let is_store_short_of_room = self.detached.is_short_of_room();
            self.effects.send_after_with(
                after,
                urgency,
                node,
                ToNode::Acknowledge { recipient, sequence, credit, is_store_short_of_room },
            );
        }
    }
}
