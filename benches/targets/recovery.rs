//! Detached jobs, and a restart with a full store.

use std::{pin::pin, time::Instant};

use anyhow::{Result, ensure};
use billet::{JobSpec, api};
use futures_util::TryStreamExt;

use crate::{
    cluster::Cluster,
    groups::create_many,
    report::{Samples, Target::*, judge, ratio},
    tasks::{open, payloads, rate},
};

pub async fn detached_and_restart() -> Result<()> {
    let (cluster, payloads) = (Cluster::with_agent(&[], 2).await?, payloads(1_000_000));
    let ([mut detached, mut owned], mut job) = (<[Samples; 2]>::default(), open(&cluster, "echo").await?);
    for _ in 0..3 {
        let (started, mut count) = (Instant::now(), 0);
        let id = cluster.client.submit(JobSpec::handler("echo"), payloads.clone()).await?.id;
        let mut pages = pin!(cluster.client.results(api::StreamResultsRequest { id, ..Default::default() }));
        while let Some(page) = pages.try_next().await? {
            ensure!(
                page.results.iter().all(|result| result.value == payloads[result.index as usize]),
                "a wrong result"
            );
            count += page.results.len();
        }
        ensure!(count == payloads.len(), "results are missing");
        detached.add(count as f64 / started.elapsed().as_secs_f64());
        owned.add(rate(&mut job, &payloads).await?);
    }
    let detached = detached.print("Empty detached tasks, from Submit to the last result", "/s");
    ratio("detached / owned", detached, owned.print("Owned ones", "/s"), AtLeast(0.2));
    drop((job, cluster));

    let (mut cluster, mut restarts) = (Cluster::with_agent(&[], 100).await?, Samples::default());
    create_many(&cluster.client, 100_000, |_| "CPU=0.001".into()).await?;
    cluster.client.submit(JobSpec::handler("on no node"), payloads).await?;
    for _ in 0..3 {
        restarts.add(cluster.crash_and_restart().await?.as_secs_f64() * 1e3);
        let status = cluster.client.status().await?;
        ensure!((status.ready_groups, status.queued_tasks) == (100_000, 1_000_000), "something was lost: {status:?}");
    }
    let median = restarts.print("Restart after kill -9: 100,000 groups, 1,000,000 queued tasks", "ms");
    judge("A restart, in ms", median, AtMost(2000.0));
    Ok(())
}
