//! Random work under random faults. Once the faults stop, everything must finish and nothing may stay booked.
//!
//! `BILLET_SEEDS=0..10000` chooses the seeds.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    World, group_of, job, ms,
    owners::{Behaviour, Work},
    resources,
};
use crate::{
    fuzz::for_each_seed,
    model::{Gang, Grace, GroupId, GroupRequest, JobId, JobSpec, Program, Strategy, records::Key},
    scheduler::{Commit, Config},
};

const NODES: [&str; 3] = ["CPU=2,seat=50", "CPU=4,GPU=2,seat=50", "CPU=3,seat=50"];
const STRATEGIES: [Strategy; 4] = [Strategy::Pack, Strategy::Spread, Strategy::StrictPack, Strategy::StrictSpread];

/// Something that a caller gets word of once a server has committed it.
enum Promise {
    Group(GroupId),
    Job(JobId),
}

pub struct Trial {
    pub world: World,
    /// With the server and the commit.
    promised: Vec<(u64, Commit, Promise)>,
    pub groups: Vec<GroupId>,
    /// Detached groups that were acknowledged, and that nobody has asked to remove.
    lasting_groups: Vec<GroupId>,
    detached_jobs: Vec<JobId>,
    /// Only streams and servers fail, and every task is sound. So every task must succeed.
    pub is_gentle: bool,
}

/// Of the three kinds, one cannot start the handler "other", one can, and one does not offer it.
fn add_node(world: &mut World, kind: usize) {
    let drain_timeout = ms(world.random.choice([100, 60_000]).unwrap());
    world.add_node_with(NODES[kind], &["work", "other"][..if kind == 2 { 1 } else { 2 }], drain_timeout);
    world.nodes.last_mut().unwrap().cannot_start_other = kind == 0;
}

impl Trial {
    pub fn new(seed: u64) -> Self {
        let mut world = World::new(seed, Config { node_timeout: ms(600), owner_timeout: ms(900), ..Config::default() });
        world.delay = ms([0, 3, 20][seed as usize % 3]);
        world.hands_over = seed % 2 == 1;
        world.overtakes = seed % 5 < 2;
        (0..NODES.len()).for_each(|kind| add_node(&mut world, kind));
        world.run_until(ms(200), |world| {
            world.store.keys().filter(|key| matches!(key, Key::Node(_))).count() == NODES.len()
        });
        let (promised, groups, lasting_groups, detached_jobs) = Default::default();
        Self { world, promised, groups, lasting_groups, detached_jobs, is_gentle: seed.is_multiple_of(4) }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        self.world.random.choice(choices).copied()
    }

    pub fn some_owner(&mut self) -> usize {
        let living = self.world.owners.iter().positions(|owner| !owner.has_ended() && !owner.is_child).collect_vec();
        self.pick(&living).filter(|_| living.len() >= 2).unwrap_or_else(|| self.world.add_owner(None))
    }

    fn some_work(&mut self) -> Work {
        use Behaviour::*;
        let behaviours =
            [Succeed, Succeed, Succeed, Succeed, Succeed, Return(6), Print(5), Parent(3), Flaky, Fail, Crash];
        let behaviour = self.pick(&behaviours[..if self.is_gentle { 8 } else { 11 }]).unwrap();
        Work { millis: self.pick(&[0, 0, 0, 0, 1, 1, 5, 60]).unwrap(), behaviour }
    }

    fn some_job(&mut self) -> (Arc<JobSpec>, Vec<Work>) {
        let need = self.pick(&["CPU=1", "CPU=1", "CPU=2", "CPU=0.5,GPU=0.5", "CPU=0"]).unwrap();
        let is_gang = need == "CPU=1" && self.world.random.u8(..4) == 0;
        let behaviour = if self.is_gentle || self.world.random.bool() { Behaviour::Succeed } else { Behaviour::Flaky };
        let rank = Work { behaviour, ..self.some_work() };
        let group = self.pick(&self.groups.clone()).filter(|_| !self.is_gentle && self.world.random.bool());
        let spec = JobSpec {
            group,
            inherit_placement_group: self.world.random.bool(),
            program: Program::Handler(self.pick(&["work", "work", "other"]).unwrap().into()),
            // A gang without retries fails if only some of its ranks start.
            retries: self.pick(&[0, 1, 3, 3][usize::from(is_gang && self.is_gentle)..]).unwrap(),
            retry_failed: self.world.random.bool(),
            priority: self.world.random.i32(0..2),
            namespace: self.pick(&["", "other"]).unwrap().into(),
            preemptible: (!self.is_gentle && self.world.random.u8(..3) == 0).then(Grace::default),
            max_running: (!is_gang && self.world.random.u8(..6) == 0).then_some(2),
            timeout: (!self.is_gentle && self.world.random.u8(..6) == 0).then_some(ms(40)),
            max_failures: (self.world.random.u8(..6) == 0).then_some(3),
            gang: is_gang.then_some(Gang { size: 3, strategy: Strategy::Spread }),
            context: rank.payload(),
            ..job(need)
        };
        let is_quick = self.world.random.bool();
        let count = if is_gang { 0 } else { self.world.random.usize(1..if is_quick { 60 } else { 10 }) };
        (
            Arc::new(spec),
            (0..count).map(|at| if is_quick && at % 20 != 19 { Work::lasting(0) } else { self.some_work() }).collect(),
        )
    }

    fn promise(&mut self, promise: Promise) {
        let server = self.world.servers.last().unwrap();
        self.promised.push((server.id, server.scheduler.effects.latest_commit(), promise));
    }

    fn keep_promises(&mut self) {
        for (.., promise) in self.promised.extract_if(.., |(server, commit, _)| self.world.is_durable(*server, *commit))
        {
            match promise {
                Promise::Group(id) => self.groups.push(id),
                Promise::Job(id) => self.detached_jobs.push(id),
            }
        }
    }

    fn add_work(&mut self) {
        let (owner, has_server) = (self.some_owner(), !self.world.servers.is_empty());
        match self.world.random.u8(..10) {
            0 | 1 if has_server => {
                let (spec, tasks) = self.some_job();
                let payloads = if spec.gang.is_some() {
                    vec![Default::default(); 3]
                } else {
                    tasks.into_iter().map(Work::payload).collect()
                };
                if let Ok(job) = self.world.scheduler().submit(spec, payloads, None) {
                    self.promise(Promise::Job(job.id));
                }
            }
            2 | 3 if has_server && !self.is_gentle => {
                let (strategy, is_owned) = (self.pick(&STRATEGIES).unwrap(), self.world.random.bool());
                let bundles = self.pick(&[&["CPU=2"][..], &["CPU=1", "CPU=1"], &["CPU=1,GPU=1", "CPU=2"]]).unwrap();
                let mut request = GroupRequest {
                    owner: is_owned.then_some(self.world.owners[owner].id),
                    ..group_of(strategy, bundles)
                };
                request.spec.preemptible = self.world.random.bool().then(Grace::default);
                if let Ok((_, group)) = self.world.scheduler().create_or_get(request) {
                    self.promise(Promise::Group(group.record.id));
                    self.lasting_groups.extend((!is_owned).then_some(group.record.id));
                }
            }
            4 if has_server && let Some(group) = self.pick(&self.groups.clone()) => {
                let bundle = resources(self.pick(&["CPU=1", "CPU=9"]).unwrap()).into();
                _ = self.world.scheduler().add_bundles(&group.into(), vec![bundle], None, false);
            }
            _ => {
                let (spec, tasks) = self.some_job();
                let job = self.world.open(owner, spec);
                self.world.submit(owner, job, tasks);
            }
        }
    }

    fn call_off(&mut self) {
        let owner = self.some_owner();
        let job = self.pick(&self.world.owners[owner].jobs.keys().copied().collect_vec());
        let (group, detached) = (self.pick(&self.groups.clone()), self.pick(&self.detached_jobs.clone()));
        match (self.world.random.u8(..8), job, group, detached) {
            (0 | 1, Some(job), ..) => {
                (0..60).step_by(3).for_each(|index| self.world.owners[owner].state.cancel(job, index))
            }
            (2, Some(job), ..) => self.world.owners[owner].state.cancel_all(job),
            (3, Some(job), ..) => {
                self.world.owners[owner].state.close(job);
                self.world.owners[owner].jobs.remove(&job);
            }
            (4, _, Some(group), _) if !self.world.servers.is_empty() => {
                self.lasting_groups.retain(|lasting| *lasting != group);
                self.world.remove(group);
            }
            (5, .., Some(job)) if !self.world.servers.is_empty() => _ = self.world.scheduler().cancel_job(job).unwrap(),
            (6, _, Some(group), _) if !self.world.servers.is_empty() && self.world.random.bool() => {
                _ = self.world.scheduler().remove_bundles(&group.into(), [0].into());
            }
            (6, _, Some(group), _) if !self.world.servers.is_empty() => {
                _ = self.world.scheduler().withdraw_bundles(&group.into());
            }
            (7, Some(job), ..) => self.world.owners[owner].state.cancel_unstarted(job, 0..30),
            _ => {}
        }
    }

    fn inject_fault(&mut self) {
        let (owner, living) =
            (self.some_owner(), self.world.nodes.iter().positions(|node| !node.is_dead).collect_vec());
        let (node, any_owner) = (self.pick(&living).unwrap(), self.world.random.usize(..self.world.owners.len()));
        let world = &mut self.world;
        let away = world.now + ms(world.random.u64(..1200));
        let briefly = world.now + ms(world.random.u64(..300));
        match world.random.u8(..if self.is_gentle { 8 } else { 18 }) {
            0 => world.cut_node(node),
            1 => world.nodes[node].short_until = briefly,
            2 => world.cut_owner(any_owner),
            3 if world.random.bool() => world.store_stalled_until = briefly,
            3 => world.servers.iter_mut().for_each(|server| server.frozen_until = away),
            4..=6 => world.crash(),
            7 if world.servers.len() == 1 => {
                world.depose();
                world.start_server();
            }
            15 => world.nodes[node].frozen_until = away,
            16 => world.owners[owner].frozen_until = away,
            8 => {
                world.cut_node(node);
                world.nodes[node].cut_off_until = away;
            }
            9 => {
                world.cut_owner(owner);
                world.owners[owner].cut_off_until = away;
            }
            fault @ (10 | 14) => {
                if fault == 14 {
                    world.crash();
                }
                world.kill_node(node);
                add_node(
                    world,
                    NODES.iter().position(|offer| resources(offer) == world.nodes[node].spec.resources).unwrap(),
                );
            }
            11 => world.kill_owner(owner),
            12 | 17 => world.drain_node(node),
            13 => world.owners[owner].state.leave(),
            _ => {}
        }
    }

    pub fn storm_step(&mut self) {
        match self.world.random.u8(..100) {
            0..4 => self.add_work(),
            4..6 if !self.is_gentle => self.call_off(),
            6..10 => self.inject_fault(),
            10..25 if self.world.servers.is_empty() => self.world.start_server(),
            // A deposed leader stops once it sees that its lease has run out.
            25..30 if self.world.servers.len() > 1 => _ = self.world.servers.remove(0),
            _ => {}
        }
        let elapsed = ms(self.world.random.u64(1..5));
        self.world.step(elapsed);
        self.keep_promises();
    }

    pub fn run_until(&mut self, what: &str, condition: impl Fn(&mut Self) -> bool) {
        let started = self.world.now;
        while !condition(self) {
            assert!(self.world.now - started < ms(120_000), "{what}: {:#?}", self.world.leader().totals());
            self.world.step(ms(7));
            self.keep_promises();
        }
    }

    pub fn is_finished(&mut self) -> bool {
        let owners = self.world.owners.iter().filter(|owner| !owner.has_ended());
        owners.flat_map(|owner| owner.jobs.values()).all(|job| job.is_done())
            && self
                .detached_jobs
                .iter()
                .all(|job| self.world.leader().job(*job).is_ok_and(|job| job.ended.total() == job.tasks))
    }

    pub fn stop_faults(&mut self) {
        self.world.servers.retain(|server| !server.is_deposed);
        if self.world.servers.is_empty() {
            self.world.start_server();
        }
        for id in self.lasting_groups.iter().filter(|id| self.groups.contains(id)) {
            assert!(!self.world.group(*id).record.removed, "an acknowledged group is gone");
        }
        // Groups that wait for each other's capacity would wait for ever, as they should.
        let groups = self.world.scheduler().groups(None, 0, 0).items;
        groups.iter().filter(|group| group.record.gang.is_none()).for_each(|group| self.world.remove(group.record.id));
        self.world.heartbeats_carry_messages = false;
    }

    pub fn heal(&mut self) {
        self.run_until("work does not finish", Self::is_finished);
        self.world.heartbeats_carry_messages = true;
        self.check_results();

        self.world.owners.iter_mut().for_each(|owner| owner.state.leave());
        self.run_until("something stays booked or stored", |trial| {
            let (status, world) = (trial.world.leader().totals(), &trial.world);
            let counts = [
                status.owners,
                status.jobs,
                status.scheduling_keys,
                status.ready_groups,
                status.pending_groups + status.repairing_groups,
            ];
            status.free == status.total
                && counts == [0; 5]
                && !world.store.keys().any(|key| matches!(key, Key::Owner(_) | Key::Dispatch(..)))
                && world.nodes.iter().all(|node| node.is_dead || node.state.is_empty())
        });

        for job in self.world.leader().jobs(0, 0, false).items {
            self.world.scheduler().delete_job(job.id).unwrap();
        }
        self.run_until("output stays on a node", |trial| {
            trial.world.nodes.iter().all(|node| node.is_dead || node.kept.is_empty())
        });
    }

    fn check_results(&mut self) {
        let mut results = self
            .world
            .owners
            .iter()
            .flat_map(|owner| owner.jobs.values())
            .flat_map(|job| job.results.values().cloned())
            .collect_vec();
        for job in &self.detached_jobs {
            let (page, view) =
                (self.world.scheduler().results(*job, 0).unwrap(), self.world.scheduler().job(*job).unwrap());
            assert_eq!(
                page.results.iter().map(|(_, result)| result.index).sorted().collect_vec(),
                (0..view.tasks).collect_vec()
            );
            assert!(page.results.iter().all(|(payload, result)| result.failure().is_some() || result.value == payload));
            for detail in page.results.iter().filter_map(|(_, result)| result.detail.as_ref()) {
                let keeper = self.world.nodes.iter().find(|node| Some(node.spec.directory) == detail.kept_in);
                assert!(keeper.is_none_or(|node| node.kept.contains(&(*job, detail.run))), "kept output is gone");
            }
            results.extend(page.results.into_iter().map(|(_, result)| result));
        }
        for failure in results.iter().filter_map(|result| result.failure()) {
            assert!(!self.is_gentle, "a task failed though only servers and streams did: {failure}");
        }
    }
}

#[test]
fn every_task_ends_once_whatever_fails() {
    for_each_seed(1200, |seed| {
        let mut trial = Trial::new(seed);
        (0..400).for_each(|_| trial.storm_step());
        trial.stop_faults();
        trial.heal();
    });
}
