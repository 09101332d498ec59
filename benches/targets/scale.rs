//! From 10 nodes to 10,000, each with 10 groups and 1,000 queued tasks.

use std::{
    io::{Read, Write},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use billet::{Job, Settings, model::FailureKind};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::{Cluster, MIB, Process, role},
    groups::create_many,
    report::{Samples, Target::*, figure, judge, ratio},
    simulated::{LONG, SHORT},
    tasks::{open, payloads, run},
};

const GROUPS_PER_NODE: usize = 10;
const TASKS_PER_NODE: usize = 1000;
const LONG_TASKS_PER_NODE: usize = 20;
/// Ten million tasks are past the credit of one owner.
const OWNERS: usize = 5;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// Health checks at a fixed rate, each on a new connection as the kubelet's are, from a thread of their own.
struct Prober(CancellationToken, std::thread::JoinHandle<Result<Samples>>);

impl Prober {
    fn start(settings: Settings) -> Self {
        let stop = CancellationToken::new();
        let ticks = futures_util::stream::unfold(stop.clone(), async |stop| {
            stop.run_until_cancelled(tokio::time::sleep(PROBE_INTERVAL)).await.map(|()| ((), stop))
        });
        let probing = async move {
            let probe = async |()| {
                let started = Instant::now();
                billet::client::check_alive(&settings, Duration::from_secs(30)).await?;
                anyhow::Ok(started.elapsed().as_secs_f64() * 1e3)
            };
            Ok(Samples::from_iter(ticks.map(probe).buffer_unordered(1000).try_collect::<Vec<_>>().await?))
        };
        Self(
            stop,
            std::thread::spawn(|| {
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(probing)
            }),
        )
    }

    fn stop(self) -> Result<Samples> {
        self.0.cancel();
        self.1.join().ok().context("the prober panicked")?
    }
}

struct Fleet {
    agents: Process,
    jobs: Vec<Job>,
    /// One owner's.
    payloads: Vec<Bytes>,
    cluster: Cluster,
}

impl Fleet {
    async fn start(nodes: usize) -> Result<Self> {
        let cluster = Cluster::start(&[]).await?;
        let agents = Process(
            role(&["simulated", &cluster.address, &nodes.to_string()])?
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?,
        );
        cluster.until_nodes(nodes).await?;
        create_many(&cluster.client, nodes * GROUPS_PER_NODE, |_| "slots=1".into()).await?;
        let jobs = try_join_all((0..OWNERS).map(|_| open(&cluster, SHORT))).await?;
        Ok(Self { agents, jobs, payloads: payloads(nodes * TASKS_PER_NODE / OWNERS), cluster })
    }

    fn switch_agents(&mut self, state: &str) -> Result<()> {
        writeln!(self.agents.0.stdin.as_ref().context("it has no input")?, "{state}")?;
        Ok(self.agents.0.stdout.as_mut().context("it has no output")?.read_exact(&mut [0])?)
    }

    /// Returns the first index of each job's tasks, once all of them are in the server.
    async fn fill(&mut self) -> Result<Vec<u64>> {
        self.switch_agents("off")?;
        let firsts = self.jobs.iter().map(|job| Ok(job.submit_all(self.payloads.iter().cloned())?.start));
        let firsts = firsts.collect::<Result<_>>()?;
        self.cluster.until_queued(self.payloads.len() * OWNERS).await?;
        Ok(firsts)
    }

    async fn drain(&mut self, firsts: Vec<u64>) -> Result<()> {
        self.switch_agents("on")?;
        let payloads = &self.payloads;
        let read = async |(job, first): (&mut Job, u64)| {
            for _ in payloads {
                let result = job.result().await?;
                ensure!(result.value == payloads[(result.index - first) as usize], "a wrong result: {result:?}");
            }
            Ok(())
        };
        try_join_all(self.jobs.iter_mut().zip(firsts).map(read)).await.map(drop)
    }

    /// The server's microseconds of CPU for each short task and for each long one.
    async fn costs(&mut self, nodes: usize) -> Result<[f64; 2]> {
        // At every size, the first round is left out of the comparison: it pays for each connection's buffers.
        let (rounds, before) = ((3000 / nodes).max(1), self.cluster.server.cpu_seconds()?);
        let firsts = self.fill().await?;
        figure("  The server's memory with all of it", self.cluster.server.resident_bytes()? / MIB, "MiB");
        self.drain(firsts).await?;
        let (first_round, before) = (self.cluster.server.cpu_seconds()? - before, self.cluster.server.cpu_seconds()?);
        figure(
            "  The server's CPU for each task of the first round",
            first_round * 1e6 / (nodes * TASKS_PER_NODE) as f64,
            "µs",
        );
        for _ in 0..rounds {
            let firsts = self.fill().await?;
            self.drain(firsts).await?;
        }
        let (between, mut long) = (self.cluster.server.cpu_seconds()?, open(&self.cluster, LONG).await?);
        for _ in 0..rounds {
            run(&mut long, &self.payloads[..nodes * LONG_TASKS_PER_NODE], usize::MAX).await?;
        }
        let spent = [
            (between - before) / TASKS_PER_NODE as f64,
            (self.cluster.server.cpu_seconds()? - between) / LONG_TASKS_PER_NODE as f64,
        ];
        Ok(spent.map(|seconds| seconds * 1e6 / (rounds * nodes) as f64))
    }

    async fn list_cancel_and_remove(&mut self, nodes: usize) -> Result<()> {
        let client = self.cluster.client.clone();
        self.fill().await?;
        let listed = timed("  Listing the nodes", async { Ok(client.nodes().await?) }).await?;
        let groups = timed("  Listing the groups", async { Ok(client.groups(None).await?) }).await?;
        timed("  The status", async { Ok(client.status().await?) }).await?;
        ensure!((listed.len(), groups.len()) == (nodes, nodes * GROUPS_PER_NODE), "nodes or groups were lost");

        self.jobs.iter().for_each(|job| job.cancel_all());
        let (count, queued) = (self.payloads.len(), client.status().await?.queued_tasks);
        self.switch_agents("on")?;
        let read = async |job: &mut Job| {
            let mut cancelled = 0;
            for _ in 0..count {
                cancelled +=
                    usize::from(job.result().await?.failure().is_some_and(|why| why.kind == FailureKind::Cancelled));
            }
            anyhow::Ok(cancelled)
        };
        let cancelled = timed("  Cancelling the tasks", try_join_all(self.jobs.iter_mut().map(read))).await?;
        ensure!(cancelled.iter().sum::<usize>() > count * (OWNERS - 1), "{cancelled:?} of {queued} were cancelled");

        let remove = async |group: &billet::api::PlacementGroup| {
            Ok(client.remove_group(&group.group_id()?.into()).await.map(drop)?)
        };
        timed(
            "  Removing the groups",
            futures_util::stream::iter(&groups).map(remove).buffer_unordered(100).try_collect::<()>(),
        )
        .await
    }
}

async fn timed<T>(name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (started, value) = (Instant::now(), work.await?);
    figure(name, started.elapsed().as_secs_f64() * 1e3, "ms");
    Ok(value)
}

pub async fn nodes() -> Result<()> {
    let mut costs = Vec::new();
    for nodes in [10, 100, 1000, 10_000] {
        println!("{nodes} nodes, {} groups, {} tasks", nodes * GROUPS_PER_NODE, nodes * TASKS_PER_NODE);
        let mut fleet = timed("  Joining, and creating the groups", Fleet::start(nodes)).await?;
        // At the smaller sizes the probes would be a good part of the server's work.
        let prober = (nodes == 10_000).then(|| Prober::start(fleet.cluster.client.settings().clone()));
        let [short, long] = fleet.costs(nodes).await?;
        figure("  The server's CPU for each pipelined task", short, "µs");
        figure("  The server's CPU for each task that is not pipelined", long, "µs");
        costs.push([short, long]);
        if nodes >= 1000 {
            fleet.list_cancel_and_remove(nodes).await?;
        }
        if let Some(prober) = prober {
            let probes = prober.stop()?;
            probes.print("  Health checks meanwhile", "ms");
            judge("Health checks at full size: 99th percentile in ms", probes.percentile(99), AtMost(50.0));
            judge("Nodes lost", Some((nodes as u64 - fleet.cluster.client.status().await?.nodes) as f64), AtMost(0.0));
        }
    }
    for (at, kind) in ["A pipelined task", "A task that is not"].into_iter().enumerate() {
        ratio(&format!("{kind}: CPU with 10,000 nodes / with 10"), Some(costs[3][at]), Some(costs[0][at]), AtMost(2.0));
    }
    Ok(())
}
