//! The embedded store's file: old samples, damage, a full disk, and backups.

use std::fs;

use rustix::process::Signal;

use crate::cluster::Cluster;

const STORE: &str = "data/store.redb";

fn stopped_with_group() -> Cluster {
    let mut cluster = Cluster::start("--data-dir data", &[]);
    cluster.billet("group create-or-get kept-safe --bundle CPU=1").ok();
    cluster.server().signal(Signal::TERM);
    assert_eq!(cluster.server.take().unwrap().exit_code(), 0);
    cluster
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let mut cluster = Cluster::stopped("--data-dir data --node-timeout 10m");
    fs::create_dir(cluster.path("data")).unwrap();
    fs::write(cluster.path(STORE), include_bytes!("../data/format-1.redb")).unwrap();
    cluster.start_server();
    let group = cluster.json("group get placed --namespace samples")["group"].clone();
    assert_eq!(
        [&group["state"], &group["bundles"][1]["nodeName"], &group["bundles"][1]["gpus"][0]],
        ["STATE_READY", "sample", "1"]
    );
    assert_eq!(cluster.json("group get pending")["group"]["bundles"][0]["labelSelector"], "zone=b");

    let jobs = cluster.json("job list");
    let [finished, queued] = [0, 1].map(|at| jobs["jobs"][at]["id"].as_str().unwrap());
    let output = cluster.billet(&format!("job output {finished}"));
    assert!(
        output.stderr.contains("3: exit status 1") && crate::cluster::sorted_lines(&output.text()) == ["1", "2", "3"]
    );
    assert_eq!(cluster.billet(&format!("job items {queued} --unfinished")).ok(), "7\n8\n9\n");
}

#[test]
fn a_store_of_format_2_opens_whole() {
    let mut cluster = Cluster::stopped("--data-dir data --node-timeout 10m");
    fs::create_dir(cluster.path("data")).unwrap();
    fs::write(cluster.path(STORE), include_bytes!("../data/format-2.redb")).unwrap();
    cluster.start_server();
    let gang = cluster.json("actor get ranks --namespace samples")["actor"].clone();
    assert_eq!([&gang["members"][1]["nodeName"], &gang["members"][1]["gpus"][0]], ["sample", "1"]);
    let again = "actor create-or-get waiting --handler words --pool 3 --selector zone=b --arguments";
    assert!(cluster.billet(&format!("{again} first")).ok().contains("EXISTING"));
    cluster.billet(&format!("{again} second")).fails(1, "other arguments");
    assert!(cluster.billet("actor remove closed").ok().ends_with("it was closed\n"));
}

#[test]
fn a_second_server_on_the_same_directory_is_refused() {
    let cluster = Cluster::start("", &[]);
    cluster.spawn_server(&crate::processes::new_address()).finish().fails(1, "another server is using it");
    cluster.billet("health-check").ok();
}

#[test]
fn a_damaged_file_is_refused_and_a_backup_brings_everything_back() {
    let mut cluster = stopped_with_group();
    let backup = fs::read(cluster.path(STORE)).unwrap();
    let mut flipped = backup.clone();
    for at in (0..backup.len()).filter(|at| backup[*at..].starts_with(b"kept-safe")) {
        flipped[at] ^= 1;
    }
    for damaged in [Vec::new(), backup[..backup.len() / 2].to_vec(), vec![0; backup.len()], flipped] {
        fs::write(cluster.path(STORE), damaged).unwrap();
        cluster.spawn_server(&cluster.address).finish().fails(1, "restore it from a backup");
    }
    fs::write(cluster.path(STORE), backup).unwrap();
    cluster.start_server();
    cluster.billet("group get kept-safe").ok();
}

#[tokio::test]
async fn on_a_full_disk_the_server_exits_and_acknowledges_nothing_that_it_lost() {
    let mut cluster = stopped_with_group();
    let limited =
        format!("trap '' XFSZ; ulimit -f 16384; exec billet serve --data-dir data --listen {}", cluster.address);
    let server = cluster.spawn(cluster.program("sh").args(["-c", &limited]));
    cluster.until_healthy(&cluster.address);

    let mut jobs =
        billet::api::job_service_client::JobServiceClient::with_interceptor(cluster.channel().await, cluster.token());
    let (spec, payloads) = (Some((&billet::JobSpec::command(["true"])).into()), vec![vec![1; 100_000].into(); 10]);
    let (request, mut acknowledged) =
        (billet::api::SubmitRequest { spec, payloads, request_id: String::new() }, Vec::new());
    while let Ok(reply) = jobs.submit(request.clone()).await {
        acknowledged.push(reply.into_inner().job.unwrap().id);
        assert!(acknowledged.len() < 100, "the disk never filled");
    }
    server.finish().fails(1, "cannot write to the store");

    cluster.start_server();
    assert!(!acknowledged.is_empty());
    for id in acknowledged {
        assert_eq!(cluster.json(&format!("job get {id}"))["job"]["tasks"], "10");
    }
}
