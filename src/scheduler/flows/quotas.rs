//! Quotas are set and stored. The cluster's pool applies them.

use smol_str::SmolStr;

use crate::{
    model::{
        Amount, ErrorKind, Quota, Result, limits,
        records::{Key, Record},
        views::QuotaView,
    },
    scheduler::Scheduler,
};

impl Scheduler {
    /// An empty quota removes the namespace's.
    pub fn set_quota(&mut self, namespace: SmolStr, quota: Quota) -> Result<QuotaView> {
        if quota.is_empty() {
            self.effects.delete(Key::Quota(namespace.clone()));
        } else {
            self.check_room_for_quota(&namespace, &quota)?;
            self.effects.put(Record::Quota(namespace.clone(), quota.clone().into()));
        }
        self.pools.change_cluster().set_quota(&namespace, quota);
        self.allocate();
        Ok(self.pools.cluster().quota(&namespace))
    }

    fn check_room_for_quota(&self, namespace: &str, quota: &Quota) -> Result<()> {
        let pool = self.pools.cluster();
        let before = pool.quota(namespace).quota;
        if before.is_empty() {
            limits::check("quotas", pool.namespaces_with_quota().count() + 1, limits::QUOTAS)?;
        }
        // Quotas can be set up before any node has joined.
        for (resource, amount) in quota.guarantee.iter().filter(|_| pool.hosts().len() > 0) {
            let growth = i128::from(amount.0 - before.guarantee.get(resource).0);
            let [all, offered] = [pool.guaranteed().get(resource) + growth, pool.hosts().capacity().get(resource)];
            if growth > 0 && all > offered {
                let [all, offered] = [all, offered].map(|steps| resource.show(Amount::sum_to_f64(steps)));
                let message = format!("all guarantees would come to {resource}={all}, and the nodes offer {offered}");
                return Err(ErrorKind::Infeasible.because(message));
            }
        }
        Ok(())
    }
}
