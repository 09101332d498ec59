//! Placement on 10,000 nodes, and long lines of waiting groups.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use billet::{Client, GroupRequest, GroupSpec, Resources, Strategy, api};
use futures_util::FutureExt;

use crate::{
    cluster::Cluster,
    groups::{create, create_many},
    report::{ROUNDS, Samples, Target::*, judge, ratio},
    simulated,
    tasks::{micros_each, open, payloads, rate},
};

const NODES: usize = 10_000;

/// Nodes that get no tasks, in this process.
async fn add_idle_nodes(cluster: &Cluster, all: Vec<Resources>) -> Result<()> {
    let count = cluster.client.nodes().await?.len() + all.len();
    simulated::join_all(&cluster.address, &all, &tokio::sync::watch::channel(false).1).await?;
    cluster.until_nodes(count).await
}

/// Does the work, and returns the longest that a call to the loop took meanwhile. It bounds the longest pass.
async fn slowest_call<T>(client: &Client, work: impl Future<Output = Result<T>>) -> Result<(T, f64)> {
    let (probe, is_done) = (Client::new(client.settings().clone()), Cell::new(false));
    // Connecting is not part of it.
    probe.groups(Some("empty")).await?;
    let calls = async {
        let mut slowest = 0f64;
        while !is_done.get() {
            let started = Instant::now();
            probe.groups(Some("empty")).await?;
            slowest = slowest.max(started.elapsed().as_secs_f64() * 1e3);
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(slowest)
    };
    tokio::try_join!(work.inspect(|_| is_done.set(true)), calls)
}

fn amounts(amounts: [f64; 3]) -> Result<Resources> {
    Ok(Resources::new(["a", "b", "c"].into_iter().zip(amounts))?)
}

/// Nodes, and bundles that fill this part of them when each node's are put back together.
fn planted(nodes: usize, part: f64) -> Result<(Vec<Resources>, Vec<Resources>)> {
    let (mut random, mut all, mut bundles) = (fastrand::Rng::with_seed(nodes as u64), Vec::new(), Vec::new());
    for _ in 0..nodes {
        let node = [(); 3].map(|()| f64::from(random.u32(8..=64)));
        let cuts = node.map(|amount| {
            let mut cuts =
                [0.0, random.f64(), random.f64(), random.f64(), 1.0].map(|cut| (cut * amount * part * 100.0).floor());
            cuts.sort_by(f64::total_cmp);
            cuts
        });
        for piece in 0..4 {
            bundles.push(amounts(cuts.map(|cuts| (cuts[piece + 1] - cuts[piece]).max(1.0) / 100.0))?);
        }
        all.push(amounts(node)?);
    }
    random.shuffle(&mut bundles);
    Ok((all, bundles))
}

pub async fn placement() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    let client = &cluster.client;
    add_idle_nodes(&cluster, planted(NODES, 0.9)?.0).await?;
    let (equal, varied) = (vec![amounts([4.0, 2.0, 1.0])?; 1000], planted(250, 0.9)?.1);
    let cases = [("equal", &equal), ("distinct", &varied)];
    let mut slowest = 0f64;
    for (strategy, (kind, bundles)) in
        itertools::iproduct!([Strategy::Pack, Strategy::Spread, Strategy::StrictSpread], cases)
    {
        let mut samples = Samples::default();
        for _ in 0..ROUNDS {
            let timed = async {
                let started = Instant::now();
                Ok((create(client, bundles.clone(), strategy, Duration::from_secs(10)).await?, started.elapsed()))
            };
            let ((group, elapsed), call) = slowest_call(client, timed).await?;
            ensure!(group.state() == api::State::Ready, "the group is not ready: {:?}", group.waiting_reason);
            samples.add(elapsed.as_secs_f64() * 1e3);
            slowest = slowest.max(call);
            client.remove_group(&group.group_id()?.into()).await?;
        }
        let median = samples.print(&format!("CreateOrGet, 1,000 {kind} bundles, {strategy}, 10,000 nodes"), "ms");
        judge("Placing 1,000 bundles, in ms", median, AtMost(10.0));
    }
    judge("The slowest other call meanwhile, in ms", Some(slowest), AtMost(50.0));
    drop(cluster);

    for (count, part, name) in [
        (64, 0.9, "A tight fit of 256 bundles on 64 nodes"),
        (1000, 0.995, "A search that gives up: 4,000 bundles on 1,000 nodes"),
    ] {
        let (cluster, (nodes, bundles), started) = (Cluster::start(&[]).await?, planted(count, part)?, Instant::now());
        add_idle_nodes(&cluster, nodes).await?;
        let spec = GroupSpec { bundles: bundles.into_iter().map(Into::into).collect(), ..GroupSpec::default() };
        let search =
            cluster.client.create_or_get(GroupRequest { spec, ..GroupRequest::default() }, Duration::from_secs(3));
        let (reply, slowest) = slowest_call(&cluster.client, async { Ok(search.await?) }).await?;
        let state = reply.group.unwrap_or_default().state().as_str_name();
        println!("{name}: {state} after {:.0?}", started.elapsed());
        judge("The slowest other call meanwhile, in ms", Some(slowest), AtMost(50.0));
    }
    waiting_groups().await
}

async fn waiting_groups() -> Result<()> {
    let (mut plain, mut crowded) = (Cluster::with_agent(&[], 2).await?, Cluster::with_agent(&[], 2).await?);
    for cluster in [&mut plain, &mut crowded] {
        add_idle_nodes(cluster, vec!["CPU=4,fpga=2".parse()?]).await?;
        create(&cluster.client, vec!["fpga=2".parse()?], Strategy::Pack, Duration::ZERO).await?;
    }
    // All differ and all want CPU. Half wait for capacity, and half fit no node.
    create_many(&crowded.client, 10_000, |index| format!("CPU=1,fpga={}", (2 * index + 10_002) as f64 / 1e4)).await?;
    ensure!(crowded.client.status().await?.waiting_groups == 10_000, "the groups do not wait");

    let (payloads, mut samples) = (payloads(1_000_000), <[[Samples; 2]; 2]>::default());
    let mut jobs = [open(&plain, "echo").await?, open(&crowded, "echo").await?];
    for _ in 0..ROUNDS {
        for (job, [rates, _]) in jobs.iter_mut().zip(&mut samples) {
            rates.add(rate(job, &payloads).await?);
        }
    }
    // A round's time varies by half with the cores that its threads land on, which is more than the effect to be seen.
    for _ in 0..10 * ROUNDS {
        for (job, [_, singles]) in jobs.iter_mut().zip(&mut samples) {
            singles.add(micros_each(job, &payloads[..1000]).await?);
        }
    }
    let [[rates, singles], [crowded_rates, crowded_singles]] = samples;
    ratio(
        "Rate with waiting groups / without",
        crowded_rates.print("Empty tasks beside 10,000 waiting groups", "/s"),
        rates.print("Without them", "/s"),
        AtLeast(0.8),
    );
    ratio(
        "Time with waiting groups / without",
        crowded_singles.print("One at a time beside them", "µs"),
        singles.print("Without them", "µs"),
        AtMost(1.25),
    );
    Ok(())
}
