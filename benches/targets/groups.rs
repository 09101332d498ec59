//! Groups that are created, ready and removed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet::{Client, GroupRequest, GroupSpec, Resources, Strategy, api};
use futures_util::future::try_join_all;

use crate::{
    cluster::Cluster,
    peers::Peer,
    report::{ROUNDS, Samples, Target::AtLeast, ratio},
};

pub async fn create(
    client: &Client,
    bundles: Vec<Resources>,
    strategy: Strategy,
    wait: Duration,
) -> Result<api::PlacementGroup> {
    let spec = GroupSpec { bundles: bundles.into_iter().map(Into::into).collect(), strategy, ..GroupSpec::default() };
    Ok(client.create_or_get(GroupRequest { spec, ..GroupRequest::default() }, wait).await?.group.unwrap_or_default())
}

/// Creates `count` groups of one bundle, 100 at a time, and leaves them.
pub async fn create_many(client: &Client, count: usize, resources: impl Fn(usize) -> String) -> Result<()> {
    for first in (0..count).step_by(100) {
        let one = async |index| create(client, vec![resources(index).parse()?], Strategy::Pack, Duration::ZERO).await;
        try_join_all((first..first + 100).map(one)).await?;
    }
    Ok(())
}

pub async fn rate(client: &Client, count: usize, at_once: usize) -> Result<f64> {
    let (started, bundle) = (Instant::now(), "CPU=0.01".parse::<Resources>()?);
    let caller = async |_| {
        for _ in 0..count / at_once {
            let group = create(client, vec![bundle.clone()], Strategy::Pack, Duration::from_secs(60)).await?;
            let removed = client.remove_group(&group.group_id()?.into()).await?;
            ensure!((group.state(), removed.state()) == (api::State::Ready, api::State::Removed), "a wrong state");
        }
        Ok(())
    };
    try_join_all((0..at_once).map(caller)).await?;
    Ok(count as f64 / started.elapsed().as_secs_f64())
}

pub async fn cycles() -> Result<()> {
    let (cluster, [mut many, mut single]) = (Cluster::with_agent(&[], 2).await?, <[Samples; 2]>::default());
    for _ in 0..ROUNDS {
        many.add(rate(&cluster.client, 20_000, 100).await?);
        single.add(rate(&cluster.client, 1000, 1).await?);
    }
    let [ray_many, ray_single] = Peer::measure("ray", &[], ["groups-100 1000", "groups-1 500"])?;
    let many = many.print("Groups created, ready and removed, 100 at a time, durable", "/s");
    ratio("Groups, 100 at a time: Billet / Ray", many, ray_many.print("Ray, not durable", "/s"), AtLeast(20.0));
    let single = single.print("The same, one at a time", "/s");
    ratio("Groups, one at a time: Billet / Ray", single, ray_single.print("Ray, not durable", "/s"), AtLeast(2.0));
    Ok(())
}
