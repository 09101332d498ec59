//! Simulated agents, each on a gRPC connection of its own. They answer every task and call at once with its payload.

use std::time::Duration;

use anyhow::Result;
use billet::{
    Resources, Token,
    api::{self, agent_service_client::AgentServiceClient, from_node, to_actor, to_node},
};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::{mpsc, watch};
use tonic::{Streaming, transport::Channel};

use crate::cluster::TOKEN;

/// Its tasks are reported as short, and so are pipelined.
pub const SHORT: &str = "short";
/// Its tasks are reported as having taken a second, and so are not.
pub const LONG: &str = "long";

/// Its tasks run until they are evicted.
pub const ENDLESS: &str = "endless";

/// Answers only while `is_working` is true, and holds its tasks otherwise. One with actors reconnects if it must.
pub async fn join(address: &str, resources: &Resources, mut is_working: watch::Receiver<bool>) -> Result<()> {
    let node = fastrand::u64(1..);
    let spec = api::NodeSpec {
        name: format!("node-{:05}", node % 100_000),
        resources: resources.named().map(|(name, amount)| (name.to_string(), amount.to_f64())).collect(),
        handlers: vec![SHORT.into(), LONG.into(), ENDLESS.into()],
        directory: node,
        ..Default::default()
    };
    let mut agent = Agent { address: format!("http://{address}"), spec, ..Agent::default() };
    let mut stream = Ok(agent.connect().await?);
    tokio::spawn(async move {
        loop {
            if let Ok((outbox, incoming)) = &mut stream {
                while let Ok(Some(frame)) = incoming.message().await {
                    let replies: Vec<_> = frame.messages.into_iter().filter_map(|it| agent.hear(it.message?)).collect();
                    if !replies.is_empty()
                        && (is_working.wait_for(|is_on| *is_on).await.is_err() || outbox.send(replies).is_err())
                    {
                        break;
                    }
                }
            }
            if agent.members.is_empty() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..1000))).await;
            stream = agent.connect().await;
        }
    });
    Ok(())
}

#[derive(Default)]
struct Agent {
    address: String,
    /// Its directory's id is the node's too.
    spec: api::NodeSpec,
    membership: Option<api::Membership>,
    /// Each job with its owner, and its handler.
    jobs: Vec<(u64, u64, String)>,
    /// The endless task of each lease that has one.
    endless: Vec<(u64, api::TaskSet)>,
    members: Vec<api::MemberReport>,
    sequence: u64,
}

impl Agent {
    async fn connect(&self) -> Result<(mpsc::UnboundedSender<Vec<from_node::Message>>, Streaming<api::JoinResponse>)> {
        let (outbox, mut outgoing) = mpsc::unbounded_channel::<Vec<from_node::Message>>();
        let hello = from_node::Hello {
            node: self.spec.directory,
            version: billet::model::VERSION.into(),
            protocol_revision: billet::model::PROTOCOL_REVISION,
            membership: self.membership,
            spec: Some(self.spec.clone()),
        };
        let holdings = from_node::Holdings { members: self.members.clone(), ..Default::default() };
        outbox.send(vec![from_node::Message::Hello(hello), from_node::Message::Holdings(holdings)])?;
        let frames = async_stream::stream! {
            // A heartbeat, as often as an agent sends one.
            while let Some(messages) = tokio::time::timeout(Duration::from_millis(2500), outgoing.recv()).await.unwrap_or(Some(Vec::new())) {
                let messages = messages.into_iter().map(|message| api::FromNode { message: Some(message) }).collect();
                yield api::JoinRequest { messages, fragment: None };
            }
        };
        let channel = Channel::from_shared(self.address.clone())?.connect().await?;
        let mut stub = AgentServiceClient::with_interceptor(channel, TOKEN.parse::<Token>()?);
        Ok((outbox, stub.join(frames).await?.into_inner()))
    }

    fn hear(&mut self, message: to_node::Message) -> Option<from_node::Message> {
        match message {
            to_node::Message::Welcome(api::Welcome { cluster, epoch, .. }) => {
                self.membership = Some(api::Membership { cluster, epoch });
            }
            to_node::Message::Define(api::JobDefinition { job, owner, spec, .. }) => {
                let api::job_spec::Program::Handler(handler) = spec?.program? else { return None };
                self.jobs.push((job, owner, handler));
            }
            to_node::Message::Evict(api::Eviction { lease, .. }) => {
                let tasks = self.endless.extract_if(.., |(id, _)| *id == lease).next().map(|(_, tasks)| tasks);
                return Some(from_node::Message::GaveBack(from_node::GaveBack { lease, tasks, ..Default::default() }));
            }
            to_node::Message::Inspect(api::Inspection { read, .. }) => {
                let task = |(_, tasks): &(u64, api::TaskSet)| api::RunningTask {
                    id: billet::model::JobId(tasks.job).to_string(),
                    node_name: self.spec.name.clone(),
                    age: Duration::from_millis(fastrand::u64(..100_000)).try_into().ok(),
                    ..Default::default()
                };
                let tasks: Vec<_> = self.endless.iter().map(task).collect();
                let answer = api::InspectionAnswer { total: tasks.len() as u64, tasks, ..Default::default() };
                let data = prost::Message::encode_to_vec(&answer).into();
                return Some(from_node::Message::Data(from_node::Data { read, data, error: String::new() }));
            }
            to_node::Message::ForgetJob(job) => self.jobs.retain(|(known, ..)| *known != job),
            to_node::Message::Run(to_node::Run { lease, tasks, .. }) => return self.finish(lease, tasks?),
            to_node::Message::Actor(api::ToActor { actor, message }) => return self.hear_for_actor(actor, message?),
            _ => {}
        }
        None
    }

    /// Each actor is one object, which echoes.
    fn hear_for_actor(&mut self, actor: u64, message: to_actor::Message) -> Option<from_node::Message> {
        match message {
            to_actor::Message::Start(start) => {
                let (lease, state) =
                    (start.members.first()?.lease.as_ref()?.id, api::member_report::State::Ready.into());
                self.members.push(api::MemberReport { actor, lease, state, ..Default::default() });
                self.members.last().cloned().map(from_node::Message::Member)
            }
            to_actor::Message::Requests(to_actor::Requests { handle, owner, requests }) => {
                let calls = requests.into_iter().filter_map(|request| match request.request? {
                    api::actor_request::Request::Call(mut call) => Some((request.number << 20, call.payloads.pop()?)),
                    _ => None,
                });
                let (indexes, values) = calls.unzip();
                Some(self.report(owner, 0, handle, api::ResultBatch { indexes, values, details: Vec::new() }, 0))
            }
            _ => None,
        }
    }

    fn finish(
        &mut self,
        lease: u64,
        api::TaskBatch { job, indexes, payloads, .. }: api::TaskBatch,
    ) -> Option<from_node::Message> {
        let (_, owner, handler) = self.jobs.iter().find(|(known, ..)| *known == job)?;
        if handler == ENDLESS {
            self.endless.push((lease, api::TaskSet { job, indexes }));
            return None;
        }
        let (owner, is_long) = (*owner, handler == LONG);
        let busy_nanos = indexes.len() as u64 * if is_long { 1_000_000_000 } else { 200 };
        Some(self.report(
            owner,
            lease,
            job,
            api::ResultBatch { indexes, values: payloads, details: Vec::new() },
            busy_nanos,
        ))
    }

    fn report(
        &mut self,
        owner: u64,
        lease: u64,
        job: u64,
        results: api::ResultBatch,
        busy_nanos: u64,
    ) -> from_node::Message {
        self.sequence += 1;
        let body = Some(api::report::Body::Results(results));
        let report = Some(api::Report { job, node: 0, sequence: self.sequence, acknowledge_now: false, body });
        from_node::Message::Reported(from_node::Reported { owner, lease, report, busy_nanos })
    }
}

pub async fn join_all(address: &str, nodes: &[Resources], is_working: &watch::Receiver<bool>) -> Result<()> {
    let joining = futures_util::stream::iter(nodes).map(|resources| join(address, resources, is_working.clone()));
    joining.buffer_unordered(64).try_collect().await
}

/// A process of `count` agents. Each line on standard input turns their work on or off, and is confirmed with an empty one.
pub async fn run(address: &str, count: usize) -> Result<()> {
    use tokio::io::AsyncBufReadExt;
    let ((switch, is_working), mut lines) =
        (watch::channel(true), tokio::io::BufReader::new(tokio::io::stdin()).lines());
    join_all(address, &vec!["CPU=4,slots=10".parse()?; count], &is_working).await?;
    while let Some(line) = lines.next_line().await? {
        switch.send_replace(line == "on");
        println!();
    }
    Ok(())
}
