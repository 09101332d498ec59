//! Makes every decision, as a deterministic state machine with no I/O, clock or randomness.
//!
//! The caller passes in events and the time, and then runs [`Scheduler::pass`]. It sends the messages in
//! [`Scheduler::effects`], commits the writes there, and reports each commit to [`Scheduler::committed`].
//!
//! Each folder but two owns one table. A table keeps its fields private, hands out its records only to be read, and
//! never calls another table. `flows` makes the changes that involve several tables, and `views` reads them.

mod actors;
mod capacity;
mod config;
mod detached;
mod directory;
mod effects;
mod flows;
mod groups;
mod history;
mod ids;
mod invariants;
mod jobs;
mod key;
mod leases;
mod nodes;
mod outbox;
mod owners;
mod uploads;
mod values;
mod views;

use std::collections::VecDeque;

pub use config::Config;
pub use effects::Effects;
pub use outbox::Commit;

use self::{
    actors::{ActorTable, HandleTable},
    capacity::Pools,
    detached::DetachedJobs,
    flows::{Cleanup, Evictions, RestartPause},
    groups::GroupTable,
    history::History,
    ids::Ids,
    jobs::{AtMostOnceLog, JobTable},
    leases::LeaseManager,
    nodes::NodeTable,
    owners::{OwnerTable, Programs},
    uploads::Uploads,
    values::ValueTable,
    views::Counters,
};
use crate::model::{Time, messages::ClusterEpoch};

pub struct Scheduler {
    config: Config,
    epoch: ClusterEpoch,
    now: Time,
    next_tick: Time,
    ids: Ids,
    nodes: NodeTable,
    owners: OwnerTable,
    programs: Programs,
    groups: GroupTable,
    actors: ActorTable,
    handles: HandleTable,
    jobs: JobTable,
    at_most_once: AtMostOnceLog,
    detached: DetachedJobs,
    uploads: Uploads,
    pools: Pools,
    leases: LeaseManager,
    values: ValueTable,
    evictions: Evictions,
    restart_pause: RestartPause,
    cleanups: VecDeque<Cleanup>,
    counters: Counters,
    history: History,
    pub effects: Effects,
}
