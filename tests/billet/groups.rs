//! Groups, inheritance and gangs through the command line.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::{
    cluster::{Cluster, HOLD, read, sorted_lines},
    processes::until,
};

#[test]
fn files_are_checksummed_on_both_nodes_of_a_strict_spread_group() {
    let cluster = Cluster::start("", &["CPU=2", "CPU=2"]);
    let names: Vec<_> = (0..2000).map(|number| format!("file {number}")).collect();
    names.iter().for_each(|name| std::fs::write(cluster.path(name), name.repeat(20)).unwrap());
    let group = cluster.json("group create-or-get sums --bundle 2:CPU=1 --strategy strict-spread --wait 5s");
    assert_ne!(group["group"]["bundles"][0]["nodeName"], group["group"]["bundles"][1]["nodeName"]);

    let results = cluster
        .with_input("run --json --keep-order --group sums --each-line - -- sha256sum", names.join("\n").as_bytes())
        .ok();
    let nodes: BTreeSet<_> = results
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["nodeName"].to_string())
        .collect();
    assert_eq!(nodes.len(), 2);
    let sums = cluster
        .with_input("run --keep-order --group sums --each-line - -- sha256sum", names.join("\n").as_bytes())
        .ok();
    assert_eq!(sums, cluster.spawn(cluster.program("sha256sum").args(names)).finish().ok());
}

#[test]
fn a_wait_runs_out_with_the_reason_which_status_and_run_give_too() {
    let cluster = Cluster::start("", &["CPU=1", "CPU=1"]);
    let (reason, started) = ("bundle 0 needs 2 CPUs on one node, and the largest has 1", Instant::now());
    let pending = cluster.billet("group create-or-get big --bundle CPU=2 --wait 1s").fails(1, reason).text();
    assert!(pending.contains("PENDING") && pending.contains(reason) && started.elapsed() >= Duration::from_secs(1));
    assert!(cluster.billet("status").ok().contains(reason) && cluster.billet("group get big").ok().contains(reason));
    cluster.billet("group create-or-get --bundle CPU=2 --fail-if-infeasible").fails(1, reason);
    cluster.billet("run --resources CPU=2 --fail-if-infeasible -- true").fails(1, "the largest has 1");

    let (run, waiter) = (cluster.background("run --group big -- true"), cluster.background("group wait big"));
    until("both say why they wait", || {
        run.stderr().contains("its group is not ready") && waiter.stderr().contains(reason)
    });
    cluster.billet("group remove big").ok();
    run.finish().fails(1, "group removed");
    waiter.finish().fails(1, "group removed");
}

#[test]
fn removal_ends_running_and_queued_tasks_and_refuses_later_ones() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let id = cluster.json("group create-or-get g --bundle CPU=1")["group"]["id"].as_str().unwrap().to_owned();
    let run = cluster.background(&format!("run --group g --array 1-2 -- {HOLD}"));
    cluster.until_exists("started");
    cluster.billet("group remove g").ok();
    run.finish().fails(1, "2 of 2 items did not finish (group removed)");
    cluster.billet(&format!("run --group {id} -- true")).fails(1, "group removed");
    cluster.until_idle();
}

#[test]
fn a_task_that_can_never_fit_its_group_is_refused() {
    let cluster = Cluster::start("", &["CPU=4,fpga=1"]);
    cluster.billet("group create-or-get g --bundle fpga=1 --bundle CPU=2").ok();
    cluster
        .billet("run --group g --bundle-index 0 -- true")
        .fails(1, "bundle 0 has only fpga=1; a task that only coordinates can ask for CPU=0");
    cluster.billet("run --group g --bundle-index 2 --detach -- true").fails(1, "there is no bundle 2");
    assert_eq!(cluster.billet("run --group g -- printenv BILLET_BUNDLE_INDEX").ok(), "1\n");
    let typo = cluster.billet("group add-bundles g --bundle CPUS=1").ok();
    assert!(typo.contains("none has a resource named \"CPUS\"; `billet group withdraw-bundles`"), "{typo}");
    let stranded = cluster.billet("run --detach --group g --bundle-index 2 --resources CPUS=1 -- true").ok();
    assert!(cluster.billet("group withdraw-bundles g").ok().contains("READY"));
    assert!(cluster.billet(&format!("job get {stranded}")).ok().contains("there is no bundle 2"));
    cluster.billet("group add-bundles g --bundle CPU=1 --wait 5s").ok();
    assert_eq!(cluster.billet("run --group g --bundle-index 2 -- printenv BILLET_BUNDLE_INDEX").ok(), "2\n");
    for shape in ["", "--bundle CPU=1"] {
        assert_eq!(
            cluster.json(&format!("group create-or-get g --bundle fpga=1 --bundle CPU=2 {shape}"))["outcome"],
            "OUTCOME_EXISTING"
        );
    }
}

#[test]
fn a_task_inherits_the_outer_group_or_is_told_that_it_is_in_the_way() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let id = cluster.json("group create-or-get outer --bundle CPU=2")["group"]["id"].as_str().unwrap().to_owned();
    let inner = "billet group create-or-get inner --bundle CPU=1";
    let inherited = cluster
        .billet(&format!("run --group outer --inherit-placement-group -- billet run -- billet run -- {inner}"))
        .ok();
    assert!(inherited.contains("INHERITED") && inherited.contains(&id), "{inherited}");
    let blocked = cluster.billet(&format!("run --group outer -- {inner}")).ok();
    assert!(blocked.contains("2 by group \"outer\", which is the caller's own group"), "{blocked}");
}

#[test]
fn the_example_trainer_makes_its_own_group_alone_and_uses_the_trials_under_the_tuner() {
    let cluster = Cluster::start("", &["CPU=2", "CPU=2"]);
    let run = |script: &str, args: &[&str]| {
        cluster
            .spawn(cluster.program(&format!("{}/examples/{script}", env!("CARGO_MANIFEST_DIR"))).args(args))
            .finish()
            .ok()
    };
    let distinct = |output: &str, field: usize| {
        output.lines().filter_map(|line| line.split(", ").nth(field)).collect::<BTreeSet<_>>().len()
    };
    assert_eq!([distinct(&run("trainer.sh", &["pack"]), 1), distinct(&run("trainer.sh", &["spread"]), 1)], [1, 2]);

    let output = run("tuner.sh", &[]);
    let trials: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("removed ")).collect();
    assert_eq!(trials.len(), 3, "{output}");
    assert_eq!(output.matches("rate 0.01,").count(), 2, "{output}");
    for trial in trials {
        assert_eq!(
            output.lines().filter(|line| line.starts_with("worker") && line.ends_with(trial)).count(),
            2,
            "{output}"
        );
    }
    cluster.until_idle();
}

#[test]
fn a_group_is_freed_when_the_task_that_owns_it_is_killed() {
    let cluster = Cluster::start("--owner-timeout 10m", &["CPU=3"]);
    let script = format!("billet run --gang 2 -- {HOLD} & echo $! > inner; wait; sleep 600");
    let mut outer = cluster.spawn(
        cluster
            .command("run --retries 0 --array 1-2 --resources CPU=0 -- sh -c")
            .arg(format!("[ $BILLET_TASK = 1 ] && exec sleep 600; echo $$ > outer; {script}")),
    );
    cluster.until_exists("started");
    assert_eq!(cluster.json("status")["readyGroups"], "1");
    for file in ["inner", "outer"] {
        cluster.until_exists(file);
        rustix::process::kill_process(
            rustix::process::Pid::from_raw(read(cluster.path(file)).trim().parse().unwrap()).unwrap(),
            Signal::KILL,
        )
        .unwrap();
    }
    until("the group is freed", || cluster.json("status")["freeResources"]["CPU"] == 3.0);
    assert!(outer.process.0.try_wait().unwrap().is_none());
}

#[test]
fn ranks_get_torchruns_variables_and_their_nodes_gpus() {
    let cluster = Cluster::start("", &["CPU=4,GPU=4", "CPU=4,GPU=4"]);
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $CUDA_VISIBLE_DEVICES; echo $MASTER_ADDR:$MASTER_PORT >&2";
    let run = cluster.billet(&format!("run --gang 8 --resources CPU=1,GPU=1 -- sh -c '{script}'"));
    let masters: BTreeSet<std::net::SocketAddr> = run.stderr.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(masters.len(), 1);
    assert_eq!(
        sorted_lines(&run.ok()),
        (0..8).map(|rank| format!("{rank} 8 {} 4 {} 0,1,2,3", rank % 4, rank / 4)).collect::<Vec<_>>()
    );
    cluster.until_idle();
}

#[test]
fn a_failing_rank_stops_the_others_and_a_retry_restarts_them_all() {
    let cluster = Cluster::start("", &["CPU=1", "CPU=1"]);
    let script = "[ $BILLET_ATTEMPT = 2 ] && exec echo $RANK again; [ $RANK = 1 ] && exit 7; sleep 600";
    cluster
        .billet(&format!("run --gang 2 -- sh -c '{script}'"))
        .fails(1, "rank 1: exit status 7")
        .fails(1, "stopped because rank 1 failed");
    assert_eq!(
        sorted_lines(&cluster.billet(&format!("run --gang 2 --retry-failed -- sh -c '{script}'")).ok()),
        ["0 again", "1 again"]
    );
}
