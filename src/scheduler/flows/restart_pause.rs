//! After a restart, nothing is booked until the server knows what it needs in order to book fairly.

use crate::{model::Time, scheduler::Scheduler};

#[derive(Default)]
pub struct RestartPause {
    /// When it ends even if some peer is still missing.
    ends: Option<Time>,
    awaits_owners: bool,
}

impl RestartPause {
    pub fn deadline(&self) -> Option<Time> {
        self.ends
    }
}

impl Scheduler {
    /// Leases are not stored, so what a namespace has booked is known only once every node has said what it runs.
    pub(super) fn pause_until_nodes_are_back(&mut self) {
        self.restart_pause.ends = Some(self.now + self.config.node_timeout);
        self.pools.set_paused(true);
    }

    /// Owners' requests are not stored either, and the most urgent one must get what its victims have freed.
    pub(super) fn pause_until_all_are_back(&mut self) {
        self.restart_pause.awaits_owners = true;
        self.pause_until_nodes_are_back();
    }

    pub(super) fn end_pause_when_all_are_back(&mut self) {
        let Some(end) = self.restart_pause.ends else { return };
        let lacks_owner =
            || self.restart_pause.awaits_owners && self.owners.ids().any(|id| self.owners.is_recovering(id));
        if self.now >= end || (self.nodes.awaited_count() == 0 && !lacks_owner()) {
            self.restart_pause = RestartPause::default();
            self.pools.set_paused(false);
        }
    }
}
