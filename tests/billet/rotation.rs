//! Credentials that change, and backups that are made, while the cluster runs.

use std::fs;

use crate::{
    cluster::{Cluster, HOLD, read},
    processes::until,
};

#[test]
fn the_token_and_the_certificates_are_replaced_with_no_task_lost() {
    let mut cluster = Cluster::stopped("--credentials keys/server --tls-client-ca keys/server/ca.pem");
    let host = cluster.address.split(':').next().unwrap().to_owned();
    cluster.billet(&format!("credentials keys --host {host}")).ok();
    cluster.spawn(cluster.program("cp").args(["-r", "keys/client", "old"])).finish().ok();
    let server = cluster.spawn_server(&cluster.address);
    let status = |cluster: &Cluster, folder: &str| cluster.billet(&format!("status --credentials {folder}"));
    until("the server is ready", || status(&cluster, "old").code == 0);
    let agent = cluster.background("agent --name a --resources CPU=1 --credentials keys/client");
    cluster.agents.push(agent.process);
    let revoked = cluster.background("agent --name revoked --resources CPU=0 --credentials old");
    let script = HOLD.replace("echo done", "billet run -- echo nested");
    let run = cluster.background(&format!("run --credentials keys/client --retries 0 -- {script}"));
    cluster.until_exists("started");
    until("the other agent has joined", || revoked.stderr().contains("joined"));

    cluster.billet("credentials keys --rotate finish").fails(2, "--rotate begin");
    for step in ["begin", "switch", "finish"] {
        let loads = || server.stderr().matches("using the new credentials").count();
        let before = loads();
        cluster.billet(&format!("credentials keys --rotate {step}")).ok();
        until("the server has the new files", || loads() > before && status(&cluster, "keys/client").code == 0);
        let tasks_token = || read(cluster.path(".local/state/billet/agents/a/task-token"));
        until("tasks have the new token", || tasks_token() == read(cluster.path("keys/client/token")));
        if step == "begin" {
            status(&cluster, "old").ok();
        }
    }
    until("the old credentials are cut off", || revoked.stderr().contains("no server"));
    let old_token = "keys/client --token-file old/token";
    until("the old token is refused", || status(&cluster, old_token).stderr.contains("another token"));
    cluster.touch("go");
    assert_eq!(run.finish().ok(), "nested\n");
    assert_eq!(read(cluster.path("started")), "a\n");
}

#[test]
fn credentials_with_a_byte_order_mark_work() {
    let cluster = Cluster::stopped("--credentials keys/server");
    cluster.billet(&format!("credentials keys --host {}", cluster.address.split(':').next().unwrap())).ok();
    for file in ["server", "client"].iter().flat_map(|role| fs::read_dir(cluster.path("keys").join(role)).unwrap()) {
        let path = file.unwrap().path();
        fs::write(&path, format!("\u{feff}{}", read(&path).replace('\n', "\r\n"))).unwrap();
    }
    let _server = cluster.spawn_server(&cluster.address);
    until("the server is ready", || cluster.billet("status --credentials keys/client").code == 0);
}

#[test]
#[ignore = "needs a user namespace"]
fn the_command_for_agents_names_a_host_of_the_certificate() {
    let cluster = Cluster::stopped("");
    cluster.billet("credentials keys --host *.example.org --host 192.0.2.7").ok();
    let serve = "--net --map-root-user billet serve --listen 0.0.0.0:7380 --credentials keys/server";
    let server = cluster.spawn(cluster.program("unshare").args(serve.split(' ')));
    until("the server says how to join", || server.stdout().contains("agent --address 192.0.2.7:7380 "));
}

#[test]
fn a_backup_of_a_running_server_restores_it() {
    let mut cluster = Cluster::start("", &["CPU=2"]);
    cluster.billet("group create-or-get kept --bundle CPU=1 --wait 30s").ok();
    let id = cluster.billet("run --detach --array 1-3 -- echo {}").ok();
    let output = cluster.billet(&format!("job output --follow {id}")).ok();
    let busy = cluster.billet("run --detach --array 1-300 -- true").ok();
    cluster.billet("backup saved.redb").ok();
    cluster.billet("backup saved.redb").fails(2, "exists");
    cluster.billet("group remove kept").ok();

    cluster.server = None;
    fs::copy(cluster.path("saved.redb"), cluster.path(".local/state/billet/server/store.redb")).unwrap();
    cluster.start_server();
    assert_eq!(cluster.billet(&format!("job output {id}")).ok(), output);
    cluster.billet(&format!("job wait {busy}")).ok();
    assert_eq!(cluster.billet("run --group kept -- echo inside").ok(), "inside\n");
}

#[test]
fn an_agent_can_stay_after_a_drain_until_it_is_stopped() {
    let cluster = Cluster::start("", &[]);
    let probes = crate::processes::new_address();
    let mut agent = cluster.background(&format!("agent --name a --stay-after-drain --probe-listen {probes}"));
    until("the agent has joined", || agent.stderr().contains("joined"));
    cluster.billet("node drain a").ok();
    until("the node has left", || agent.stderr().contains("stopped") && cluster.nodes().is_empty());
    assert!(agent.process.0.try_wait().unwrap().is_none());
    std::net::TcpStream::connect(probes).unwrap();
    agent.process.signal(rustix::process::Signal::TERM);
    agent.finish().ok();
}
