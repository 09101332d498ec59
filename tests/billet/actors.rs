//! Actors in Rust, from the Rust client, unary calls and the command line.

use std::time::Duration;

use anyhow::{Result, bail};
use billet::{
    ActorHandle, ActorSpec, Agent, CallEvent, ErrorKind, JobSpec, MethodCall,
    api::{self, actor::State, actor_service_client::ActorServiceClient},
    model::{ActorId, ActorRequest, FailureKind, Gang, Payloads},
    worker::{Actor, Request},
};
use bytes::Bytes;
use rustix::process::Signal;

use crate::{cluster::Cluster, failover::Replicas};

const WAIT: Duration = Duration::from_secs(60);

struct Counter(u64);

fn number(text: &[u8]) -> Result<u64> {
    Ok(std::str::from_utf8(text)?.trim().parse()?)
}

impl Actor for Counter {
    fn call(&mut self, request: &Request) -> Result<Bytes> {
        match request.method() {
            "add" => self.0 += number(request.payload())?,
            "count" => {
                while request.send_item(self.0.to_string())? {
                    self.0 += 1;
                }
            }
            "panic" => panic!("as asked"),
            other => bail!("there is no method {other:?}"),
        }
        Ok(self.0.to_string().into())
    }
}

fn offer_counter(agent: &mut Agent) {
    agent.actor("counter", |call| number(call.context()).map(|start| Counter(start + call.index())));
}

async fn create(cluster: &Cluster, spec: ActorSpec) -> ActorId {
    cluster.client().create_or_get_actor(spec, WAIT).await.unwrap().actor.unwrap().actor_id().unwrap()
}

async fn add(handle: &mut ActorHandle, payloads: Payloads) -> Vec<Bytes> {
    handle.call(MethodCall { payloads, ..MethodCall::new("add", "") }).await.unwrap().into_result().unwrap()
}

#[tokio::test]
async fn a_rust_actor_takes_calls_and_streams_and_starts_again_after_a_panic() {
    let cluster = Cluster::start("", &[]);
    let _agent = cluster.embed_agent("a", "CPU=2", offer_counter);
    let owner = cluster.client().owner().await.unwrap();
    let id = create(&cluster, ActorSpec { restarts: 1, ..ActorSpec::new("counter", "10") }).await;
    let mut counter = owner.handle(id);
    let unknown = counter.call(MethodCall::new("subtract", "1")).await.unwrap().into_result().unwrap_err();
    assert_eq!((unknown.kind, &*unknown.message), (FailureKind::Failed, "there is no method \"subtract\""));

    let stream = counter.submit(MethodCall { is_stream: true, ..MethodCall::new("count", "") }).unwrap();
    for expected in 10..5000 {
        let CallEvent::Item { value, .. } = counter.next().await.unwrap() else { panic!("the stream has ended") };
        assert_eq!(number(&value).unwrap(), expected);
    }
    counter.cancel(stream);
    assert!((5000..7000).contains(&number(&add(&mut counter, Payloads::All("1".into())).await[0]).unwrap()));

    let crash = counter.call(MethodCall::new("panic", "")).await.unwrap().into_result().unwrap_err();
    assert_eq!(crash.kind, FailureKind::Crashed);
    assert_eq!(add(&mut counter, Payloads::All("1".into())).await, ["11"]);
    let ended = cluster.client().close_actor(&id.into(), WAIT).await.unwrap();
    assert_eq!((ended.state(), ended.restarts), (State::Ended, 1));
}

#[tokio::test]
async fn a_gang_takes_a_payload_for_each_rank_and_a_pool_takes_a_job() {
    let cluster = Cluster::start("", &[]);
    let _agents = ["a", "b"].map(|name| cluster.embed_agent(name, "CPU=2", offer_counter));
    let owner = cluster.client().owner().await.unwrap();
    let mut spec = ActorSpec::new("counter", "0");
    spec.job.resources = "CPU=1".parse().unwrap();
    let pool = create(&cluster, ActorSpec { pool_size: Some(1), ..spec.clone() }).await;
    spec.job.gang = Some(Gang { size: 3, strategy: Default::default() });
    let gang = create(&cluster, spec).await;

    let mut ranks = owner.handle(gang);
    assert_eq!(add(&mut ranks, Payloads::Each(vec!["10".into(), "20".into(), "30".into()])).await, ["10", "21", "32"]);
    assert_eq!(add(&mut ranks, Payloads::Rank(2, "1".into())).await, ["33"]);
    let mut job = owner.open(JobSpec::method(pool, "add")).unwrap();
    for index in job.submit_all(["1"; 1000]).unwrap() {
        assert_eq!(job.result().await.unwrap().value, (index + 1).to_string());
    }

    let mut mistaken = owner.open(JobSpec::method(gang, "add")).unwrap();
    mistaken.submit("1").unwrap();
    assert!(mistaken.result().await.unwrap().failure().unwrap().message.ends_with("is not a pool"));
    let refusal = owner.handle(pool).call(MethodCall::new("add", "1")).await.unwrap().into_result().unwrap_err();
    assert_eq!(refusal.kind, FailureKind::Refused);
}

#[tokio::test]
async fn a_stock_client_creates_watches_calls_and_removes_an_actor() {
    let cluster = Cluster::start("", &[]);
    let spec = ActorSpec { name: "total".into(), ..ActorSpec::new("counter", "0") };
    let request = ActorRequest { request_id: Some("first".into()), ..spec.clone().into() };
    let client = cluster.client();
    for outcome in [api::Outcome::Created; 2] {
        assert_eq!(client.create_or_get_actor(request.clone(), Duration::ZERO).await.unwrap().outcome(), outcome);
    }
    let other = client.create_or_get_actor(ActorSpec { concurrency: 2, ..spec }, Duration::ZERO).await.unwrap_err();
    assert!(other.kind == ErrorKind::ShapeMismatch && other.message.contains("its concurrency is 1"), "{other}");

    let mut stub = ActorServiceClient::with_interceptor(cluster.channel().await, cluster.token());
    let name = || String::from("total");
    let mut changes =
        stub.watch(api::ActorServiceWatchRequest { name: name(), ..Default::default() }).await.unwrap().into_inner();
    let pending = changes.message().await.unwrap().unwrap().actor.unwrap();
    assert_eq!(pending.waiting_reason.unwrap().kind(), api::waiting_reason::Kind::Infeasible);

    let _agent = cluster.embed_agent("a", "CPU=1", offer_counter);
    let call =
        api::ActorServiceCallRequest { name: name(), method: "add".into(), payload: "2".into(), ..Default::default() };
    for total in ["2", "4"] {
        assert_eq!(stub.call(call.clone()).await.unwrap().into_inner().values, [total]);
    }
    stub.remove(api::ActorServiceRemoveRequest { name: name(), ..Default::default() }).await.unwrap();
    assert_eq!(stub.call(call).await.unwrap_err().code(), tonic::Code::NotFound);
    let mut last = None;
    while let Some(change) = changes.message().await.unwrap() {
        last = change.actor;
    }
    assert_eq!(last.unwrap().state(), State::Ended);
}

#[test]
fn the_command_line_creates_calls_lists_and_removes_and_a_large_context_outlasts_a_restart() {
    let mut cluster = Cluster::start("", &[]);
    let create = "actor create-or-get total --handler counter --arguments -";
    let padded = format!("{}40", " ".repeat(1_300_000));
    assert!(cluster.with_input(create, padded.as_bytes()).ok().contains("CREATED"));
    cluster.start_server();
    let _agent = cluster.embed_agent("a", "CPU=1", offer_counter);
    assert!(cluster.with_input(create, padded.as_bytes()).ok().contains("EXISTING"));
    cluster.with_input(create, b"41").fails(1, "its constructor was given other arguments");
    assert_eq!(cluster.billet("actor call total --method add 2").ok(), "42\n");
    cluster.billet("actor call total --method add two").fails(1, "invalid digit");
    assert!(cluster.billet("actor list").ok().contains("total  -          counter  one object  READY"));
    assert!(cluster.billet("actor remove total").ok().ends_with("it was closed\n"));
    cluster.billet("actor get total").fails(1, "there is no actor \"total\"");

    let broken = cluster.billet("actor create-or-get broken --handler counter --wait 1m");
    assert!(broken.code == 1 && broken.text().contains("its constructor failed: cannot parse"), "{}", broken.text());
    cluster.billet("actor create-or-get x --handler counter --pool 2 --concurrency 2").fails(2, "one call at a time");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs etcd"]
async fn each_call_runs_once_and_in_order_through_failovers() {
    let mut replicas = Replicas::with_options(2, 1, &[]);
    let _agent = replicas.cluster.embed_agent("a", "CPU=1", offer_counter);
    let owner = replicas.cluster.client().owner().await.unwrap();
    let mut counter = owner.handle(create(&replicas.cluster, ActorSpec::new("counter", "0")).await);
    for total in 1..=60_000 {
        if total % 20_000 == 1 {
            (0..20_000).for_each(|_| _ = counter.submit(MethodCall::new("add", "1")).unwrap());
        }
        if total == 1000 || total == 21_000 {
            replicas.restart(replicas.leader(), if total == 1000 { Signal::KILL } else { Signal::TERM });
        }
        let reply = loop {
            if let CallEvent::Finished(reply) = counter.next().await.unwrap() {
                break reply;
            }
        };
        assert_eq!(reply.into_result().unwrap(), [total.to_string()]);
    }
}
