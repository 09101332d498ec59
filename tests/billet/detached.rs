//! `billet run --detach` and `billet job`.

use rustix::process::Signal;

use crate::{
    cluster::{Cluster, HOLD, sorted_lines},
    processes::until,
};

#[test]
fn failed_items_can_be_piped_into_a_new_run() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let id =
        cluster.billet("run --detach --array 1-12 -- sh -c 'echo $BILLET_ITEM; [ $((BILLET_ITEM % 5)) != 0 ]'").ok();
    assert!(cluster.billet(&format!("job wait {id}")).fails(1, "").text().contains("12: 10 succeeded, 2 failed"));
    let output = cluster.billet(&format!("job output {id}"));
    assert!(output.stderr.contains("10: exit status 1") && output.ok().lines().count() == 12);
    assert!(cluster.billet("job list").ok().contains("FAILED"));
    let again = format!("billet job items {} --failed | billet run --each-line - -- echo again", id.trim());
    assert_eq!(
        sorted_lines(&cluster.spawn(cluster.program("sh").args(["-c", &again])).finish().ok()),
        ["again 10", "again 5"]
    );
}

#[test]
fn a_cancel_outlasts_a_crash_and_leaves_a_listing_of_what_did_not_finish() {
    let mut cluster = Cluster::start("", &["CPU=1"]);
    let id = cluster.billet(&format!("run --detach --array 1-100000 -- {HOLD}")).ok();
    cluster.until_exists("started");
    cluster.billet(&format!("job cancel {id}")).ok();
    cluster.start_server();
    let job = cluster.billet(&format!("job wait {id}")).fails(1, "").text();
    assert!(job.contains("CANCELLED") && job.contains("0 failed, 100000 cancelled"), "{job}");
    let expected: String = (1..=100_000).map(|item| format!("{item}\n")).collect();
    assert!(cluster.billet(&format!("job items {id} --unfinished")).ok() == expected);
    cluster.until_idle();
}

#[test]
fn long_output_is_served_after_the_agent_restarts_and_missed_by_name_while_it_is_gone() {
    let mut cluster = Cluster::start("", &["CPU=1"]);
    let id = cluster.billet("run --detach --array 2,500000 -- seq {}").ok();
    let expected: String = (1..=2).chain(1..=500_000).map(|number| format!("{number}\n")).collect();
    assert!(cluster.billet(&format!("job output {id} --follow")).ok() == expected);

    cluster.agents[0].signal(Signal::TERM);
    until("the node has left", || cluster.nodes().is_empty() && cluster.agents[0].0.try_wait().unwrap().is_some());
    assert_eq!(
        cluster.billet(&format!("job output {id}")).fails(1, "the output of task 1 is kept on node a").text(),
        "1\n2\n"
    );
    // A visit to another cluster must not cost this one's output.
    for directory in ["other", ".local/state/billet/server"] {
        (cluster.agents, cluster.options) = (Vec::new(), vec!["--data-dir".into(), directory.into()]);
        cluster.start_server();
        cluster.add_agent("--name a");
    }
    assert!(cluster.billet(&format!("job output {id}")).ok() == expected);
}

#[test]
fn a_detached_gang_takes_its_group_with_it() {
    let cluster = Cluster::start("", &["CPU=1", "CPU=1"]);
    let id = cluster.billet("run --detach --gang 2 -- printenv RANK").ok();
    assert_eq!(sorted_lines(&cluster.billet(&format!("job output -f {id}")).ok()), ["0", "1"]);
    cluster.until_idle();
}
