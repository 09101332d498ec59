//! Futures and large data: Python's beside Ray's, and Rust's.

use std::time::Instant;

use anyhow::{Result, ensure};
use billet::JobSpec;

use crate::{
    cluster::Cluster,
    peers::Peer,
    report::{ROUNDS, Samples, Target::*, figure, judge, ratio},
};

/// Prints both systems' samples, and judges Billet's speed against Ray's.
fn compare(name: &str, unit: &str, ours: &Samples, theirs: &Samples, target: f64) {
    let ours = ours.print(&format!("{name}: Billet"), unit);
    let theirs = theirs.print(&format!("{name}: Ray"), unit);
    let (larger, smaller) = if unit == "/s" { (ours, theirs) } else { (theirs, ours) };
    ratio(&format!("{name}: times Ray's speed"), larger, smaller, AtLeast(target));
}

pub async fn python() -> Result<()> {
    let measures =
        |shared| ["value-array 100000000", "value-one-node 0", shared, "value-chain 2000", "value-tree 4096"];
    let ours = Peer::measure("billet", &Cluster::with_python().await?.env, measures("value-shared 20000"))?;
    let theirs = Peer::measure("ray", &[], measures("value-shared 2000"))?;
    let rows = [
        ("An array of 100 MB goes to a task and comes back", "ms", 1.0),
        ("One task makes it and another sums it", "ms", 1.0),
        ("Tasks that each read one element of it", "/s", 10.0),
        ("A chain of 2,000 dependent tasks", "/s", 6.0),
        ("A tree that sums 4,096 leaves", "/s", 20.0),
    ];
    for (((name, unit, target), ours), theirs) in rows.into_iter().zip(ours).zip(theirs) {
        compare(name, unit, &ours, &theirs, target);
    }

    let [before, ours, after] = Peer::measure("billet-two-nodes", &[], ["memory 0", "value-two-nodes 0", "memory 0"])?;
    let [theirs] = Peer::measure("ray-two-nodes", &[], ["value-two-nodes 0"])?;
    compare("Made and summed on two nodes", "ms", &ours, &theirs, 2.0);
    let before = before.print("The server's peak memory before those transfers", "MiB");
    let after = after.print("The same after them, which moved 2.7 GB", "MiB");
    judge("The server's growth, MiB", after.zip(before).map(|(after, before)| after - before), AtMost(8.0));

    let [one, eight] = Peer::measure("billet-slow-links", &[], ["value-broadcast 1", "value-broadcast 8"])?;
    let one = one.print("An array of 100 MB over links of 500 Mbit/s: to one node", "ms");
    ratio("To eight nodes / to one", eight.print("The same: to eight nodes", "ms"), one, AtMost(2.5));
    Ok(())
}

/// The sizes lie closer together around the one from which data is a value.
pub async fn sizes() -> Result<()> {
    let kilobytes = [1, 10, 60, 125, 135, 250, 1000, 10_000, 100_000, 1_000_000];
    let cluster = Cluster::with_python().await?;
    for (system, env) in [("billet", &cluster.env[..]), ("ray", &[])] {
        let Some(mut peer) = Peer::start(system, env)? else { continue };
        for (kind, size) in ["array", "frame", "bytes"].into_iter().flat_map(|kind| kilobytes.map(|it| (kind, it))) {
            let millis = peer.ask(&format!("value-{kind} {size}000"))?;
            figure(&format!("To a task and back, {kind} of {size} kB: {system}"), millis, "ms");
        }
    }
    Ok(())
}

pub async fn rust() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let owner = cluster.client.owner().await?;
    let job = owner.open(JobSpec::handler("echo"))?;
    let [mut chains, mut echoes]: [Samples; 2] = Default::default();
    let data = vec![7; 100_000_000];
    for _ in 0..ROUNDS {
        let started = Instant::now();
        let last = (1..10_000).try_fold(job.spawn("x", &[])?, |last, _| job.spawn("x", &[&last]))?;
        ensure!(last.get().await? == "x", "a task gave the wrong result");
        chains.add(10_000.0 / started.elapsed().as_secs_f64());

        let started = Instant::now();
        let echoed = job.spawn(&data, &[])?.get().await?;
        echoes.add(started.elapsed().as_secs_f64() * 1e3);
        ensure!(echoed == data, "a task gave the wrong result");
    }
    chains.print("Rust: a chain of 10,000 dependent tasks", "/s");
    echoes.print("Rust: 100 MB go to a task and come back", "ms");
    Ok(())
}
