//! Whole process trees end with their task.

use rustix::process::Signal;

use crate::{
    cluster::{Cluster, read},
    processes::until,
};

/// Two grandchildren that ignore TERM: one with no environment, and one in a session of its own whose parent is gone.
const STUBBORN: &str = r#"
env -i /bin/sh -c 'trap "" TERM; echo $$ > plain; exec /bin/sleep 600' &
(setsid sh -c 'trap "" TERM; echo $$ > escaped; exec sleep 600' >/dev/null 2>&1 &)
wait
"#;

/// Prints the survivors, zombies aside.
const SURVIVORS: &str = r#"for pid in $(cat plain escaped); do grep -s '^State:.[^Z]' /proc/$pid/status; done; true"#;

fn cluster_with_tree(options: &str) -> (Cluster, crate::cluster::Background) {
    let cluster = Cluster::start("", &["CPU=1"]);
    let run = cluster.spawn(cluster.command(&format!("run {options} -- sh -c")).arg(STUBBORN));
    ["plain", "escaped"].into_iter().for_each(|file| cluster.until_exists(file));
    (cluster, run)
}

/// Looks from the next task on the one CPU.
fn assert_gone_before_reuse(cluster: &Cluster) {
    assert_eq!(cluster.spawn(cluster.command("run -- sh -c").arg(SURVIVORS)).finish().ok(), "");
}

#[test]
fn an_interrupted_run_ends_its_tree() {
    let (cluster, run) = cluster_with_tree("");
    run.process.signal(Signal::INT);
    assert_gone_before_reuse(&cluster);
    assert_eq!(run.finish().code, 130);
}

#[test]
fn a_cancelled_job_ends_its_tree() {
    let (cluster, run) = cluster_with_tree("--detach");
    cluster.billet(&format!("job cancel {}", run.finish().ok())).ok();
    assert_gone_before_reuse(&cluster);
}

#[test]
fn a_time_out_ends_the_tree() {
    let (cluster, run) = cluster_with_tree("--timeout 3s");
    assert_gone_before_reuse(&cluster);
    run.finish().fails(124, "timed out");
}

#[test]
fn a_killed_agent_leaves_no_tree() {
    let (mut cluster, run) = cluster_with_tree("--retries 0");
    cluster.agents.clear();
    cluster.add_agent("--name a --resources CPU=1");
    assert_gone_before_reuse(&cluster);
    run.finish().fails(1, "node a was lost");
}

#[test]
fn a_killed_submitter_leaves_nothing_running_or_booked() {
    let cluster = Cluster::start("--owner-timeout 1s", &["CPU=2"]);
    let run = cluster.background("run --array 1-100 -- sh -c 'echo $$ >> pids; exec sleep 600'");
    until("two tasks run", || read(cluster.path("pids")).lines().count() == 2);
    drop(run);
    cluster.until_idle();
    assert!(read(cluster.path("pids")).lines().all(|pid| !std::path::Path::new("/proc").join(pid).exists()));
}

#[test]
fn a_background_child_that_holds_the_pipe_is_heard_out_and_then_ended() {
    let cluster = Cluster::start("", &["CPU=1"]);
    cluster.touch("escaped");
    let script = "(while [ -e /proc/$$/cwd ]; do :; done; echo late; exec sleep 600) & echo $! > plain; echo early";
    assert_eq!(cluster.spawn(cluster.command("run -- sh -c").arg(script)).finish().ok(), "early\nlate\n");
    assert_gone_before_reuse(&cluster);
}

#[test]
fn a_task_outlasts_many_time_outs_of_silence() {
    let cluster = Cluster::start("--node-timeout 2s --owner-timeout 2s", &["CPU=1"]);
    assert_eq!(cluster.billet("run --retries 0 -- sh -c 'sleep 12; echo alive'").ok(), "alive\n");
}

#[test]
fn a_process_whose_main_thread_has_ended_is_ended_too() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let script = "import ctypes, os, signal, threading, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
threading.Thread(target=time.sleep, args=[600]).start()
print(os.getpid(), file=open('pid', 'w'), flush=True)
ctypes.CDLL(None).pthread_exit(0)";
    let run = cluster.spawn(cluster.command("run -- python3 -c").arg(script));
    cluster.until_exists("pid");
    let folder = format!("/proc/{}", read(cluster.path("pid")).trim());
    until("it shows as a zombie", || read(format!("{folder}/status")).contains("zombie"));
    run.process.signal(Signal::INT);
    assert_eq!(cluster.billet(&format!("run -- test -e {folder}")).code, 1);
}

#[test]
fn an_agent_without_a_path_leaves_no_tree_either() {
    let cluster = Cluster::start("", &[]);
    let agent = cluster.spawn(cluster.command("agent").env_remove("PATH"));
    let _run = cluster.background("run -- /bin/sh -c 'echo $$ > pid; exec /bin/sleep 600'");
    cluster.until_exists("pid");
    drop(agent);
    until("it has ended", || !read(format!("/proc/{}/cmdline", read(cluster.path("pid")).trim())).contains("sleep"));
}
