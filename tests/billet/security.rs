//! The token, the server's proof, and TLS.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex},
};

use prost::Message;
use tonic::Code;
use tower::ServiceExt;

use crate::{
    cluster::{Cluster, HOLD, read},
    processes::{new_address, until},
};

/// Writes NAME.pem and NAME.key, and NAME-ca.pem which has signed them, for the cluster's host.
pub fn make_certificate(cluster: &Cluster, name: &str) {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, name);
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let (key, host) = (rcgen::KeyPair::generate().unwrap(), cluster.address.split(':').next().unwrap().to_owned());
    let certificate = rcgen::CertificateParams::new([host]).unwrap().signed_by(&key, &authority).unwrap();
    for (ending, pem) in [(".pem", certificate.pem()), (".key", key.serialize_pem()), ("-ca.pem", authority.pem())] {
        fs::write(cluster.path(&format!("{name}{ending}")), pem).unwrap();
    }
}

/// The paths of Billet's RPCs, as reflection gives them.
async fn reflected_paths(cluster: &Cluster) -> Vec<String> {
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
    };
    let mut client = ServerReflectionClient::new(cluster.channel().await);
    let mut ask = async |question| {
        let requests = futures_util::stream::iter([ServerReflectionRequest {
            host: String::new(),
            message_request: Some(question),
        }]);
        client
            .server_reflection_info(requests)
            .await
            .unwrap()
            .into_inner()
            .message()
            .await
            .unwrap()
            .unwrap()
            .message_response
            .unwrap()
    };
    let MessageResponse::ListServicesResponse(list) = ask(MessageRequest::ListServices(String::new())).await else {
        panic!()
    };
    assert!(list.service.iter().any(|service| service.name == "grpc.health.v1.Health"));
    let mut paths = Vec::new();
    for service in list.service.iter().filter(|service| service.name.starts_with("billet.")) {
        let MessageResponse::FileDescriptorResponse(files) =
            ask(MessageRequest::FileContainingSymbol(service.name.clone())).await
        else {
            panic!()
        };
        let file = prost_types::FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]).unwrap();
        paths.extend(file.service[0].method.iter().map(|method| format!("/{}/{}", service.name, method.name())));
    }
    paths
}

/// The calls that are not refused when they carry this header.
pub async fn admitted_calls(cluster: &Cluster, header: Option<&str>) -> Vec<String> {
    let (paths, mut admitted) = (reflected_paths(cluster).await, Vec::new());
    assert!(paths.len() >= 20, "{paths:?}");
    for path in paths {
        let mut request = http::Request::post(&path).header("content-type", "application/grpc");
        request = header.into_iter().fold(request, |request, header| request.header("authorization", header));
        let response =
            cluster.channel().await.oneshot(request.body(tonic::body::Body::empty()).unwrap()).await.unwrap();
        if tonic::Status::from_header_map(response.headers())
            .is_none_or(|status| status.code() != Code::Unauthenticated)
        {
            admitted.push(path.rsplit('/').next().unwrap().to_owned());
        }
    }
    admitted
}

/// The status and body of a plain HTTP/1 request.
pub fn get(address: &str, path: &str, key: Option<&str>) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    let header = key.map_or(String::new(), |key| format!("authorization: Bearer {key}\r\n"));
    write!(stream, "GET {path} HTTP/1.0\r\n{header}\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}

pub async fn assert_pages_need_a_key(cluster: &Cluster) {
    let link = cluster.billet("status --page").ok();
    let (key, token) = (link.trim().split_once("/#key=").unwrap().1, read(cluster.path(".local/state/billet/token")));
    let id = cluster.client().metadata().await.unwrap().cluster_id;
    let others = ["/other", "/grpc.health.v1.Health/Check", "/billet.v1.ClusterService/ListNodes"];
    for path in ["/", "/status.json", "/status.json?filter=a", "/metrics"].into_iter().chain(others) {
        for (status, body) in [None, Some("wrong"), Some("")].map(|key| get(&cluster.address, path, key)) {
            assert!(status == 401 && !body.contains(&id) && !body.contains("billet_leader"), "{path}: {status}");
        }
        for (status, body) in [key, token.trim()].map(|key| get(&cluster.address, path, Some(key))) {
            assert_eq!(status, if others.contains(&path) { 404 } else { 200 }, "{path}");
            assert_eq!(body.contains(&id), path.starts_with("/status.json"), "{path}");
        }
    }
    assert_eq!(admitted_calls(cluster, Some(&format!("Bearer {key}"))).await, ["CheckAlive", "GetClusterMetadata"]);
}

#[tokio::test]
async fn the_page_needs_a_key_that_opens_no_call_and_the_probe_port_has_only_health_and_metrics() {
    let probes = new_address();
    let cluster = Cluster::start(&format!("--probe-listen {probes}"), &[]);
    assert_pages_need_a_key(&cluster).await;

    let token = read(cluster.path(".local/state/billet/token"));
    assert!(get(&probes, "/metrics", None).1.contains("billet_leader 1"));
    assert_eq!(["/", "/status.json"].map(|path| get(&probes, path, Some(token.trim())).0), [404; 2]);
    let channel = tonic::transport::Channel::from_shared(format!("http://{probes}")).unwrap().connect().await.unwrap();
    for path in reflected_paths(&cluster).await {
        let request = http::Request::post(&path).header("authorization", format!("Bearer {}", token.trim()));
        let response = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 404, "{path}");
    }
}

#[test]
fn one_command_makes_the_credentials_and_each_wrong_certificate_is_named() {
    let cluster = Cluster::stopped("--credentials ours/server --tls-client-ca ours/server/ca.pem");
    let host = cluster.address.split(':').next().unwrap();
    for (folder, host) in [("ours", host), ("theirs", host), ("elsewhere", "head")] {
        assert!(
            cluster
                .billet(&format!("credentials {folder} --host {host}"))
                .ok()
                .contains("kubectl -n billet create secret")
        );
    }
    cluster.billet("credentials ours --host head").fails(2, "may depend on it");
    cluster.billet("credentials new --host head:7380").fails(2, "with no port");
    cluster.billet("serve --credentials ours/client").fails(2, "the `server` folder");
    assert_eq!(fs::metadata(cluster.path("ours/server/server.key")).unwrap().permissions().mode() & 0o777, 0o600);

    let _server = cluster.spawn_server(&cluster.address);
    cluster.until_healthy(&format!("{} --credentials ours/client", cluster.address));
    let _agent = cluster.spawn(cluster.command("agent").env("BILLET_CREDENTIALS", "ours/client"));
    assert_eq!(
        cluster.billet("run --credentials ours/client --workdir / -- billet run -- echo nested").ok(),
        "nested\n"
    );
    for (options, cause) in [
        ("--token-file ours/client/token", "the server uses TLS"),
        ("--credentials theirs/client", "invalid peer certificate"),
        ("--token-file ours/client/token --tls-ca ours/client/ca.pem", "--tls-identity"),
        ("--credentials ours/client --tls-identity theirs/client/client.pem", "client's certificate"),
    ] {
        cluster.billet(&format!("status {options}")).fails(1, cause);
    }
    cluster.billet("status --credentials ours/client --tls-identity ours/client/ca.pem").fails(2, "and its key");

    let other = new_address();
    let _other = cluster.background(&format!("serve --listen {other} --data-dir other --credentials elsewhere/server"));
    let check = format!("health-check --address {other} --credentials elsewhere/client");
    until("the host name is blamed", || cluster.billet(&check).stderr.contains("not valid for name"));
}

#[tokio::test]
async fn only_the_open_calls_answer_without_the_token() {
    let cluster = Cluster::start("", &[]);
    let file = cluster.path(".local/state/billet/token");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let right = format!("Bearer {}", read(file).trim());
    for header in [None, Some("Bearer wrong"), Some("Bearer "), Some(&right[..right.len() - 1])] {
        assert_eq!(admitted_calls(&cluster, header).await, ["CheckAlive", "GetClusterMetadata"]);
    }
    assert_eq!(admitted_calls(&cluster, Some(&right)).await.len(), reflected_paths(&cluster).await.len());
    fs::write(cluster.path("wrong"), "wrong").unwrap();
    for command in ["status", "run -- true", "agent"] {
        cluster.billet(&format!("--token-file wrong {command}")).fails(1, "has another token");
    }
}

#[test]
fn tasks_get_the_token_as_a_file_and_not_in_their_environment() {
    let cluster = Cluster::start("", &[]);
    let token = read(cluster.path(".local/state/billet/token"));
    let _agent = cluster.spawn(cluster.command("agent").env("BILLET_TOKEN", token.trim()));
    assert!(!cluster.billet("run -- env").ok().contains(token.trim()));
    assert_eq!(cluster.billet("run -- sh -c 'cat $BILLET_TOKEN_FILE'").ok(), token);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_program_on_the_servers_port_gets_no_token_and_no_stream() {
    let mut cluster = Cluster::start("", &["CPU=1"]);
    let run = cluster.background(&format!("run -- {HOLD}"));
    cluster.until_exists("started");
    cluster.server = None;

    let seen = Arc::new(Mutex::new(Vec::new()));
    let impostor = tower::service_fn({
        let seen = seen.clone();
        move |request: http::Request<tonic::body::Body>| {
            seen.lock()
                .unwrap()
                .push((request.uri().path().to_owned(), request.headers().contains_key("authorization")));
            let reply = billet::api::GetClusterMetadataResponse {
                version: billet::model::VERSION.into(),
                protocol_revision: 1,
                proof: vec![0; 32].into(),
                ..Default::default()
            };
            let answer = tower::service_fn(move |_: tonic::Request<()>| {
                std::future::ready(Ok(tonic::Response::new(reply.clone())))
            });
            async {
                Ok::<_, std::convert::Infallible>(
                    tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).unary(answer, request).await,
                )
            }
        }
    });
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let serving = tokio::spawn(tonic::transport::Server::builder().serve_with_shutdown(
        cluster.address.parse().unwrap(),
        impostor,
        async { _ = stopped.await },
    ));
    until("both have tried several times", || seen.lock().unwrap().len() >= 12);
    cluster.billet("status").fails(1, "has another token");
    drop(stop);
    serving.await.unwrap().unwrap();
    assert!(seen.lock().unwrap().iter().all(|(path, has_token)| path.ends_with("/GetClusterMetadata") && !has_token));

    cluster.start_server();
    cluster.touch("go");
    assert_eq!(run.finish().ok(), "done\n");
}

#[test]
fn work_runs_over_tls_and_each_mismatch_is_named() {
    let cluster = Cluster::stopped("--tls-cert server.pem --tls-key server.key");
    ["server", "other"].into_iter().for_each(|name| make_certificate(&cluster, name));
    let _server = cluster.spawn_server(&cluster.address);
    cluster.until_healthy(&format!("{} --tls-ca server-ca.pem", cluster.address));
    let _agent = cluster.background("agent --tls-ca server-ca.pem");
    assert_eq!(cluster.billet("run --tls-ca server-ca.pem --workdir / -- billet run -- echo nested").ok(), "nested\n");
    for command in ["health-check", "status"] {
        cluster.billet(command).fails(1, "the server uses TLS");
        cluster.billet(&format!("{command} --tls-ca other-ca.pem")).fails(1, "invalid peer certificate");
    }
}

#[test]
fn up_works_with_a_certificate_that_it_cannot_verify_itself() {
    let cluster = Cluster::stopped("");
    make_certificate(&cluster, "server");
    let up = cluster.background(&format!("up --listen {} --tls-cert server.pem --tls-key server.key", cluster.address));
    until("it prints its hints", || up.stdout().contains("BILLET_TLS_CA"));
    assert_eq!(cluster.billet("run --tls-ca server-ca.pem -- billet run -- echo nested").ok(), "nested\n");
}

#[test]
fn the_token_does_not_leave_loopback_in_plaintext_unless_that_is_allowed() {
    let cluster = Cluster::stopped("");
    // All of these are refused before any socket is opened.
    for command in ["serve --listen 0.0.0.0:1", "status --address 0.0.0.0:1", "agent --address 0.0.0.0:1"] {
        cluster.billet(command).fails(2, "--allow-plaintext");
    }
    cluster.billet(&format!("serve --etcd {}", cluster.address)).fails(2, "the same token");
}
