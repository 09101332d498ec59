//! All pools, and which of them need serving.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::pool::{Booking, Pool, Waiter};
use crate::model::{GroupId, Time};

/// A group's pool of bundles, or with `None` the cluster's pool of nodes.
pub type PoolId = Option<GroupId>;

/// A group gets its pool with its first task, since many groups never have one.
#[derive(Default)]
pub struct Pools {
    cluster: Pool,
    groups: FxHashMap<GroupId, Box<Pool>>,
    due: BTreeSet<PoolId>,
    /// At most one for each pool, as noted in `alarm_of`.
    alarms: BTreeSet<(Time, PoolId)>,
    alarm_of: FxHashMap<PoolId, Time>,
}

impl Pools {
    pub fn cluster(&self) -> &Pool {
        &self.cluster
    }

    pub fn change_cluster(&mut self) -> &mut Pool {
        self.due.insert(None);
        &mut self.cluster
    }

    pub fn get(&self, id: PoolId) -> Option<&Pool> {
        id.map_or(Some(&self.cluster), |group| self.groups.get(&group).map(|pool| &**pool))
    }

    /// The pool, which will be served in the next pass.
    pub fn change(&mut self, id: PoolId) -> Option<&mut Pool> {
        let pool = id.map_or(Some(&mut self.cluster), |group| self.groups.get_mut(&group).map(|pool| &mut **pool))?;
        self.due.insert(id);
        Some(pool)
    }

    pub fn create(&mut self, group: GroupId) {
        self.groups.insert(group, Box::default());
    }

    /// Returns whether the group had a pool.
    pub fn remove(&mut self, group: GroupId) -> bool {
        self.set_alarm(Some(group), None);
        self.due.remove(&Some(group));
        self.groups.remove(&group).is_some()
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        [(None, &self.cluster)].into_iter().chain(self.groups.iter().map(|(group, pool)| (Some(*group), &**pool)))
    }

    pub fn wake(&mut self, now: Time) {
        while let Some(&(_, id)) = self.alarms.first().filter(|(time, _)| *time <= now) {
            self.set_alarm(id, None);
            self.change(id).expect("a removed pool has no alarm").allow_search();
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        if self.due.is_empty() { self.alarms.first().map(|(time, _)| *time) } else { Some(Time::ZERO) }
    }

    /// The next grant from any pool that is due. Groups' pools come first, since the cluster's may spend all the steps.
    pub fn serve(&mut self, now: Time, steps: &mut u64, limit: u64) -> Option<(PoolId, Waiter, Booking)> {
        while let Some(id) = self.due.pop_last() {
            let pool = self.change(id).expect("a removed pool is not due");
            if let Some((waiter, booking)) = pool.serve(now, steps, limit) {
                return Some((id, waiter, booking));
            }
            let deadline = pool.deadline();
            self.due.remove(&id);
            self.set_alarm(id, deadline);
        }
        None
    }

    fn set_alarm(&mut self, id: PoolId, time: Option<Time>) {
        if let Some(old) = self.alarm_of.remove(&id) {
            self.alarms.remove(&(old, id));
        }
        if let Some(time) = time {
            self.alarm_of.insert(id, time);
            self.alarms.insert((time, id));
        }
    }
}
