//! Futures and values in Rust.

use std::time::Duration;

use billet::{
    ActorSpec, Agent, ErrorKind, JobSpec, MethodCall,
    model::FailureKind,
    worker::{Actor, Request},
};
use bytes::Bytes;

use crate::{cluster::Cluster, processes::until};

const MIB: usize = 1 << 20;

struct Log(Vec<u8>);

impl Actor for Log {
    fn call(&mut self, request: &Request) -> anyhow::Result<Bytes> {
        self.0.extend(request.inputs().concat().iter().chain(request.payload()));
        Ok(self.0.clone().into())
    }
}

fn add_handlers(agent: &mut Agent) {
    agent.handle("join", |call| match &call.payload()[..] {
        b"error" => Err("no good"),
        payload => Ok([&call.inputs().concat(), payload].concat()),
    });
    agent.actor("log", |_| anyhow::Ok(Log(Vec::new())));
}

#[tokio::test(flavor = "multi_thread")]
async fn futures_are_inputs_of_tasks_and_calls_and_their_values_are_freed() {
    let cluster = Cluster::start("", &[]);
    let _agent = cluster.embed_agent("a", "CPU=2", add_handlers);
    let owner = cluster.client().owner().await.unwrap();
    let job = owner.open(JobSpec::handler("join")).unwrap();
    let actor = owner.create_or_get_actor(ActorSpec::new("log", ""), Duration::from_secs(60)).await.unwrap();
    let log = owner.handle(actor.actor.unwrap().actor_id().unwrap());
    for size in [1, MIB] {
        let put = owner.put(&vec![b'a'; size]).unwrap();
        let first = job.spawn(vec![b'b'; size], &[&put]).unwrap();
        let second = job.spawn("!", &[&first, &put]).unwrap();
        let expected = ["a", "b", "a"].map(|letter| letter.repeat(size)).concat() + "!";
        assert!(second.get().await.unwrap() == expected);

        let earlier = log.spawn(MethodCall::new("add", "1"), &[&job.spawn("", &[&second]).unwrap()]).unwrap();
        let later = log.spawn(MethodCall::new("add", "2"), &[]).unwrap();
        assert!(job.spawn("", &[&later]).unwrap().get().await.unwrap().ends_with((expected + "12").as_bytes()));
        assert!(earlier.get().await.unwrap().ends_with(b"!1"));
    }
    until("the values are freed", || cluster.json("status").get("values").is_none());
}

#[tokio::test]
async fn a_failed_input_fails_its_task_and_a_wrong_use_is_refused() {
    let cluster = Cluster::start("", &[]);
    let _agent = cluster.embed_agent("a", "CPU=2", add_handlers);
    let owner = cluster.client().owner().await.unwrap();
    let job = owner.open(JobSpec::handler("join")).unwrap();
    let failed = job.spawn("", &[&job.spawn("error", &[]).unwrap()]).unwrap();
    let failure = failed.get().await.unwrap_err();
    assert_eq!((failure.kind, &*failure.message), (FailureKind::Failed, "no good"));

    let foreign = cluster.client().owner().await.unwrap().put(b"x").unwrap();
    let command = owner.open(JobSpec::command(["true"])).unwrap();
    for refusal in [job.spawn("", &[&foreign]), command.spawn("", &[])] {
        assert_eq!(refusal.err().unwrap().kind, ErrorKind::Invalid);
    }
    let unplaced = owner.open(JobSpec::handler("nobody has it")).unwrap().spawn("", &[]).unwrap();
    assert_eq!(job.spawn("", &[&unplaced]).unwrap().get().await.unwrap_err().kind, FailureKind::Cancelled);
}
