//! Health, metadata, and starting and stopping.

use std::{io::Write, net::TcpListener};

use billet::api::{self, cluster_service_client::ClusterServiceClient, cluster_service_server as service};
use rustix::process::Signal;
use tonic::{Request, Response, Status};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::{
    cluster::Cluster,
    processes::{new_address, until},
};

pub async fn status_of(address: &str, service: &str) -> Result<ServingStatus, tonic::Code> {
    let channel = tonic::transport::Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let answer = HealthClient::new(channel).check(HealthCheckRequest { service: service.into() }).await;
    answer.map(|answer| answer.get_ref().status()).map_err(|status| status.code())
}

#[test]
fn up_gives_a_cluster_on_which_its_own_hints_work() {
    let cluster = Cluster::stopped("");
    let up = cluster.background(&format!("up --listen {} --resources CPU=2", cluster.address));
    until("it prints its hints", || up.stdout().contains("Ctrl-C"));
    let hints: Vec<_> = up
        .stdout()
        .lines()
        .filter(|line| line.starts_with("  "))
        .filter_map(|line| Some(line.split_once("/billet ")?.1.to_owned()))
        .collect();
    assert_eq!(hints.len(), 4);
    hints.iter().for_each(|hint| _ = cluster.billet(hint).ok());
    up.process.signal(Signal::INT);
    up.finish().ok();
}

#[tokio::test]
async fn every_health_name_is_served_and_watchers_hear_of_a_shutdown() {
    let probes = new_address();
    let mut cluster = Cluster::start(&format!("--probe-listen {probes}"), &[]);
    for (address, name) in
        itertools::iproduct!([&cluster.address, &probes], ["", "liveness", "readiness", "billet.v1.JobService"])
    {
        assert_eq!(status_of(address, name).await, Ok(ServingStatus::Serving));
    }
    assert_eq!(status_of(&cluster.address, "other").await, Err(tonic::Code::NotFound));

    let mut watch =
        HealthClient::new(cluster.channel().await).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    cluster.server().signal(Signal::TERM);
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_eq!(cluster.server.as_mut().unwrap().exit_code(), 0);
}

#[tokio::test]
async fn a_new_agent_with_a_dead_ones_name_is_another_node() {
    let mut cluster = Cluster::start("--node-timeout 10m", &["CPU=1"]);
    let id = |cluster: &Cluster| cluster.nodes()[0]["id"].as_str().unwrap().to_owned();
    let old = id(&cluster);
    cluster.billet("agent --name a").fails(1, "another agent is using it");
    cluster.agents.clear();
    cluster.add_agent("--name a");
    let request = api::CheckAliveRequest { node_ids: vec![old, id(&cluster)] };
    let reply = ClusterServiceClient::new(cluster.channel().await).check_alive(request).await.unwrap();
    assert_eq!(reply.get_ref().nodes_alive, [false, true]);
}

#[test]
fn the_health_check_names_each_way_of_failing() {
    let cluster = Cluster::start("", &[]);
    let check = |options: &str| cluster.billet(&format!("health-check {options}"));
    assert_eq!(cluster.json("health-check")["version"], env!("CARGO_PKG_VERSION"));
    check(&format!("--address {},http://{} --require-version ^0", new_address(), cluster.address)).ok();
    check("--require-version '>=99'").fails(3, ">=99 is required");
    check("--address localhost").fails(2, "has no port; write it as HOST:PORT, such as localhost:7380");
    check(&format!("--address {}", new_address())).fails(1, "connection refused");
    check(&format!("--address https://{}", cluster.address)).fails(1, "TLS mismatch");
    // A label of this length is refused before any name server is asked.
    check(&format!("--address {}.invalid:1", "x".repeat(64))).fails(1, "cannot resolve");

    let silent = TcpListener::bind(new_address()).unwrap();
    check(&format!("--address {} --timeout 200ms", silent.local_addr().unwrap())).fails(1, "no answer");
    let web = TcpListener::bind(new_address()).unwrap();
    let address = web.local_addr().unwrap();
    std::thread::spawn(move || {
        web.incoming()
            .flatten()
            .take(2)
            .for_each(|mut stream| _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    });
    check(&format!("--address {address}")).fails(1, "is not a Billet server");
}

struct Future;

#[tonic::async_trait]
impl service::ClusterService for Future {
    async fn check_alive(
        &self,
        _: Request<api::CheckAliveRequest>,
    ) -> Result<Response<api::CheckAliveResponse>, Status> {
        Ok(Response::new(api::CheckAliveResponse {
            version: "9.0.0".into(),
            protocol_revision: 99,
            nodes_alive: vec![],
        }))
    }

    async fn get_cluster_metadata(
        &self,
        _: Request<api::GetClusterMetadataRequest>,
    ) -> Result<Response<api::GetClusterMetadataResponse>, Status> {
        Ok(Response::new(api::GetClusterMetadataResponse {
            version: "9.0.0".into(),
            protocol_revision: 99,
            ..Default::default()
        }))
    }

    async fn get_cluster_status(
        &self,
        _: Request<api::GetClusterStatusRequest>,
    ) -> Result<Response<api::GetClusterStatusResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn list_nodes(&self, _: Request<api::ListNodesRequest>) -> Result<Response<api::ListNodesResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn set_quota(&self, _: Request<api::SetQuotaRequest>) -> Result<Response<api::SetQuotaResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn list_quotas(
        &self,
        _: Request<api::ListQuotasRequest>,
    ) -> Result<Response<api::ListQuotasResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn list_events(
        &self,
        _: Request<api::ListEventsRequest>,
    ) -> Result<Response<api::ListEventsResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    type BackupStream = futures_util::stream::Empty<Result<api::BackupResponse, Status>>;

    async fn backup(&self, _: Request<api::BackupRequest>) -> Result<Response<Self::BackupStream>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn drain_node(&self, _: Request<api::DrainNodeRequest>) -> Result<Response<api::DrainNodeResponse>, Status> {
        Err(Status::unimplemented(""))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_protocol_revision_is_refused_with_both_versions() {
    let cluster = Cluster::stopped("");
    let incoming = tonic::transport::server::TcpIncoming::bind(cluster.address.parse().unwrap()).unwrap();
    tokio::spawn(
        tonic::transport::Server::builder().serve_with_incoming(service::ClusterServiceServer::new(Future), incoming),
    );
    std::fs::write(cluster.path("token"), "token").unwrap();
    let both = format!("version 9.0.0, speaks protocol revision 99, and this Billet {}", env!("CARGO_PKG_VERSION"));
    cluster.billet("health-check").fails(3, &both);
    cluster.billet("health-check --skip-version-check").ok();
    cluster.billet("status --token-file token").fails(1, &both);
    cluster.billet("agent --token-file token").fails(1, &both);
}

#[test]
fn logs_can_be_json_and_never_show_the_token() {
    let cluster = Cluster::stopped("--log-format json");
    let server = cluster.spawn_server(&cluster.address);
    cluster.until_healthy(&cluster.address);
    server.process.signal(Signal::TERM);
    let logs = server.finish().stderr;
    let lines: Vec<serde_json::Value> = logs.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "ready"));
    assert!(!logs.contains(crate::cluster::read(cluster.path(".local/state/billet/token")).trim()));
}

#[test]
#[ignore = "needs to make a mount namespace"]
fn a_quota_of_half_a_cpu_is_offered_as_one() {
    let cluster = Cluster::start("", &[]);
    // The agent sees a cgroup file system with that quota, in both layouts.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup || exit
        for folder in $(cut -d: -f3 /proc/self/cgroup | sed 's|.*|.& cpu&|'); do
            mkdir -p $folder && touch $folder/cgroup.controllers && echo 50000 100000 > $folder/cpu.max
            echo 50000 > $folder/cpu.cfs_quota_us && echo 100000 > $folder/cpu.cfs_period_us
        done
        exec billet agent"#;
    let agent = cluster.spawn(cluster.program("unshare").args(["--map-root-user", "--mount", "sh", "-c", script]));
    until("it says something", || agent.stderr().contains('\n'));
    assert!(agent.stderr().contains("resources=CPU=1,"), "{}", agent.stderr());
}

#[test]
fn an_agent_offers_the_cpus_of_its_affinity_and_the_gpus_that_it_may_see() {
    let cluster = Cluster::start("", &[]);
    let allowed = procfs::process::Process::myself().unwrap().status().unwrap().cpus_allowed_list.unwrap()[0].0;
    let mut command = cluster.program("taskset");
    command.args(["-c", &allowed.to_string(), "billet", "agent"]).env("CUDA_VISIBLE_DEVICES", "3,GPU-abc,-1,5");
    let agent = cluster.spawn(&mut command);
    until("it says what it offers", || agent.stderr().contains("CPU=1,GPU=2,memory="));
    let print = "-- printenv CUDA_VISIBLE_DEVICES";
    assert_eq!(cluster.billet(&format!("run --resources GPU=2 {print}")).ok(), "3,GPU-abc\n");
    assert_eq!(cluster.billet(&format!("run --resources GPU=0.5 {print}")).ok(), "3\n");
    assert_eq!(cluster.billet(&format!("run {print}")).ok(), "\n");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_agent_is_live_without_a_server_and_ready_only_with_one() {
    let (mut cluster, probes) = (Cluster::start("", &[]), crate::processes::new_address());
    cluster.add_agent(&format!("--probe-listen {probes}"));
    let until_ready = async |status| {
        for _ in 0..6000 {
            assert_eq!(status_of(&probes, "liveness").await, Ok(ServingStatus::Serving));
            if status_of(&probes, "readiness").await == Ok(status) {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        panic!("readiness never became {status:?}");
    };
    until_ready(ServingStatus::Serving).await;
    cluster.server = None;
    until_ready(ServingStatus::NotServing).await;
    cluster.start_server();
    until_ready(ServingStatus::Serving).await;
}

#[test]
fn completions_work_in_bash_and_every_command_has_an_example() {
    let cluster = Cluster::stopped("");
    let script = "source <(billet completions bash); COMP_WORDS=(billet gr); COMP_CWORD=1; _billet billet gr billet; echo $COMPREPLY";
    assert_eq!(cluster.spawn(cluster.program("bash").args(["-c", script])).finish().ok(), "group\n");
    let help = cluster.billet("--help").ok();
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|command| *command != "help").collect();
    assert!(commands.len() >= 11, "{help}");
    for command in commands {
        assert!(cluster.billet(&format!("{command} --help")).ok().contains("Example"), "{command}");
    }
}

#[derive(prost::Message)]
struct Statuses {
    #[prost(map = "string, message", tag = 1)]
    by_name: std::collections::HashMap<String, tonic_health::pb::HealthCheckResponse>,
}

#[tokio::test]
async fn names_can_be_listed_and_an_unknown_one_watched_until_the_deadline() {
    let cluster = Cluster::start("", &[]);
    let mut raw = tonic::client::Grpc::new(cluster.channel().await);
    raw.ready().await.unwrap();
    let path = "/grpc.health.v1.Health/List".parse().unwrap();
    let listed: Response<Statuses> =
        raw.unary(Request::new(()), path, tonic_prost::ProstCodec::default()).await.unwrap();
    assert_eq!(listed.get_ref().by_name["readiness"].status(), ServingStatus::Serving);

    // tonic's client applies a deadline only to the start of a stream, so it is the server that ends this one.
    let mut request = Request::new(HealthCheckRequest { service: "other".into() });
    request.set_timeout(std::time::Duration::from_secs(2));
    let mut watch = HealthClient::new(cluster.channel().await).watch(request).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);
    assert_eq!(watch.message().await.unwrap_err().code(), tonic::Code::DeadlineExceeded);
}
