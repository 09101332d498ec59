//! Offers a Rust function to a running cluster, and maps it over some words inside a placement group.

use std::time::Duration;

use billet::{Agent, Client, GroupRequest, GroupSpec, JobSpec, Resources, Settings, agent::Signals};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let settings = Settings::from_env()?;

    let mut agent = Agent::new(settings.clone());
    (agent.name, agent.resources) = ("example".into(), "CPU=2,voice=2".parse()?);
    agent.handle("shout", |call| std::str::from_utf8(call.payload()).map(str::to_uppercase));
    let signals = Signals::default();
    let agent = tokio::spawn(agent.run(signals.clone()));

    let owner = Client::new(settings).owner().await?;
    let spec = GroupSpec { bundles: vec!["CPU=1,voice=1".parse::<Resources>()?.into(); 2], ..GroupSpec::default() };
    let reply = owner.create_or_get(GroupRequest { spec, ..GroupRequest::default() }, Duration::from_secs(10)).await?;
    let group = reply.group.unwrap_or_default().group_id()?;

    let mut job = owner.open(JobSpec { group: Some(group), ..JobSpec::handler("shout") })?;
    for _ in job.submit_all(["one", "two", "three"])? {
        let result = job.result().await?;
        match result.failure() {
            None => println!("{}: {}", result.index, String::from_utf8_lossy(&result.value)),
            Some(failure) => anyhow::bail!("task {} failed: {failure}", result.index),
        }
    }

    owner.close().await;
    signals.drain.cancel();
    agent.await?
}
