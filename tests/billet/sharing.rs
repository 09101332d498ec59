//! Quotas, preemption and shrinking groups, from the command line.

use crate::{
    cluster::{Cluster, HOLD, read},
    processes::until,
};

#[test]
fn a_stored_guarantee_takes_back_what_was_borrowed() {
    let mut cluster = Cluster::start("", &["CPU=2"]);
    cluster.billet("quota set vision --guarantee CPU=2 --limit CPU=1").fails(2, "is above the limit");
    cluster.billet("quota set vision --guarantee CPU=1 --limit CPU=2").ok();
    cluster.start_server();
    cluster.until_connected();

    let script =
        "sh -c 'trap \"echo $BILLET_ITEM >> saved; exit\" TERM; echo >> started; until [ -e go ]; do sleep 0.02; done'";
    let sweep = cluster.background(&format!("run --preemptible --grace 1m --priority 9 --array 1-2 -- {script}"));
    until("both run", || read(cluster.path("started")).lines().count() == 2);
    let mut urgent = cluster.command("run -- sh -c 'echo $BILLET_NAMESPACE; billet quota list; wc -l < saved'");
    let output = cluster.spawn(urgent.env("BILLET_NAMESPACE", "vision")).finish().ok();
    assert_eq!(output, "vision\nNAMESPACE  GUARANTEE  LIMIT  BOOKED\nvision     CPU=1      CPU=2  CPU=1\n1\n");
    until("it runs again", || read(cluster.path("started")).lines().count() == 3);
    cluster.touch("go");
    assert!(sweep.finish().stderr.contains("preempted by job-"));

    cluster.billet("quota remove vision").ok();
    cluster.billet("quota remove vision").fails(1, "has no quota");
}

#[test]
fn a_job_runs_no_more_tasks_at_once_than_it_says() {
    let cluster = Cluster::start("", &["CPU=4"]);
    let run = cluster.background(&format!("run -j 2 --array 1-4 -- {HOLD}"));
    until("two run", || read(cluster.path("started")).lines().count() == 2);
    assert_eq!(cluster.json("status")["leases"], "2");
    cluster.touch("go");
    assert_eq!(run.finish().ok(), "done\n".repeat(4));
}

#[test]
fn a_group_gives_bundles_back() {
    let cluster = Cluster::start("", &["CPU=3"]);
    cluster.billet("group create-or-get train --namespace vision --bundle 3:CPU=1").ok();
    cluster.billet("group remove-bundles train 0").fails(1, "no group");
    assert!(cluster.billet("group remove-bundles train 0 1 --namespace vision").ok().contains("(removed)"));
    assert_eq!(cluster.json("status")["freeResources"]["CPU"], 2.0);
    let run = "run --namespace vision --group train -- sh -c 'echo $BILLET_BUNDLE_INDEX'";
    assert_eq!(cluster.billet(run).ok(), "2\n");
}
