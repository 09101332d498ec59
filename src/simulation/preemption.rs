//! Whom urgent work evicts, and what becomes of the victims.

use std::time::Duration;

use itertools::Itertools;

use super::{
    World, group_of, job, ms,
    owners::{Behaviour, Work},
    sharing::of,
};
use crate::model::{
    ActorSpec, ActorState, FailureKind, Gang, Grace, GroupId, GroupState, JobId, JobSpec, Strategy, WaitingKind,
    limits, records::StopMode,
};

const LONG: Work = Work { millis: 60_000, behaviour: Behaviour::Succeed };

fn preemptible(need: &str) -> JobSpec {
    JobSpec { preemptible: Some(Grace::default()), ..job(need) }
}

fn urgent(need: &str) -> JobSpec {
    JobSpec { priority: 10, ..job(need) }
}

impl World {
    /// Waits until all of the tasks run.
    fn start(&mut self, spec: JobSpec, count: usize) -> JobId {
        let id = self.run(spec, LONG.times(count));
        self.run_until(ms(20), |world| world.running(&[id]) == count);
        id
    }

    fn group_with(&mut self, priority: i32, is_preemptible: bool, bundles: &[&str]) -> GroupId {
        let mut request = group_of(Strategy::Pack, bundles);
        (request.spec.priority, request.spec.preemptible) = (priority, is_preemptible.then(Grace::default));
        self.create(request)
    }

    pub(super) fn evictions(&self) -> u64 {
        self.leader().totals().counts.evictions
    }
}

#[test]
fn the_lowest_priority_and_the_newest_go_first_and_are_charged_nothing() {
    let mut world = World::with_nodes(&["CPU=5"]);
    let firm = world.start(JobSpec { priority: -5, ..job("CPU=1") }, 1);
    let [oldest, lowest, newest, equal] =
        [0, -1, 0, 10].map(|priority| world.start(JobSpec { priority, retries: 1, ..preemptible("CPU=1") }, 1));
    let first = world.run(urgent("CPU=1"), Work::lasting(100).times(2));
    world.run_until(ms(20), |world| world.running(&[first]) == 2);
    assert_eq!([firm, oldest, lowest, newest, equal].map(|id| world.running(&[id])), [1, 1, 0, 0, 1]);
    assert_eq!(world.owners[0].jobs[&newest].reasons, [format!("preempted by {first}")]);
    assert!(world.reason_of(newest).1.starts_with(&format!("preempted by {first}; waiting for capacity")));
    world.run_until(ms(200), |world| world.running(&[lowest, newest]) == 2);
    assert!(world.nodes[0].running.iter().all(|task| task.assignment.task.attempt == 1));
    assert_eq!(world.evictions(), 2);
}

#[test]
fn nothing_is_evicted_for_a_request_that_would_still_not_fit() {
    let mut world = World::with_nodes(&["CPU=2"; 2]);
    for _ in 0..2 {
        world.start(JobSpec { retries: 1, ..job("CPU=1") }, 1);
        world.start(preemptible("CPU=1"), 1);
    }
    world.run(urgent("CPU=2"), [LONG]);
    world.group_with(10, false, &["CPU=1"; 3]);
    world.run_for(ms(3000));
    assert_eq!(world.evictions(), 0);

    // The large requests are ahead, and have claims.
    let small = world.run(JobSpec { priority: 5, ..job("CPU=1") }, [Work::lasting(1)]);
    world.finish(small, ms(20));
    assert_eq!(world.evictions(), 1);
}

#[test]
fn an_early_victim_is_not_let_back_in_even_over_a_crash() {
    for crashes_after in [None, Some(0), Some(1), Some(100), Some(499), Some(503)] {
        let mut world = World::with_nodes(&["CPU=2"]);
        world.checkpoint_time = |task| ms(500 * task.task.index);
        let sweep = world.start(preemptible("CPU=1"), 2);
        let lasting = world.pack(&["CPU=1"]);
        let first = world.run(urgent("CPU=2"), [LONG]);
        assert_eq!(world.reason_of(first).0, WaitingKind::Preempting);
        if let Some(millis) = crashes_after {
            world.run_for(ms(millis + 1));
            world.crash();
            world.owners[0].cut_off_until = world.now + ms(700);
            world.start_server();
        }
        world.run_until(ms(1500), |world| world.running(&[first]) == 1);
        assert_eq!((world.starts_of(sweep).count(), world.is_ready(lasting)), (2, false));
    }
}

#[test]
fn a_gang_takes_a_free_node_and_an_evictable_one() {
    let mut world = World::with_nodes(&["CPU=2"; 3]);
    world.start(job("CPU=2"), 1);
    world.start(preemptible("CPU=1"), 2);
    let gang = Some(Gang { size: 2, strategy: Strategy::StrictSpread });
    let ranks = world.run(JobSpec { gang, context: Work::lasting(1).payload(), ..urgent("CPU=2") }, []);
    world.finish(ranks, ms(30));
    assert_eq!((world.failures(ranks), world.evictions()), (vec![], 2));
}

#[test]
fn a_group_goes_whole_and_comes_back_with_its_work() {
    let mut world = World::with_nodes(&["CPU=2"; 2]);
    let group = world.group_with(0, true, &["CPU=1"; 4]);
    let inside = JobSpec { group: Some(group), ..job("CPU=1") };
    let actor = ActorSpec { job: inside.clone(), ..ActorSpec::new("work", "") };
    let actor = world.scheduler().create_or_get_actor(actor.into()).unwrap().1.record.id;
    let once = world.start(JobSpec { retries: 0, ..inside.clone() }, 1);
    let tasks = world.start(inside, 2);

    let first = world.run(urgent("CPU=1"), [Work::lasting(100)]);
    world.run_until(ms(20), |world| world.running(&[first]) == 1 && world.running(&[once, tasks]) == 0);
    let view = world.group(group);
    assert!(view.state == GroupState::Pending && view.waiting.unwrap().message.starts_with("preempted by job-"));
    world.run_until(ms(200), |world| world.running(&[tasks]) == 2);
    world.run_for(ms(10));
    let view = world.leader().actor(&actor.into()).unwrap();
    assert_eq!((view.state, view.record.incarnation, view.record.restarts), (ActorState::Ready, 2, 0));
    assert_eq!((world.results(once)[&0].failure_kind(), world.evictions()), (Some(FailureKind::Preempted), 1));
}

#[test]
fn a_gang_keeps_its_grace_time_and_runs_again_whole() {
    let mut world = World::with_nodes(&["CPU=1"; 2]);
    world.checkpoint_time = |task| Duration::from_secs(5 * task.task.index);
    let gang = Some(Gang { size: 2, strategy: Strategy::Pack });
    let ranks = world.run(JobSpec { gang, context: LONG.payload(), ..preemptible("CPU=1") }, []);
    world.run_until(ms(20), |world| world.running(&[ranks]) == 2);
    world.run(urgent("CPU=1"), [Work::lasting(1)]);
    world.run_for(ms(4900));
    let node = &world.nodes[1];
    assert_eq!(node.state.grace(node.running[0].assignment.context.grant.lease), Grace::default().0);
    world.run_until(ms(200), |world| world.starts_of(ranks).count() == 4);
}

#[test]
fn a_pool_loses_only_the_members_that_are_in_the_way() {
    let mut world = World::with_nodes(&["CPU=3"]);
    let spec = ActorSpec { job: preemptible("CPU=1"), pool_size: Some(3), ..ActorSpec::new("work", "") };
    let pool = world.scheduler().create_or_get_actor(spec.into()).unwrap().1.record.id;
    world.run_for(ms(10));
    world.start(urgent("CPU=1"), 2);
    let view = world.leader().actor(&pool.into()).unwrap();
    assert_eq!((view.state, view.members.len(), view.record.restarts), (ActorState::Ready, 1, 0));
}

#[test]
fn a_namespace_takes_its_guarantee_back_whatever_the_priority() {
    let mut world = World::with_nodes(&["CPU=4"]);
    world.set_quota("a", "CPU=2", "");
    world.set_quota("b", "CPU=1", "");
    let borrower = world.start(of("b", JobSpec { priority: 10, ..preemptible("CPU=1") }), 4);
    let own = world.run(of("a", preemptible("CPU=1")), LONG.times(4));
    world.run_for(ms(3000));
    assert_eq!((world.running(&[own]), world.running(&[borrower]), world.evictions()), (2, 2, 2));
    let outsider = world.run(of("c", JobSpec { priority: 20, ..preemptible("CPU=1") }), LONG.times(4));
    world.run_for(ms(3000));
    assert_eq!([own, borrower, outsider].map(|id| world.running(&[id])), [2, 1, 1]);
}

#[test]
fn urgent_work_at_its_limit_evicts_only_its_own_namespace() {
    let mut world = World::with_nodes(&["CPU=8"]);
    world.set_quota("a", "", "CPU=2");
    let [own, other] = ["a", "b"].map(|namespace| world.start(of(namespace, preemptible("CPU=1")), 2));
    let first = world.run(of("a", urgent("CPU=2")), [LONG]);
    world.run_for(ms(20));
    assert_eq!([first, own, other].map(|id| world.running(&[id])), [1, 0, 2]);
}

#[test]
fn a_task_never_evicts_its_ancestor() {
    let mut world = World::with_nodes(&["CPU=1,GPU=1"]);
    let parent = world.start(preemptible("GPU=1"), 1);
    let lease = world.starts_of(parent).collect_vec()[0].lease;
    let (cluster, node) = (world.leader().epoch().cluster, world.nodes[0].state.node());
    let child = world.add_owner(Some(crate::model::Parent { cluster, node, lease, job: parent, index: 0 }));
    let job = world.open(child, urgent("GPU=1").into());
    world.submit(child, job, [LONG]);
    assert_eq!(world.reason_of(job).0, WaitingKind::Capacity);
    world.run_for(ms(100));
    assert_eq!(world.evictions(), 0);
}

#[test]
fn a_kill_ends_the_grace_time_of_an_evicted_actor_that_is_closing() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let spec = ActorSpec { job: preemptible("CPU=1"), ..ActorSpec::new("work", "") };
    let actor = world.scheduler().create_or_get_actor(spec.into()).unwrap().1.record.id;
    world.run_for(ms(10));
    let member = &mut world.nodes[0].members[0];
    member.ignores_term = true;
    let lease = member.lease;
    world.run(urgent("CPU=1"), [LONG]);
    for (mode, grace) in [(StopMode::Close, Grace::default().0), (StopMode::Kill, limits::STOP_GRACE)] {
        world.run_for(ms(10));
        world.scheduler().remove_actor(&actor.into(), mode).unwrap();
        world.run_for(ms(10));
        assert_eq!(world.nodes[0].state.grace(lease), grace);
    }
}
