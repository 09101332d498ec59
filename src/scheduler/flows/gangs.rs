//! Gangs are launched, stopped and given their verdict. `leases::gang` has the rules.

use crate::{
    model::{
        FailureKind, JobId, LeaseId, NodeId, Selection,
        messages::{ToNode, Verdict},
    },
    scheduler::{
        Scheduler,
        ids::KeyId,
        leases::{GangStep, Round},
        outbox::NO_WRITE,
    },
};

impl Scheduler {
    /// Keeps the gang's new leases while the agent of rank 0 looks for a free port.
    pub(super) fn assemble_gang(&mut self, key: KeyId, leases: Vec<LeaseId>) {
        let master = self.leases.lease(leases[0]).expect("the lease has just started").place.node;
        self.effects.send(master, ToNode::FindPort(leases[0]));
        self.leases.wait_for_port(key, leases);
    }

    pub(super) fn launch_gang(&mut self, master: NodeId, first: LeaseId, port: u32) {
        self.leases.launch_gang(master, first, &self.nodes[master].spec.advertise, port, self.now);
        self.apply_lease_actions();
    }

    pub(super) fn is_finished_gang(&self, id: JobId) -> bool {
        self.jobs[id].have_all_ranks_ended() && !self.leases.has_in_flight(id)
    }

    pub(super) fn review_gang(&mut self, key: KeyId, id: JobId) {
        self.leases.end_leases_of_unusable_gang(key);
        self.apply_lease_actions();
        let Some(job) = self.jobs.get(id).filter(|job| !job.is_recovering()) else { return };
        match self.leases.review_gang(key, id, job.ended) {
            GangStep::Wait => {}
            GangStep::Relocate => self.move_gang_to_usable_nodes(id),
            GangStep::Abandon(ranks) => {
                self.fail_tasks(
                    id,
                    ranks,
                    FailureKind::NodeLost.because("its gang lost a rank and could not start again"),
                );
            }
            GangStep::Stop { nodes, failure } => {
                for node in nodes {
                    let stop = ToNode::Stop { job: id, tasks: Selection::All, failure: failure.clone() };
                    self.effects.send_after(NO_WRITE, node, stop);
                }
            }
            GangStep::Judge(round) => self.send_verdict(key, id, &round),
        }
    }

    fn send_verdict(&mut self, key: KeyId, id: JobId, round: &Round) {
        // The verdict waits until every rank's node is reconciled. If a node that is away were lost after the verdict,
        // the other ranks' results would be final while its rank had none.
        if round.nodes.iter().any(|node| !self.nodes[*node].is_reconciled) {
            return;
        }
        let job = &self.jobs[id];
        // Once any rank's result is final, the gang cannot run again.
        let verdict = if job.ended.total() == 0 && job.stop().is_none() && round.may_repeat(&job.spec) {
            let can_move = !round.lacks_rank() && self.try_avoid_nodes(id, &round.nodes_that_cannot_start());
            round.verdict(&self.jobs[id].spec, can_move)
        } else {
            Verdict::Final
        };
        for (lease, node) in self.leases.take_unjudged(key) {
            self.effects.send(node, ToNode::Verdict(lease, verdict));
        }
    }
}
