//! Books leases that run on borrowed CPU. The lease manager decides who lends to whom.

use itertools::Itertools;

use crate::scheduler::{
    Scheduler,
    capacity::{Holding, Occupant, Presence, Share, Sums, Use, Waiter},
    leases::{LoanRequest, Place},
};

impl Scheduler {
    /// Returns whether any lease was started.
    pub(super) fn arrange_loans(&mut self) -> bool {
        let book = |LoanRequest { key, lease, tenant, pool: id, demand, lender, rest }: LoanRequest| {
            let slot = lender.slot_in(id, self.nodes[lender.node].slot)?;
            let pool = self.pools.get(id)?;
            let host = pool.hosts().get(slot)?;
            let need = Sums::from(&rest);
            let may_book = need.is_empty() || (pool.admits(tenant, &need) && !host.has_holds());
            if !may_book || host.presence != Presence::Open || !demand.allows(slot, host.node, &host.spec) {
                return None;
            }
            let share = Share { devices: host.free.fit(&rest)?, resources: rest };
            let pool = self.pools.change(id)?;
            pool.book(slot, &share, Use::Lease);
            pool.occupy(Occupant::Lease(lease), Holding { tenant: tenant.clone(), slot, share: share.clone() });
            pool.withdraw(Waiter::Key(key));
            Some(Place { node: lender.node, pool: id, slot, share })
        };
        let has_lent = self.leases.arrange_loans(&mut self.ids, self.now, book);
        self.apply_lease_actions();
        has_lent
    }

    /// Each tick offers loans again, since no event tells a waiting key that one has become possible.
    pub(super) fn retry_loans(&mut self) {
        self.leases.retry_loans();
        let pools = self.leases.pools_with_blocked_cpu().into_iter().filter_map(|pool| self.pools.get(pool));
        self.leases.add_loan_candidates(pools.flat_map(|pool| pool.first_keys()).collect_vec());
    }
}
