//! How much an owner may have at the server. Large contexts have a budget of their own, so that a job whose context
//! alone takes the whole credit can still send tasks, and holds up no job with a small one.

use crate::model::limits;

#[derive(Default)]
pub struct Credit {
    limit: usize,
    /// Unfinished tasks, and the small contexts of their jobs.
    tasks: usize,
    large_contexts: usize,
}

pub fn is_large(context_bytes: usize) -> bool {
    context_bytes > limits::BATCH_BYTES
}

impl Credit {
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub fn allows_tasks(&self) -> bool {
        self.tasks < self.limit
    }

    pub fn allows_large_context(&self) -> bool {
        self.large_contexts < self.limit
    }

    pub fn charge(&mut self, Usage { tasks, context }: Usage) {
        self.tasks += tasks;
        *self.budget_for(context) += context;
    }

    pub fn release(&mut self, Usage { tasks, context }: Usage) {
        self.tasks -= tasks;
        *self.budget_for(context) -= context;
    }

    fn budget_for(&mut self, context_bytes: usize) -> &mut usize {
        if is_large(context_bytes) { &mut self.large_contexts } else { &mut self.tasks }
    }

    #[cfg(test)]
    pub fn used(&self) -> usize {
        self.tasks + self.large_contexts
    }
}

/// What one job has at the server, in bytes.
#[derive(Clone, Copy)]
pub struct Usage {
    pub tasks: usize,
    /// This is 0 while the job has no task at the server, so that an idle open job holds up no other job.
    pub context: usize,
}
