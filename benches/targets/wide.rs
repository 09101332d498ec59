//! Work that nothing was tuned to: large payloads, many owners and keys, TLS, etcd and standbys.

use std::time::Instant;

use anyhow::{Result, ensure};
use billet::JobSpec;
use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::{
    cluster::{Cluster, MIB},
    failover::processes::Etcd,
    groups,
    report::{Samples, Target::AtLeast, figure, ratio},
    tasks::{micros_each, open, payloads, rate, run},
};

const ROUNDS: usize = 3;

pub async fn payload_sizes() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let (mut job, mut random) = (open(&cluster, "echo").await?, vec![0; 100 << 20]);
    fastrand::fill(&mut random);
    let random = Bytes::from(random);
    for size in [0, 1 << 10, 32 << 10, 1 << 20, 10 << 20, 100 << 20] {
        let payloads = vec![random.slice(..size); ((400 << 20) / size.max(1)).min(1_000_000)];
        let mut rates = Samples::default();
        for _ in 0..ROUNDS {
            rates.add(rate(&mut job, &payloads).await?);
        }
        let bytes = rates.percentile(50).unwrap_or(0.0) * size as f64;
        rates.print(
            &format!("Echoes of {}, which is {:.0} MiB/s each way", bytesize::ByteSize(size as u64), bytes / MIB),
            "/s",
        );
    }
    Ok(())
}

pub async fn owners() -> Result<()> {
    let (cluster, payloads) = (Cluster::with_agent(&[], 2).await?, payloads(1_000_000));
    for owners in [1, 10, 100, 1000] {
        let (mut jobs, mut rates) =
            (try_join_all((0..owners).map(|_| open(&cluster, "echo"))).await?, Samples::default());
        for _ in 0..ROUNDS {
            let (started, shares) = (Instant::now(), payloads.chunks(payloads.len() / owners));
            try_join_all(jobs.iter_mut().zip(shares).map(|(job, share)| run(job, share, usize::MAX))).await?;
            rates.add(payloads.len() as f64 / started.elapsed().as_secs_f64());
        }
        rates.print(&format!("A million empty tasks from {owners} owner(s) at once"), "/s");
    }
    Ok(())
}

pub async fn keys() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let (owner, mut names) = (cluster.client.owner().await?, 0..);
    let mut rates = Vec::new();
    for (keys, tasks_each, rounds) in
        [(1, 1_000_000, 1), (100, 10_000, 1), (10_000, 100, 1), (1000, 1, 200), (100_000, 1, 1)]
    {
        let started = Instant::now();
        for _ in 0..rounds {
            let mut jobs = Vec::new();
            for name in names.by_ref().take(keys) {
                let env = [("KEY".into(), name.to_string())].into();
                jobs.push(owner.open(JobSpec { env, ..JobSpec::handler("echo") })?);
                jobs[jobs.len() - 1].submit_all(vec!["x"; tasks_each])?;
            }
            let read = async |mut job: billet::Job| {
                for _ in 0..tasks_each {
                    ensure!(job.result().await?.value == "x", "a wrong result");
                }
                Ok(())
            };
            try_join_all(jobs.into_iter().map(read)).await?;
        }
        let name = format!("{keys} new scheduling key(s) at once with {tasks_each} task(s) each, {rounds} time(s)");
        rates.push((keys * tasks_each * rounds) as f64 / started.elapsed().as_secs_f64());
        figure(&name, rates[rates.len() - 1], "/s");
        figure("  The server's memory after them", cluster.server.resident_bytes()? / MIB, "MiB");
    }
    ratio("A new key for each task / one key", Some(rates[3]), Some(rates[0]), AtLeast(0.02));
    Ok(())
}

async fn measure(name: &str, mut cluster: Cluster) -> Result<()> {
    cluster.add_agent(2, &cluster.address.clone()).await?;
    let (mut job, payloads, mut all) = (open(&cluster, "echo").await?, payloads(1_000_000), <[Samples; 4]>::default());
    for _ in 0..ROUNDS {
        all[0].add(rate(&mut job, &payloads).await?);
        all[1].add(micros_each(&mut job, &payloads[..3000]).await?);
        all[2].add(groups::rate(&cluster.client, 10_000, 100).await?);
        all[3].add(groups::rate(&cluster.client, 500, 1).await?);
    }
    let kinds =
        [("empty tasks", "/s"), ("one at a time", "µs"), ("groups, 100 at a time", "/s"), ("one at a time", "/s")];
    all.iter().zip(kinds).for_each(|(samples, (kind, unit))| _ = samples.print(&format!("{name}: {kind}"), unit));
    Ok(())
}

pub async fn deployments() -> Result<()> {
    measure("Plaintext and redb", Cluster::start(&[]).await?).await?;
    measure("TLS with client certificates", Cluster::with_tls().await?).await?;
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let etcd = Etcd::start(1, directory.path(), &[]);
    let on_etcd = async |prefix| Cluster::start(&["--etcd", &etcd.addresses[0], "--etcd-prefix", prefix]).await;
    measure("One member of etcd", on_etcd("/alone").await?).await?;
    let _leader = on_etcd("/pair").await?;
    measure("The same, client and agent through a standby", on_etcd("/pair").await?).await
}
