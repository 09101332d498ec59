//! Input past the limits, and clients that waste the server's resources.

use std::{io::Read, net::TcpStream, time::Duration};

use billet::{
    api::{self, cluster_service_client::ClusterServiceClient, job_service_client::JobServiceClient},
    model::limits,
};
use bytes::Bytes;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tonic::Code;
use tonic_types::StatusExt;

use crate::{
    cluster::{Cluster, HOLD},
    processes::until,
};

fn limit(cluster: &Cluster, resource: Resource, most: u64) {
    prlimit(Some(Pid::from_child(&cluster.server().0)), resource, Rlimit { current: Some(most), maximum: Some(most) })
        .unwrap();
}

fn descriptors(cluster: &Cluster) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", cluster.server().0.id())).unwrap().count()
}

#[test]
fn the_command_refuses_what_is_past_each_limit_and_says_which() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let (long, many) = ("x".repeat(254), |count| (0..count).map(|at| format!("r{at}=1")).collect::<Vec<_>>().join(","));
    let labels: String = (0..129).map(|at| format!(" --label k{at}=v")).collect();
    let variables: String = (0..11).map(|at| format!(" --env V{at}={}", "x".repeat(100_000))).collect();
    for (line, message) in [
        (format!("group create-or-get {long} --bundle CPU=1"), "the limit is 253"),
        (format!("group create-or-get --namespace {long} --bundle CPU=1"), "the limit is 253"),
        (format!("group create-or-get --bundle CPU=1@{}", many(1000)), "the limit is 4096"),
        ("group create-or-get --bundle CPU=1e15".into(), "from 0 to 1e14"),
        (format!("group create-or-get --bundle {}", many(129)), "the limit is 128"),
        ("group create-or-get --bundle 10001:CPU=1".into(), "the limit is 10000"),
        ("group create-or-get --bundle 10000:CPU=1 --bundle CPU=2".into(), "the limit is 10000"),
        ("run --gang 4000000000 -- true".into(), "the limit is 10000"),
        (format!("run {variables} -- true"), "the limit is 1048576"),
        ("run --detach --array 1-99999999999 -- true".into(), "the limit is 5000000"),
        (format!("agent --name x {labels}"), "the limit is 128"),
        ("agent --name x --resources GPU=1025".into(), "the limit is 1024"),
    ] {
        cluster.billet(&line).fails(2, message);
    }
    cluster.billet("run --each-line /dev/zero -- true").fails(1, "an item is longer than");
    assert_eq!(cluster.billet("run -- echo fine").ok(), "fine\n");
}

/// Like a `SubmitRequest`, with two bytes for each payload, but without the memory that real ones would take here.
#[derive(Clone, prost::Message)]
struct Lookalike {
    #[prost(message, tag = "1")]
    spec: Option<api::JobSpec>,
    #[prost(bool, repeated, packed = "false", tag = "2")]
    payloads: Vec<bool>,
}

#[tokio::test]
async fn the_server_refuses_oversized_calls_in_little_more_memory_than_they_take() {
    let cluster = Cluster::start("", &[]);
    let (channel, spec) = (cluster.channel().await, api::JobSpec::from(&billet::JobSpec::command(["true"])));
    let mut jobs = JobServiceClient::with_interceptor(channel.clone(), cluster.token());
    let mut submit = async |spec, payloads| {
        jobs.submit(api::SubmitRequest { spec: Some(spec), payloads, ..Default::default() }).await.unwrap_err()
    };
    let zeros = |count| Bytes::from(vec![0; count]);
    for (refusal, message) in [
        (submit(spec.clone(), vec![zeros(limits::DETACHED_PAYLOAD_BYTES + 1)]).await, "a detached task's payload"),
        (submit(api::JobSpec { context: zeros(2 << 20), ..spec.clone() }, Vec::new()).await, "a detached job's spec"),
        (submit(spec.clone(), vec![zeros(limits::SUBMISSION_BYTES)]).await, "the limit is: 268435456"),
    ] {
        assert!(refusal.message().contains(message), "{refusal}");
    }

    let mut raw = tonic::client::Grpc::new(tonic::service::interceptor::InterceptedService::new(
        channel.clone(),
        cluster.token(),
    ));
    raw.ready().await.unwrap();
    let request = tonic::Request::new(Lookalike { spec: Some(spec), payloads: vec![false; 20_000_000] });
    let path = "/billet.v1.JobService/Submit".parse().unwrap();
    let refusal =
        raw.unary::<_, api::SubmitResponse, _>(request, path, tonic_prost::ProstCodec::default()).await.unwrap_err();
    assert!(refusal.message().contains("too many tasks"), "{refusal}");

    let check = api::CheckAliveRequest { node_ids: vec![String::new(); 1 << 20] };
    let refusal = ClusterServiceClient::new(channel).check_alive(check).await.unwrap_err();
    assert_eq!((refusal.code(), &*refusal.get_details_error_info().unwrap().reason), (Code::OutOfRange, "INVALID"));
    assert!(cluster.server().peak_mebibytes() < 200, "{} MiB", cluster.server().peak_mebibytes());
}

#[test]
fn silent_connections_that_use_up_the_descriptors_are_closed_and_disturb_no_work() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let run = cluster.background(&format!("run --retries 0 -- {HOLD}"));
    cluster.until_exists("started");
    limit(&cluster, Resource::Nofile, 64);
    let mut silent: Vec<_> = (0..80).map(|_| TcpStream::connect(&cluster.address).unwrap()).collect();
    until("the descriptors are used up", || descriptors(&cluster) >= 64);
    cluster.touch("go");
    assert_eq!(run.finish().ok(), "done\n");

    silent[0].set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    cluster.until_healthy(&cluster.address);
    assert_eq!(cluster.billet("run -- echo fine").ok(), "fine\n");
}

#[tokio::test]
async fn bursts_of_cancelled_calls_cost_neither_the_connection_nor_memory() {
    let cluster = Cluster::start("", &[]);
    let id = cluster.json("group create-or-get --bundle CPU=1")["group"]["id"].clone();
    let mut stub = api::placement_group_service_client::PlacementGroupServiceClient::with_interceptor(
        cluster.channel().await,
        cluster.token(),
    );
    let get = |seconds| api::PlacementGroupServiceGetRequest {
        id: id.as_str().unwrap().into(),
        wait: Some(prost_types::Duration { seconds, nanos: 0 }),
        ..Default::default()
    };
    for _ in 0..20 {
        let waits = (0..1000).map(|_| {
            let (mut stub, request) = (stub.clone(), get(3600));
            tokio::spawn(async move { stub.get(request).await })
        });
        let waits: Vec<_> = waits.collect();
        tokio::task::yield_now().await;
        stub.get(get(0)).await.unwrap();
        waits.iter().for_each(|wait| wait.abort());
    }
    assert_eq!(stub.get(get(0)).await.unwrap().into_inner().group.unwrap().state(), api::State::Pending);
    // Had the calls been kept, they would take several times this.
    assert!(cluster.server().peak_mebibytes() < 100, "{} MiB", cluster.server().peak_mebibytes());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_falls_idle_gives_its_memory_back() {
    let cluster = Cluster::start("", &[]);
    let (owner, idle) = (cluster.client().owner().await.unwrap(), cluster.server().resident_mebibytes());
    let job = owner.open(billet::JobSpec { fail_if_infeasible: false, ..billet::JobSpec::handler("none") }).unwrap();
    job.submit_all(vec![Bytes::from(vec![1; 16 << 10]); 8 << 10]).unwrap();
    until("the server holds the tasks", || cluster.server().resident_mebibytes() >= idle + 100);
    drop(job);
    until("the memory is given back", || cluster.server().resident_mebibytes() < idle + 40);
}
