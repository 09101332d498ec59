//! Simulated agents, each on a gRPC connection of its own. They answer every task at once with its payload.

use std::time::Duration;

use anyhow::Result;
use billet::{
    Resources, Token,
    api::{self, agent_service_client::AgentServiceClient, from_node, to_node},
};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::{mpsc, watch};
use tonic::transport::Channel;

use crate::cluster::TOKEN;

/// Its tasks are reported as short, and so are pipelined.
pub const SHORT: &str = "short";
/// Its tasks are reported as having taken a second, and so are not.
pub const LONG: &str = "long";

/// Answers only while `is_working` is true, and holds its tasks otherwise.
pub async fn join(address: &str, resources: &Resources, mut is_working: watch::Receiver<bool>) -> Result<()> {
    let (node, (outbox, mut outgoing)) = (fastrand::u64(1..), mpsc::unbounded_channel::<Vec<from_node::Message>>());
    let spec = api::NodeSpec {
        name: format!("node-{:05}", node % 100_000),
        resources: resources.named().map(|(name, amount)| (name.to_string(), amount.to_f64())).collect(),
        handlers: vec![SHORT.into(), LONG.into()],
        directory: node,
        ..Default::default()
    };
    let protocol_revision = billet::model::PROTOCOL_REVISION;
    let hello = from_node::Hello { node, protocol_revision, membership: None, spec: Some(spec) };
    outbox.send(vec![from_node::Message::Hello(hello), from_node::Message::Holdings(Default::default())])?;
    let frames = async_stream::stream! {
        // A heartbeat, as often as an agent sends one.
        while let Some(messages) = tokio::time::timeout(Duration::from_millis(2500), outgoing.recv()).await.unwrap_or(Some(Vec::new())) {
            let messages = messages.into_iter().map(|message| api::FromNode { message: Some(message) }).collect();
            yield api::JoinRequest { messages, fragment: None };
        }
    };
    let channel = Channel::from_shared(format!("http://{address}"))?.connect().await?;
    let mut stub = AgentServiceClient::with_interceptor(channel, TOKEN.parse::<Token>()?);
    let mut incoming = stub.join(frames).await?.into_inner();
    tokio::spawn(async move {
        let mut agent = Agent::default();
        while let Ok(Some(frame)) = incoming.message().await {
            let reports: Vec<_> =
                frame.messages.into_iter().filter_map(|message| agent.hear(message.message?)).collect();
            if !reports.is_empty()
                && (is_working.wait_for(|is_on| *is_on).await.is_err() || outbox.send(reports).is_err())
            {
                return;
            }
        }
    });
    Ok(())
}

#[derive(Default)]
struct Agent {
    /// Each job with its owner, and whether its tasks are long.
    jobs: Vec<(u64, u64, bool)>,
    sequence: u64,
}

impl Agent {
    fn hear(&mut self, message: to_node::Message) -> Option<from_node::Message> {
        match message {
            to_node::Message::Define(api::JobDefinition { job, owner, spec, .. }) => {
                self.jobs.push((job, owner, spec?.program == Some(api::job_spec::Program::Handler(LONG.into()))));
            }
            to_node::Message::ForgetJob(job) => self.jobs.retain(|(known, ..)| *known != job),
            to_node::Message::Run(to_node::Run { lease, tasks, .. }) => return self.finish(lease, tasks?),
            _ => {}
        }
        None
    }

    fn finish(
        &mut self,
        lease: u64,
        api::TaskBatch { job, indexes, payloads, .. }: api::TaskBatch,
    ) -> Option<from_node::Message> {
        let &(_, owner, is_long) = self.jobs.iter().find(|(known, ..)| *known == job)?;
        let busy_nanos = indexes.len() as u64 * if is_long { 1_000_000_000 } else { 200 };
        self.sequence += 1;
        let body =
            Some(api::report::Body::Results(api::ResultBatch { indexes, values: payloads, details: Vec::new() }));
        let report = Some(api::Report { job, node: 0, sequence: self.sequence, acknowledge_now: false, body });
        Some(from_node::Message::Reported(from_node::Reported { owner, lease, report, busy_nanos }))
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
