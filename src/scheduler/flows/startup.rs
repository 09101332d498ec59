//! Starts a scheduler from the stored records.

use std::collections::VecDeque;

use itertools::Itertools;

use crate::{
    model::{ClusterId, Recipient, Time, messages::ClusterEpoch, records::Record},
    scheduler::{Config, Effects, Scheduler, capacity::Use, ids::Ids, leases::LeaseManager},
};

impl Scheduler {
    /// The records must be in the order of their keys. `new_cluster` is used if there are none.
    pub fn load(config: Config, records: Vec<Record>, new_cluster: ClusterId, now: Time) -> Self {
        let (cluster, last_epoch) = match records.first() {
            Some(Record::Cluster { id, epoch }) => (*id, *epoch),
            _ => (new_cluster, 0),
        };
        // The time keeps epochs, and so ids, rising even when the store is restored from a backup.
        let epoch = now.as_secs().max(last_epoch + 1);
        let mut scheduler = Self {
            config,
            epoch: ClusterEpoch { cluster, epoch },
            now,
            next_tick: now + config.tick(),
            ids: Ids::new(ClusterEpoch { cluster, epoch }),
            nodes: Default::default(),
            owners: Default::default(),
            programs: Default::default(),
            groups: Default::default(),
            actors: Default::default(),
            handles: Default::default(),
            jobs: Default::default(),
            at_most_once: Default::default(),
            detached: Default::default(),
            uploads: Default::default(),
            pools: Default::default(),
            leases: LeaseManager::new(config),
            values: Default::default(),
            evictions: Default::default(),
            restart_pause: Default::default(),
            cleanups: VecDeque::new(),
            counters: Default::default(),
            history: Default::default(),
            effects: Effects::default(),
        };
        scheduler.effects.put(Record::Cluster { id: cluster, epoch });
        for record in records {
            scheduler.restore(record);
        }
        scheduler.resume();
        scheduler
    }

    fn restore(&mut self, record: Record) {
        match record {
            Record::Cluster { .. } => {}
            Record::Node(id, spec) => {
                self.add_node(id, spec);
                self.nodes.await_reconciliation(id);
            }
            Record::Owner(id, parent) => self.add_owner(id, parent, true),
            Record::Group(record) => {
                self.groups.restore(record.clone(), self.now);
                if !record.removed {
                    for (index, node, share) in record.shares() {
                        self.pools.change_cluster().book(self.nodes[node].slot, &share, Use::Bundle);
                        self.occupy_with_bundle(record.id, index, node, share);
                    }
                    self.request_bundles(record.id);
                }
            }
            Record::ActorContext { actor, data, .. } => self.actors.restore_context(actor, data),
            Record::Actor(record) => self.restore_actor(record),
            Record::Quota(namespace, quota) => {
                self.pools.change_cluster().set_quota(&namespace, *quota);
                self.pause_until_nodes_are_back();
            }
            Record::Evicting => self.restore_evictions(),
            Record::FinishedJobs(chunk) => self.history.restore_jobs(chunk),
            Record::Events(chunk) => self.history.restore_events(chunk),
            Record::UploadPiece { upload, data, .. } => self.uploads.restore_piece(upload, data),
            Record::Upload(record) => self.uploads.restore(record),
            Record::Dispatch { job, index, node, recipient } => self.at_most_once.restore(job, index, node, recipient),
            Record::Job(_) | Record::Payloads { .. } | Record::Results { .. } => {
                self.detached.restore(record, &mut self.effects)
            }
        }
    }

    /// Goes on with the stored work, and finishes the changes that a crash cut short.
    fn resume(&mut self) {
        self.actors.finish_restoring(&mut self.effects);
        self.uploads.finish_restoring(&mut self.effects);
        self.resume_detached_jobs();
        for job in self.at_most_once.jobs_of(Recipient::Store) {
            if self.jobs.get(job).is_none() {
                self.at_most_once.forget_job(Recipient::Store, job, &mut self.effects);
            }
        }
        for owner in self.owners.ids().collect_vec() {
            self.attach_to_parent(owner);
        }
        let unowned = self.groups.iter().filter(|group| group.record.owner.is_none());
        self.remove_groups_of_ended_gangs(unowned.map(|group| group.record.id).collect_vec());
        self.clean_up();
    }
}
