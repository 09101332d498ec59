//! Events and finished jobs are added to the history.

use itertools::Itertools;

use crate::{
    model::{
        ActorId, Failure, FailureKind, JobId, NodeId,
        history::{Event, EventKind},
        shorten,
        views::{JobState, JobView},
    },
    scheduler::{Scheduler, actors::Member, capacity::Occupant},
};

const AFFECTED_KEPT: usize = 20;
const AFFECTED_NAMED: usize = 5;
const MESSAGE_BYTES: usize = 1000;

impl Scheduler {
    pub(super) fn record_event(
        &mut self,
        kind: EventKind,
        node: Option<NodeId>,
        affected: impl IntoIterator<Item = String>,
        message: &str,
    ) {
        let event = Event {
            time: self.now,
            kind,
            message: shorten(message, MESSAGE_BYTES),
            node: node.and_then(|id| Some((id, self.nodes.get(id)?.spec.name.clone()))),
            affected: affected.into_iter().unique().take(AFFECTED_KEPT).collect(),
        };
        self.effects.events.push(event.clone());
        self.history.add_event(event);
    }

    /// The node must still have its work.
    pub(super) fn record_loss(&mut self, node: NodeId, why: &str) {
        let groups = self.groups.bundles_on(node).map(|(id, _)| (id.to_string(), self.groups[id].record.title()));
        let actors = self.actors.members_on(node).map(|(id, _)| (id.to_string(), self.actors[id].record.title()));
        let pipelines = self.leases.on_node(node).filter_map(|lease| self.leases.lease(lease)?.pipeline.front());
        let jobs = pipelines.map(|(id, _)| (id.to_string(), self.job_title(*id)));
        let (ids, titles): (Vec<_>, Vec<_>) = groups.chain(actors).chain(jobs).unique().unzip();
        let named = titles.iter().take(AFFECTED_NAMED).join(", ");
        let message = match titles.len().saturating_sub(AFFECTED_NAMED) {
            _ if titles.is_empty() => why.into(),
            0 => format!("{why}; it had {named}"),
            more => format!("{why}; it had {named} and {more} more"),
        };
        self.counters.counts.nodes_lost += 1;
        self.record_event(EventKind::NodeLost, Some(node), ids, &message);
    }

    pub(super) fn record_kill_for_memory(&mut self, node: NodeId, job: JobId, index: u64, failure: &Failure) {
        self.counters.counts.out_of_memory += 1;
        let message = format!("task {index} of {}: {}", self.job_title(job), failure.headline());
        self.record_event(EventKind::OutOfMemory, Some(node), [job.to_string()], &message);
    }

    /// A lost node and an eviction have events of their own.
    pub(super) fn record_end_of_member(&mut self, id: ActorId, member: &Member) {
        let Some(failure) = member.failure() else { return };
        let kind = match failure.kind {
            FailureKind::OutOfMemory => EventKind::OutOfMemory,
            FailureKind::Failed | FailureKind::Crashed | FailureKind::CannotStart => EventKind::ActorFailed,
            _ => return,
        };
        self.counters.counts.out_of_memory += u64::from(kind == EventKind::OutOfMemory);
        let message =
            format!("member {} of {}: {}", member.place.index, self.actors[id].record.title(), failure.headline());
        self.record_event(kind, Some(member.place.node), [id.to_string()], &message);
    }

    /// Records one event for each job, actor or group that loses anything.
    pub(super) fn record_evictions(&mut self, victims: &[Occupant], evictor: &str) {
        let described = victims.iter().filter_map(|victim| match *victim {
            Occupant::Bundle(id, _) => Some((id.to_string(), self.groups[id].record.title())),
            Occupant::Member(id, _) | Occupant::PoolMember(id, _) => {
                Some((id.to_string(), self.actors[id].record.title()))
            }
            Occupant::Lease(lease) => {
                let (id, _) = self.leases.lease(lease)?.pipeline.front()?;
                Some((id.to_string(), format!("work of {}", self.job_title(*id))))
            }
        });
        for (id, title) in described.unique().collect_vec() {
            self.record_event(EventKind::Evicted, None, [id], &format!("{title} was preempted by {evictor}"));
        }
    }

    pub(super) fn job_title(&self, id: JobId) -> String {
        let name = self.jobs.get(id).map(|job| &job.spec.name).filter(|name| !name.is_empty());
        name.map_or_else(|| id.to_string(), |name| format!("job {name:?}"))
    }

    /// This is called just before the job is closed. Its unfinished tasks count as cancelled.
    pub(super) fn record_end_of_job(&mut self, id: JobId) {
        let job = &self.jobs[id];
        if job.is_closed() || job.tasks == 0 {
            return;
        }
        let Some(mut view) = self.job_progress(id) else { return };
        let unfinished = view.tasks.saturating_sub(view.ended.total());
        view.ended.interrupted += unfinished;
        view.state = match view.state {
            JobState::Waiting | JobState::Running if view.ended.failed > 0 => JobState::Failed,
            JobState::Waiting | JobState::Running => JobState::Cancelled,
            ended => ended,
        };
        self.history.add_job(JobView { finished: Some(self.now), in_flight: 0, avoided_nodes: Vec::new(), ..view });
    }

    /// A call that reads the history does this first, so that it sees only what a crash cannot take back.
    pub fn store_history(&mut self) {
        self.history.store(&mut self.effects);
    }
}
