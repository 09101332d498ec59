//! Tests that need direct access to the server's loop, which no client has.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{Options, Server, Storage, context::Shared, driver::Driver};
use crate::{
    client::{Client, Settings, check_alive},
    model::{
        DirectoryId, GroupRef, GroupRequest, GroupSpec, JobSpec, NodeId, NodeSpec, Resources, Result, WaitingKind,
        messages::{FromNode, NodeHello},
    },
    scheduler::Scheduler,
    wire::api,
};

struct Running {
    shared: Arc<Shared>,
    settings: Settings,
    shutdown: CancellationToken,
    task: JoinHandle<anyhow::Result<()>>,
    _directory: tempfile::TempDir,
}

impl Running {
    async fn start() -> Self {
        let (directory, token) = (tempfile::tempdir().unwrap(), crate::Token::generate());
        let mut options =
            Options::new("127.0.0.1:0".parse().unwrap(), Storage::Embedded(directory.path().into()), token.clone());
        // The tests' nodes have no agents to send heartbeats, so they must not time out.
        options.scheduler.node_timeout = Duration::from_secs(3600);
        let server = Server::bind(options).await.unwrap();
        let (shared, settings) = (server.shared.clone(), Settings::new(server.address().unwrap().into(), token));
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(server.run(shutdown.clone()));
        shared.role.subscribe().wait_for(|role| role.takes_calls()).await.unwrap();
        Self { shared, settings, shutdown, task, _directory: directory }
    }

    async fn stop(self) {
        self.shutdown.cancel();
        self.task.await.unwrap().unwrap();
    }
}

fn add_nodes(scheduler: &mut Scheduler, count: u64, offer: &str) -> Result<()> {
    for id in 1..=count {
        let ((name, labels, gpus, handlers, advertise), directory) = (Default::default(), DirectoryId(id));
        let spec = Arc::new(NodeSpec { name, resources: offer.parse()?, labels, gpus, handlers, advertise, directory });
        scheduler.node_hello(NodeHello { node: NodeId(id), epoch: None, spec })?;
        scheduler.node_message(
            NodeId(id),
            FromNode::Holdings { actors: Default::default(), pipelines: Vec::new(), kept_jobs: Vec::new() },
        );
    }
    Ok(())
}

/// Starts a search that cannot end early. The bundles need 10,080 of the 10,100 CPUs, but each takes an even number,
/// which leaves one CPU unused on each of the 100 nodes.
fn start_long_search(scheduler: &mut Scheduler) -> Result<GroupRef> {
    add_nodes(scheduler, 100, "CPU=101")?;
    let bundles = (0..420).map(|index| Resources::new([("CPU", f64::from(4 + index % 21 * 2))]).unwrap().into());
    let spec = GroupSpec { bundles: bundles.collect(), ..GroupSpec::default() };
    Ok(scheduler.create_or_get(GroupRequest { spec, ..Default::default() })?.1.record.id.into())
}

#[tokio::test]
async fn the_calls_of_one_turn_do_not_carry_a_search_on() {
    let server = Running::start().await;
    let reason = server.shared.call(|Driver { scheduler, .. }| {
        let searched = start_long_search(scheduler)?;
        // This makes more calls than a search has slices, so the search would end if each call ran one.
        for _ in 0..3000 {
            let spec = GroupSpec { bundles: vec!["fpga=1".parse::<Resources>()?.into()], ..GroupSpec::default() };
            scheduler.create_or_get(GroupRequest { spec, fail_if_infeasible: false, ..Default::default() })?;
        }
        Ok(scheduler.group(&searched)?.waiting)
    });
    assert_eq!(reason.await.unwrap().unwrap().kind, WaitingKind::Searching);
    server.stop().await;
}

/// This runs on one thread, so that the number of turns does not depend on the machine's load.
#[tokio::test]
async fn a_call_gets_through_between_the_turns_of_a_long_search() {
    let server = Running::start().await;
    let (client, mut fewest_turns) = (Client::new(server.settings.clone()), u64::MAX);
    client.groups(None).await.unwrap();
    let group = server.shared.call(|driver| start_long_search(&mut driver.scheduler)).await.unwrap();
    for _ in 0..3 {
        let before = server.shared.monitor.turns();
        let reason = client.group(&group, Duration::ZERO).await.unwrap().waiting_reason.unwrap();
        if reason.kind() == api::waiting_reason::Kind::Searching {
            fewest_turns = fewest_turns.min(server.shared.monitor.turns() - before);
        }
    }
    assert!(fewest_turns < 10, "a call took {fewest_turns} turns");
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn liveness_passes_while_the_loop_is_busy_and_fails_once_it_is_stuck() {
    let server = Running::start().await;
    let (shared, address) = (&server.shared, &server.settings.addresses[0]);
    let fill = shared.call(|driver| {
        add_nodes(&mut driver.scheduler, 3000, "CPU=1")?;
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
    assert!(check_alive(&server.settings, Duration::from_secs(30)).await.unwrap_err().message.contains("stuck"));
    drop(thaw);
    assert_eq!(next_status().await, ServingStatus::Serving);
    server.stop().await;
}
