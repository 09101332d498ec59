//! Questions about running work, which the nodes answer. `inspection.proto` documents them.

use super::JobId;

#[derive(Clone, Debug)]
pub struct Inspection {
    /// The answer names the question by this.
    pub read: u64,
    /// `None` means all work. An actor is named by a job id with its number.
    pub ids: Option<Vec<JobId>>,
    pub index: Option<u64>,
    pub question: Question,
}

#[derive(Clone, Copy, Debug)]
pub enum Question {
    Tasks { limit: usize, with_stacks: bool },
    Logs { after: u64, most_bytes: usize },
}

impl Inspection {
    pub fn is_about(&self, id: JobId, index: u64) -> bool {
        self.ids.as_ref().is_none_or(|ids| ids.contains(&id)) && self.index.is_none_or(|wanted| wanted == index)
    }
}
