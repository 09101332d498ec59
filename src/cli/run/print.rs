//! What the printer is given.

use bytes::Bytes;

use crate::model::{OutputChunk, TaskResult, limits};

pub enum Print {
    Output(OutputChunk),
    /// A result, with its task's item.
    Finished(TaskResult, Bytes),
}

impl Print {
    pub fn weight(&self) -> usize {
        match self {
            Self::Output(chunk) => chunk.data.len() + limits::TASK_OVERHEAD_BYTES,
            Self::Finished(result, item) => result.weight() + item.len(),
        }
    }

    /// The last parts of stdout and stderr, which come with a finished task's result.
    fn ends(&self) -> impl Iterator<Item = &Bytes> {
        let detail = if let Self::Finished(result, _) = self { result.detail.as_deref() } else { None };
        detail.into_iter().flat_map(|detail| [&detail.stdout, &detail.stderr]).filter(|end| !end.is_empty())
    }

    pub fn has_output(&self) -> bool {
        !matches!(self, Self::Finished(result, _) if result.value.is_empty()) || self.ends().next().is_some()
    }

    pub fn leaves_line_open(&self) -> bool {
        self.ends().any(|end| !end.ends_with(b"\n"))
    }
}
