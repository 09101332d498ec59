//! The lease manager's rules, each in the smallest case that shows it.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    World, job, ms,
    owners::{Behaviour, Work},
};
use crate::{
    model::{FailureKind, Gang, Hint, JobId, JobSpec, OutcomeCounts, Program, Strategy, limits, messages::FromOwner},
    scheduler::Config,
};

fn fixed(window: usize, nodes: &[&str]) -> World {
    World::with_config(
        Config { max_tasks_in_flight_per_worker: window, fixed_window: true, ..Config::default() },
        nodes,
    )
}

fn parent_of(children: u8) -> Work {
    Work { millis: 0, behaviour: Behaviour::Parent(children) }
}

#[test]
fn one_task_takes_one_lease_and_leaves_no_entry() {
    let mut world = World::with_nodes(&["CPU=8"]);
    let job = world.run(job("CPU=1"), [Work::lasting(50)]);
    world.run_for(ms(10));
    assert_eq!(world.scheduler().totals().leases, 1);
    world.finish(job, ms(100));
    world.expect_idle();
}

#[test]
fn a_fixed_window_of_10_runs_20_tasks_on_two_workers() {
    let mut world = fixed(10, &["CPU=16"]);
    let job = world.run(job("CPU=1"), Work::lasting(50).times(20));
    world.run_for(ms(10));
    let status = world.scheduler().totals();
    assert_eq!((status.leases, status.tasks_in_flight, status.queued_tasks), (2, 20, 0));
    world.finish(job, ms(600));
    assert_eq!(world.starts_of(job).map(|start| start.lease).counts().into_values().collect_vec(), [10, 10]);
}

#[test]
fn tasks_that_trickle_in_go_at_once_to_a_lease_with_room() {
    let mut world = fixed(10, &["CPU=16"]);
    let job = world.run(job("CPU=1"), []);
    for sent in 1..=10 {
        world.submit(0, job, [Work::lasting(500)]);
        world.step(ms(1));
        let status = world.scheduler().totals();
        assert_eq!((status.leases, status.tasks_in_flight), (1, sent));
    }
}

#[test]
fn a_task_that_arrives_as_the_request_is_withdrawn_is_not_stranded() {
    for gap in 0..5 {
        let mut world = World::with_nodes(&["CPU=1"]);
        world.run(JobSpec { priority: 1, ..job("CPU=1") }, [Work::lasting(30)]);
        let job = world.run(job("CPU=1"), [Work::lasting(1)]);
        world.run_for(ms(5));
        world.owners[0].state.cancel(job, 0);
        world.run_for(ms(gap));
        world.submit(0, job, [Work::lasting(1)]);
        world.finish(job, ms(100));
        assert_eq!(world.failures(job), [(0, "cancelled".into())]);
        world.expect_idle();
    }
}

#[test]
fn jobs_share_leases_only_if_their_keys_match() {
    let mut world = fixed(10, &["CPU=16"]);
    let group = world.pack(&["CPU=1"]);
    let different = [
        job("CPU=1"),
        job("CPU=2"),
        JobSpec { program: Program::Handler("other".into()), ..job("CPU=1") },
        JobSpec { group: Some(group), ..job("CPU=1") },
        JobSpec { env: [("A".into(), "1".into())].into(), ..job("CPU=1") },
    ];
    let alike = JobSpec { context: "another function".into(), ..job("CPU=1") };
    let jobs =
        different.into_iter().chain([alike]).map(|spec| world.run(spec, Work::lasting(5).times(2))).collect_vec();
    world.run_for(ms(100));
    let leases =
        jobs.iter().map(|job| world.starts_of(*job).map(|start| start.lease).all_equal_value().unwrap()).collect_vec();
    assert!(leases[..5].iter().all_unique() && leases[5] == leases[0], "{leases:?}");
}

#[test]
fn long_tasks_spread_out_even_right_behind_many_empty_ones() {
    for empty in [0, 100_000] {
        let mut world = World::with_nodes(&["CPU=64"]);
        let job = world.run(job("CPU=1"), Work::lasting(0).times(empty).chain(Work::lasting(1000).times(64)));
        world.finish(job, ms(1100));
    }
}

#[test]
fn short_tasks_do_not_wait_behind_a_long_one() {
    let mut world = World::with_nodes(&["CPU=2"]);
    let short = Work::lasting(10).times(100);
    let job = world.run(job("CPU=1"), short.clone().chain([Work::lasting(30_000)]).chain(short));
    world.run_until(ms(1700), |world| world.results(job).len() == 200);
    assert!(!world.results(job).contains_key(&100));
}

#[test]
fn a_task_that_starts_around_its_recall_runs_once_however_late_the_answer() {
    for (length, delay) in itertools::iproduct!(10..25, [0, 30]) {
        let mut world = World::with_nodes(&["CPU=2"]);
        world.delay = ms(delay);
        let empty = Work::lasting(0).times(40);
        let job = world.run(job("CPU=1"), empty.clone().chain(Work::lasting(length).times(3)).chain(empty));
        world.finish(job, ms(2000));
        assert_eq!((world.starts_of(job).count(), world.failures(job)), (83, vec![]));
    }
}

#[test]
fn a_newcomer_starts_within_a_term_and_one_task() {
    let mut world = World::with_nodes(&["CPU=4", "CPU=4"]);
    world.run(job("CPU=1"), Work::lasting(20).times(5000));
    world.run_for(ms(333));
    let other = world.add_owner(None);
    let newcomer = world.open(other, Arc::new(job("CPU=1")));
    world.submit(other, newcomer, [Work::lasting(0)]);
    world.finish(newcomer, ms(100 + 20 + 15));
}

#[test]
fn jobs_of_one_priority_share_evenly_and_a_higher_one_goes_first() {
    let mut world = World::with_nodes(&["CPU=8"]);
    let with_env =
        |value: &str, priority| JobSpec { env: [("A".into(), value.into())].into(), priority, ..job("CPU=1") };
    let long = world.run(with_env("long", 0), Work::lasting(200).times(1000));
    world.run_for(ms(50));
    let short = world.run(with_env("short", 0), Work::lasting(50).times(4000));
    world.run_for(ms(4000));
    let (long_millis, short_millis) = (world.results(long).len() * 200, world.results(short).len() * 50);
    assert!(long_millis.abs_diff(short_millis) < 3000, "{long_millis} against {short_millis}");

    let urgent = world.run(with_env("urgent", 1), Work::lasting(50).times(8 * 40));
    world.finish(urgent, ms(40 * 53 + 400));
}

#[test]
fn parents_that_fill_every_cpu_lend_it_to_their_children() {
    for in_group in [false, true] {
        let mut world = World::with_nodes(&["CPU=2", "CPU=2"]);
        let group = in_group.then(|| world.pack(&["CPU=2", "CPU=2"]));
        let job = world.run(JobSpec { group, inherit_placement_group: true, ..job("CPU=1") }, parent_of(1).times(4));
        world.finish(job, ms(100));
        assert_eq!((world.failures(job), world.starts.len()), (vec![], 8));
    }
}

#[test]
fn five_hundred_parents_of_ten_children_need_few_processes() {
    let mut world = World::with_nodes(&["CPU=8"]);
    let job = world.run(job("CPU=1"), parent_of(10).times(500));
    world.run_until(ms(10_000), |world| {
        assert!(world.nodes[0].running.len() <= 16);
        world.results(job).len() == 500
    });
    assert_eq!((world.failures(job), world.starts.len()), (vec![], 5500));
}

#[test]
fn a_child_that_no_loan_can_help_is_told_which_ancestor_is_in_its_way() {
    let mut world = World::with_nodes(&["CPU=2,GPU=1"]);
    let outer = world.run(job("CPU=1,GPU=1"), [parent_of(1)]);
    world.run_until(ms(10), |world| world.owners.len() == 2);
    let inner = world.open(1, Arc::new(job("GPU=1")));
    world.submit(1, inner, [Work::lasting(0)]);
    let first = *world.owners[1].jobs.keys().next().unwrap();
    world.submit(1, first, [Work::lasting(5000)]);
    world.run_until(ms(1000), |world| !world.owners[1].jobs[&inner].reasons.is_empty());
    assert!(
        world.owners[1].jobs[&inner].reasons[0].ends_with(&format!("1 by {outer}, which is the caller's ancestor"))
    );
}

#[test]
fn only_the_task_that_crashes_its_worker_is_blamed() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let (killer, harmless) = (Work { millis: 0, behaviour: Behaviour::Crash }, Work::lasting(0).times(50));
    let job = world.run(job("CPU=1"), harmless.clone().chain([killer]).chain(harmless));
    world.finish(job, ms(1000));
    assert_eq!((world.failures(job), world.starts_of(job).count()), (vec![(50, "crashed".into())], 100 + 4));
}

#[test]
fn a_lost_node_charges_only_the_task_that_was_running() {
    let mut world = fixed(5, &["CPU=1"]);
    let job = world.run(JobSpec { retries: 1, ..job("CPU=1") }, Work::lasting(100).times(5));
    for node in 0..2 {
        world.run_until(ms(11_000), |world| world.nodes[node].running.len() == 1);
        world.kill_node(node);
        world.add_node("CPU=1");
    }
    world.finish(job, ms(12_000));
    assert_eq!(world.failures(job), [(0, "node n1 was lost: it was silent for 10s".into())]);
}

#[test]
fn a_cancel_at_any_moment_gives_one_final_state_soon_and_spares_the_next_task() {
    let mut kinds = Vec::new();
    for moment in 0..70 {
        let mut world = fixed(2, &["CPU=1"]);
        let job = world.run(job("CPU=1"), Work::lasting(20).times(4));
        world.run_for(ms(moment));
        world.owners[0].state.cancel(job, 2);
        world.run_until(ms(8), |world| world.results(job).contains_key(&2));
        world.finish(job, ms(100));
        assert!(world.failures(job).iter().all(|(index, _)| *index == 2));
        kinds.push((world.starts_of(job).count(), world.results(job)[&2].failure().map(|failure| failure.kind)));
        world.expect_idle();
    }
    assert_eq!(
        kinds.into_iter().dedup().collect_vec(),
        [(3, Some(FailureKind::Cancelled)), (4, Some(FailureKind::Cancelled)), (4, None)]
    );
}

#[test]
fn a_node_that_fails_every_task_gets_no_more_of_the_job() {
    let mut world = World::with_nodes(&["CPU=1"; 5]);
    world.nodes[2].is_broken = true;
    let job = world.run(job("CPU=1"), Work::lasting(200).times(100));
    world.finish(job, ms(6000));
    assert_eq!((world.failures(job).len(), &world.owners[0].jobs[&job].avoided), (4, &vec!["n2".to_owned()]));
}

#[test]
fn tasks_that_fail_everywhere_rule_out_no_node() {
    let mut world = World::with_nodes(&["CPU=1"; 3]);
    let failing = Work { millis: 5, behaviour: Behaviour::Fail }.times(200);
    let job = world.run(job("CPU=1"), failing.clone().chain(Work::lasting(5).times(60)).chain(failing));
    world.finish(job, ms(2500));
    assert!(world.owners[0].jobs[&job].avoided.is_empty());
}

#[test]
fn a_killed_submitter_leaves_nothing_behind() {
    let mut world = fixed(3, &["CPU=2"]);
    world.run(job("CPU=1"), Work::lasting(60_000).times(20));
    world.run_for(ms(10));
    world.kill_owner(0);
    world.run_for(ms(30_000));
    world.expect_idle();
    assert!(world.nodes[0].running.is_empty() && world.scheduler().totals().jobs == 0);
}

#[test]
fn jobs_with_ever_new_keys_leave_nothing_behind() {
    let mut world = World::with_nodes(&["CPU=8"]);
    for round in 0..20 {
        let spec = |number: i32| JobSpec { env: [("N".into(), format!("{round}/{number}"))].into(), ..job("CPU=1") };
        for job in (0..100).map(|number| world.run(spec(number), [Work::lasting(0)])).collect_vec() {
            world.finish(job, ms(200));
            world.owners[0].state.close(job);
        }
        world.run_for(limits::LONGEST_HEARTBEAT + ms(5));
        let status = world.scheduler().totals();
        assert!(status.jobs + status.scheduling_keys == 0 && world.nodes[0].state.is_empty());
    }
}

#[test]
fn a_stalled_reader_lends_its_cpus_to_others_and_loses_nothing() {
    let mut world = World::with_nodes(&["CPU=2"]);
    world.owners[0].is_reading = false;
    let noisy = world.run(job("CPU=1"), Work { millis: 0, behaviour: Behaviour::Print(250) }.times(10));
    world.run_for(ms(3000));
    assert!(world.starts_of(noisy).count() < 10);

    let other = world.add_owner(None);
    let quiet = world.open(other, Arc::new(job("CPU=1")));
    world.submit(other, quiet, Work::lasting(5).times(20));
    world.finish(quiet, ms(500));
    world.owners[0].is_reading = true;
    world.finish(noisy, ms(3000));
    assert_eq!(world.failures(noisy), []);
}

#[test]
fn the_spread_hint_uses_every_node_and_the_other_stays_with_the_caller() {
    let mut world = World::with_nodes(&["CPU=8"; 3]);
    let spread = world.run(JobSpec { hint: Some(Hint::Spread), ..job("CPU=1") }, Work::lasting(10).times(3));
    world.finish(spread, ms(50));
    assert!(world.starts_of(spread).map(|start| start.node).all_unique());

    let (last, blocker) = (world.nodes[2].state.node(), world.pack(&["CPU=8", "CPU=8"]));
    world.run(job("CPU=1"), [Work { millis: 500, ..parent_of(0) }]);
    world.run_until(ms(20), |world| world.owners.len() == 2);
    world.remove(blocker);
    let near = world.open(1, Arc::new(JobSpec { hint: Some(Hint::StayWithCaller), ..job("CPU=1") }));
    world.submit(1, near, Work::lasting(10).times(3));
    world.finish(near, ms(50));
    assert!(world.starts_of(near).all(|start| start.node == last));
}

#[test]
fn a_request_that_is_pending_at_a_restart_leaves_nothing_booked() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let job = world.run(job("CPU=1"), Work::lasting(50).times(3));
    world.run_for(ms(10));
    world.crash();
    world.run_for(ms(180_000));
    world.start_server();
    world.finish(job, ms(200));
    assert_eq!((world.starts_of(job).count(), world.failures(job)), (3, vec![]));
    world.expect_idle();
}

#[test]
fn a_jobs_counts_outlast_a_restart_and_cancels_do_not_count_as_failures() {
    let mut world = World::with_nodes(&["CPU=1", "CPU=1"]);
    let (fail, long) = (Work { millis: 1, behaviour: Behaviour::Fail }, Work::lasting(60_000));
    let tasks = [fail, Work::lasting(1), long, long, long, Work { millis: 100, ..fail }];
    let job = world.run(JobSpec { max_failures: Some(3), ..job("CPU=1") }, tasks);
    world.run_for(ms(10));
    [2, 3].into_iter().for_each(|index| world.owners[0].state.cancel(job, index));
    world.run_until(ms(100), |world| world.results(job).len() == 4 && world.starts.contains_key(&(job, 5)));

    // One node stays away, so the job is still recovering when its owner has had the other's failure and reconnects.
    let away = world.starts[&(job, 4)].last().unwrap().node;
    world.nodes.iter_mut().find(|node| node.state.node() == away).unwrap().cut_off_until = world.now + ms(300);
    world.crash();
    world.start_server();
    world.run_until(ms(200), |world| world.results(job).len() == 5);
    world.cut_owner(0);
    world.run_for(ms(400));
    let view = world.scheduler().job(job).unwrap();
    assert_eq!(
        (view.tasks, view.ended, view.in_flight),
        (6, OutcomeCounts { succeeded: 1, failed: 2, interrupted: 2 }, 1)
    );
}

#[test]
fn a_crash_at_any_moment_neither_repeats_a_task_nor_loses_a_cancel() {
    for (moment, delay) in itertools::iproduct!(0..30, [0, 5]) {
        let mut world = World::with_nodes(&["CPU=2"]);
        world.delay = ms(delay);
        let job = world.run(job("CPU=1"), [Work::lasting(60_000), Work::lasting(12)]);
        world.run_for(ms(10));
        world.owners[0].state.cancel(job, 0);
        world.run_for(ms(moment / 2));
        world.crash();
        world.start_server();
        world.finish(job, ms(200));
        assert_eq!((world.starts[&(job, 1)].len(), world.failures(job)), (1, vec![(0, "cancelled".into())]));
    }
}

#[test]
fn a_failure_that_is_reported_again_after_a_crash_counts_once() {
    for moment in 0..12 {
        let mut world = World::with_nodes(&["CPU=2"]);
        let failing = Work { millis: 1, behaviour: Behaviour::Fail };
        let job = world.run(JobSpec { max_failures: Some(2), ..job("CPU=1") }, [failing, Work::lasting(50)]);
        world.run_for(ms(moment));
        world.crash();
        world.start_server();
        world.finish(job, ms(200));
        assert_eq!(world.failures(job), [(0, "failed".into())]);
    }
}

#[test]
fn a_child_borrows_cpu_once_the_gpu_that_it_also_needs_is_free() {
    let mut world = World::with_nodes(&["CPU=1,GPU=1"]);
    let holder = world.pack(&["GPU=1"]);
    world.run(job("CPU=1"), [Work { millis: 10_000, ..parent_of(0) }]);
    world.run_until(ms(10), |world| world.owners.len() == 2);
    let child = world.open(1, Arc::new(job("CPU=1,GPU=1")));
    world.submit(1, child, [Work::lasting(1)]);
    world.run_for(ms(600));
    world.remove(holder);
    world.finish(child, ms(300));
}

#[test]
fn many_jobs_of_one_parent_take_turns_at_its_cpu() {
    let mut world = World::with_nodes(&["CPU=1"]);
    world.run(job("CPU=1"), [Work { millis: 10_000, ..parent_of(0) }]);
    world.run_until(ms(10), |world| world.owners.len() == 2);
    let spec = |number: i32| JobSpec { env: [("N".into(), number.to_string())].into(), ..job("CPU=1") };
    let jobs = (0..300).map(|number| world.open(1, Arc::new(spec(number)))).collect_vec();
    jobs.iter().for_each(|job| world.submit(1, *job, [Work::lasting(1)]));
    jobs.iter().for_each(|job| _ = world.finish(*job, ms(2000)));
}

#[test]
fn a_task_without_retries_is_not_repeated_when_server_and_node_die_together() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let job = world.run(JobSpec { retries: 0, ..job("CPU=1") }, Work::lasting(100).times(2));
    world.run_for(ms(20));
    world.crash();
    world.kill_node(0);
    world.add_node("CPU=1");
    world.start_server();
    world.finish(job, ms(11_000));
    assert_eq!(world.failures(job), [(0, "its node was lost while the server was away".into())]);
}

#[test]
fn a_task_that_kills_its_node_from_the_middle_of_a_pipeline_is_charged_each_time() {
    let mut world = World::with_nodes(&["CPU=1"; 8]);
    let (killer, harmless) = (Work { millis: 0, behaviour: Behaviour::KillNode }, Work::lasting(0).times(3000));
    let job = world.run(job("CPU=1"), harmless.clone().chain([killer]).chain(harmless));
    world.finish(job, ms(50_000));
    let failed = world.failures(job).into_iter().map(|(index, _)| index).collect_vec();
    assert_eq!((failed, world.nodes.iter().filter(|node| node.is_dead).count()), (vec![3000], 4));
}

#[test]
fn a_shortage_is_a_wait_with_a_reason_and_other_nodes_take_the_work() {
    let mut world = World::with_nodes(&["CPU=2"]);
    world.nodes[0].short_until = world.now + ms(3000);
    let first = world.run(JobSpec { retries: 0, ..job("CPU=1") }, Work::lasting(1).times(20));
    world.finish(first, ms(4200));
    assert_eq!(world.owners[0].jobs[&first].reasons, ["waiting for node n0, which is short of file descriptors"]);

    world.nodes[0].short_until = world.now + ms(60_000);
    world.add_node("CPU=1");
    let second = world.run(job("CPU=1"), Work::lasting(1).times(20));
    world.finish(second, ms(100));
    assert!(
        [first, second]
            .iter()
            .all(|job| world.failures(*job).is_empty() && world.owners[0].jobs[job].avoided.is_empty())
    );
}

#[test]
fn a_stalled_store_holds_up_only_the_work_that_needs_it() {
    let mut world = World::with_nodes(&["CPU=3"]);
    world.store_stalled_until = world.now + ms(2000);
    let careful = world.run(JobSpec { retries: 0, ..job("CPU=1") }, [Work::lasting(0)]);
    world.pack(&["CPU=1"]);
    for _ in 0..3 {
        let plain = world.run(job("CPU=1"), Work::lasting(1).times(20).chain([Work::lasting(60_000)]));
        world.run_until(ms(100), |world| world.results(plain).len() == 20);
        world.owners[0].state.cancel_all(plain);
        world.finish(plain, ms(20));
    }
    assert_eq!(world.starts_of(careful).count(), 0);
    world.finish(careful, ms(2000));
}

#[test]
fn many_stalled_readers_start_a_bounded_number_of_tasks() {
    let mut world = World::with_nodes(&["CPU=2"]);
    let noisy = Work { millis: 0, behaviour: Behaviour::Print(250) };
    let jobs = (0..24).map(|_| {
        let owner = world.add_owner(None);
        let job = world.open(owner, Arc::new(job("CPU=1")));
        world.submit(owner, job, [noisy]);
        job
    });
    let jobs = jobs.collect_vec();
    world.run_for(ms(10));
    let thaw = world.now + ms(10_000);
    world.owners.iter_mut().for_each(|owner| owner.frozen_until = thaw);
    world.run_for(ms(9000));
    assert_eq!(world.leader().totals().leases, 2 * (1 + limits::LOANS_IN_A_ROW));
    jobs.into_iter().for_each(|job| _ = world.finish(job, ms(10_000)));
}

#[test]
fn a_child_that_could_borrow_cpu_is_told_of_the_memory_that_its_ancestor_holds() {
    let mut world = World::with_nodes(&["CPU=1,memory=1Gi"]);
    let outer = world.run(job("CPU=1,memory=1Gi"), [Work { millis: 5000, ..parent_of(0) }]);
    world.run_until(ms(10), |world| world.owners.len() == 2);
    let inner = world.open(1, Arc::new(job("CPU=1,memory=1Gi")));
    world.submit(1, inner, [Work::lasting(0)]);
    world.run_until(ms(1000), |world| !world.owners[1].jobs[&inner].reasons.is_empty());
    let reason = &world.owners[1].jobs[&inner].reasons[0];
    assert!(
        reason.contains("memory") && reason.ends_with(&format!("{outer}, which is the caller's ancestor")),
        "{reason}"
    );
}

#[test]
fn a_gang_leaves_the_nodes_that_lack_its_handler_or_cannot_start_it() {
    for strategy in [Strategy::Pack, Strategy::Spread, Strategy::StrictPack] {
        let mut world = World::with_nodes(&[]);
        world.add_node_with("CPU=2", &["work"], ms(100));
        world.add_node("CPU=2");
        world.nodes[1].cannot_start_other = true;
        let sound = world.add_node("CPU=2");
        world.run_for(ms(10));
        let (program, gang) = (Program::Handler("other".into()), Some(Gang { size: 2, strategy }));
        let job = world.run(JobSpec { program, gang, context: Work::lasting(1).payload(), ..job("CPU=1") }, []);
        world.finish(job, ms(100));
        assert!(world.failures(job).is_empty() && world.starts_of(job).all(|start| start.node == sound));
        world.expect_idle();
    }
}

#[test]
fn a_draining_node_stays_until_its_results_have_been_acknowledged() {
    let mut world = World::with_nodes(&[]);
    world.add_node_with("CPU=1", &["work"], ms(25_000));
    let job = world.run(job("CPU=1"), [Work::lasting(50)]);
    world.run_for(ms(20));
    world.drain_node(0);
    world.run_for(ms(5));
    world.servers[0].frozen_until = world.now + ms(1000);
    world.run_for(ms(500));
    world.crash();
    world.run_for(ms(500));
    world.start_server();
    world.finish(job, ms(100));
    assert_eq!(world.starts_of(job).count(), 1);
    world.run_until(ms(20), |world| !world.left.is_empty());
}

#[test]
fn a_detached_job_does_not_get_an_id_that_an_owner_has_chosen() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let spec = Arc::new(job("CPU=1"));
    let submit =
        |world: &mut World| world.scheduler().submit(spec.clone(), vec![Work::lasting(1).payload()], None).unwrap().id;
    let first = submit(&mut world);
    world.run_for(ms(100));
    let (owner, taken) = (world.owners[0].id, JobId(world.leader().totals().counts.leases_granted + first.0 + 1));
    let open = FromOwner::Open { job: taken, spec: Ok(spec.clone()), ended: OutcomeCounts::default() };
    world.scheduler().owner_message(owner, open);
    assert_eq!(submit(&mut world), JobId(taken.0 + 1));
    assert_eq!(world.leader().job(taken).unwrap().owner, Some(owner));
}

#[test]
fn cancelling_unstarted_tasks_empties_the_pipeline_behind_the_running_one() {
    let mut world = fixed(4, &["CPU=1"]);
    let job = world.run(job("CPU=1"), Work::lasting(100).times(6));
    world.run_for(ms(20));
    world.owners[0].state.cancel_unstarted(job, 0..6);
    world.finish(job, ms(100));
    assert_eq!((world.starts_of(job).count(), world.failures(job).len()), (1, 5));
}

#[test]
fn deleting_a_detached_job_deletes_the_output_on_a_node_that_never_reconnected() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let work = Work { millis: 1, behaviour: Behaviour::Print(5) };
    let id = world.scheduler().submit(Arc::new(job("CPU=1")), vec![work.payload()], None).unwrap().id;
    world.run_until(ms(100), |world| world.leader().job(id).unwrap().ended.total() == 1);
    assert!(!world.nodes[0].kept.is_empty());
    world.scheduler().delete_job(id).unwrap();
    world.run_until(ms(20), |world| world.nodes[0].kept.is_empty());
}

#[test]
fn closing_a_job_frees_the_room_of_its_unread_output() {
    let mut world = World::with_nodes(&["CPU=1"]);
    world.owners[0].is_reading = false;
    let unread = world.run(job("CPU=1"), Work { millis: 1, behaviour: Behaviour::Print(255) }.times(4));
    world.run_for(ms(2000));
    world.owners[0].state.close(unread);
    world.owners[0].is_reading = true;
    let next = world.run(job("CPU=1"), Work { millis: 1, behaviour: Behaviour::Print(20) }.times(4));
    world.finish(next, ms(2000));
}
