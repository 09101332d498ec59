//! A whole cluster in one thread and in simulated time: the real scheduler, the real bookkeeping of agents and owners,
//! and models of the network, the store and the tasks. The whole state is checked after every step.

mod actors;
mod calls;
mod direct;
mod faults;
mod futures;
mod groups;
mod history;
mod leases;
mod members;
mod nodes;
mod owners;
mod preemption;
mod servers;
mod sharing;
mod sharing_faults;
mod streams;
mod tasks;
mod value_stores;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::Duration,
};

use self::{
    history::History,
    nodes::Node,
    owners::{Owner, Work},
    servers::Server,
    tasks::Start,
};
use crate::{
    agent,
    model::{
        Bundle, GroupId, GroupRequest, GroupSpec, GroupState, JobId, JobSpec, NodeId, Resources, Strategy, TaskResult,
        Time,
        records::{Key, Record},
        views::GroupView,
    },
    scheduler::{Config, Scheduler},
};

/// With `BILLET_TRACE` set, the simulation prints what happens.
static IS_TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("BILLET_TRACE").is_some());
const START: Time = Duration::from_secs(1_000_000);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn resources(text: &str) -> Resources {
    text.parse().unwrap()
}

fn job(need: &str) -> JobSpec {
    JobSpec { resources: resources(need), ..JobSpec::handler("work") }
}

fn group_of(strategy: Strategy, bundles: &[&str]) -> GroupRequest {
    let bundles = bundles.iter().map(|bundle| Bundle::from(resources(bundle))).collect();
    GroupRequest { spec: GroupSpec { strategy, bundles, ..GroupSpec::default() }, ..GroupRequest::default() }
}

struct World {
    now: Time,
    random: fastrand::Rng,
    config: Config,
    store: BTreeMap<Key, Record>,
    store_stalled_until: Time,
    history: History,
    /// The leader last, unless there is none. A deposed one may still be running before it.
    servers: Vec<Server>,
    nodes: Vec<Node>,
    owners: Vec<Owner>,
    /// The direct connection of each handle that has one, and how many calls have gone that way.
    direct: BTreeMap<JobId, direct::Connection>,
    direct_calls: u64,
    /// Each time that a task was started.
    starts: BTreeMap<(JobId, u64), Vec<Start>>,
    /// The ranks on which each call of each handle was started.
    call_starts: BTreeMap<(JobId, u64), BTreeSet<u32>>,
    /// The nodes that any server has given up for lost, even if a crash then undid that.
    lost: BTreeSet<NodeId>,
    /// The nodes that have left at the end of a drain that had time enough. Nothing of theirs may run again.
    left: BTreeSet<NodeId>,
    /// Turned off, it shows whether any progress waits for a heartbeat.
    heartbeats_carry_messages: bool,
    /// Whether cancels also arrive early.
    overtakes: bool,
    /// The longest that a message or a commit takes.
    delay: Duration,
    /// Whether workers are processes, which are handed the tasks behind the running one.
    hands_over: bool,
    /// Whether anything has used a value store.
    has_values: bool,
    /// How long a task takes to exit once it has been evicted, if its grace time allows.
    checkpoint_time: fn(&agent::state::Assignment) -> Duration,
    last_id: u64,
}

impl World {
    fn new(seed: u64, config: Config) -> Self {
        let (store, servers, nodes, owners, starts, lost) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        let mut world = Self {
            now: START,
            random,
            config,
            store,
            servers,
            nodes,
            owners,
            starts,
            lost,
            direct: BTreeMap::new(),
            direct_calls: 0,
            call_starts: BTreeMap::new(),
            left: BTreeSet::new(),
            store_stalled_until: Time::ZERO,
            history: History::default(),
            heartbeats_carry_messages: true,
            overtakes: false,
            delay: Duration::ZERO,
            hands_over: false,
            has_values: false,
            checkpoint_time: |_| Duration::ZERO,
            last_id: 0,
        };
        world.start_server();
        world
    }

    /// A calm cluster whose nodes have joined.
    fn with_nodes(nodes: &[&str]) -> Self {
        Self::with_config(Config::default(), nodes)
    }

    fn with_config(config: Config, nodes: &[&str]) -> Self {
        let mut world = Self::new(0, config);
        nodes.iter().for_each(|offer| _ = world.add_node(offer));
        world.add_owner(None);
        world.run_for(ms(10));
        world
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn trace(&self, event: std::fmt::Arguments) {
        if *IS_TRACING {
            println!("{:?} {event}", self.now - START);
        }
    }

    /// In its form on the wire, so that the traces of two versions can be compared.
    fn trace_message<Wire: std::fmt::Debug>(&self, route: std::fmt::Arguments, message: &(impl Clone + Into<Wire>)) {
        if *IS_TRACING {
            self.trace(format_args!("{route}: {:?}", message.clone().into()));
        }
    }

    fn arrival(&mut self) -> Time {
        self.now + self.delay.mul_f64(self.random.f64().powi(3))
    }

    fn step(&mut self, elapsed: Duration) {
        self.now += elapsed;
        self.step_value_stores();
        self.step_direct_connections();
        (0..self.owners.len()).for_each(|owner| self.step_owner(owner));
        (0..self.nodes.len()).for_each(|node| self.step_node(node));
        (0..self.servers.len()).for_each(|server| self.step_server(server));
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.run_until(duration * 2, |world| world.now >= end);
    }

    /// Returns how long it took.
    #[track_caller]
    fn run_until(&mut self, limit: Duration, mut condition: impl FnMut(&mut Self) -> bool) -> Duration {
        let started = self.now;
        while !condition(self) {
            assert!(self.now - started < limit, "not within {limit:?}: {:#?}", self.scheduler().totals());
            self.step(ms(1));
        }
        self.now - started
    }

    /// For a call, which wakes the leader.
    fn scheduler(&mut self) -> &mut Scheduler {
        self.server(self.servers.last().expect("a server is running").id).unwrap()
    }

    /// For a look that does not.
    fn leader(&self) -> &Scheduler {
        &self.servers.last().expect("a server is running").scheduler
    }

    fn create(&mut self, request: GroupRequest) -> GroupId {
        self.scheduler().create_or_get(request).unwrap().1.record.id
    }

    fn pack(&mut self, bundles: &[&str]) -> GroupId {
        self.create(group_of(Strategy::Pack, bundles))
    }

    fn group(&mut self, id: GroupId) -> GroupView {
        self.leader().group(&id.into()).unwrap()
    }

    fn is_ready(&mut self, id: GroupId) -> bool {
        self.group(id).state == GroupState::Ready
    }

    fn nodes_of(&mut self, id: GroupId) -> Vec<Option<NodeId>> {
        self.group(id).record.reservations.iter().map(|at| at.as_ref().map(|at| at.node)).collect()
    }

    fn remove(&mut self, id: GroupId) {
        self.scheduler().remove_group(&id.into()).unwrap();
    }

    /// Opens a job of the first owner's.
    fn run(&mut self, spec: JobSpec, tasks: impl IntoIterator<Item = Work>) -> JobId {
        let id = self.open(0, Arc::new(spec));
        self.submit(0, id, tasks);
        id
    }

    fn results(&self, job: JobId) -> &BTreeMap<u64, TaskResult> {
        &self.owners.iter().find_map(|owner| owner.jobs.get(&job)).unwrap().results
    }

    /// Waits for all of the job's results, and returns how long that took.
    #[track_caller]
    fn finish(&mut self, job: JobId, limit: Duration) -> Duration {
        self.run_until(limit, |world| {
            world.owners.iter().filter_map(|owner| owner.jobs.get(&job)).all(|job| job.is_done())
        })
    }

    fn failures(&self, job: JobId) -> Vec<(u64, String)> {
        self.results(job)
            .values()
            .filter_map(|result| Some((result.index, result.failure()?.message.clone())))
            .collect()
    }

    fn starts_of(&self, job: JobId) -> impl Iterator<Item = &Start> {
        self.starts.range((job, 0)..=(job, u64::MAX)).flat_map(|(_, starts)| starts)
    }

    /// Waits until nothing is booked, queued or asked for.
    #[track_caller]
    fn expect_idle(&mut self) {
        self.run_until(ms(3000), |world| {
            let status = world.leader().totals();
            status.free == status.total && status.scheduling_keys + status.queued_tasks + status.leases == 0
        });
    }
}
