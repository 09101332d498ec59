//! A task's way through the node: accepted, started, stopped or given back, and finished.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::{
    Action, NodeState, Phase,
    pipeline::{Assignment, Batch, Context, Deferred, EndedRank, Finished, Outcome, Pipeline, Running},
};
use crate::model::{
    Detail, Eviction, Failure, FailureKind, JobId, LeaseId, OutputChunk, Program, Recipient, Selection, Task,
    TaskResult, Time, limits,
    messages::{Cause, FromNode, JobDefinition, MemoryNeed, Rank, ReportBody, ValuePiece, Verdict},
    shorten,
};

/// A failure's message is cut to this length when the store is short of room.
const SHORT_MESSAGE_BYTES: usize = 100;

impl NodeState {
    pub(super) fn accept(
        &mut self,
        lease: LeaseId,
        job: JobId,
        tasks: Vec<Task>,
        recall_after: Option<Duration>,
        rank: Option<Box<Rank>>,
        now: Time,
    ) {
        let pool = self.jobs.get(&job).and_then(|job| job.spec.program.actor());
        let member = pool.and_then(|pool| self.pool_member(pool, self.pipelines.get(&lease)?.grant.bundle_index));
        let pipeline = self.pipelines.get_mut(&lease).filter(|_| pool.is_none() || member.is_some());
        let (Some(pipeline), Some(job), Phase::Serving) = (pipeline, self.jobs.get(&job), &self.phase) else {
            return self.send(FromNode::GaveBack {
                lease,
                job,
                indexes: tasks.iter().map(|task| task.index).collect(),
                cause: Cause::Requeue,
            });
        };
        pipeline.share_of_each_gpu = job.spec.resources.share_of_each_gpu();
        let context = Arc::new(Context { job: job.clone(), grant: pipeline.grant.clone(), rank });
        let recall_at = recall_after.map(|wait| now + wait);
        if !tasks.is_empty() {
            pipeline.waiting.push_back(Batch { context, tasks: tasks.into(), recall_at });
        }
        self.next_tick = pipeline.recall_at().map_or(self.next_tick, |time| time.min(self.next_tick));
        pipeline.member = pipeline.member.or(member);
        if std::mem::replace(&mut pipeline.is_scheduled, true) {
            self.actions.extend(member.map(Action::WakeMember));
        } else {
            self.make_runnable(lease);
        }
    }

    pub(super) fn make_runnable(&mut self, lease: LeaseId) {
        match self.pipelines.get(&lease).and_then(|pipeline| pipeline.member) {
            Some(member) => self.queue_for_member(lease, member),
            None => self.runnable.push_back(lease),
        }
    }

    /// How many leases wait for a thread.
    pub fn runnable(&self) -> usize {
        self.runnable.len()
    }

    /// Takes a lease for a thread to run. The thread calls `start` until that returns `None`.
    pub fn next_runnable(&mut self) -> Option<LeaseId> {
        self.runnable.pop_front()
    }

    pub fn start(&mut self, lease: LeaseId, now: Time) -> Option<Assignment> {
        let pipeline = self.pipelines.get_mut(&lease)?;
        let Some(batch) = pipeline.waiting.front_mut() else {
            pipeline.is_scheduled = false;
            return None;
        };
        let is_handed_over = pipeline.handed > 0;
        let recipient = batch.context.job.recipient;
        if !is_handed_over && !self.reports.has_room(recipient) {
            self.reports.park(recipient, lease);
            return None;
        }
        let context = batch.context.clone();
        let task = batch.tasks.pop_front()?;
        pipeline.waiting.pop_front_if(|batch| batch.tasks.is_empty());
        let job = context.job.job;
        let timeout = context.job.spec.timeout;
        pipeline.running = Some(Running {
            job,
            item: matches!(context.job.spec.program, Program::Command { .. }).then(|| task.payload.clone()),
            index: task.index,
            attempt: task.attempt,
            started: now,
            timeout,
            paused_since: None,
            paused: Duration::ZERO,
            stop: None,
            grace: limits::STOP_GRACE,
            memory_need: None,
        });
        pipeline.pid.take_if(|_| !is_handed_over);
        pipeline.interrupt_if_evicted();
        self.next_tick =
            [pipeline.timeout_at(), pipeline.recall_at()].into_iter().flatten().fold(self.next_tick, Time::min);
        match pipeline.handed {
            0 => {}
            1 => self.confirm_recall(lease),
            _ => pipeline.handed -= 1,
        }
        self.last_run = self.last_run.wrapping_add(1);
        Some(Assignment {
            context,
            task,
            run: self.last_run,
            is_store_short_of_room: self.is_store_short_of_room,
            is_handed_over,
        })
    }

    /// Pauses or resumes the running task's time-out. Returns whether it was paused before.
    pub fn set_timeout_paused(&mut self, lease: LeaseId, is_paused: bool, now: Time) -> bool {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return false };
        let Some(running) = &mut pipeline.running else { return false };
        let since = std::mem::replace(&mut running.paused_since, is_paused.then_some(now));
        running.paused += since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        self.next_tick = pipeline.timeout_at().map_or(self.next_tick, |time| time.min(self.next_tick));
        since.is_some()
    }

    /// Returns whether the task may write more output. If not, it counts as waiting to write.
    pub fn request_room(&mut self, context: &Context) -> bool {
        self.reports.request_room(context.job.recipient, context.grant.lease)
    }

    pub fn add_output(&mut self, context: &Context, chunk: OutputChunk) {
        self.reports.append(&context.job, context.grant.lease, ReportBody::Output(chunk), Duration::ZERO);
    }

    /// Does what `request_room` does, but also returns false while another lease is sending the owner a large value.
    pub fn request_room_for_value(&mut self, context: &Context) -> bool {
        self.reports.take_value_turn(context.job.recipient, context.grant.lease) && self.request_room(context)
    }

    pub fn add_value(&mut self, context: &Context, piece: ValuePiece) {
        self.reports.append(&context.job, context.grant.lease, ReportBody::Value(piece), Duration::ZERO);
    }

    /// Makes the lease's running task end with this failure.
    pub fn stop_running(&mut self, lease: LeaseId, failure: &Failure) {
        if self.pipelines.get_mut(&lease).is_some_and(|pipeline| pipeline.interrupt(failure)) {
            self.actions.push(Action::Interrupt(lease));
        }
    }

    pub(super) fn evict(&mut self, lease: LeaseId, eviction: Eviction) {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        pipeline.eviction = Some(eviction);
        if pipeline.interrupt_if_evicted() {
            self.actions.push(Action::Interrupt(lease));
        }
        self.give_back_waiting(lease, Cause::Requeue);
    }

    /// Gives back a task for which no process could be started just now, and those behind it.
    pub fn give_back_unstarted(&mut self, Assignment { context, task, .. }: Assignment, lacking: &str) {
        let lease = context.grant.lease;
        let cause = Cause::Shortage(lacking.into());
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        pipeline.running = None;
        pipeline.waiting.push_front(Batch { context, tasks: [task].into(), recall_at: None });
        self.give_back_waiting(lease, cause);
    }

    /// Gives back the tasks of the leases for which no thread could be started, which are all but the first `kept`.
    pub fn give_back_runnable(&mut self, kept: usize, lacking: &str) {
        for lease in self.runnable.split_off(kept.min(self.runnable.len())) {
            self.give_back_waiting(lease, Cause::Shortage(lacking.into()));
            if let Some(pipeline) = self.pipelines.get_mut(&lease) {
                pipeline.is_scheduled = false;
            }
        }
    }

    pub fn finish(&mut self, assignment: Assignment, outcome: Outcome, now: Time) {
        let Assignment { context, task, run, .. } = assignment;
        let had_value_turn =
            outcome.has_overflowed && self.reports.end_value(context.job.recipient, context.grant.lease);
        if had_value_turn && self.is_stopped(context.grant.lease) {
            self.add_value(&context, ValuePiece { index: task.index, run, data: Bytes::new(), remaining: 0 });
        }
        self.end_run(&context, &task, run, outcome, now);
        if had_value_turn {
            // The owner holds the value until it has the result, so the result is sent before another task's value.
            self.move_results_to_reports(context.grant.lease);
            self.actions.push(Action::WakeWriters);
        }
    }

    fn end_run(&mut self, context: &Context, task: &Task, run: u64, outcome: Outcome, now: Time) {
        let lease = context.grant.lease;
        let job = &context.job;
        let Some(running) = self.pipelines.get_mut(&lease).and_then(|pipeline| pipeline.running.take()) else { return };
        let Outcome { failure, value, stdout, stderr, has_overflowed, stack } = outcome;
        let busy = now.saturating_sub(running.started);
        let has_started = failure.as_ref().is_none_or(|failure| failure.kind != FailureKind::CannotStart);
        let mut failure = running.stop.or(failure).map(|failure| failure.with_stack(stack));
        if let Some(failure) =
            failure.as_mut().filter(|_| job.recipient == Recipient::Store && self.is_store_short_of_room)
        {
            failure.message = shorten(&failure.message, SHORT_MESSAGE_BYTES);
        }
        let kept_in = (has_overflowed && job.recipient == Recipient::Store).then_some(self.spec.directory);
        if kept_in.is_some() {
            self.kept_jobs.insert(job.job);
        }
        if let Some(cause) =
            failure.as_ref().and_then(|failure| cause_to_give_back(job, task, failure, running.memory_need))
        {
            if kept_in.is_some() {
                self.actions.push(Action::DeleteRun(job.job, run));
            }
            return self.send(FromNode::GaveBack { lease, job: job.job, indexes: vec![task.index], cause });
        }
        let is_silent = !has_overflowed && stdout.is_empty() && stderr.is_empty();
        let is_plain = failure.is_none() && is_silent && !matches!(job.spec.program, Program::Command { .. });
        let detail = (!is_plain).then(|| Detail {
            failure,
            stdout,
            stderr,
            run,
            attempt: task.attempt,
            node_name: self.spec.name.clone(),
            kept_in,
        });
        let result = TaskResult { index: task.index, value, detail: detail.map(Arc::new) };
        self.record_result(lease, job, task.attempt, result, has_started.then_some(busy));
    }

    /// Holds a rank's result until the gang's verdict. Any other task's result is final at once. `ran_for` is
    /// `None` if the task never started.
    fn record_result(
        &mut self,
        lease: LeaseId,
        job: &Arc<JobDefinition>,
        attempt: u32,
        result: TaskResult,
        ran_for: Option<Duration>,
    ) {
        if job.spec.gang.is_none() {
            self.add_final_result(lease, job, result, ran_for.unwrap_or_default());
            self.has_due_results |= !self.pipelines.get(&lease).is_some_and(Pipeline::can_hold_results);
            return;
        }
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        pipeline.ended_rank = Some(EndedRank { job: job.clone(), attempt, result, has_started: ran_for.is_some() });
        if let Some(message) = pipeline.rank_ended() {
            self.send(message);
        }
    }

    pub(super) fn apply_verdict(&mut self, lease: LeaseId, verdict: Verdict) {
        let Some(EndedRank { job, result, .. }) =
            self.pipelines.get_mut(&lease).and_then(|pipeline| pipeline.ended_rank.take())
        else {
            return;
        };
        match verdict {
            Verdict::Final => {
                self.add_final_result(lease, &job, result, Duration::ZERO);
                self.has_due_results = true;
            }
            Verdict::Retry { charged } => {
                let cause = if charged { Cause::Retry } else { Cause::Requeue };
                self.send(FromNode::GaveBack { lease, job: job.job, indexes: vec![result.index], cause });
            }
        }
    }

    fn add_final_result(&mut self, lease: LeaseId, job: &Arc<JobDefinition>, result: TaskResult, busy: Duration) {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        match &mut pipeline.finished {
            Some(finished) if finished.job.job == job.job && finished.weight < limits::BATCH_BYTES => {
                finished.weight += result.weight();
                finished.busy += busy;
                finished.results.push(result);
            }
            full => {
                match full.replace(Finished { job: job.clone(), weight: result.weight(), results: vec![result], busy })
                {
                    Some(Finished { job, results, busy, .. }) => {
                        self.reports.append(&job, lease, ReportBody::Results(results.into()), busy)
                    }
                    None => self.leases_with_held_results.push(lease),
                }
            }
        }
    }

    pub(super) fn move_all_results_to_reports(&mut self) {
        for lease in std::mem::take(&mut self.leases_with_held_results) {
            self.move_results_to_reports(lease);
        }
    }

    fn move_results_to_reports(&mut self, lease: LeaseId) {
        if let Some(Finished { job, results, busy, .. }) =
            self.pipelines.get_mut(&lease).and_then(|pipeline| pipeline.finished.take())
        {
            self.reports.append(&job, lease, ReportBody::Results(results.into()), busy);
        }
    }

    pub(super) fn stop(&mut self, job: JobId, tasks: &Selection<FxHashSet<u64>>, failure: &Failure) {
        for lease in self.pipelines.keys().copied().collect_vec() {
            self.stop_on(lease, job, tasks, failure);
        }
    }

    pub(super) fn stop_on(&mut self, lease: LeaseId, id: JobId, tasks: &Selection<FxHashSet<u64>>, failure: &Failure) {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        let is_selected = |index: u64| tasks.contains(index);
        if pipeline.running.as_ref().is_some_and(|running| running.job == id && is_selected(running.index))
            && pipeline.interrupt(failure)
        {
            self.actions.push(Action::Interrupt(lease));
        }
        if pipeline.has_handed_over(id, is_selected) {
            return self.actions.push(pipeline.defer(Deferred::Stop(id, tasks.clone(), failure.clone())));
        }
        let mut unstarted = Vec::new();
        for batch in pipeline.waiting.iter_mut().filter(|batch| batch.context.job.job == id) {
            let (stopped, kept): (Vec<_>, Vec<_>) = batch.tasks.drain(..).partition(|task| is_selected(task.index));
            batch.tasks = kept.into();
            unstarted.push((batch.context.job.clone(), stopped));
        }
        pipeline.waiting.retain(|batch| !batch.tasks.is_empty());
        self.has_due_results = true;
        for (job, tasks) in unstarted {
            let results = TaskResult::all_failed(tasks.iter().map(|task| task.index), failure.clone());
            for (task, result) in tasks.iter().zip(results) {
                self.record_result(lease, &job, task.attempt, result, None);
            }
        }
    }

    pub(super) fn give_back_waiting(&mut self, lease: LeaseId, cause: Cause) {
        let Some(pipeline) = self.pipelines.get_mut(&lease) else { return };
        if pipeline.handed > 0 {
            return self.actions.push(pipeline.defer(Deferred::GiveBack(cause)));
        }
        let waiting = std::mem::take(&mut pipeline.waiting);
        // Earlier results are sent first. If one came after the recall, the server would assume that the slow task had
        // finished.
        self.move_results_to_reports(lease);
        self.send_reports();
        for (job, batches) in &waiting.into_iter().chunk_by(|batch| batch.context.job.job) {
            let indexes = batches.flat_map(|batch| batch.tasks).map(|task| task.index).collect();
            self.send(FromNode::GaveBack { lease, job, indexes, cause: cause.clone() });
        }
    }
}

/// Returns `None` if the failure is the task's final state, or if the gang's verdict will decide that.
fn cause_to_give_back(job: &JobDefinition, task: &Task, failure: &Failure, need: Option<MemoryNeed>) -> Option<Cause> {
    let spec = &job.spec;
    match failure.kind {
        FailureKind::NodeLost | FailureKind::Preempted => (!spec.is_at_most_once()).then_some(Cause::Requeue),
        _ if spec.gang.is_some() => None,
        FailureKind::CannotStart => Some(Cause::CannotStart(failure.clone())),
        FailureKind::OutOfMemory if let Some(need) = need => {
            (!spec.is_at_most_once()).then(|| Cause::OutOfMemory(failure.clone(), need))
        }
        kind => spec.retries_after(kind, task.attempt).then_some(Cause::Retry),
    }
}
