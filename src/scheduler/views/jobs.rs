//! Single jobs, pages of them, and what detached jobs have stored.

use bytes::Bytes;
use itertools::Itertools;

use super::records::page;
use crate::{
    model::{
        ErrorKind, JobId, NodeId, Result, WaitingKind, shorten,
        views::{ItemFilter, JobState, JobView, Page, ResultsPage},
    },
    scheduler::{Scheduler, detached::StoredJob},
};

impl Scheduler {
    pub fn job(&self, id: JobId) -> Result<JobView> {
        let view = self.job_progress(id).or_else(|| self.history.job(id).cloned());
        let mut view = view.ok_or_else(|| ErrorKind::NotFound.because(format!("there is no {id}")))?;
        if view.finished.is_none() {
            view.waiting = match self.detached.find(id).and_then(|job| job.record.spec.after.first()) {
                Some(awaited) => Some(WaitingKind::Dependency.because(format!("waiting for {awaited} to succeed"))),
                None => self.jobs.get(id).and_then(|_| self.job_reason(id)),
            };
        }
        Ok(view)
    }

    /// Describes an open or a stored job. The waiting reason is left out, since it is costly to work out.
    pub(in crate::scheduler) fn job_progress(&self, id: JobId) -> Option<JobView> {
        let live = self.jobs.get(id).filter(|job| !job.is_closed());
        let stored = self.detached.find(id);
        let (spec, submitted, stopped, tasks, ended) = match (stored, live) {
            (Some(StoredJob { record, ended, .. }), _) => {
                (&record.spec, record.submitted, record.stopped.as_ref(), record.tasks, *ended)
            }
            (None, Some(job)) => (
                &job.spec,
                job.submitted,
                job.stop().map(|stop| &stop.failure),
                job.tasks.max(job.spec.expected_tasks),
                job.ended,
            ),
            (None, None) => return None,
        };
        let in_flight = live.map_or(0, |_| self.leases.in_flight_count(id));
        let gave_up = spec.max_failures.is_some_and(|limit| ended.failed >= limit);
        let state = match () {
            _ if in_flight > 0 => JobState::Running,
            _ if ended.total() < tasks => JobState::Waiting,
            _ if ended.unsuccessful() == 0 => JobState::Succeeded,
            _ if stopped.is_some() && !gave_up => JobState::Cancelled,
            _ => JobState::Failed,
        };
        let avoided =
            live.into_iter().flat_map(|job| job.node_failures.confirmed()).filter_map(|node| self.nodes.get(node));
        let stats = live.map(|job| &job.stats).or_else(|| Some(&self.history.job(id)?.stats));
        Some(JobView {
            id,
            name: spec.display_name(),
            namespace: spec.namespace.clone(),
            user: spec.user.clone(),
            host: spec.host.clone(),
            state,
            program: shorten(&spec.program.to_string(), 200),
            owner: live.and_then(|job| job.owner()),
            group: spec.group,
            tasks,
            ended,
            in_flight,
            waiting: None,
            stopped: stopped.map(|failure| failure.message.clone()),
            avoided_nodes: avoided.map(|node| node.spec.name.clone()).take(100).collect(),
            submitted,
            finished: stored.and_then(|job| job.record.finished),
            stats: stats.cloned().unwrap_or_default(),
        })
    }

    pub fn jobs(&self, first: u64, size: usize, with_history: bool) -> Page<JobView> {
        let open = self.jobs.starting_at(JobId(first)).filter(|(_, job)| !job.is_closed()).map(|(id, _)| id);
        let stored = self.detached.starting_at(JobId(first)).map(|job| job.record.id);
        let finished = self.history.jobs().map(|job| job.id).filter(|id| with_history && id.0 >= first).sorted();
        page(open.merge(stored).merge(finished).dedup().map(|id| (id.0, id)), size, |id| {
            let Ok(view) = self.job(id) else { return (None, 0) };
            let failures = view.stats.first_failures.iter().map(|it| it.failure.message.len()).sum::<usize>();
            let cost = 1024 + failures + view.waiting.as_ref().map_or(0, |_| self.reason_cost());
            (Some(view), cost)
        })
    }

    pub fn results(&self, id: JobId, cursor: u64) -> Result<ResultsPage> {
        Ok(self.detached.get(id)?.results_from(cursor))
    }

    pub fn items(&self, id: JobId, first: u64, filter: ItemFilter) -> Result<Page<(u64, Bytes)>> {
        Ok(self.detached.get(id)?.items_from(first, filter))
    }

    /// Returns the node whose data directory keeps a task's output, the run that wrote it, and the node's name.
    pub fn output_location(&self, id: JobId, index: u64) -> Result<(Option<NodeId>, u64, String)> {
        let detail = self.detached.get(id)?.kept_result(index).and_then(|result| result.detail.as_ref());
        let Some((detail, directory)) = detail.and_then(|detail| Some((detail, detail.kept_in?))) else {
            return Err(ErrorKind::NotFound.because(format!("no node keeps output for task {index} of {id}")));
        };
        let node = self.nodes.on_directory(directory);
        if let Some(away) = node.map(|id| &self.nodes[id]).filter(|node| !node.is_reconciled) {
            return Err(ErrorKind::Unavailable.because(format!("node {} is not connected; try again", away.spec.name)));
        }
        Ok((node, detail.run, detail.node_name.clone()))
    }
}
