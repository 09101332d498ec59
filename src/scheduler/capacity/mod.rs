//! What there is to run on, what of it is booked, and who waits for the rest.
//!
//! There is one pool for the cluster, one for each group that has had work, and one for the calls of each pool of
//! actors.

mod placement;
mod pool;
mod sums;
mod warm_gpus;

use std::collections::BTreeSet;

pub use placement::{Capacity, Demand, Share, Slot};
pub use pool::{
    Booking, Holding, Host, Hosts, Incumbent, Occupant, Pool, Precedence, Presence, Purpose, Served, Subject, Tenant,
    Use, Waiter,
};
use rustc_hash::FxHashMap;
pub use sums::Sums;
pub use warm_gpus::WorkerKind;

use self::warm_gpus::{Cost, WarmGpus};
use super::ids::PoolId;
use crate::model::{Amount, Devices, NodeId, OwnerId, Resource, Time};

#[derive(Default)]
pub struct Pools {
    cluster: Pool,
    others: FxHashMap<PoolId, Box<Pool>>,
    /// The pools that have changed since they were last served.
    due: BTreeSet<PoolId>,
    /// When each pool next needs serving if nothing changes. `alarms` is sorted by time, and `alarm_of` finds a pool's.
    alarms: BTreeSet<(Time, PoolId)>,
    alarm_of: FxHashMap<PoolId, Time>,
    warm_gpus: WarmGpus,
    /// While this is set, no request is served.
    is_paused: bool,
}

impl Pools {
    pub fn cluster(&self) -> &Pool {
        &self.cluster
    }

    pub fn get(&self, id: PoolId) -> Option<&Pool> {
        match id {
            PoolId::Cluster => Some(&self.cluster),
            _ => self.others.get(&id).map(|pool| &**pool),
        }
    }

    pub fn change_cluster(&mut self) -> &mut Pool {
        self.due.insert(PoolId::Cluster);
        &mut self.cluster
    }

    /// Returns the pool, and has the next pass serve it.
    pub fn change(&mut self, id: PoolId) -> Option<&mut Pool> {
        let pool = match id {
            PoolId::Cluster => &mut self.cluster,
            _ => self.others.get_mut(&id)?,
        };
        self.due.insert(id);
        Some(pool)
    }

    /// The node of a host on which something is booked.
    pub fn node_of(&self, pool: PoolId, slot: Slot) -> NodeId {
        self.get(pool).and_then(|pool| pool.hosts().get(slot)).expect("a booked host exists").node
    }

    pub fn create(&mut self, id: PoolId) {
        self.others.insert(id, Box::default());
    }

    /// Returns whether there was such a pool.
    pub fn remove(&mut self, id: PoolId) -> bool {
        self.set_alarm(id, None);
        self.due.remove(&id);
        self.others.remove(&id).is_some()
    }

    pub fn remove_node(&mut self, node: NodeId, slot: Slot) {
        self.change_cluster().remove_host(slot);
        self.warm_gpus.forget_node(node);
    }

    /// Moves a new booking to the GPUs on which its worker process is still warm, or else to those that have none.
    ///
    /// `kind` is `None` for work that leaves no process behind.
    pub fn choose_gpus(
        &mut self,
        id: PoolId,
        place: &mut (Slot, Share),
        demand: &Demand,
        kind: Option<WorkerKind>,
        is_alive: impl Fn(OwnerId) -> bool,
    ) {
        let mut warm_gpus = std::mem::take(&mut self.warm_gpus);
        if let (Some(kind), Some(pool)) = (kind, self.change(id)) {
            let is_fraction = place.1.resources.get(&Resource::Gpu) < Amount::ONE;
            pool.prefer_devices(place, demand, |node, device| {
                let cost = warm_gpus.cost(node, device, kind, &is_alive);
                // A task that takes a fraction of a GPU can run beside another worker, so it evicts none.
                if is_fraction { cost.min(Cost::Start) } else { cost }
            });
        }
        warm_gpus.note_use(self.node_of(id, place.0), &place.1.devices, kind);
        self.warm_gpus = warm_gpus;
    }

    /// Takes note that work which leaves no process behind has these GPUs.
    pub fn note_cold_gpus(&mut self, node: NodeId, devices: &Devices) {
        if !devices.is_empty() {
            self.warm_gpus.note_use(node, devices, None);
        }
    }

    pub fn occupy(&mut self, id: PoolId, occupant: Occupant, holding: Holding) {
        if let Some(pool) = self.change(id) {
            pool.occupy(occupant, holding);
        }
    }

    pub fn vacate(&mut self, id: PoolId, occupant: Occupant) {
        if let Some(pool) = self.change(id) {
            pool.vacate(occupant);
        }
    }

    pub fn mark_leaving(&mut self, id: PoolId, occupant: Occupant) {
        if let Some(pool) = self.change(id) {
            pool.mark_leaving(occupant);
        }
    }

    /// Says how many bookings the waiter could use now, which matters only where it might evict others for them.
    pub fn set_wanted(&mut self, id: PoolId, waiter: Waiter, count: usize) {
        if self.get(id).is_some_and(Pool::is_open_to_eviction)
            && let Some(pool) = self.change(id)
        {
            pool.set_wanted(waiter, count);
        }
    }

    /// Whether a lease whose term is over must end.
    pub fn must_give_way(&mut self, id: PoolId, lease: &Incumbent, now: Time) -> bool {
        let Some(pool) = self.get(id) else { return false };
        let Some(rival) = pool.rival_of(lease, now) else { return pool.is_past_limit(lease) };
        if pool.could_lose_turn(rival, lease)
            && let Some(pool) = self.change(id)
        {
            pool.keep_turn(rival);
        }
        true
    }

    /// This is called once in each tick. Returns whether any capacity was held.
    pub fn drop_idle_holds(&mut self) -> bool {
        let with_holds: Vec<_> = self.iter().filter(|(_, pool)| pool.has_holds()).map(|(id, _)| id).collect();
        for id in &with_holds {
            self.change(*id).expect("the pool has just been listed").drop_idle_holds();
        }
        !with_holds.is_empty()
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Has the next pass serve the pools whose alarms have gone off.
    pub fn wake(&mut self, now: Time) {
        while let Some(&(_, id)) = self.alarms.first().filter(|(time, _)| *time <= now) {
            self.set_alarm(id, None);
            self.change(id).expect("a removed pool has no alarm").allow_search();
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        if self.due.is_empty() || self.is_paused {
            self.alarms.first().map(|(time, _)| *time)
        } else {
            Some(Time::ZERO)
        }
    }

    /// Makes the next booking in any pool. Groups' pools come first, since the cluster's may use up the search budget,
    /// which is `limit` steps.
    pub fn serve(&mut self, now: Time, steps: &mut u64, limit: u64) -> Option<(PoolId, Served)> {
        while !self.is_paused
            && let Some(id) = self.due.pop_last()
        {
            let pool = self.change(id).expect("a removed pool is not due");
            if let Some(served) = pool.serve(now, steps, limit) {
                return Some((id, served));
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

    pub fn iter(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        let others = self.others.iter().map(|(id, pool)| (*id, &**pool));
        [(PoolId::Cluster, &self.cluster)].into_iter().chain(others)
    }

    #[cfg(test)]
    pub fn check(&self) {
        assert_eq!(self.alarm_of.iter().map(|(id, time)| (*time, *id)).collect::<BTreeSet<_>>(), self.alarms);
        for (id, pool) in self.iter() {
            assert!(
                pool.deadline().is_none() || self.due.contains(&id) || self.alarm_of.contains_key(&id),
                "{id:?} sleeps"
            );
            for (_, Host { free, .. }) in pool.hosts().iter() {
                assert!(!free.is_overbooked(), "overcommitted: {free:?}");
            }
            pool.check();
        }
    }
}
