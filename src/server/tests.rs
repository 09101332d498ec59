//! The watchdog, which needs a way into the loop that no client has.

use std::{sync::Arc, time::Duration};

use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{Options, Server, Storage};
use crate::{
    client::{Settings, check_alive},
    model::{DirectoryId, JobSpec, NodeId, NodeSpec, messages::NodeHello},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn liveness_passes_while_the_loop_is_busy_and_fails_once_it_is_stuck() {
    let (directory, token) = (tempfile::tempdir().unwrap(), "token".parse::<crate::Token>().unwrap());
    let options =
        Options::new("127.0.0.1:0".parse().unwrap(), Storage::Embedded(directory.path().into()), token.clone());
    let server = Server::bind(options).await.unwrap();
    let (shared, address) = (server.shared.clone(), server.address().unwrap());
    let (settings, shutdown) = (Settings::new(address.into(), token), tokio_util::sync::CancellationToken::new());
    let running = tokio::spawn(server.run(shutdown.clone()));
    shared.role.subscribe().wait_for(|role| role.takes_calls()).await.unwrap();

    let fill = shared.call(|driver| {
        for id in 1..=3000 {
            let (name, labels, gpus, handlers, advertise) = Default::default();
            let spec = NodeSpec {
                name,
                resources: "CPU=1".parse()?,
                labels,
                gpus,
                handlers,
                advertise,
                directory: DirectoryId(id),
            };
            driver.scheduler.node_hello(NodeHello { node: NodeId(id), membership: None, spec: Arc::new(spec) })?;
        }
        driver.scheduler.submit(Arc::new(JobSpec::command(["true"])), vec![Default::default(); 500_000], None)
    });
    fill.await.unwrap();
    let channel = tonic::transport::Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let mut liveness =
        HealthClient::new(channel).watch(HealthCheckRequest { service: "liveness".into() }).await.unwrap().into_inner();
    let mut next_status = async || {
        tokio::time::timeout(Duration::from_secs(30), liveness.message()).await.unwrap().unwrap().unwrap().status()
    };
    assert_eq!(next_status().await, ServingStatus::Serving);

    let (thaw, frozen) = std::sync::mpsc::channel::<()>();
    shared.handle().unwrap().tell(move |_| _ = frozen.recv_timeout(Duration::from_secs(40))).await.unwrap();
    assert_eq!(next_status().await, ServingStatus::NotServing);
    assert!(check_alive(&settings, Duration::from_secs(30)).await.unwrap_err().message.contains("stuck"));
    drop(thaw);
    assert_eq!(next_status().await, ServingStatus::Serving);
    shutdown.cancel();
    running.await.unwrap().unwrap();
}
