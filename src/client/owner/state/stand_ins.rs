//! Which job stands in for which, to carry its late tasks.

use rustc_hash::FxHashMap;

use crate::model::JobId;

#[derive(Default)]
pub struct StandIns {
    by_job: FxHashMap<JobId, JobId>,
    jobs: FxHashMap<JobId, JobId>,
    count: u64,
}

impl StandIns {
    pub fn is_stand_in(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub fn job_of(&self, stand_in: JobId) -> Option<JobId> {
        self.jobs.get(&stand_in).copied()
    }

    pub fn get(&self, job: JobId) -> Option<JobId> {
        self.by_job.get(&job).copied()
    }

    pub fn get_or_add(&mut self, job: JobId) -> JobId {
        *self.by_job.entry(job).or_insert_with(|| {
            // A job's id is random, so this one is too. It is new each time, since the server may still know the last.
            self.count += 1;
            let id = JobId((job.0 ^ self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15)).max(1));
            self.jobs.insert(id, job);
            id
        })
    }

    pub fn remove(&mut self, stand_in: JobId) {
        if let Some(job) = self.jobs.remove(&stand_in) {
            self.by_job.remove(&job);
        }
    }
}
