//! Several servers on a real etcd.

use std::{io::Write, process::Stdio};

use futures_util::TryStreamExt;
use rustix::process::Signal;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    cluster::{Cluster, HOLD, read},
    health::status_of,
    processes::{Etcd, Process, new_address, until},
    recovery::Workload,
    security::{admitted_calls, assert_pages_need_a_key, make_certificate},
};

pub struct Replicas {
    pub servers: Vec<(String, Process)>,
    etcd: Etcd,
    pub cluster: Cluster,
}

fn with_token() -> Cluster {
    let cluster = Cluster::stopped("--token-file .local/state/billet/token");
    std::fs::create_dir_all(cluster.path(".local/state/billet")).unwrap();
    std::fs::write(cluster.path(".local/state/billet/token"), "shared").unwrap();
    cluster
}

impl Replicas {
    fn start(servers: usize, members: usize) -> Self {
        Self::with_options(servers, members, &[])
    }

    pub fn with_options(servers: usize, members: usize, options: &[&str]) -> Self {
        let mut cluster = with_token();
        cluster.options.extend(options.iter().map(|option| option.to_string()));
        let etcd = Etcd::start(members, cluster.home.path(), &[]);
        cluster.options.extend(["--etcd".into(), etcd.addresses.join(",")]);
        let addresses: Vec<_> = (0..servers).map(|_| new_address()).collect();
        cluster.address = addresses.join(",");
        let servers =
            addresses.into_iter().map(|address| (address.clone(), cluster.spawn_server(&address).process)).collect();
        let replicas = Self { servers, etcd, cluster };
        replicas.leader();
        replicas
    }

    /// Waits until all servers are ready and agree.
    pub fn leader(&self) -> usize {
        let mut leader = None;
        until("all agree on a leader", || {
            self.servers.iter().for_each(|(address, _)| self.cluster.until_healthy(address));
            let status = self.cluster.billet("status").text();
            leader = self.servers.iter().position(|(address, _)| status.contains(&format!("led by {address})")));
            leader.is_some()
        });
        leader.unwrap()
    }

    pub fn restart(&mut self, at: usize, signal: Signal) {
        let (address, server) = &mut self.servers[at];
        server.signal(signal);
        server.exit_code();
        *server = self.cluster.spawn_server(address).process;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs etcd"]
async fn failures_of_leaders_and_members_lose_nothing_and_repeat_nothing() {
    for is_detached in [false, true] {
        let mut replicas = Replicas::start(3, 3);
        let mut workload = Workload::start(&replicas.cluster, is_detached);
        for (count, signal) in [(15_000, Signal::KILL), (30_000, Signal::TERM)] {
            let leader = replicas.leader();
            workload.reach(count).await;
            replicas.restart(leader, signal);
        }

        let paused = replicas.leader();
        workload.reach(45_000).await;
        replicas.servers[paused].1.signal(Signal::STOP);
        let (standby, old) = (&replicas.servers[(paused + 1) % 3].0, &replicas.servers[paused].0);
        until("another leads", || {
            replicas
                .cluster
                .billet(&format!("status --address {standby}"))
                .ok()
                .split("led by ")
                .nth(1)
                .is_some_and(|leader| !leader.starts_with(old))
        });
        replicas.servers[paused].1.signal(Signal::CONT);

        for (count, member) in [(60_000, 0), (75_000, 1)] {
            replicas.etcd.revive();
            workload.reach(count).await;
            replicas.etcd.members[member] = None;
        }
        workload.check().await;
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_rolling_restart_of_servers_and_agents_loses_repeats_and_charges_nothing() {
    let mut replicas = Replicas::start(3, 1);
    ["a", "b"].into_iter().for_each(|name| replicas.cluster.add_agent(&format!("--name {name} --resources CPU=2")));
    let group = replicas.cluster.json("group create-or-get g --bundle 2:CPU=1 --strategy spread");
    let script = "sh -c 'echo $BILLET_ITEM >> effects; echo $BILLET_ITEM $BILLET_ATTEMPT'";
    let mut run = replicas.cluster.command(&format!("run --group g --keep-order --each-line - -- {script}"));
    let (mut run, mut fed) = (replicas.cluster.spawn(run.stdin(Stdio::piped())), 0);
    let mut input = run.process.0.stdin.take().unwrap();
    for step in 0..5 {
        (fed..fed + 300).for_each(|item| writeln!(input, "{item}").unwrap());
        until("tasks are running", || read(replicas.cluster.path("effects")).lines().count() > fed + 20);
        fed += 300;
        if step < 3 {
            replicas.restart(replicas.leader(), Signal::TERM);
            continue;
        }
        replicas.cluster.add_agent(&format!("--name new-{step} --resources CPU=2"));
        let mut old = replicas.cluster.agents.remove(0);
        old.signal(Signal::TERM);
        assert_eq!(old.exit_code(), 0);
    }
    drop(input);
    assert_eq!(run.finish().ok(), (0..fed).map(|item| format!("{item} 1\n")).collect::<String>());
    assert_eq!(read(replicas.cluster.path("effects")).lines().count(), fed);
    let moved = replicas.cluster.json("group wait g");
    assert_eq!(moved["group"]["id"], group["group"]["id"]);
    assert!(
        moved["group"]["bundles"]
            .as_array()
            .unwrap()
            .iter()
            .all(|bundle| bundle["nodeName"].as_str().unwrap().starts_with("new"))
    );
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_standby_forwards_calls_and_streams_behind_the_same_token() {
    let mut replicas = Replicas::start(2, 1);
    replicas.cluster.address = replicas.servers[1 - replicas.leader()].0.clone();
    let cluster = &mut replicas.cluster;
    cluster.add_agent("--name a");
    assert_eq!(cluster.billet("run -- echo forwarded").ok(), "forwarded\n");
    assert_eq!(admitted_calls(cluster, None).await, ["CheckAlive", "GetClusterMetadata"]);
    assert_pages_need_a_key(cluster).await;
    assert_eq!(status_of(&cluster.address, "readiness").await, Ok(ServingStatus::Serving));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn with_etcd_wholly_down_liveness_passes_and_running_tasks_go_on() {
    let mut replicas = Replicas::start(2, 1);
    replicas.cluster.add_agent("--name a");
    let (cluster, run) = (&replicas.cluster, replicas.cluster.background(&format!("run --retries 0 -- {HOLD}")));
    cluster.until_exists("started");
    replicas.etcd.members[0] = None;
    for (address, _) in &replicas.servers {
        until("it has no leader", || {
            cluster.billet(&format!("health-check --address {address}")).stderr.contains("has no leader")
        });
        assert_eq!(status_of(address, "liveness").await, Ok(ServingStatus::Serving));
        assert_eq!(status_of(address, "readiness").await, Ok(ServingStatus::NotServing));
    }
    cluster.touch("go");
    replicas.etcd.revive();
    assert_eq!((run.finish().ok(), read(cluster.path("started"))), ("done\n".into(), "a\n".into()));
}

#[test]
#[ignore = "needs etcd"]
fn etcd_and_forwarding_work_over_tls() {
    let mut cluster = with_token();
    ["etcd", "server"].into_iter().for_each(|name| make_certificate(&cluster, name));
    let [certificate, key, authority] =
        ["etcd.pem", "etcd.key", "etcd-ca.pem"].map(|file| cluster.path(file).display().to_string());
    let etcd = Etcd::start(
        1,
        cluster.home.path(),
        &["--cert-file", &certificate, "--key-file", &key, "--trusted-ca-file", &authority, "--client-cert-auth"],
    );
    let options = format!(
        "--etcd https://{} --etcd-ca etcd-ca.pem --etcd-cert etcd.pem --etcd-key etcd.key \
         --tls-cert server.pem --tls-key server.key --tls-ca server-ca.pem",
        etcd.addresses[0]
    );
    cluster.options.extend(options.split_whitespace().map(Into::into));
    let servers = [new_address(), new_address()]
        .map(|address| (cluster.spawn_server(&address), format!("{address} --tls-ca server-ca.pem")));
    for ((_, address), outcome) in servers.iter().zip(["CREATED", "EXISTING"]) {
        cluster.until_healthy(address);
        assert!(
            cluster.billet(&format!("group create-or-get g --bundle CPU=1 --address {address}")).ok().contains(outcome)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn the_history_survives_a_failover_and_a_standby_shows_running_tasks() {
    let mut replicas = Replicas::start(2, 1);
    replicas.cluster.add_agent("--resources CPU=1");
    replicas.cluster.billet("run --name broken -- sh -c 'exit 3'").fails(3, "");
    replicas.cluster.billet(&format!("run --detach --name held -- {HOLD}")).ok();
    replicas.cluster.until_exists("started");
    assert!(replicas.cluster.billet("job list --all").ok().contains("broken"));

    replicas.restart(replicas.leader(), Signal::KILL);
    let standby = replicas.servers[1 - replicas.leader()].0.clone();
    replicas.cluster.address = standby;
    until("the task is listed", || replicas.cluster.billet("ps").text().contains("held"));
    let client = replicas.cluster.client();
    let broken = client.all_jobs().await.unwrap().into_iter().find(|job| job.name == "broken").unwrap();
    assert_eq!(broken.first_failures[0].failure.as_ref().unwrap().exit_code, 3);
    replicas.cluster.touch("go");
    let responses: Vec<_> = client.logs(client.target("held", None), true).try_collect().await.unwrap();
    assert_eq!(responses.into_iter().flat_map(|it| it.pieces).flat_map(|it| it.data).collect::<Vec<_>>(), b"done\n");
}
