//! Teardown goes through a queue, so that no call deletes a job or an owner that its caller is working on.

use super::Scheduler;
use crate::model::{Failure, JobId, OwnerId};

pub enum Cleanup {
    StopJob(JobId, Failure),
    CloseJob(JobId),
    /// Forget the job if nothing needs it any more.
    ForgetJob(JobId),
    EndOwner(OwnerId, &'static str),
}

impl Scheduler {
    /// Every event ends with this, before its reply takes the latest commit.
    pub(super) fn clean_up(&mut self) {
        while let Some(cleanup) = self.cleanups.pop_front() {
            match cleanup {
                Cleanup::StopJob(job, failure) => self.stop_job(job, failure, 0),
                Cleanup::CloseJob(job) => self.close_job(job),
                Cleanup::ForgetJob(job) => self.forget_job_if_done(job),
                Cleanup::EndOwner(owner, why) => self.end_owner(owner, why),
            }
        }
    }
}
