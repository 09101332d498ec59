//! Pipes that nobody reads.

use std::{
    io::{BufRead, BufReader, Write},
    os::fd::AsFd,
};

use rustix::{fs::OFlags, process::Signal};
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    cluster::{BILLET, Cluster, read},
    health::status_of,
    processes::{Process, new_address, until},
};

fn full_pipe() -> (std::io::PipeReader, std::io::PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::fs::fcntl_setfl(writer.as_fd(), OFlags::NONBLOCK).unwrap();
    while writer.write(b"\n").is_ok() {}
    rustix::fs::fcntl_setfl(writer.as_fd(), OFlags::empty()).unwrap();
    (reader, writer)
}

#[tokio::test]
async fn logs_that_nobody_reads_are_dropped_and_counted_and_stop_nothing() {
    let (cluster, probes, (reader, writer)) = (Cluster::stopped(""), new_address(), full_pipe());
    let start = |line: &str| {
        let mut command = cluster.command(line);
        command.env("RUST_LOG", "trace").stdout(writer.try_clone().unwrap()).stderr(writer.try_clone().unwrap());
        Process(command.spawn().unwrap())
    };
    let _server = start(&format!("serve --listen {}", cluster.address));
    cluster.until_healthy(&cluster.address);
    let mut agent = start(&format!("agent --probe-listen {probes}"));
    assert_eq!(cluster.billet("run -- echo fine").ok(), "fine\n");
    for _ in 0..200 {
        assert_eq!(status_of(&cluster.address, "").await, Ok(ServingStatus::Serving));
    }
    assert_eq!(status_of(&probes, "liveness").await, Ok(ServingStatus::Serving));
    agent.signal(Signal::TERM);
    assert_eq!(agent.exit_code(), 0);
    assert!(BufReader::new(reader).lines().any(|line| line.unwrap().contains("log lines were dropped")));
}

#[test]
fn behind_a_paused_pager_a_run_keeps_its_server_and_answers_signals() {
    let cluster = Cluster::start("--owner-timeout 2s", &["CPU=2"]);
    // The terminal gives it a progress bar.
    let script = format!(
        "(sh -c 'echo $$ > pid; exec {BILLET} run --array 1-3000 -- head -c 100000 /dev/zero'; echo $? > status) | sleep 600"
    );
    let _terminal = cluster.spawn(cluster.program("script").args(["-qec", &script, "/dev/null"]));
    until("the run has begun", || cluster.json("status")["jobs"] == "1");

    // Another owner that is silent shows when the time-out has passed.
    let silent = cluster.background("run --resources CPU=0 -- sleep 600");
    until("it has begun", || cluster.json("status")["owners"] == "2");
    silent.process.signal(Signal::STOP);
    until("it is lost", || cluster.json("status")["owners"] != "2");
    assert_eq!(cluster.json("status")["owners"], "1");

    let run = rustix::process::Pid::from_raw(read(cluster.path("pid")).trim().parse().unwrap()).unwrap();
    rustix::process::kill_process(run, Signal::TERM).unwrap();
    cluster.until_exists("status");
    assert_eq!(read(cluster.path("status")), "143\n");
}
