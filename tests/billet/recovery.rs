//! The server is killed, paused or replaced.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use billet::{Client, GroupRequest, GroupSpec, JobSpec, Resources, api};
use bytes::Bytes;
use futures_util::TryStreamExt;
use rustix::process::Signal;

use crate::{
    cluster::{Cluster, Embedded, HOLD, read},
    processes::{new_address, until},
};

const TASKS: usize = 100_000;

/// Tasks whose side effect is counted, on two agents, with groups made all the while.
pub struct Workload {
    runs: Arc<Vec<AtomicU8>>,
    done: Arc<AtomicUsize>,
    /// Tasks wait here, so that the work cannot be over before the last fault.
    allowed: Arc<AtomicUsize>,
    results: tokio::task::JoinHandle<Vec<Bytes>>,
    groups: Vec<api::PlacementGroup>,
    client: Client,
    _agents: [Embedded; 2],
}

async fn run_tasks(client: Client, is_detached: bool) -> Vec<Bytes> {
    let (payloads, mut values) = ((0..TASKS).map(|index| Bytes::from(index.to_string())), Vec::new());
    if is_detached {
        let id = client.submit(JobSpec::handler("count"), payloads.collect()).await.unwrap().id;
        let mut pages = pin!(client.results(api::StreamResultsRequest { id, ..Default::default() }));
        while let Some(page) = pages.try_next().await.unwrap() {
            values.extend(page.results.into_iter().map(|result| result.value));
        }
    } else {
        let mut job = client.owner().await.unwrap().open(JobSpec::handler("count")).unwrap();
        for _ in job.submit_all(payloads).unwrap() {
            values.push(job.result().await.unwrap().value);
        }
    }
    values
}

impl Workload {
    pub fn start(cluster: &Cluster, is_detached: bool) -> Self {
        let (runs, (done, allowed)) = (
            Arc::new((0..TASKS).map(|_| AtomicU8::new(0)).collect::<Vec<_>>()),
            <(Arc<AtomicUsize>, Arc<AtomicUsize>)>::default(),
        );
        let agents = ["a", "b"].map(|name| {
            let (runs, done, allowed) = (runs.clone(), done.clone(), allowed.clone());
            cluster.embed_agent(name, "CPU=2,slot=100", |agent| {
                agent.handle("count", move |call| {
                    runs[call.index() as usize].fetch_add(1, Relaxed);
                    let position = done.fetch_add(1, Relaxed);
                    until("the test lets the work go on", || position < allowed.load(Relaxed) || call.is_cancelled());
                    anyhow::Ok(call.payload().clone())
                });
            })
        });
        let results = tokio::spawn(run_tasks(cluster.client(), is_detached));
        Self { runs, done, allowed, results, groups: Vec::new(), client: cluster.client(), _agents: agents }
    }

    /// Returns in the thick of the work, once this many tasks have run.
    pub async fn reach(&mut self, count: usize) {
        let spec = GroupSpec {
            bundles: vec!["slot=1".parse::<Resources>().unwrap().into(); 2],
            strategy: billet::Strategy::StrictSpread,
            ..GroupSpec::default()
        };
        let reply = self
            .client
            .create_or_get(GroupRequest { spec, ..GroupRequest::default() }, Duration::from_secs(60))
            .await
            .unwrap();
        self.groups.push(reply.group.filter(|group| group.state() == api::State::Ready).unwrap());
        self.allowed.store(count + 3000, Relaxed);
        let started = std::time::Instant::now();
        while self.done.load(Relaxed) < count {
            assert!(started.elapsed() < Duration::from_secs(60), "the work has stopped");
            std::thread::yield_now();
        }
    }

    pub async fn check(self) {
        self.allowed.store(usize::MAX, Relaxed);
        let mut values = tokio::time::timeout(Duration::from_secs(60), self.results).await.unwrap().unwrap();
        values.sort_by_key(|value| (value.len(), value.clone()));
        assert!(values.into_iter().eq((0..TASKS).map(|index| index.to_string())), "results are missing or repeated");
        assert_eq!(
            self.runs.iter().filter(|runs| runs.load(Relaxed) != 1).count(),
            0,
            "tasks did not run exactly once"
        );
        assert_eq!(self.client.groups(None).await.unwrap(), self.groups);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_kills_of_the_server_lose_nothing_and_repeat_nothing() {
    for is_detached in [false, true] {
        let (mut cluster, mut random) = (Cluster::start("", &[]), fastrand::Rng::with_seed(is_detached.into()));
        let mut workload = Workload::start(&cluster, is_detached);
        for round in 0..20 {
            workload.reach(round * 4800 + random.usize(1..4800)).await;
            cluster.start_server();
        }
        workload.check().await;
    }
}

fn holding_run(cluster: &Cluster, options: &str) -> crate::cluster::Background {
    let run = cluster.background(&format!("run {options} -- {HOLD}"));
    cluster.until_exists("started");
    run
}

fn assert_undisturbed(cluster: &Cluster, run: crate::cluster::Background) {
    cluster.touch("go");
    assert_eq!((run.finish().ok(), read(cluster.path("started"))), ("done\n".into(), "a\n".into()));
}

#[test]
fn a_pause_of_the_server_past_the_time_outs_loses_no_node_or_owner() {
    let cluster = Cluster::start("--node-timeout 2s --owner-timeout 2s", &["CPU=1"]);
    let run = holding_run(&cluster, "--retries 0");
    cluster.server().signal(Signal::STOP);
    until("the client has missed the server for longer than that", || run.stderr().contains("lost the server"));
    cluster.server().signal(Signal::CONT);
    assert_undisturbed(&cluster, run);
}

#[test]
fn a_task_finishes_while_the_server_is_away_and_its_result_arrives_later() {
    let mut cluster = Cluster::start("--node-timeout 2s --owner-timeout 2s", &["CPU=1"]);
    let run = holding_run(&cluster, "--retries 0");
    cluster.server = None;
    cluster.touch("go");
    until("the client has missed the server for longer than the time-outs", || {
        run.stderr().contains("lost the server")
    });
    cluster.start_server();
    assert_undisturbed(&cluster, run);
}

#[test]
fn agents_follow_the_server_to_another_address_with_their_bundles() {
    let (mut cluster, second) = (Cluster::start("", &[]), new_address());
    cluster.address = format!("{},{second}", cluster.address);
    cluster.add_agent("--name a");
    let group = cluster.json("group create-or-get g --bundle CPU=1")["group"].clone();
    let run = holding_run(&cluster, "--group g");
    cluster.address = second;
    cluster.start_server();
    assert_undisturbed(&cluster, run);
    assert_eq!(cluster.json("group get g")["group"], group);
}

#[test]
fn with_a_server_that_comes_back_empty_agents_start_afresh_and_owners_are_told() {
    let mut cluster = Cluster::start("", &["CPU=1"]);
    let (run, old) = (holding_run(&cluster, "--array 1-2"), cluster.nodes()[0]["id"].clone());
    cluster.options = vec!["--data-dir".into(), "empty".into()];
    cluster.start_server();
    run.finish().fails(1, "2 of 2 items did not finish").fails(1, "the server has ended this client's work");
    assert_eq!(cluster.billet("run -- echo afresh").ok(), "afresh\n");
    assert_ne!(cluster.nodes()[0]["id"], old);
}

#[test]
fn a_node_that_falls_silent_is_lost_and_joins_anew_when_it_wakes() {
    let mut cluster = Cluster::start("--node-timeout 2s", &["CPU=1"]);
    let run = holding_run(&cluster, "");
    cluster.add_agent("--name b --resources CPU=1");
    cluster.agents[0].signal(Signal::STOP);
    until("the task has moved", || read(cluster.path("started")) == "a\nb\n");
    cluster.agents[0].signal(Signal::CONT);
    until("the node is back", || cluster.nodes().len() == 2);
    cluster.touch("go");
    assert_eq!(run.finish().ok(), "done\n");
}

#[test]
fn the_status_tells_an_operator_which_node_died_and_what_waits_for_it() {
    let mut cluster = Cluster::start("--node-timeout 3s", &["CPU=1", "CPU=1"]);
    cluster.billet("group create-or-get g --bundle 2:CPU=1").ok();
    cluster.agents.pop();
    until("the loss shows", || cluster.billet("status").ok().contains("it was silent for 3s"));
    let status = cluster.billet("status").ok();
    assert!(status.contains(" b at 20") && status.contains("under repair, since 1 of its bundles"), "{status}");
}

#[test]
fn a_task_without_retries_runs_once_though_server_and_node_die_together() {
    let mut cluster = Cluster::start("", &["CPU=1"]);
    let run = holding_run(&cluster, "--retries 0");
    (cluster.server, cluster.agents) = Default::default();
    cluster.start_server();
    cluster.add_agent("--name a");
    run.finish().fails(1, "lost");
    assert_eq!(read(cluster.path("started")), "a\n");
}
