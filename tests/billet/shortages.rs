//! Nodes that lack something: descriptors, process ids, memory, disk space or a program.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::{
    cluster::{BILLET, Cluster, read},
    processes::until,
};

#[test]
fn without_descriptors_tasks_wait_with_the_reason_and_then_each_runs_once() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let (agent, usual) = (Some(Pid::from_child(&cluster.agents[0].0)), getrlimit(Resource::Nofile));
    let run = cluster.background("run --array 1-1000 -- sh -c 'echo $BILLET_ITEM $BILLET_ATTEMPT >> effects'");
    cluster.until_exists("effects");
    prlimit(agent, Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    let other = cluster.background("run --resources CPU=0 --retries 0 -- echo fine");
    until("it says why", || other.stderr().contains("node a, which is short of file descriptors"));
    prlimit(agent, Resource::Nofile, usual).unwrap();
    assert_eq!((run.finish().ok().as_str(), other.finish().ok().as_str()), ("", "fine\n"));
    let effects = read(cluster.path("effects"));
    assert!(effects.lines().count() == 1000 && effects.lines().all(|line| line.ends_with(" 1")));
}

#[test]
fn without_memory_for_a_thread_tasks_wait() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let (agent, usual) = (Some(Pid::from_child(&cluster.agents[0].0)), getrlimit(Resource::As));
    prlimit(agent, Resource::As, Rlimit { current: Some(1 << 20), ..usual }).unwrap();
    let run = cluster.background("run -- echo fine");
    until("it says why", || run.stderr().contains("which is short of"));
    prlimit(agent, Resource::As, usual).unwrap();
    assert_eq!(run.finish().ok(), "fine\n");
}

#[test]
fn the_kernel_would_end_a_task_before_its_agent() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let script = "sh -c 'until [ $(cat /proc/$$/oom_score_adj) = 1000 ]; do :; done; cat /proc/self/oom_score_adj'";
    assert_eq!(cluster.billet(&format!("run --timeout 30s -- {script}")).ok(), "1000\n");
}

#[test]
fn a_task_cannot_open_the_terminal_of_its_agent() {
    let cluster = Cluster::start("", &[]);
    let mut in_terminal = cluster.program("script");
    let _agent = cluster.spawn(in_terminal.args(["-qec", &format!("exec {BILLET} agent"), "/dev/null"]));
    cluster.billet("run -- sh -c 'read password < /dev/tty || exit 7'").fails(7, "/dev/tty");
}

#[test]
fn a_gang_runs_on_the_node_that_has_its_program() {
    let mut cluster = Cluster::start("", &["CPU=2"]);
    fs::create_dir(cluster.path("bin")).unwrap();
    fs::write(cluster.path("bin/train"), "#!/bin/sh\necho $BILLET_NODE\n").unwrap();
    fs::set_permissions(cluster.path("bin/train"), fs::Permissions::from_mode(0o755)).unwrap();
    let agent = cluster.spawn(cluster.command("agent --name b --resources CPU=2").env("PATH", cluster.path("bin")));
    until("it has joined", || cluster.nodes().len() == 2);
    cluster.agents.push(agent.process);
    cluster.until_connected();
    // With many ranks, some are told to stop before they have tried to start.
    assert_eq!(cluster.billet("run --gang 40 --resources CPU=0.05 --retries 0 -- train").ok(), "b\n".repeat(40));
    cluster.billet("run --gang 2 -- nowhere").fails(1, "cannot start");
    cluster.until_idle();
}

#[test]
fn a_detached_task_that_prints_without_end_is_stopped_and_deleting_jobs_makes_room() {
    let mut cluster = Cluster::start("", &[]);
    cluster.add_agent("--resources CPU=1 --data-dir kept --max-task-output 8MiB --max-kept-output 16MiB");
    let detach = |command: &str| {
        let id = cluster.billet(&format!("run --detach -- {command}")).ok().trim().to_owned();
        cluster.billet(&format!("job wait {id}"));
        (cluster.billet(&format!("job output {id}")), id)
    };
    let (endless, first) = detach("yes");
    assert!(endless.stdout.len() == 1 << 20 && endless.stderr.contains("over 8.0 MiB"), "{}", endless.stderr);
    let [(_, second), _] = [(); 2].map(|()| detach("head -c 7000000 /dev/zero"));
    assert!(detach("head -c 7000000 /dev/zero").0.stderr.contains("billet job delete"));

    cluster.billet(&format!("job delete {first} {second}")).ok();
    cluster.billet(&format!("job get {first}")).fails(1, "there is no");
    let folder = fs::read_dir(cluster.path("kept/output")).unwrap().next().unwrap().unwrap().path();
    until("the output is deleted", || fs::read_dir(&folder).unwrap().count() == 2);
    assert_eq!(detach("head -c 7000000 /dev/zero").0.stdout.len(), 7_000_000);

    let running = cluster.billet("run --detach -- sleep 600").ok();
    cluster.billet(&format!("job delete {running}")).fails(2, "has unfinished tasks");
}

#[test]
#[ignore = "needs to make a mount namespace"]
fn output_leaves_a_small_disk_room_for_other_tasks() {
    let cluster = Cluster::start("", &[]);
    let script = "mkdir small && mount -t tmpfs -o size=32m none small && exec billet agent --data-dir small/agent";
    let _agent = cluster.spawn(cluster.program("unshare").args(["--map-root-user", "--mount", "sh", "-c", script]));
    let [endless, modest] = ["yes", "head -c 9000000 /dev/zero"].map(|command| {
        let id = cluster.billet(&format!("run --detach -- {command}")).ok();
        cluster.billet(&format!("job output --follow {id}"))
    });
    assert!(endless.stderr.contains("its disk has under") && modest.stdout.len() == 9_000_000, "{}", endless.stderr);
}
