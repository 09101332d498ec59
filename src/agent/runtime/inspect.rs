//! Answers the server's questions about running work.

use itertools::Itertools;
use prost::Message;
use rustc_hash::FxHashMap;

use super::node::Node;
use crate::{
    agent::os::stack::StackFile,
    model::{
        inspection::{Inspection, Question},
        messages::FromNode,
    },
    wire::api::{InspectionAnswer, RunningTask},
};

impl Node {
    /// This may block, while it waits for stacks.
    pub(super) fn inspect(&self, about: &Inspection) {
        let answer = match about.question {
            Question::Logs { after, most_bytes } => self.setup.logs.read(about, after, most_bytes),
            Question::Tasks { limit, with_stacks } => {
                let mut tasks = self.locked.lock().state.running_tasks(about, self.now());
                let total = tasks.len() as u64;
                RunningTask::keep_oldest(&mut tasks, limit);
                if with_stacks {
                    self.add_stacks(&mut tasks);
                }
                InspectionAnswer { tasks, total, ..InspectionAnswer::default() }
            }
        };
        self.update(|state| state.send(FromNode::Data { read: about.read, data: Ok(answer.encode_to_vec().into()) }));
    }

    fn add_stacks(&self, tasks: &mut [RunningTask]) {
        // Concurrent calls share a process.
        let pids = tasks.iter().map(|task| task.pid).unique().collect_vec();
        let folder = self.setup.directory.stacks_folder();
        let stacks = StackFile::request_all(&pids.iter().map(|pid| StackFile::of(&folder, *pid)).collect_vec());
        let by_pid: FxHashMap<_, _> = pids.into_iter().zip(stacks).collect();
        for task in tasks {
            match &by_pid[&task.pid] {
                Ok(stack) => task.stack.clone_from(stack),
                Err(why) => task.stack_error = why.to_string(),
            }
        }
    }
}
