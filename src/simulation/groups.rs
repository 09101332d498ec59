//! How groups are ordered, claim capacity, are repaired and explain themselves, and how gangs use them.

use std::sync::Arc;

use itertools::Itertools;

use super::{
    World, group_of, job, ms,
    owners::{Behaviour, Work},
    resources,
};
use crate::model::{ErrorKind, Gang, GroupId, GroupState, JobSpec, Strategy, WaitingKind, WaitingReason};

fn reason(world: &mut World, group: GroupId) -> WaitingReason {
    world.group(group).waiting.unwrap()
}

fn gang(size: u32, need: &str, work: Work) -> JobSpec {
    JobSpec { gang: Some(Gang { size, strategy: Strategy::Pack }), context: work.payload(), ..job(need) }
}

#[test]
fn a_tight_group_is_placed_in_every_order_of_nodes_and_bundles() {
    let (nodes, bundles) =
        (["CPU=4", "CPU=3"].into_iter().permutations(2), ["CPU=3", "CPU=2", "CPU=2"].into_iter().permutations(3));
    for (nodes, bundles, strategy) in itertools::iproduct!(nodes, bundles, [Strategy::Pack, Strategy::Spread]) {
        let mut world = World::with_nodes(&nodes);
        let group = world.create(group_of(strategy, &bundles));
        assert!(world.is_ready(group), "{bundles:?} on {nodes:?}");
    }
}

#[test]
fn each_strategy_lays_bundles_out_as_it_says() {
    let cases = [
        (Strategy::Pack, 3, vec![0, 0, 0]),
        (Strategy::Pack, 6, vec![0, 0, 0, 0, 1, 1]),
        (Strategy::Spread, 4, vec![0, 0, 1, 2]),
        (Strategy::StrictPack, 4, vec![0; 4]),
        (Strategy::StrictPack, 5, vec![]),
        (Strategy::StrictSpread, 3, vec![0, 1, 2]),
        (Strategy::StrictSpread, 4, vec![]),
    ];
    for (strategy, count, expected) in cases {
        let mut world = World::with_nodes(&["CPU=4"; 3]);
        let group = world.create(group_of(strategy, &vec!["CPU=1"; count]));
        let expected = expected.into_iter().map(|at| Some(world.nodes[at].state.node())).collect_vec();
        assert_eq!(world.nodes_of(group), expected, "{strategy} of {count}");
    }
}

#[test]
fn a_group_that_fits_no_node_says_so_and_is_placed_when_one_joins() {
    let mut world = World::with_nodes(&["CPU=1", "CPU=1"]);
    let group = world.pack(&["CPU=2"]);
    let why = reason(&mut world, group);
    assert_eq!((why.kind, why.bundle_index), (WaitingKind::Infeasible, Some(0)));
    assert_eq!(why.message, "cannot fit: bundle 0 needs 2 CPUs on one node, and the largest has 1");
    world.add_node("CPU=2");
    world.run_until(ms(10), |world| world.is_ready(group));
}

#[test]
fn fractions_of_gpus_never_span_devices() {
    let mut world = World::with_nodes(&["GPU=2"]);
    let group = world.pack(&["GPU=0.6"; 3]);
    assert_eq!(reason(&mut world, group).kind, WaitingKind::Infeasible);
    let group = world.pack(&["GPU=0.6", "GPU=0.4", "GPU=0.6", "GPU=0.4"]);
    assert!(world.is_ready(group));
}

#[test]
fn a_stream_of_small_tasks_does_not_starve_a_large_group() {
    for length in [30, 3000] {
        let mut world = World::with_nodes(&["CPU=4"]);
        let staggered = (1..=4).map(|part| Work::lasting(length / 4 * part));
        world.run(job("CPU=1"), staggered.chain(Work::lasting(length).times(1000)));
        world.run_for(ms(length.into()));
        let large = world.pack(&["CPU=4"]);
        world.run_until(ms(200 + 2 * u64::from(length)), |world| world.is_ready(large));
    }
}

#[test]
fn a_stream_of_small_groups_does_not_starve_a_large_group() {
    let mut world = World::with_nodes(&["CPU=4"]);
    let mut small = (0..6).map(|_| world.pack(&["CPU=1"])).collect_vec();
    let large = world.pack(&["CPU=4"]);
    for _ in 0..6 {
        world.remove(small.remove(0));
        small.push(world.pack(&["CPU=1"]));
        world.run_for(ms(100));
    }
    assert!(world.is_ready(large));
}

#[test]
fn a_claim_on_a_node_that_never_frees_up_moves_to_one_that_does() {
    let mut world = World::with_nodes(&["CPU=2", "CPU=2"]);
    world.pack(&["CPU=2"]);
    let mut small = vec![world.pack(&["CPU=1"]), world.pack(&["CPU=1"])];
    let large = world.pack(&["CPU=2"]);
    for _ in 0..30 {
        world.remove(small.remove(0));
        small.push(world.pack(&["CPU=1"]));
        world.run_for(ms(100));
    }
    assert!(world.is_ready(large));
}

#[test]
fn a_claim_blocks_only_what_competes_with_it() {
    let mut world = World::with_nodes(&["GPU=8", "CPU=8"]);
    let [first, second] = [(); 2].map(|()| world.pack(&["GPU=4"]));
    let large = world.pack(&["GPU=8"]);
    let unrelated = world.pack(&["CPU=1"]);
    assert!(world.is_ready(unrelated));

    world.remove(first);
    let rival = world.pack(&["GPU=1"]);
    assert!(reason(&mut world, rival).message.ends_with(&format!("claimed ahead of it by {large}")));
    world.remove(second);
    world.step(ms(1));
    assert!(world.is_ready(large) && !world.is_ready(rival));
}

#[test]
fn a_claim_does_not_deadlock_the_task_or_the_group_that_would_free_it() {
    let mut world = World::with_nodes(&["CPU=4"]);
    let (holder, large) = (world.pack(&["CPU=2"]), world.pack(&["CPU=4"]));
    let job = world.run(job("CPU=1"), [Work::lasting(5)]);
    world.finish(job, ms(20));
    for longest_wait in [1000, 2000] {
        let small = world.pack(&["CPU=1"]);
        assert!(world.run_until(ms(4 * longest_wait), |world| world.is_ready(small)) > ms(longest_wait * 9 / 10));
        world.remove(small);
    }
    world.remove(holder);
    world.run_until(ms(5), |world| world.is_ready(large));
}

#[test]
fn groups_go_by_priority_and_then_by_arrival() {
    let mut world = World::with_nodes(&["CPU=4"]);
    let [first, second, third] = [(); 3].map(|()| world.pack(&["CPU=4"]));
    let mut urgent = group_of(Strategy::Pack, &["CPU=4"]);
    urgent.spec.priority = 1;
    let urgent = world.create(urgent);
    for (leaving, next) in [first, urgent, second, third].into_iter().tuple_windows() {
        world.remove(leaving);
        world.step(ms(1));
        assert!(world.is_ready(next));
    }
}

#[test]
fn a_group_far_back_in_a_long_line_gets_what_nobody_ahead_can_use() {
    let mut world = World::with_nodes(&["CPU=1,fpga=1"]);
    let (_, holder) = (world.pack(&["fpga=1"]), world.pack(&["CPU=1"]));
    (0..1000).for_each(|_| _ = world.pack(&["fpga=1"]));
    let last = world.pack(&["CPU=1"]);
    world.remove(holder);
    world.run_until(ms(100), |world| world.is_ready(last));
}

#[test]
fn work_without_gpus_leaves_the_bundle_and_the_node_with_them_free() {
    for in_group in [true, false] {
        let shapes = ["CPU=1,GPU=1", "CPU=1"];
        let mut world = World::with_nodes(if in_group { &["CPU=2,GPU=1"] } else { &shapes });
        let group = in_group.then(|| world.pack(&shapes));
        world.run(JobSpec { group, ..job("CPU=1") }, [Work::lasting(60_000)]);
        world.run_for(ms(10));
        let on_gpu = world.run(JobSpec { group, ..job("CPU=1,GPU=1") }, [Work::lasting(5)]);
        world.finish(on_gpu, ms(20));
    }
}

#[test]
fn selectors_and_same_label_hold_also_for_repairs_and_added_bundles() {
    let mut world = World::with_nodes(&["CPU=1@rack=1", "CPU=1@rack=2", "CPU=1@rack=2", "CPU=9"]);
    let mut request = group_of(Strategy::Spread, &["CPU=1"; 2]);
    request.spec.same_label = Some("rack".into());
    let (group, id) = (world.create(request), |world: &World, at: usize| Some(world.nodes[at].state.node()));
    assert_eq!(world.nodes_of(group), [id(&world, 1), id(&world, 2)]);

    world.kill_node(1);
    world.run_for(ms(11_000));
    assert_eq!(world.group(group).state, GroupState::Repairing);
    let spare = world.add_node("CPU=1@rack=2");
    world.run_until(ms(10), |world| world.is_ready(group));
    assert_eq!(world.nodes_of(group), [Some(spare), id(&world, 2)]);

    let more = vec![resources("CPU=1").into()];
    assert_eq!(world.scheduler().add_bundles(&group.into(), more, None, true).unwrap_err().kind, ErrorKind::Infeasible);
    let mut request = group_of(Strategy::Pack, &["CPU=1"]);
    request.spec.bundles[0].selector = "rack notin (1,2)".parse().unwrap();
    let unlabelled = world.create(request);
    assert_eq!(world.nodes_of(unlabelled), [id(&world, 3)]);
}

#[test]
fn bundles_are_added_all_or_none_while_the_others_stay_usable() {
    let mut world = World::with_nodes(&["CPU=3"]);
    let (group, blocker) = (world.pack(&["CPU=1"]), world.pack(&["CPU=1"]));
    for _ in 0..2 {
        let more = vec![resources("CPU=1").into(); 2];
        let view = world.scheduler().add_bundles(&group.into(), more, Some("once".into()), false).unwrap();
        assert_eq!(
            (view.state, view.nodes.iter().map(Option::is_some).collect_vec()),
            (GroupState::Pending, vec![true, false, false])
        );
    }
    let job = world.run(JobSpec { group: Some(group), ..job("CPU=1") }, [Work::lasting(1)]);
    world.finish(job, ms(20));
    world.remove(blocker);
    world.run_until(ms(5), |world| world.is_ready(group));
}

#[test]
fn waiting_additions_can_be_withdrawn_with_their_claim_and_the_jobs_that_need_them() {
    let mut world = World::with_nodes(&["CPU=4"]);
    let (group, _) = (world.pack(&["CPU=1"]), world.pack(&["CPU=1"]));
    world.scheduler().add_bundles(&group.into(), vec![resources("CPU=3").into()], None, false).unwrap();
    let [small, large] =
        ["CPU=1", "CPU=3"].map(|need| world.run(JobSpec { group: Some(group), ..job(need) }, [Work::lasting(50)]));
    let behind = world.pack(&["CPU=2"]);
    world.run_for(ms(10));
    assert!(!world.is_ready(behind));

    let view = world.scheduler().withdraw_bundles(&group.into()).unwrap();
    assert_eq!((view.state, view.nodes.len(), world.is_ready(behind)), (GroupState::Ready, 1, true));
    world.finish(small, ms(100));
    assert!(world.failures(small).is_empty() && world.failures(large)[0].1.contains("no bundle of the group has that"));
    world.crash();
    world.start_server();
    assert!(world.is_ready(group));
}

#[test]
fn a_second_loss_during_a_repair_never_shows_the_group_as_ready() {
    let mut world = World::with_nodes(&["CPU=1"; 2]);
    let group = world.create(group_of(Strategy::StrictSpread, &["CPU=1"; 2]));
    world.kill_node(0);
    world.run_until(ms(11_000), |world| !world.is_ready(group));
    world.kill_node(1);
    world.run_until(ms(11_000), |world| world.nodes_of(group) == [None, None]);
    let newcomer = world.pack(&["CPU=1", "CPU=1"]);
    let spares = [world.add_node("CPU=1"), world.add_node("CPU=1")].map(Some);
    world.run_until(ms(10), |world| world.is_ready(group));
    assert!(world.nodes_of(group) == spares && !world.is_ready(newcomer));
}

#[test]
fn a_repair_that_cannot_fit_leaves_the_server_idle() {
    let mut world = World::with_nodes(&["CPU=1"; 2]);
    let group = world.create(group_of(Strategy::StrictSpread, &["CPU=1"; 2]));
    world.kill_node(0);
    world.run_for(ms(11_000));
    assert_eq!(reason(&mut world, group).kind, WaitingKind::Infeasible);
    let (commit, mut deadlines) = (world.scheduler().effects.latest_commit(), Vec::new());
    for _ in 0..1000 {
        world.step(ms(1));
        deadlines.push(world.scheduler().deadline());
    }
    assert!(deadlines.into_iter().dedup().count() <= 5 && world.scheduler().effects.latest_commit() == commit);
}

#[test]
fn removal_ends_every_task_at_once_and_frees_capacity_only_after_the_processes() {
    for moment in 0..6 {
        let mut world = World::with_nodes(&["CPU=2"]);
        let (group, next) = (world.pack(&["CPU=2"]), world.pack(&["CPU=2"]));
        let job = world.run(JobSpec { group: Some(group), ..job("CPU=1") }, Work::lasting(60_000).times(3));
        world.run_for(ms(moment));
        world.remove(group);
        world.submit(0, job, [Work::lasting(1)]);
        world.run_until(ms(20), |world| world.is_ready(next));
        assert!(world.nodes[0].running.is_empty());
        world.finish(job, ms(10));
        assert_eq!(world.failures(job), (0..4).map(|index| (index, "group removed".into())).collect_vec());
        world.remove(next);
        world.expect_idle();
    }
}

#[test]
fn an_idle_group_is_removed_only_after_its_last_task() {
    let mut world = World::with_nodes(&["CPU=1"]);
    let mut request = group_of(Strategy::Pack, &["CPU=1"]);
    request.spec.idle_timeout = Some(ms(1000));
    let group = world.create(request);
    let job = world.run(JobSpec { group: Some(group), ..job("CPU=1") }, [Work::lasting(3000)]);
    world.finish(job, ms(3100));
    assert!(world.run_until(ms(1300), |world| !world.is_ready(group)) > ms(990));
    assert_eq!(world.failures(job), []);
}

#[test]
fn each_rank_of_a_gang_finds_its_own_gpu_at_its_local_rank() {
    let mut world = World::with_nodes(&["CPU=4,GPU=4"; 2]);
    let job = world.run(gang(8, "CPU=1,GPU=1", Work::lasting(5)), []);
    world.finish(job, ms(50));
    assert_eq!(world.starts_of(job).count(), 8);
    for (index, start) in (0..).zip(world.starts_of(job)) {
        let rank = start.rank.as_ref().unwrap();
        assert_eq!(
            (rank.local_rank, rank.local_world_size, rank.group_rank, &*rank.master_address),
            (index % 4, 4, index / 4, "host0")
        );
        assert_eq!(start.devices, [rank.devices[rank.local_rank as usize]]);
    }
    world.owners[0].state.close(job);
    world.expect_idle();
}

#[test]
fn two_gangs_that_each_need_the_whole_group_take_turns() {
    let mut world = World::with_nodes(&["CPU=2"; 2]);
    let group = Some(world.pack(&["CPU=2"; 2]));
    let [first, second] = [(); 2].map(|()| world.run(JobSpec { group, ..gang(4, "CPU=1", Work::lasting(100)) }, []));
    world.finish(second, ms(250));
    let [first, second] =
        [first, second].map(|job| world.starts_of(job).map(|start| start.at).all_equal_value().unwrap());
    assert!(second >= first + ms(100));
}

#[test]
fn a_gang_that_loses_a_node_restarts_all_of_its_ranks() {
    let mut world = World::with_nodes(&["CPU=1"; 3]);
    let job = world.run(gang(2, "CPU=1", Work::lasting(20_000)), []);
    world.run_for(ms(50));
    world.kill_node(0);
    world.finish(job, ms(31_000));
    assert_eq!((world.starts_of(job).count(), world.failures(job)), (4, vec![]));
}

#[test]
fn a_gang_runs_again_if_its_last_rank_ends_while_the_node_of_an_ended_one_is_away() {
    let mut world = World::with_nodes(&["CPU=1"; 3]);
    let (job, first) = (world.run(gang(2, "CPU=1", Work::lasting(100)), []), world.nodes[0].state.node());
    world.run_for(ms(50));
    world.nodes[1].cut_off_until = world.now + ms(500);
    world.cut_node(1);
    world.run_for(ms(100));
    world.kill_node(0);
    world.scheduler().node_disconnected(first);
    world.finish(job, ms(11_000));
    assert_eq!((world.starts_of(job).count(), world.failures(job)), (4, vec![]));
}

#[test]
fn a_gang_that_cannot_fit_beside_its_ancestor_is_refused() {
    let mut world = World::with_nodes(&["CPU=2"]);
    let group = Some(world.pack(&["CPU=1"; 2]));
    world.run(JobSpec { group, ..job("CPU=1") }, [Work { millis: 1000, behaviour: Behaviour::Parent(0) }]);
    world.run_until(ms(20), |world| world.owners.len() == 2);
    let inner = world.open(1, Arc::new(JobSpec { group, ..gang(2, "CPU=1", Work::lasting(1)) }));
    world.finish(inner, ms(20));
    assert!(world.failures(inner)[0].1.ends_with("can ask for CPU=0"));
}

#[test]
fn a_long_line_of_groups_costs_next_to_no_passes_while_nothing_changes() {
    let mut world = World::with_nodes(&["CPU=1"; 4]);
    for _ in 0..3000 {
        world.pack(&["CPU=1"]);
    }
    let mut passes_in = |seconds: u64| {
        let (start, scheduler) = (world.now, &mut world.servers[0].scheduler);
        let mut passes = 0;
        while world.now < start + ms(seconds * 1000) {
            world.now = scheduler.deadline().max(world.now);
            world.nodes.iter().for_each(|node| scheduler.heard_from_node(node.state.node()));
            scheduler.advance(world.now);
            scheduler.pass();
            passes += 1;
        }
        passes
    };
    passes_in(20);
    let (passes, ticks) = (passes_in(40), 40 * 4);
    assert!(passes < 2 * ticks, "{passes}");
}
