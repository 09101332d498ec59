//! Lists what the node runs.

use super::{NodeState, pipeline::Pipeline};
use crate::{
    model::{JobId, Program, Time, inspection::Inspection, shorten},
    wire::{
        api::{RunningTask, running_task::Kind},
        values::duration_to,
    },
};

const ITEM_BYTES: usize = 200;

impl NodeState {
    pub fn running_tasks(&self, about: &Inspection, now: Time) -> Vec<RunningTask> {
        let on_this_node = |kind: Kind, pid: Option<u32>, since: Time| RunningTask {
            kind: kind.into(),
            node_id: self.node.to_string(),
            node_name: self.spec.name.clone(),
            pid: pid.unwrap_or(0),
            age: duration_to(Some(now.saturating_sub(since))),
            memory_bytes: pid.map_or(0, |pid| self.memory.of(pid)),
            ..RunningTask::default()
        };
        let tasks = self.pipelines.values().filter(|pipeline| pipeline.member.is_none()).filter_map(|pipeline| {
            let task = pipeline.running.as_ref().filter(|task| about.is_about(task.job, task.index))?;
            Some(RunningTask {
                id: task.job.to_string(),
                name: self.jobs.get(&task.job)?.spec.display_name(),
                index: task.index,
                item: shorten(&String::from_utf8_lossy(task.item.as_deref().unwrap_or_default()), ITEM_BYTES),
                attempt: task.attempt,
                ..on_this_node(Kind::Task, pipeline.pid, task.started)
            })
        });
        let mut all: Vec<_> = tasks.collect();
        for member in self.members.values().filter(|member| !member.has_ended()) {
            let (actor, index, attempt, spec) = member.identity();
            if !about.is_about(JobId(actor.0), index.into()) {
                continue;
            }
            let mut calls = member.running_calls();
            calls.extend(member.pool_lease().and_then(|lease| self.pool_call(self.pipelines.get(&lease)?)));
            let idle = calls.is_empty().then(|| (Kind::Actor, String::new(), member.started()));
            let rows = calls.into_iter().map(|(method, since)| (Kind::Call, method, since)).chain(idle);
            all.extend(rows.map(|(kind, item, since)| RunningTask {
                id: actor.to_string(),
                name: spec.display_name(),
                index: index.into(),
                item,
                attempt,
                ..on_this_node(kind, member.own_process(), since)
            }));
        }
        all
    }

    /// Returns the method that a pool's member is running, and since when.
    fn pool_call(&self, pipeline: &Pipeline) -> Option<(String, Time)> {
        let call = pipeline.running.as_ref()?;
        let Program::Method { name, .. } = &self.jobs.get(&call.job)?.spec.program else { return None };
        Some((format!("{name} of item {}", call.index), call.started))
    }
}
