//! Fair shares, caps and quotas, and groups that shrink or are repaired together.

use std::sync::Arc;

use itertools::Itertools;

use super::{World, group_of, job, ms, owners::Work, resources};
use crate::model::{
    ErrorKind, FailureKind, GroupRequest, GroupState, JobId, JobSpec, Quota, Result, Strategy, WaitingKind,
    views::QuotaView,
};

pub fn of(namespace: &str, spec: JobSpec) -> JobSpec {
    JobSpec { namespace: namespace.into(), ..spec }
}

pub fn group_in(namespace: &str, bundles: &[&str]) -> GroupRequest {
    let mut request = group_of(Strategy::Pack, bundles);
    request.spec.namespace = namespace.into();
    request
}

impl World {
    pub(super) fn try_set_quota(&mut self, namespace: &str, guarantee: &str, limit: &str) -> Result<QuotaView> {
        let [guarantee, limit] =
            [guarantee, limit].map(|text| if text.is_empty() { Default::default() } else { resources(text) });
        self.scheduler().set_quota(namespace.into(), Quota { guarantee, limit })
    }

    pub(super) fn set_quota(&mut self, namespace: &str, guarantee: &str, limit: &str) {
        self.try_set_quota(namespace, guarantee, limit).unwrap();
    }

    pub(super) fn running(&self, jobs: &[JobId]) -> usize {
        self.nodes.iter().flat_map(|node| &node.running).filter(|task| jobs.contains(&task.job())).count()
    }

    pub(super) fn reason_of(&mut self, job: JobId) -> (WaitingKind, String) {
        self.run_until(ms(50), |world| world.leader().job(job).is_ok_and(|job| job.waiting.is_some()));
        let reason = self.leader().job(job).unwrap().waiting.unwrap();
        (reason.kind, reason.message)
    }

    /// Starts a program of its own with this many keys, each of which has this many tasks.
    fn start_program(&mut self, spec: &JobSpec, keys: usize, tasks: usize) -> Vec<JobId> {
        let owner = self.add_owner(None);
        let jobs = (0..keys).map(|key| {
            let job =
                self.open(owner, Arc::new(JobSpec { env: [("KEY".into(), key.to_string())].into(), ..spec.clone() }));
            self.submit(owner, job, Work::lasting(40).times(tasks));
            job
        });
        jobs.collect()
    }

    /// How many tasks each set of jobs runs on average, once the shares have settled.
    fn shares<const COUNT: usize>(&mut self, programs: [&[JobId]; COUNT]) -> [f64; COUNT] {
        self.run_for(ms(600));
        let mut sums = [0; COUNT];
        for _ in 0..1000 {
            self.step(ms(1));
            sums.iter_mut().zip(programs).for_each(|(sum, jobs)| *sum += self.running(jobs));
        }
        sums.map(|sum| (sum as f64 / 1000.0).round())
    }
}

#[test]
fn many_keys_earn_a_program_no_larger_share() {
    for (keys, tasks) in [(100, 50), (500, 1)] {
        let mut world = World::with_nodes(&["CPU=4"; 2]);
        let many = world.start_program(&job("CPU=1"), keys, tasks);
        world.run_for(ms(100));
        let one = world.start_program(&job("CPU=1"), 1, 1000);
        assert_eq!(world.shares([&many, &one]), [4.0, 4.0]);
    }
}

#[test]
fn namespaces_share_first_and_then_their_programs_by_what_they_book() {
    let mut world = World::with_nodes(&["CPU=12"]);
    let [first, second, third] = [1, 5, 20].map(|keys| world.start_program(&of("a", job("CPU=1")), keys, 300));
    let large = world.start_program(&of("b", job("CPU=2")), 1, 300);
    assert_eq!(world.shares([&first, &second, &third, &large]), [2.0, 2.0, 2.0, 3.0]);
}

#[test]
fn keys_that_cannot_be_served_cost_their_program_no_turn() {
    let mut world = World::with_nodes(&["CPU=4,GPU=1"]);
    world.create(group_in("a", &["GPU=1"]));
    let other = world.start_program(&of("b", job("CPU=1")), 1, 1000);
    for gpu in 1..9 {
        world.run(of("a", job(&format!("GPU=0.{gpu}"))), [Work::lasting(1)]);
    }
    let own = world.run(of("a", job("CPU=1")), Work::lasting(40).times(1000));
    assert_eq!(world.shares([&[own], &other]), [2.0, 2.0]);
}

#[test]
fn a_large_request_keeps_its_turn_while_leases_end_for_it() {
    let mut world = World::with_nodes(&["CPU=4"]);
    world.run(job("CPU=1"), [Work::lasting(60_000)]);
    world.start_program(&job("CPU=1"), 1, 1000);
    world.run_for(ms(100));
    let large = world.run(job("CPU=3"), [Work::lasting(1)]);
    world.finish(large, ms(400));
}

#[test]
fn max_running_caps_a_job_also_when_its_key_changes() {
    let mut world = World::with_nodes(&["CPU=2", "CPU=4"]);
    world.nodes[0].is_broken = true;
    let spec = JobSpec { max_running: Some(3), retry_failed: true, retries: 100, ..job("CPU=1") };
    let capped = world.run(spec, Work::lasting(20).times(200));
    let mut most = 0;
    world.run_until(ms(5000), |world| {
        most = most.max(world.leader().totals().leases);
        world.results(capped).len() == 200
    });
    assert_eq!((most, world.owners[0].jobs[&capped].avoided.len()), (3, 1));
}

#[test]
fn a_limit_holds_over_a_restart_and_is_shared_within_its_namespace() {
    let mut world = World::with_nodes(&["CPU=8"]);
    world.set_quota("a", "", "CPU=4");
    world.run_for(ms(10));
    world.crash();
    world.start_server();
    let [first, second] = [1, 10].map(|keys| world.start_program(&of("a", job("CPU=1")), keys, 1000));
    assert_eq!(world.shares([&first, &second]), [2.0, 2.0]);

    let group = world.create(group_in("a", &["CPU=2", "CPU=2"]));
    let reason = world.group(group).waiting.unwrap().message;
    assert_eq!(reason, "waiting for quota: it needs CPU=4, and namespace \"a\" has CPU=4 of its limit of CPU=4");
    world.run_until(ms(1000), |world| world.is_ready(group));
    world.remove(group);
    world.set_quota("a", "", "CPU=2");
    assert_eq!(world.shares([&first, &second]), [1.0, 1.0]);
    world.set_quota("a", "", "");
    assert_eq!(world.shares([&first, &second]), [4.0, 4.0]);
}

#[test]
fn only_preemptible_work_may_take_what_is_guaranteed_to_others() {
    let mut world = World::with_nodes(&["CPU=4"]);
    world.set_quota("a", "CPU=3", "");
    let firm = world.run(of("b", job("CPU=1")), Work::lasting(9000).times(4));
    let large = world.run(of("b", job("CPU=2")), [Work::lasting(1)]);
    let (kind, message) = world.reason_of(large);
    assert!(kind == WaitingKind::Quota && message.contains("CPU=3 is guaranteed to other namespaces"), "{message}");
    let own = world.run(of("a", job("CPU=1")), Work::lasting(9000).times(4));
    world.run_for(ms(20));
    assert_eq!((world.running(&[firm]), world.running(&[own])), (1, 3));
    assert_eq!(world.try_set_quota("b", "CPU=2", "").unwrap_err().kind, ErrorKind::Infeasible);
}

#[test]
fn a_group_shrinks_and_its_other_bundles_keep_their_indexes() {
    let mut world = World::with_nodes(&["CPU=3"]);
    let group = world.pack(&["CPU=1"; 3]);
    let in_group = |bundle_index| JobSpec { group: Some(group), bundle_index, ..job("CPU=1") };
    let pinned = world.run(in_group(Some(0)), [Work::lasting(9000)]);
    world.run_for(ms(10));
    let free = world.run(in_group(None), Work::lasting(300).times(2));
    world.run_for(ms(10));
    world.scheduler().remove_bundles(&group.into(), [0, 1].into()).unwrap();
    let outside = world.run(job("CPU=2"), [Work::lasting(1)]);
    world.finish(outside, ms(50));
    assert_eq!(world.results(pinned)[&0].failure_kind(), Some(FailureKind::Refused));
    world.finish(free, ms(700));
    assert_eq!(world.failures(free), []);

    world.crash();
    world.start_server();
    assert_eq!(world.nodes_of(group).iter().map(Option::is_some).collect_vec(), [false, false, true]);
    assert!(world.is_ready(group));
    for indexes in [[2], [3]] {
        assert_eq!(
            world.scheduler().remove_bundles(&group.into(), indexes.into()).unwrap_err().kind,
            ErrorKind::Invalid
        );
    }
    let [late, kept] = [1, 2].map(|index| world.run(in_group(Some(index)), [Work::lasting(1)]));
    world.finish(kept, ms(100));
    assert_eq!(world.failures(late), [(0, "bundle 1 has been removed from the group".into())]);
}

#[test]
fn of_two_repairs_that_block_each_other_the_later_gives_way_once_it_is_idle() {
    let mut world = World::with_nodes(&["CPU=1"; 4]);
    let [first, second] = [(); 2].map(|()| world.pack(&["CPU=1"; 2]));
    let busy =
        world.run(JobSpec { group: Some(second), bundle_index: Some(1), ..job("CPU=1") }, [Work::lasting(12_000)]);
    world.run_for(ms(10));
    world.kill_node(0);
    world.kill_node(2);
    world.finish(busy, ms(12_000));
    assert_eq!([first, second].map(|id| world.group(id).state), [GroupState::Repairing; 2]);
    world.run_until(ms(500), |world| world.is_ready(first));
    assert_eq!((world.nodes_of(second), world.failures(busy)), (vec![None, None], vec![]));
    world.remove(first);
    world.run_until(ms(50), |world| world.is_ready(second));
}
