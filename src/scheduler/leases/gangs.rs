//! Gangs: all ranks start together, and their results are final or retried together.
//!
//! An ended rank's result stays with its agent until the verdict, and the verdict follows from what nodes hold and what
//! is queued. So a server that takes over in the middle comes to the same one.

use itertools::Itertools;

use super::{KeyId, lease::RankState};
use crate::{
    model::{
        Failure, FailureKind, JobId, LeaseId, NodeId,
        messages::{Rank, ToNode, Verdict},
    },
    scheduler::{Scheduler, pool::Presence},
};

impl Scheduler {
    /// Keeps the leases while the agent of rank 0 finds a port.
    pub(super) fn assemble_gang(&mut self, key: KeyId, leases: Vec<LeaseId>) {
        let entry = self.leases.entry_mut(key);
        self.effects.nodes.send(entry.leases[&leases[0]].node, ToNode::FindPort(leases[0]));
        entry.assembling = leases;
    }

    fn is_assembled(&self, key: KeyId) -> bool {
        let entry = &self.leases.entries[&key];
        let is_usable = |id| {
            entry
                .leases
                .get(id)
                .is_some_and(|lease| !lease.is_retiring && self.nodes[&lease.node].presence() == Presence::Open)
        };
        entry.queue.len() == entry.assembling.len() && entry.assembling.iter().all(is_usable)
    }

    pub(in crate::scheduler) fn launch_gang(&mut self, master: NodeId, first: LeaseId, port: u32) {
        let is_first =
            self.leases.entry_on(master, first).is_some_and(|entry| entry.assembling.first() == Some(&first));
        let Some(key) = self.leases.homes.get(&first).copied().filter(|key| is_first && self.is_assembled(*key)) else {
            return;
        };
        let entry = self.leases.entry_mut(key);
        let (Some((job, _)), leases) = (entry.key.gang, std::mem::take(&mut entry.assembling)) else { return };
        let tasks = entry.queue.remove(job, None);
        let attempt = tasks.iter().map(|task| task.attempt).max().unwrap_or(1);

        let nodes = leases.iter().map(|id| entry.leases[id].node).collect_vec();
        let ranks_on = nodes.iter().copied().zip(0..).into_group_map();
        let group_ranks: rustc_hash::FxHashMap<_, _> = nodes.iter().unique().zip(0..).collect();
        let devices = leases.iter().map(|id| entry.leases[id].share.devices.clone()).collect_vec();
        for ((id, node), mut task) in leases.iter().zip(&nodes).zip(tasks) {
            let here: &Vec<usize> = &ranks_on[node];
            let rank = Rank {
                local_rank: here.partition_point(|rank| (*rank as u64) < task.index) as u32,
                local_world_size: here.len() as u32,
                group_rank: group_ranks[node],
                master_address: self.nodes[&master].spec.advertise.clone(),
                master_port: port,
                devices: here.iter().flat_map(|rank| devices[*rank].clone()).unique().collect(),
            };
            task.attempt = attempt;
            self.send_tasks(key, *id, job, vec![task], None, Some(rank.into()));
            if let Some(lease) = self.leases.lease_mut(*id) {
                lease.is_retiring = true;
            }
        }
    }

    pub(in crate::scheduler) fn rank_ended(&mut self, node: NodeId, id: LeaseId, failure: Option<Failure>) {
        if let Some(entry) = self.leases.entry_on(node, id) {
            if let Some(lease) = entry.leases.get_mut(&id) {
                lease.rank = RankState::Ended(failure);
            }
            self.leases.touch(id);
        }
    }

    pub(super) fn attend_to_gang(&mut self, key: KeyId, id: JobId) {
        if !self.leases.entries[&key].assembling.is_empty() && !self.is_assembled(key) {
            std::mem::take(&mut self.leases.entry_mut(key).assembling)
                .into_iter()
                .for_each(|lease| self.end_lease(lease));
        }
        let Some(job) = self.jobs.get(&id).filter(|job| job.unsettled.is_none()) else { return };
        let entry = self.leases.entry_mut(key);
        // Once any rank's result is final, the gang cannot run again.
        let (is_spent, is_short) = (job.ended.total() > 0, !entry.queue.is_empty());
        let ranks = entry.leases.iter_mut().filter(|(_, lease)| !lease.pipeline.is_empty());
        let mut ranks = ranks.sorted_by_key(|(id, _)| **id).collect_vec();
        if ranks.is_empty() {
            if !is_spent && entry.leases.is_empty() {
                return self.move_gang_to_fit_nodes(id);
            }
            let left = if is_spent { entry.queue.remove(id, None) } else { Vec::new() };
            return self.fail_tasks(
                id,
                left,
                FailureKind::NodeLost.because("its gang lost a rank and could not start again"),
            );
        }
        let failures = ranks.iter().filter_map(|(_, lease)| match &lease.rank {
            RankState::Ended(Some(failure)) | RankState::Judged(Some(failure)) => {
                Some((failure.kind, lease.pipeline[0].1.clone(), lease.node))
            }
            _ => None,
        });
        let culprits = failures.filter(|(kind, ..)| !kind.is_interruption()).collect_vec();

        if ranks.iter().any(|(_, lease)| lease.rank == RankState::Running) {
            let why = match culprits.first() {
                Some((_, task, _)) => format!("stopped because rank {} failed", task.index),
                None if is_short || job.ended.unsuccessful() > 0 => "stopped because its gang lost a rank".into(),
                None => return,
            };
            let unstopped = ranks
                .iter_mut()
                .filter(|(_, lease)| !lease.rank_stop_sent)
                .update(|(_, lease)| lease.rank_stop_sent = true);
            for node in unstopped.map(|(_, lease)| lease.node).unique() {
                self.effects.nodes.send(
                    node,
                    ToNode::Stop { job: id, indexes: Vec::new(), failure: FailureKind::Cancelled.because(&why) },
                );
            }
            return;
        }
        // Were a node that is away lost after the verdict, the other ranks' results would be final without its own.
        if ranks.iter().any(|(_, lease)| !self.nodes[&lease.node].has_reported) {
            return;
        }
        let earns_retry = culprits
            .iter()
            .any(|(kind, task, _)| kind.is_retried_by(&job.spec) && job.spec.has_retry_after(task.attempt));
        let unstarted = culprits.iter().filter(|(kind, ..)| *kind == FailureKind::CannotStart);
        let unfit_nodes = unstarted.map(|(.., node)| *node).collect_vec();
        let has_run = unfit_nodes.len() < ranks.len();
        let may_retry = !is_spent && job.stopped.is_none() && !(job.spec.is_at_most_once() && has_run);
        let ranks = ranks.into_iter().map(|(id, _)| *id).collect_vec();
        let verdict = match () {
            _ if !may_retry => Verdict::Final,
            _ if is_short || self.avoid_nodes_for_gang(id, &unfit_nodes) => Verdict::Retry { charged: false },
            _ if earns_retry => Verdict::Retry { charged: true },
            _ => Verdict::Final,
        };
        for id in ranks {
            let lease = self.leases.lease_mut(id).expect("it is a lease of the gang");
            if let RankState::Ended(failure) = &mut lease.rank {
                lease.rank = RankState::Judged(failure.take());
                self.effects.nodes.send(lease.node, ToNode::Verdict(id, verdict));
            }
        }
    }
}
