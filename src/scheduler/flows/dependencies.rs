//! A detached job waits for others to succeed. Until then it is only stored, and books nothing.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    model::{Failure, FailureKind, JobId, JobSpec, Result},
    scheduler::Scheduler,
};

impl Scheduler {
    /// Refuses now what would be refused once the wait is over, as far as that can be known.
    pub(super) fn check_dependent(&self, spec: &JobSpec) -> Result<()> {
        spec.after.iter().try_for_each(|awaited| self.detached.get(*awaited).map(drop))?;
        self.check_upload(spec)?;
        self.check_group(spec, None)
    }

    /// Starts or cancels the jobs that wait for one that has ended.
    pub(super) fn review_dependents(&mut self) {
        for id in self.detached.awaited().collect_vec() {
            self.review_dependents_of(id);
        }
    }

    pub(super) fn review_dependents_of(&mut self, id: JobId) {
        let has_succeeded = match self.detached.find(id) {
            Some(job) if job.record.finished.is_none() => return,
            Some(job) => job.ended.unsuccessful() == 0,
            None => false,
        };
        for dependent in self.detached.dependents_of(id).collect_vec() {
            let mut spec = JobSpec::clone(&self.detached.find(dependent).expect("it is stored").record.spec);
            spec.after.retain(|other| *other != id);
            if !has_succeeded {
                self.fail_if_waiting(dependent, FailureKind::Cancelled.because(format!("{id} did not succeed")));
            } else if spec.after.is_empty() {
                self.start_dependent(dependent, spec);
            } else {
                self.detached.replace_spec(dependent, Arc::new(spec), None, &mut self.effects);
            }
        }
    }

    fn start_dependent(&mut self, id: JobId, spec: JobSpec) {
        match self.admit(id, None, Arc::new(spec), false) {
            Ok(spec) => {
                self.detached.replace_spec(id, spec, None, &mut self.effects);
                self.start_detached(id, self.effects.latest_commit(), false);
            }
            Err(error) => self.fail_if_waiting(id, FailureKind::Refused.because(error.message)),
        }
    }

    /// Fails every task of a job that waits for others.
    pub(super) fn fail_if_waiting(&mut self, id: JobId, failure: Failure) {
        if let Some(job) = self.detached.find(id).filter(|job| job.record.waits_for_others()) {
            let spec = JobSpec { after: Vec::new(), ..JobSpec::clone(&job.record.spec) };
            self.detached.replace_spec(id, Arc::new(spec), Some(failure), &mut self.effects);
            self.start_detached(id, self.effects.latest_commit(), false);
        }
    }
}
