//! The time from start to first result, and memory.

use std::{process::Stdio, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    cluster::{Cluster, MIB, Process, billet, free_address, until},
    peers::Peer,
    report::{ROUNDS, Samples, Target::*, figure, judge, ratio},
    tasks::{open, payloads},
};

/// Each sample is a start of its own.
fn starts(system: &str, count: usize) -> Result<Samples> {
    (0..count).filter_map(|_| Peer::start(system, &[]).transpose()).map(|peer| peer?.ask("start 0")).collect()
}

pub async fn start() -> Result<()> {
    let mut commands = Samples::default();
    for _ in 0..ROUNDS {
        let (address, directory) = (free_address()?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
        let (started, mut up) = (Instant::now(), billet(&address));
        let _up = Process(
            up.args(["up", "--listen", &address, "--data-dir"]).arg(directory.path()).stdout(Stdio::null()).spawn()?,
        );
        until(async || billet(&address).args(["run", "--", "true"]).output().is_ok_and(|run| run.status.success()))
            .await?;
        commands.add(started.elapsed().as_secs_f64() * 1e3);
    }
    commands.print("From `billet up` to the end of a first command", "ms");
    let ours = starts("billet-local", ROUNDS)?.print("From billet.local() to a first result", "ms");
    starts("dask", 3)?.print("Dask", "ms");
    ratio("Start to first result: Ray / Billet", starts("ray", 3)?.print("Ray", "ms"), ours, AtLeast(20.0));
    Ok(())
}

pub async fn memory() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    let mut agent = cluster.billet();
    let agent = Process(agent.args(["agent", "--data-dir"]).arg(cluster.directory.path().join("agent")).spawn()?);
    cluster.until_nodes(1).await?;
    ensure!(cluster.billet().args(["run", "--", "true"]).status()?.success(), "the first command failed");
    let idle = cluster.server.resident_bytes()?;
    let ours = (idle + agent.resident_bytes()?) / MIB;
    figure("An idle server and agent", ours, "MiB");
    let ([theirs], [ray]) = (Peer::measure("hyperqueue", &[], ["memory 0"])?, Peer::measure("ray", &[], ["memory 0"])?);
    ray.print("Ray, without its driver and workers", "MiB");
    let theirs = theirs.print("HyperQueue's LocalCluster, with the interpreter that it runs in", "MiB");
    ratio("Idle memory: Billet / HyperQueue", Some(ours), theirs, AtMost(1.0));

    let (job, payloads) = (open(&cluster, "on no node").await?, payloads(2_000_000));
    job.submit_all(payloads.iter().cloned())?;
    cluster.until_queued(payloads.len()).await?;
    let each = (cluster.server.resident_bytes()? - idle) / payloads.len() as f64 - 32.0;
    judge("The server's bytes for each queued task, beyond its payload", Some(each), AtMost(100.0));
    Ok(())
}
