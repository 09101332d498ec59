//! Jobs are admitted, and their tasks are queued.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;

use crate::{
    model::{
        Bundle, ErrorKind, Failure, FailureKind, Gang, GroupId, GroupRequest, GroupSpec, JobId, JobSpec, OutcomeCounts,
        OwnerId, Recipient, Result, Task, limits, records::GroupRecord,
    },
    scheduler::{
        Commit, Scheduler,
        capacity::Subject,
        groups::{NodeNeeds, check_fits},
        ids::PoolId,
        jobs::{JobState, NewJob, Stop},
        key::SchedulingKey,
        outbox::NO_WRITE,
    },
};

impl Scheduler {
    /// `ended` is the owner's count of the tasks that ended under earlier servers.
    pub(super) fn open_job(&mut self, owner: OwnerId, id: JobId, spec: Result<Arc<JobSpec>>, ended: OutcomeCounts) {
        self.owners.note_opened(owner, id);
        match self.jobs.get(id) {
            Some(job) if job.owner() == Some(owner) => return self.jobs.count_earlier(id, ended),
            None if self.detached.find(id).is_none() => {}
            _ => return self.end_owner(owner, "it opened a job with the id of another"),
        }
        let is_recovering = self.owners.is_recovering(owner);
        let admitted = spec.clone().and_then(|spec| {
            let bytes = self.jobs.of_owner(owner).context_bytes + spec.context.len();
            limits::check(
                "bytes in the contexts of this client's open jobs; close some",
                bytes,
                limits::OWNER_CONTEXT_BYTES,
            )?;
            self.admit(id, Some(owner), spec, is_recovering)
        });
        // A refused job is kept, so that each of its tasks gets the refusal as its result.
        let (spec, refusal) = match admitted {
            Ok(spec) => (spec, None),
            Err(error) if error.kind == ErrorKind::GroupRemoved => {
                (spec_of_refused(spec), Some(Failure::group_removed()))
            }
            Err(error) => (spec_of_refused(spec), Some(FailureKind::Refused.because(error.message))),
        };
        let job = NewJob {
            state: self.first_state(&spec, refusal),
            spec,
            recipient: Recipient::Owner(owner),
            is_recovering,
            submitted: self.now,
            stored_by_commit: NO_WRITE,
            ended: OutcomeCounts::default(),
        };
        self.jobs.insert(id, job);
        self.jobs.count_earlier(id, ended);
        self.stop_if_past_failure_limit(id);
    }

    /// A new job is open, unless it comes with a failure for its tasks or its group or actor is gone.
    pub(super) fn first_state(&self, spec: &JobSpec, failure: Option<Failure>) -> JobState {
        let removal = self.group_removal(spec);
        if let Some(failure) = spec.program.actor().and_then(|pool| self.pool_refusal(pool)) {
            return JobState::Stopping(Stop { failure, stored_by_commit: self.effects.latest_commit() });
        }
        match failure.or_else(|| removal.map(|_| Failure::group_removed())) {
            Some(failure) => JobState::Stopping(Stop { failure, stored_by_commit: removal.unwrap_or(NO_WRITE) }),
            None => JobState::Open,
        }
    }

    /// If the job's group is gone, returns a commit that includes its removal.
    pub(super) fn group_removal(&self, spec: &JobSpec) -> Option<Commit> {
        spec.group.filter(|group| self.groups.live(*group).is_none()).map(|_| self.effects.latest_commit())
    }

    /// Checks that the job can run, and makes a group for a gang that has none. Returns the spec with that group.
    pub(super) fn admit(
        &mut self,
        id: JobId,
        owner: Option<OwnerId>,
        mut spec: Arc<JobSpec>,
        is_recovering: bool,
    ) -> Result<Arc<JobSpec>> {
        if !spec.after.is_empty() {
            return Err(ErrorKind::Invalid.because("only a detached job can wait for other jobs"));
        }
        self.check_upload(&spec)?;
        if let (Some(gang), None) = (spec.gang, spec.group) {
            let group = self.group_for_gang(id, owner, &spec, gang)?;
            Arc::make_mut(&mut spec).group = Some(group);
        }
        self.check_group(&spec, owner)?;
        if spec.group.is_none() && spec.fail_if_infeasible && !is_recovering {
            let demand = self.demand_for(&SchedulingKey::new(id, &spec, owner));
            if let Some(reason) = self.pools.cluster().refusal(&demand, Subject::TaskOnNode, &[]) {
                return Err(ErrorKind::Infeasible.because(format!("the job {reason}")));
            }
        }
        Ok(spec)
    }

    /// The job's id is the request id, so a gang that is opened again after a restart finds the group that it had.
    fn group_for_gang(&mut self, id: JobId, owner: Option<OwnerId>, spec: &JobSpec, gang: Gang) -> Result<GroupId> {
        if let Some(group) = self.groups.created_by(&id.to_string()) {
            return Ok(group);
        }
        let bundle = Bundle { resources: spec.resources.trimmed(), selector: spec.selector.clone() };
        let bundles = vec![bundle; gang.size as usize];
        let request = GroupRequest {
            spec: GroupSpec {
                strategy: gang.strategy,
                bundles,
                priority: spec.priority,
                namespace: spec.namespace.clone(),
                preemptible: spec.preemptible,
                ..GroupSpec::default()
            },
            current: self.leases.ancestors(owner).find_map(|(_, lease)| lease.place.pool.group()),
            inherit: false,
            owner,
            request_id: Some(id.to_string()),
            fail_if_infeasible: spec.fail_if_infeasible,
        };
        self.create_group(request, Some(id), NodeNeeds::of_gang(spec, Default::default()))
    }

    pub(super) fn check_upload(&self, spec: &JobSpec) -> Result<()> {
        spec.environment.upload.map_or(Ok(()), |upload| self.uploads.pieces(upload).map(drop))
    }

    /// Checks that the job's group is there, if it has one, and that its tasks fit.
    pub(super) fn check_group(&self, spec: &JobSpec, owner: Option<OwnerId>) -> Result<()> {
        let Some(group) = spec.group else { return Ok(()) };
        self.check_fits_group(spec, owner, &self.groups[self.groups.live_id(&group.into())?].record)
    }

    pub(super) fn check_fits_group(&self, spec: &JobSpec, owner: Option<OwnerId>, record: &GroupRecord) -> Result<()> {
        let places = self.leases.ancestors(owner).map(|(_, lease)| &lease.place);
        let in_group = places.filter(|place| place.pool == PoolId::Group(record.id));
        check_fits(spec, record, &in_group.map(|place| (place.slot, &place.share)).collect_vec())
    }

    pub(super) fn submit_tasks(&mut self, id: JobId, tasks: Vec<Task>) {
        if self.jobs[id].is_closed() {
            return;
        }
        let mut tasks = self.jobs.accept(id, tasks);
        self.counters.counts.submitted += tasks.len() as u64;
        let ranks = self.jobs[id].spec.gang.map_or(u64::MAX, |gang| gang.size.into());
        let first_extra = tasks.partition_point(|task| task.index < ranks);
        let extra = tasks[first_extra..].to_vec();
        if self.jobs[id].is_recovering() {
            self.jobs.keep_until_recovered(id, tasks);
        } else {
            tasks.truncate(first_extra);
            self.enqueue(id, tasks);
        }
        if !extra.is_empty() {
            self.fail_tasks(id, extra, FailureKind::Refused.because("a gang takes one task for each rank"));
        }
    }

    /// Queues tasks that no node holds, unless they were cancelled meanwhile.
    pub(super) fn enqueue(&mut self, id: JobId, mut tasks: Vec<Task>) {
        let job = &self.jobs[id];
        if job.is_recovering() {
            // These came from a node, without payloads. The owner's copies are queued when the recovery is finished.
            return self.jobs.note_attempts(id, &tasks);
        }
        if let Some(stop) = job.stop() {
            return self.fail_tasks(id, tasks, stop.failure.clone());
        }
        let mut cancelled = Vec::new();
        if job.has_cancelled_tasks() {
            cancelled.extend(tasks.extract_if(.., |task| !job.may_start(task.index)));
        }
        if !tasks.is_empty() {
            let key = self.key_for(id);
            self.leases.enqueue(key, id, tasks);
        }
        if !cancelled.is_empty() {
            self.fail_tasks(id, cancelled, Failure::cancelled());
        }
    }
}

/// Keeps a refused job's spec without its context. The job may have leases from an earlier server, and the spec says
/// what they hold.
fn spec_of_refused(spec: Result<Arc<JobSpec>>) -> Arc<JobSpec> {
    Arc::new(
        spec.map_or_else(|_| JobSpec::handler(""), |spec| JobSpec { context: Bytes::new(), ..JobSpec::clone(&spec) }),
    )
}
