//! Starting from stored records.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Config, Effects, Scheduler, dispatches::Dispatches, owners::Owner, pool::Use};
use crate::model::{ClusterId, JobId, Time, messages::Membership, records::Record};

impl Scheduler {
    /// Starts from the store's records, given in the order of their keys. `new_cluster` is used if there are none.
    pub fn load(config: Config, records: Vec<Record>, new_cluster: ClusterId, now: Time) -> Self {
        let (cluster, last_epoch) = match records.first() {
            Some(Record::Cluster { id, epoch }) => (*id, *epoch),
            _ => (new_cluster, 0),
        };
        // The time keeps epochs, and so ids, rising even when the store is restored from a backup.
        let epoch = now.as_secs().max(last_epoch + 1);
        let mut scheduler = Self {
            config,
            membership: Membership { cluster, epoch },
            now,
            next_tick: now + config.tick(),
            last_id: epoch << 32,
            nodes: Default::default(),
            directories: BTreeMap::new(),
            owners: BTreeMap::new(),
            groups: Default::default(),
            jobs: BTreeMap::new(),
            archive: Default::default(),
            pools: Default::default(),
            leases: Default::default(),
            dispatches: Dispatches::default(),
            programs: Default::default(),
            warm_gpus: Default::default(),
            awaited: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            avoiding: BTreeSet::new(),
            shortages: Default::default(),
            explained: JobId(0),
            cleanups: Default::default(),
            counters: Default::default(),
            effects: Effects::default(),
        };
        scheduler.effects.put(Record::Cluster { id: cluster, epoch });
        for record in records {
            scheduler.restore(record);
        }
        scheduler.resume_detached_jobs();
        // A crash can come between a detached job's last result and the deletion of its dispatches.
        for job in
            scheduler.dispatches.jobs_of(None).into_iter().filter(|job| !scheduler.jobs.contains_key(job)).collect_vec()
        {
            scheduler.dispatches.forget_job(None, job, &mut scheduler.effects);
        }
        for owner in scheduler.owners.keys().copied().collect_vec() {
            scheduler.attach_to_parent(owner);
        }
        let detached = scheduler.groups.live.values().filter(|group| group.record.owner.is_none());
        scheduler.remove_groups_of_ended_gangs(detached.map(|group| group.record.id).collect_vec());
        scheduler.clean_up();
        scheduler
    }

    fn restore(&mut self, record: Record) {
        match record {
            Record::Cluster { .. } => {}
            Record::Node(id, spec) => {
                self.add_node(id, spec);
                self.awaited.insert(id);
            }
            Record::Owner(id, parent) => _ = self.owners.insert(id, Owner::stored(parent)),
            Record::Group(record) => {
                self.groups.insert(record.clone(), None, self.now);
                if !record.removed {
                    record
                        .owner
                        .and_then(|owner| self.owners.get_mut(&owner))
                        .map(|owner| owner.groups.insert(record.id));
                    for (index, node, share) in record.shares() {
                        self.pools.change_cluster().book(self.nodes[&node].slot, &share, Use::Bundle);
                        self.add_bundle_to_node(record.id, index, node, &share);
                    }
                    self.request_bundles(record.id);
                }
            }
            Record::Dispatch { job, index, node, owner } => self.dispatches.restore(job, index, node, owner),
            Record::Job(_) | Record::Payloads { .. } | Record::Results { .. } => {
                self.archive.restore(record, &mut self.effects)
            }
        }
    }
}
