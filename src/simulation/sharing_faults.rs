//! Random work with random priorities and quotas, under crashes and broken streams.
//!
//! No limit may be passed at any time. Once arrivals stop, evictions must stop too, and each guarantee must be honoured.

use std::sync::Arc;

use itertools::Itertools;

use super::{World, job, ms, owners::Work, sharing::group_in};
use crate::{
    fuzz::for_each_seed,
    model::{ActorSpec, Gang, Grace, GroupId, JobId, JobSpec, Resource, Strategy, records::Key},
    scheduler::Config,
};

const NAMESPACES: [&str; 3] = ["a", "b", "c"];
const LONG: u16 = 60_000;

struct Trial {
    world: World,
    /// The guarantee and the limit of each namespace, in CPUs.
    quotas: [(usize, usize); 3],
    groups: Vec<GroupId>,
    short_jobs: Vec<JobId>,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed, Config { node_timeout: ms(600), owner_timeout: ms(900), ..Config::default() });
        world.delay = ms([0, 3, 20][seed as usize % 3]);
        world.hands_over = seed % 2 == 1;
        world.checkpoint_time = |task| ms(task.run % 4 * 15);
        ["CPU=2", "CPU=4,GPU=2", "CPU=3"].iter().for_each(|offer| _ = world.add_node(offer));
        (0..3).for_each(|_| _ = world.add_owner(None));
        let quotas = NAMESPACES.map(|namespace| {
            let guarantee = world.random.choice([0, 0, 1, 3]).unwrap();
            let limit = world.random.choice([4, 6, 100]).unwrap();
            world.set_quota(namespace, &format!("CPU={guarantee}"), &format!("CPU={limit}"));
            (guarantee, limit)
        });
        world.run_until(ms(200), |world| world.store.keys().filter(|key| matches!(key, Key::Node(_))).count() == 3);
        Self { world, quotas, groups: Vec::new(), short_jobs: Vec::new() }
    }

    fn some_spec(&mut self) -> JobSpec {
        let random = &mut self.world.random;
        JobSpec {
            namespace: random.choice(NAMESPACES).unwrap().into(),
            priority: random.i32(0..4),
            preemptible: (random.u8(..4) > 0).then_some(Grace(ms(30))),
            group: random.choice(&self.groups).copied().filter(|_| random.u8(..4) == 0),
            ..job(random.choice(["CPU=1", "CPU=1", "CPU=2", "CPU=1,GPU=1"]).unwrap())
        }
    }

    fn add_work(&mut self) {
        let spec = self.some_spec();
        let world = &mut self.world;
        let owner = world.random.usize(..3);
        let work = Work::lasting(world.random.choice([0, 5, 50, LONG, LONG]).unwrap());
        let gang = Some(Gang { size: 2, strategy: Strategy::Spread });
        match world.random.u8(..8) {
            0 => {
                let mut request = group_in(&spec.namespace, &["CPU=1", "CPU=2", "CPU=1"][..world.random.usize(1..4)]);
                (request.spec.priority, request.spec.preemptible) = (spec.priority, spec.preemptible);
                self.groups.push(world.create(request));
            }
            1 => {
                let (pool_size, gang) = world.random.choice([(None, None), (Some(2), None), (None, gang)]).unwrap();
                let actor = ActorSpec { job: JobSpec { gang, ..spec }, pool_size, ..ActorSpec::new("work", "") };
                _ = world.scheduler().create_or_get_actor(actor.into());
            }
            2 => _ = world.open(owner, Arc::new(JobSpec { gang, context: work.payload(), ..spec })),
            3 if let Some(group) = world.random.choice(&self.groups) => {
                let indexes = [world.random.u32(..3)].into();
                _ = world.scheduler().remove_bundles(&(*group).into(), indexes);
            }
            _ => {
                let is_short = work.millis < LONG && spec.group.is_none();
                let max_running = (world.random.u8(..4) == 0).then_some(2);
                let id = world.open(owner, Arc::new(JobSpec { max_running, retries: 1, ..spec }));
                let count = world.random.usize(1..6);
                world.submit(owner, id, work.times(count));
                self.short_jobs.extend(is_short.then_some(id));
            }
        }
    }

    /// The CPUs of the namespace's tasks that run outside groups. These are counted on the nodes, and not by the server.
    fn running_cpus(&self, namespace: &str) -> usize {
        let specs =
            self.world.nodes.iter().flat_map(|node| &node.running).map(|task| &task.assignment.context.job.spec);
        let own = specs.filter(|spec| spec.namespace == namespace && spec.group.is_none());
        own.map(|spec| spec.resources.get(&Resource::Cpu).ceiling()).sum()
    }

    fn booked_cpus(&self, namespace: &str) -> usize {
        let quota = self.world.leader().quotas().into_iter().find(|quota| quota.namespace == namespace).unwrap();
        quota.used.get(&Resource::Cpu).map_or(0, |cpus| *cpus as usize)
    }

    fn step(&mut self, has_crashed: bool) {
        self.world.step(ms(3));
        for (namespace, (_, limit)) in NAMESPACES.into_iter().zip(self.quotas) {
            // A new server charges an evicted group's tasks to their own namespace, which may not be the group's.
            assert!(has_crashed || self.booked_cpus(namespace) <= limit, "{namespace} has booked past its limit");
            assert!(self.running_cpus(namespace) <= limit, "{namespace} runs past its limit");
        }
    }

    fn storm(&mut self, may_crash: bool) {
        for _ in 0..250 {
            let node = self.world.random.usize(..3);
            match self.world.random.u8(..100) {
                0..10 => self.add_work(),
                10 => self.world.cut_node(node),
                11 => self.world.cut_owner(node),
                12 if may_crash => {
                    self.world.crash();
                    self.world.start_server();
                }
                _ => {}
            }
            self.step(may_crash);
        }
    }

    /// Returns once nothing has been evicted for longer than any claim's first reviews take.
    fn settle(&mut self, has_crashed: bool) {
        for _ in 0..6 {
            let before = self.world.evictions();
            (0..500).for_each(|_| self.step(has_crashed));
            if self.world.evictions() == before {
                return assert!(!self.world.store.contains_key(&Key::Evicting), "an eviction has served no placement");
            }
        }
        panic!("evictions go on although arrivals have stopped");
    }

    fn check_guarantees(&mut self) {
        for (namespace, (guarantee, _)) in NAMESPACES.into_iter().zip(self.quotas) {
            let id = self.world.run(
                JobSpec { namespace: namespace.into(), priority: -1, ..job("CPU=1") },
                Work::lasting(LONG).times(guarantee),
            );
            // It may have to wait until a claim of its own namespace gives way.
            let started = self.world.now;
            while self.booked_cpus(namespace) < guarantee {
                assert!(self.world.now - started < ms(10_000), "{namespace}: {:?}", self.world.leader().job(id));
                self.world.step(ms(3));
            }
        }
    }

    fn finish_short_jobs(&mut self) {
        let world = &mut self.world;
        for owner in &mut world.owners {
            for id in owner.jobs.keys().copied().filter(|id| !self.short_jobs.contains(id)).collect_vec() {
                owner.state.cancel_all(id);
            }
        }
        for actor in world.leader().actors(None, 0, 0).items {
            world.scheduler().remove_actor(&actor.record.id.into(), crate::model::records::StopMode::Kill).unwrap();
        }
        for group in &self.groups {
            _ = world.scheduler().remove_group(&(*group).into());
        }
        NAMESPACES.iter().for_each(|namespace| world.set_quota(namespace, "", ""));
        for id in &self.short_jobs {
            world.finish(*id, ms(5000));
            assert_eq!(world.failures(*id), [], "an eviction has cost a retry");
        }
        world.expect_idle();
    }
}

fn run_trial(seed: u64) {
    let mut trial = Trial::new(seed);
    let may_crash = seed % 4 >= 2;
    trial.storm(may_crash);
    trial.settle(may_crash);
    trial.check_guarantees();
    trial.finish_short_jobs();
}

#[test]
fn limits_and_guarantees_hold_and_evictions_stop_when_arrivals_do() {
    for_each_seed(200, run_trial);
}

/// With the first two, namespaces could evict each other for ever. The third restarts the server under firm work.
#[test]
fn rare_seeds_keep_passing() {
    [246, 4010, 866].into_iter().for_each(run_trial);
}
