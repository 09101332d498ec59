//! How soon urgent work starts by preemption, and what 1,000 namespaces cost the server's loop.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use billet::{Grace, GroupRequest, GroupSpec, Job, JobSpec, Owner, Quota, Resources, api};
use futures_util::future::try_join_all;

use crate::{
    cluster::{Cluster, Process, free_address, role, until},
    report::{Samples, Target::*, figure, judge},
    simulated::ENDLESS,
};

const NODES: usize = 10_000;
const CPUS: usize = 4 * NODES;
const NAMESPACES: usize = 1000;

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

async fn until_leases(cluster: &Cluster, count: usize) -> Result<()> {
    until(async || cluster.client.status().await.is_ok_and(|status| status.leases == count as u64)).await
}

/// The victims are commands that exit on TERM, so their exit is part of the time.
pub async fn preemption() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let owner = cluster.client.owner().await?;
    let victims = owner.open(JobSpec { preemptible: Some(Grace::default()), ..JobSpec::command(["sleep", "{}"]) })?;
    victims.submit_all(["1000"; 2])?;
    let mut urgent = owner.open(JobSpec { priority: 1, resources: "CPU=2".parse()?, ..JobSpec::handler("echo") })?;
    let (mut tasks, mut groups) = (Samples::default(), Samples::default());
    for _ in 0..50 {
        until_leases(&cluster, 2).await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
        let started = Instant::now();
        urgent.submit("urgent")?;
        ensure!(urgent.result().await?.value == "urgent", "a wrong result");
        tasks.add(milliseconds(started));

        until_leases(&cluster, 2).await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
        let started = Instant::now();
        let group = urgent_group(&owner, 2).await?;
        groups.add(milliseconds(started));
        cluster.client.remove_group(&group.group_id()?.into()).await?;
    }
    tasks.print("From an urgent task's submission to its result, past 2 victims", "ms");
    groups.print("From an urgent group's creation to its readiness", "ms");
    judge("The slowest task, in ms", tasks.percentile(100), AtMost(100.0));
    judge("The slowest group, in ms", groups.percentile(100), AtMost(100.0));
    Ok(())
}

async fn urgent_group(owner: &Owner, bundles: usize) -> Result<api::PlacementGroup> {
    let bundles = vec!["CPU=1".parse::<Resources>()?.into(); bundles];
    let request = GroupRequest { spec: GroupSpec { bundles, priority: 1, ..Default::default() }, ..Default::default() };
    let group = owner.create_or_get(request, Duration::from_secs(60)).await?.group.unwrap_or_default();
    ensure!(group.state() == api::State::Ready, "the group is not ready: {:?}", group.waiting_reason);
    Ok(group)
}

/// Half of the namespaces fill the cluster, and then the other half take their guarantees back.
pub async fn namespaces() -> Result<()> {
    let probes = free_address()?;
    let cluster = Cluster::start(&["--probe-listen", &probes]).await?;
    let _agents = Process(role(&["simulated", &cluster.address, &NODES.to_string()])?.stdin(Stdio::piped()).spawn()?);
    cluster.until_nodes(NODES).await?;
    let share = CPUS / NAMESPACES;
    let quota =
        &Quota { guarantee: format!("CPU={}", share / 2).parse()?, limit: format!("CPU={}", 3 * share).parse()? };
    let client = &cluster.client;
    try_join_all((0..NAMESPACES).map(async |number| client.set_quota(&number.to_string(), quota).await)).await?;
    let owner = client.owner().await?;
    let start = |number: usize| -> Result<Job> {
        let spec =
            JobSpec { namespace: number.to_string(), preemptible: Some(Grace::default()), ..JobSpec::handler(ENDLESS) };
        let job = owner.open(spec)?;
        job.submit_all(vec![""; 4 * share])?;
        Ok(job)
    };
    let turns_before = slow_turns(&probes)?;

    let started = Instant::now();
    let _first = (0..NAMESPACES / 2).map(start).collect::<Result<Vec<_>>>()?;
    until_leases(&cluster, CPUS).await?;
    figure("500 namespaces fill 10,000 nodes", milliseconds(started), "ms");

    let started = Instant::now();
    let _second = (NAMESPACES / 2..NAMESPACES).map(start).collect::<Result<Vec<_>>>()?;
    let is_honoured = |quota: &api::Quota| quota.used.get("CPU") >= quota.guarantee.get("CPU");
    until(async || client.quotas().await.is_ok_and(|quotas| quotas.iter().all(is_honoured))).await?;
    figure("500 more evict 10,000 tasks for their guarantees", milliseconds(started), "ms");

    let started = Instant::now();
    urgent_group(&owner, 1000).await?;
    figure("An urgent group of 1,000 bundles is ready", milliseconds(started), "ms");
    judge("Turns of the loop that took over 50 ms", Some(slow_turns(&probes)? - turns_before), AtMost(0.0));

    let mut times = Samples::default();
    for _ in 0..5 {
        let started = Instant::now();
        let list = client.tasks(client.target("", None), 100).await?;
        ensure!(list.silent_nodes.is_empty() && list.total > CPUS as u64 / 2, "ps has missed some tasks");
        times.add(milliseconds(started));
    }
    times.print("`ps` of all their tasks", "ms");
    judge("The slowest of those, in ms", times.percentile(100), AtMost(1000.0));
    Ok(())
}

/// Reads the server's own count of the turns over 50 ms.
fn slow_turns(probes: &str) -> Result<f64> {
    let mut stream = TcpStream::connect(probes)?;
    let mut text = String::new();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut text)?;
    let count_up_to = |bound: &str| -> Result<f64> {
        let name = format!("billet_loop_turn_seconds_bucket{{le=\"{bound}\"}} ");
        Ok(text.lines().find_map(|line| line.strip_prefix(&name)).context("the metric is missing")?.parse()?)
    };
    Ok(count_up_to("+Inf")? - count_up_to("0.05")?)
}
