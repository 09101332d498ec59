//! `billet run`, as a user of xargs expects it.

use std::{
    io::{Read, Write},
    process::Stdio,
};

use rustix::process::Signal;

use crate::{
    cluster::{Cluster, HOLD, read, sorted_lines},
    processes::{Process, until},
};

#[test]
fn a_single_task_has_its_own_status_output_directory_and_environment() {
    let cluster = Cluster::start("", &["CPU=4"]);
    let run = cluster.billet("run --resources CPU=3 --env A=b=c -- sh -c 'echo $A $OMP_NUM_THREADS $BILLET_NODE {} $PWD; echo err >&2; exit 9'");
    assert_eq!(
        (run.code, run.text(), &*run.stderr),
        (9, format!("b=c 3 a {{}} {}\n", cluster.home.path().display()), "err\n")
    );
    cluster.billet("run --timeout 50ms -- sleep 600").fails(124, "timed out after 50ms");
    cluster.billet("run -- no-such-program").fails(127, "node a cannot start \"no-such-program\": No such file");
    cluster
        .billet("run --workdir /no/such -- true")
        .fails(127, "node a has no directory /no/such; choose another with --workdir");

    let live = cluster.background("run -- sh -c 'printf partial; sleep 600'");
    until("output is live", || live.stdout() == "partial");
}

#[test]
fn tasks_may_use_huge_pages_whatever_the_agent_does_with_its_own_memory() {
    let status = Cluster::start("", &["CPU=1"]).billet("run -- cat /proc/self/status").ok();
    assert!(status.contains("THP_enabled:\t1"), "{status}");
}

#[test]
fn items_are_the_same_however_the_file_was_saved() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let utf16: Vec<u8> = "\u{feff}é a\r\n$(b)\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in ["é a\n$(b)\n".as_bytes(), "\u{feff}é a\r\n\r\n\n$(b)".as_bytes(), &utf16] {
        assert_eq!(cluster.with_input("run -k --each-line - -- printf [%s]", input).ok(), "[é a][$(b)]");
    }
    assert_eq!(
        cluster.with_input("run -k --each-line - -- printf %s {}+{}", b"\xe9\n\xff").stdout,
        b"\xe9+\xe9\xff+\xff"
    );
    assert_eq!(
        cluster.with_input("run -k --each-line - --null -- sh -c 'printf \"[$BILLET_ITEM]\"'", b"a\nb\r\0\0c").ok(),
        "[a\nb\r][c]"
    );
    assert_eq!(cluster.billet("run -k --array 0-20:10,7,009-010 -- printf {},").ok(), "0,10,20,7,009,010,");
    assert_eq!(cluster.with_input("run --each-line - -- false", b"").ok(), "");

    assert_eq!(cluster.with_input("run --each-line - -- echo", b"a\0b\nc\n").fails(1, "NUL byte").text(), "c\n");
    assert_eq!(
        cluster
            .with_input("run --each-line - -- echo", &[&b"a\n"[..], &[b'x'; 1 << 20]].concat())
            .fails(1, "longer than")
            .text(),
        "a\n"
    );
    cluster.billet("run --array 1-2 -- bash -ec 'echo {}'").fails(2, "\"$BILLET_ITEM\"");
    cluster.billet("run --each-line missing -- true").fails(2, "cannot read missing");
}

#[test]
fn items_are_run_as_they_arrive_and_an_endless_pipe_takes_bounded_memory() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let mut run = cluster.spawn(cluster.command("run --each-line - -- echo").stdin(Stdio::piped()));
    let mut input = run.process.0.stdin.take().unwrap();
    input.write_all(b"a\n").unwrap();
    until("the first item has run", || run.stdout() == "a\n");
    let feeder = std::thread::spawn(move || while input.write_all(&b"b\n".repeat(4096)).is_ok() {});
    until("many items have run", || run.stdout().len() > 2000);
    assert!(run.process.peak_mebibytes() < 100 && cluster.server().peak_mebibytes() < 100);
    run.process.signal(Signal::INT);
    run.finish().fails(130, "did not finish").fails(130, "were not read");
    feeder.join().unwrap();
    cluster.until_idle();
}

#[test]
fn floods_of_output_come_whole_unmixed_and_in_order() {
    let cluster = Cluster::start("", &["CPU=3"]);
    let flood = "head -c 12000000 /dev/zero | tr \"\\0\" $BILLET_ITEM";
    let run = cluster.billet(&format!("run -k --array 1-3 -- sh -c '{flood} & {flood} >&2; wait'"));
    let expected = ["1", "2", "3"].map(|digit| digit.repeat(12_000_000)).concat();
    assert!(run.stderr == expected && run.ok() == expected);
}

#[test]
fn only_the_last_attempts_output_is_printed() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let script = "seq 100000; [ $BILLET_ATTEMPT = 3 ]";
    assert_eq!(
        cluster.billet(&format!("run --array 1 --retry-failed -- sh -c '{script}'")).ok().lines().count(),
        100_000
    );
    cluster.billet(&format!("run --array 1 --retry-failed --retries 1 -- sh -c '{script}'")).fails(1, "exit status 1");
}

#[test]
fn a_closed_output_pipe_ends_the_run_quietly() {
    let cluster = Cluster::start("", &["CPU=2"]);
    for command in ["run -- yes", "run --array 1-100000000 -- echo {}"] {
        let run = cluster.spawn(cluster.program("sh").args(["-c", &format!("billet {command} | head -n 1")])).finish();
        assert_eq!((run.stderr.clone(), run.ok().lines().count()), (String::new(), 1));
        cluster.until_idle();
    }
}

#[test]
fn a_stalled_reader_grows_nothing_blocks_nobody_and_loses_nothing() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let mut stalled = Process(
        cluster
            .command("run -- sh -c 'echo > started; head -c 600000000 /dev/zero'")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    cluster.until_exists("started");
    assert_eq!(cluster.billet("run -- echo other").ok(), "other\n");
    for process in [&stalled, cluster.server(), &cluster.agents[0]] {
        assert!(process.peak_mebibytes() < 200, "{} MiB", process.peak_mebibytes());
    }
    assert_eq!(
        std::io::copy(&mut stalled.0.stdout.take().unwrap().by_ref(), &mut std::io::sink()).unwrap(),
        600_000_000
    );
    assert_eq!(stalled.exit_code(), 0);
}

#[test]
fn the_summary_names_failed_items_and_max_failures_stops_early() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let script = "sh -c 'case $BILLET_ITEM in 7) kill -SEGV $$;; 9) exit 3;; esac; echo $BILLET_ITEM'";
    let run = cluster.billet(&format!("run --array 1-58 -- {script}")).fails(1, "2 of 58 items failed");
    assert_eq!(
        run.fails(1, "7: ended by signal: 11 (SIGSEGV)")
            .fails(1, "9: exit status 3 (on node a)")
            .text()
            .lines()
            .count(),
        56
    );

    let run = cluster.billet("run --array 1-200 --max-failures 2 -- false").fails(1, "2 of 200 items failed");
    let run = run.fails(1, "198 of 200 items did not finish (cancelled after 2 tasks had failed)");
    let (_, file) = run.stderr.lines().find_map(|line| line.split_once("all 198 are in ")).unwrap();
    assert_eq!(read(file).lines().count(), 198);
}

#[test]
fn a_node_that_lacks_a_program_or_a_mount_gets_no_more_of_the_job() {
    // Tasks that are already in its pipeline would fail too, and how many those are depends on timing.
    let mut cluster = Cluster::start("--max-tasks-in-flight-per-worker 1", &["CPU=1"]);
    let bare = cluster.spawn(cluster.command("agent --name bare --resources CPU=1").env("PATH", "/nowhere"));
    until("it has joined", || cluster.nodes().len() == 2);
    cluster.until_connected();
    let run = cluster.billet("run --array 1-20 -- printenv BILLET_NODE");
    assert!(run.stderr.contains("node bare got no more") && run.ok() == "a\n".repeat(20));
    drop(bare);

    cluster.add_agent("--name bare --resources CPU=1");
    let script = "sh -c '[ $BILLET_NODE = a ] || exit 1; sleep 0.01'";
    cluster
        .billet(&format!("run --array 1-60 -- {script}"))
        .fails(1, "node bare got no more")
        .fails(1, "4 of 60 items failed");
}

#[test]
fn parents_on_every_cpu_can_wait_for_their_children() {
    let cluster = Cluster::start("", &["CPU=2"]);
    let output = cluster.billet("run --array 1-4 -- billet run -- billet run -- echo {}").ok();
    assert_eq!(sorted_lines(&output), ["1", "2", "3", "4"]);
    cluster.until_idle();
}

#[test]
fn a_drained_nodes_task_moves_without_being_charged() {
    let mut cluster = Cluster::start("", &[]);
    cluster.add_agent("--name a --drain-timeout 0s");
    let run = cluster.background(&format!("run --retries 1 -- sh -c 'echo $BILLET_ATTEMPT; exec \"$@\"' sh {HOLD}"));
    cluster.until_exists("started");
    cluster.billet("node drain a").ok();
    assert_eq!(cluster.agents[0].exit_code(), 0);

    cluster.add_agent("--name b");
    until("it has moved", || read(cluster.path("started")) == "a\nb\n");
    cluster.agents[1].signal(Signal::TERM);
    until("the node drains", || cluster.nodes()[0]["draining"] == true);
    cluster.touch("go");
    assert_eq!((run.finish().ok(), cluster.agents[1].exit_code()), ("1\n1\ndone\n".into(), 0));
}
