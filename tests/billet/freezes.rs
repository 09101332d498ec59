//! Servers that go silent without dying. `BILLET_FREEZES=20` says how often the leader does.

use std::{io::Write, process::Stdio};

use rustix::process::Signal;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    cluster::{Background, Cluster, HOLD, read, sorted_lines},
    failover::Replicas,
    processes::{new_address, until},
};

/// Gives each connection to a random server, whether or not it answers, as a Kubernetes Service does.
async fn balance(listener: TcpListener, servers: Vec<String>) {
    let mut random = fastrand::Rng::with_seed(0);
    while let Ok((mut client, _)) = listener.accept().await {
        let server = random.choice(&servers).unwrap().clone();
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
        });
    }
}

/// A run that is fed in rounds, on two agents, with one task that lasts throughout.
struct Rounds {
    run: Background,
    lasting: Background,
    fed: usize,
}

impl Rounds {
    fn start(cluster: &mut Cluster) -> Self {
        ["a", "b"].into_iter().for_each(|name| cluster.add_agent(&format!("--name {name} --resources CPU=2")));
        let lasting = cluster.background(&format!("run -- {HOLD}"));
        cluster.until_exists("started");
        let mut run =
            cluster.command("run --each-line - -- sh -c 'echo $BILLET_ITEM >> effects; sleep 0.01; echo $BILLET_ITEM'");
        Self { run: cluster.spawn(run.stdin(Stdio::piped())), lasting, fed: 0 }
    }

    /// Has the fault come in the thick of a round, and returns once the round's results are in.
    fn round(&mut self, cluster: &Cluster, fault: impl FnOnce()) {
        let input = self.run.process.0.stdin.as_mut().unwrap();
        (self.fed..self.fed + 60).for_each(|item| writeln!(input, "{item}").unwrap());
        until("tasks are running", || read(cluster.path("effects")).lines().count() > self.fed + 5);
        self.fed += 60;
        fault();
        until("the round is over", || self.run.stdout().lines().count() == self.fed);
        cluster.until_connected();
    }

    fn check(mut self, cluster: &Cluster) {
        drop(self.run.process.0.stdin.take());
        cluster.touch("go");
        assert_eq!(sorted_lines(&self.run.finish().ok()), sorted_lines(&read(cluster.path("effects"))));
        assert_eq!((self.lasting.finish().ok().as_str(), read(cluster.path("started")).lines().count()), ("done\n", 1));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs etcd"]
async fn a_frozen_leader_behind_a_balancer_costs_no_node_and_repeats_no_task() {
    let mut replicas = Replicas::with_options(3, 1, &[]);
    let (address, servers) = (new_address(), replicas.servers.iter().map(|(address, _)| address.clone()).collect());
    tokio::spawn(balance(TcpListener::bind(&address).await.unwrap(), servers));
    replicas.cluster.address = address;
    let mut rounds = Rounds::start(&mut replicas.cluster);
    let ids = |cluster: &Cluster| cluster.nodes().into_iter().map(|node| node["id"].clone()).collect::<Vec<_>>();
    let nodes = ids(&replicas.cluster);
    for _ in 0..std::env::var("BILLET_FREEZES").map_or(2, |count| count.parse().unwrap()) {
        let leader = &replicas.servers[replicas.leader()].1;
        rounds.round(&replicas.cluster, || leader.signal(Signal::STOP));
        leader.signal(Signal::CONT);
    }
    assert_eq!(ids(&replicas.cluster), nodes);
    rounds.check(&replicas.cluster);
}

#[test]
#[ignore = "needs etcd"]
fn frozen_standbys_cost_no_node_and_repeat_no_task() {
    let mut replicas = Replicas::with_options(3, 1, &[]);
    let leader = replicas.leader();
    replicas.servers.rotate_left(leader + 1);
    replicas.cluster.address = replicas.servers.iter().map(|(address, _)| &**address).collect::<Vec<_>>().join(",");
    let mut rounds = Rounds::start(&mut replicas.cluster);
    rounds
        .round(&replicas.cluster, || replicas.servers[..2].iter().for_each(|(_, server)| server.signal(Signal::STOP)));
    rounds.check(&replicas.cluster);
}

#[test]
fn a_draining_agent_outlasts_a_server_that_is_paused_and_then_killed() {
    let mut cluster = Cluster::start("", &[]);
    let agent = cluster.background("agent --resources CPU=1");
    let script = "sh -c 'echo >> started; until [ -e go ]; do sleep 0.02; done; echo done; echo > ended'";
    let run = cluster.background(&format!("run --retries 0 -- {script}"));
    cluster.until_exists("started");
    agent.process.signal(Signal::TERM);
    until("it drains", || cluster.nodes()[0]["draining"] == true);
    cluster.server().signal(Signal::STOP);
    cluster.touch("go");
    cluster.until_exists("ended");
    until("the agent gives the server up", || agent.stderr().contains("for a server to take the last results"));
    cluster.start_server();
    assert_eq!((run.finish().ok().as_str(), agent.finish().code), ("done\n", 0));
}
