//! Which work is ended when the node runs out of memory, and what is said of it.

use bytesize::ByteSize;
use rustc_hash::FxHashMap;

use super::{Action, Assignment, NodeState};
use crate::model::{
    Failure, FailureKind, JobId, LeaseId,
    messages::{FromNode, MemoryNeed},
};

#[derive(Default)]
pub struct Memory {
    /// What each process tree used when it was last measured, by the id of its leader.
    used: FxHashMap<u32, u64>,
    /// The most that the server has been told of for a task of each job.
    peaks: FxHashMap<JobId, u64>,
    is_short: bool,
}

impl Memory {
    pub fn of(&self, pid: u32) -> u64 {
        self.used.get(&pid).copied().unwrap_or(0)
    }
}

/// A running task or a member, with a process of its own.
#[derive(Clone, Copy)]
struct Work {
    lease: LeaseId,
    pid: u32,
    booked: u64,
    used: u64,
    is_actor: bool,
    /// It is being ended for lack of memory already.
    is_ending: bool,
}

impl NodeState {
    pub fn note_process(&mut self, lease: LeaseId, pid: u32) {
        if let Some(pipeline) = self.pipelines.get_mut(&lease) {
            pipeline.pid = Some(pid);
        }
    }

    fn works(&self) -> impl Iterator<Item = Work> {
        let tasks =
            self.pipelines.values().filter_map(|it| Some((&it.grant, it.pid?, false, it.running.as_ref()?.grace)));
        let members = self.members.values().filter_map(|it| Some((&it.grant, it.own_process()?, true, it.grace)));
        tasks.chain(members).map(|(grant, pid, is_actor, grace)| Work {
            lease: grant.lease,
            pid,
            booked: grant.memory_bytes,
            used: self.memory.of(pid),
            is_actor,
            is_ending: grace.is_zero(),
        })
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.works().map(|work| work.pid)
    }

    pub fn note_memory(&mut self, used: FxHashMap<u32, u64>) {
        self.memory.used = used;
        self.memory.peaks.retain(|job, _| self.jobs.contains_key(job));
        let tasks = self.pipelines.values().filter_map(|it| Some((it.running.as_ref()?.job, self.memory.of(it.pid?))));
        for (job, bytes) in tasks.collect::<Vec<_>>() {
            let peak = self.memory.peaks.entry(job).or_default();
            // Slight growth is not worth a message.
            if bytes > *peak + *peak / 50 {
                *peak = bytes;
                self.send(FromNode::PeakMemory(job, bytes));
            }
        }
    }

    pub fn set_short_of_memory(&mut self, is_short: bool) {
        self.memory.is_short = is_short;
    }

    /// A node that runs nothing else takes a task all the same, since waiting would free no memory.
    pub fn must_wait_for_memory(&self, task: &Assignment) -> bool {
        self.memory.is_short && !task.is_handed_over && self.works().any(|work| work.lease != task.context.grant.lease)
    }

    /// Ends the work that is furthest over its booking. Work within its booking goes last, and actors after tasks.
    ///
    /// Nothing is ended while an earlier victim still has its memory, or if all of the work together has less than is
    /// `lacking`. Something else on the machine has then taken it.
    pub fn end_work_for_memory(&mut self, lacking: u64) -> Option<Failure> {
        if self.works().any(|work| work.is_ending) || self.works().map(|work| work.used).sum::<u64>() < lacking {
            return None;
        }
        let order = |it: &Work| (it.used > it.booked, !it.is_actor, it.used.saturating_sub(it.booked), it.used);
        let victim = self.works().filter(|work| work.used > 0).max_by_key(order)?;
        let failure = self.end_for_memory(victim, victim.used, "which");
        self.actions.push(if victim.is_actor {
            Action::WakeMember(victim.lease)
        } else {
            Action::Interrupt(victim.lease)
        });
        Some(failure)
    }

    /// The kernel has ended the lease's process.
    pub fn note_kernel_kill(&mut self, lease: LeaseId) {
        let Some(victim) = self.works().find(|work| work.lease == lease) else { return };
        // It may have grown much since it was measured. The kernel picks the largest, which has at least an even share.
        let count = self.works().count() as u64;
        let even_share = if count > 1 { self.spec.resources.memory_bytes() / count } else { 0 };
        self.end_for_memory(victim, victim.used.max(even_share), "which the kernel picked. It");
    }

    fn end_for_memory(&mut self, victim: Work, estimate: u64, subject: &str) -> Failure {
        let [booked, used] = [victim.booked, victim.used].map(ByteSize);
        let (node, kind) = (&self.spec.name, if victim.is_actor { "actor" } else { "task" });
        let usage = if victim.used == 0 { "grew too fast to be measured".into() } else { format!("used {used}") };
        let failure = FailureKind::OutOfMemory.because(format!(
            "node {node} ran out of memory and ended this {kind}, {subject} had booked {booked} and {usage}"
        ));
        let had_neighbours = self.works().count() > 1;
        // It had probably not stopped growing. With neighbours, having this node to itself may be all that it needs.
        let most = if had_neighbours { self.spec.resources.memory_bytes() } else { u64::MAX };
        let need = MemoryNeed { bytes: (estimate + estimate / 4).next_multiple_of(1 << 20).min(most), had_neighbours };
        if let Some(member) = self.members.get_mut(&victim.lease) {
            member.kill(Some(failure.clone()));
        } else if let Some(pipeline) = self.pipelines.get_mut(&victim.lease)
            && pipeline.interrupt(&failure)
            && let Some(running) = &mut pipeline.running
        {
            running.memory_need = Some(need);
        }
        failure
    }
}
