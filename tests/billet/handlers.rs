//! The Rust client and Rust handlers.

use std::{sync::Arc, time::Duration};

use billet::{
    Agent, Client, ErrorKind, GroupRequest, GroupSpec, JobSpec, Resources, api,
    model::{FailureKind, WaitingKind, limits},
};
use bytes::Bytes;

use crate::{cluster::Cluster, processes::until};

fn add_handlers(agent: &mut Agent) {
    agent.handle("echo", |call| match &call.payload()[..] {
        b"error" => Err("no good"),
        b"panic" => panic!("attempt {}", call.attempt()),
        b"wait" => {
            until("it is cancelled", || call.is_cancelled());
            Ok(Bytes::new())
        }
        _ if call.context().is_empty() => Ok(call.payload().clone()),
        _ => Ok(call.context().clone()),
    });
}

#[tokio::test]
async fn errors_panics_cancels_and_time_outs_each_end_only_their_own_task() {
    let cluster = Cluster::start("", &[]);
    let _agent = cluster.embed_agent("a", "CPU=2", add_handlers);
    let owner = cluster.client().owner().await.unwrap();
    let mut job = owner.open(JobSpec::handler("echo")).unwrap();
    let payloads = ["error", "panic", "wait"].into_iter().chain(["fine"; 50]);
    let (indexes, mut failures) = (job.submit_all(payloads).unwrap(), Vec::new());
    for count in indexes {
        if count == 52 {
            job.cancel(2);
        }
        let result = job.result().await.unwrap();
        failures.extend(result.failure().map(|failure| (result.index, failure.kind, failure.message.clone())));
    }
    failures.sort_by_key(|(index, ..)| *index);
    let expected = [
        (0, FailureKind::Failed, "no good"),
        (1, FailureKind::Crashed, "the handler panicked: attempt 4"),
        (2, FailureKind::Cancelled, "cancelled"),
    ];
    assert_eq!(failures, expected.map(|(index, kind, message)| (index, kind, message.to_owned())));

    let mut timed =
        owner.open(JobSpec { timeout: Some(Duration::from_millis(20)), ..JobSpec::handler("echo") }).unwrap();
    timed.submit("wait").unwrap();
    assert_eq!(timed.result().await.unwrap().failure().unwrap().kind, FailureKind::TimedOut);
}

#[tokio::test]
async fn large_payloads_values_and_contexts_work_and_a_refusal_spares_the_stream() {
    let cluster = Cluster::start("", &[]);
    let _agent = cluster.embed_agent("a", "CPU=2", add_handlers);
    let owner = cluster.client().owner().await.unwrap();
    let mut job = owner.open(JobSpec::handler("echo")).unwrap();
    assert_eq!(job.submit(vec![0; limits::PAYLOAD_BYTES + 1]).unwrap_err().kind, ErrorKind::Invalid);
    let mut refused = owner.open(JobSpec { fail_if_infeasible: true, ..JobSpec::handler("unknown") }).unwrap();
    refused.submit("").unwrap();
    assert_eq!(
        refused.result().await.unwrap().failure().unwrap().message,
        "the job cannot fit: no node has the handler \"unknown\", only echo"
    );

    let mut large = vec![0; 100 << 20];
    fastrand::Rng::with_seed(0).fill(&mut large[..11 << 20]);
    for payload in [11_000_000, 100 << 20, 0].map(|size| Bytes::copy_from_slice(&large[..size])) {
        job.submit(payload.clone()).unwrap();
        assert!(job.result().await.unwrap().value == payload);
    }
    let context = Bytes::copy_from_slice(&large[..5 << 20]);
    let mut shared = owner.open(JobSpec { context: context.clone(), ..JobSpec::handler("echo") }).unwrap();
    for _ in shared.submit_all([""; 3]).unwrap() {
        assert!(shared.result().await.unwrap().value == context);
    }
}

#[tokio::test]
async fn a_million_tasks_are_cancelled_at_once_and_no_node_is_lost() {
    let cluster = Cluster::start("--node-timeout 3s", &["CPU=1"]);
    let (client, node) = (cluster.client(), cluster.nodes()[0]["id"].clone());
    let mut job = client.owner().await.unwrap().open(JobSpec::handler("on no node")).unwrap();
    job.submit_all(vec![""; 1_000_000]).unwrap();
    assert!(matches!(job.next().await, Ok(billet::Event::Waiting(reason)) if reason.kind == WaitingKind::Infeasible));
    while client.status().await.unwrap().queued_tasks < 1_000_000 {}
    job.cancel_all();
    for _ in 0..1_000_000 {
        assert_eq!(job.result().await.unwrap().failure().unwrap().kind, FailureKind::Cancelled);
    }
    assert_eq!(cluster.nodes()[0]["id"], node);
}

/// A library that needs a group, and does not care who made it.
async fn train(client: Client) -> Result<api::Outcome, billet::Error> {
    let (owner, bundles) = (client.owner().await?, vec!["CPU=1".parse::<Resources>()?.into()]);
    let request = GroupRequest { spec: GroupSpec { bundles, ..GroupSpec::default() }, ..GroupRequest::default() };
    let outcome = owner.create_or_get(request, Duration::from_secs(60)).await?.outcome();
    owner.close().await;
    Ok(outcome)
}

#[tokio::test]
async fn a_library_creates_a_group_alone_and_inherits_one_inside_a_task() {
    let cluster = Cluster::start("", &[]);
    let runtime = Arc::new(tokio::runtime::Handle::current());
    let _agent = cluster.embed_agent("a", "CPU=1", |agent| {
        agent.handle("train", move |call| {
            runtime.block_on(train(Client::new(call.settings()))).map(|outcome| outcome.as_str_name())
        });
    });
    assert_eq!(train(cluster.client()).await, Ok(api::Outcome::Created));
    cluster.until_idle();

    let group = cluster.json("group create-or-get --bundle CPU=1")["group"]["id"].as_str().unwrap().parse().ok();
    let owner = cluster.client().owner().await.unwrap();
    let mut job = owner.open(JobSpec { group, inherit_placement_group: true, ..JobSpec::handler("train") }).unwrap();
    job.submit("").unwrap();
    assert_eq!(job.result().await.unwrap().value, "OUTCOME_INHERITED");
}

#[tokio::test]
async fn a_commands_result_has_all_of_its_output() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let mut job = cluster.client().owner().await.unwrap().open(JobSpec::command(["seq", "{}"])).unwrap();
    job.submit("200000").unwrap();
    let expected: String = (1..=200_000).map(|number| format!("{number}\n")).collect();
    assert!(job.result().await.unwrap().detail.unwrap().stdout == expected);
}
