//! Questions about running work on the wire, and the order of the answers.

use std::cmp::Reverse;

use super::{
    api::{self, inspection, running_task::Kind},
    values::required,
};
use crate::model::{
    Error, JobId, Result,
    inspection::{Inspection, Question},
};

impl From<Inspection> for api::Inspection {
    fn from(Inspection { read, ids, index, question }: Inspection) -> Self {
        let question = match question {
            Question::Tasks { limit, with_stacks } => {
                inspection::Question::Tasks(inspection::Tasks { limit: limit as u32, stacks: with_stacks })
            }
            Question::Logs { after, most_bytes } => {
                inspection::Question::Logs(inspection::Logs { after, most_bytes: most_bytes as u64 })
            }
        };
        Self { read, ids: ids.into_iter().flatten().map(|id| id.0).collect(), index, question: Some(question) }
    }
}

impl TryFrom<api::Inspection> for Inspection {
    type Error = Error;

    fn try_from(api::Inspection { read, ids, index, question }: api::Inspection) -> Result<Self> {
        let question = match required(question, "the question")? {
            inspection::Question::Tasks(it) => Question::Tasks { limit: it.limit as usize, with_stacks: it.stacks },
            inspection::Question::Logs(it) => Question::Logs { after: it.after, most_bytes: it.most_bytes as usize },
        };
        Ok(Self { read, ids: (!ids.is_empty()).then(|| ids.into_iter().map(JobId).collect()), index, question })
    }
}

impl api::RunningTask {
    /// Keeps the first `limit` in order. Idle actors come last, since they are old and seldom what somebody looks for.
    pub(crate) fn keep_oldest(tasks: &mut Vec<Self>, limit: usize) {
        tasks.sort_by_key(|task| (task.kind() == Kind::Actor, Reverse(task.age.map(|age| (age.seconds, age.nanos)))));
        tasks.truncate(limit);
    }
}
