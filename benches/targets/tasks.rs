//! Tasks: empty ones, over a slow link, of mixed lengths, and commands.

use std::{process::Command, time::Instant};

use anyhow::{Result, ensure};
use billet::{Job, JobSpec};
use bytes::Bytes;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    cluster::Cluster,
    peers::Peer,
    relay::Relay,
    report::{ROUNDS, Samples, Target::*, ratio},
};

pub const OFF: [&str; 2] = ["--max-tasks-in-flight-per-worker", "1"];
pub const DEEP: [&str; 3] = ["--max-tasks-in-flight-per-worker", "64", "--fixed-window"];
/// As many as the relay has on their way.
const AHEAD: usize = 16_384;

/// Distinct payloads of 32 bytes.
pub fn payloads(count: usize) -> Vec<Bytes> {
    (0..count as u64).map(|index| index.to_le_bytes().repeat(4).into()).collect()
}

pub fn sleeps(micros: impl IntoIterator<Item = u64>) -> Vec<Bytes> {
    micros.into_iter().map(|micros| micros.to_le_bytes().to_vec().into()).collect()
}

pub async fn open(cluster: &Cluster, handler: &str) -> Result<Job> {
    Ok(cluster.client.owner().await?.open(JobSpec::handler(handler))?)
}

/// Runs a task for each payload with at most `ahead` unfinished, checks every result, and returns the seconds.
pub async fn run(job: &mut Job, payloads: &[Bytes], ahead: usize) -> Result<f64> {
    let (started, step) = (Instant::now(), ahead.div_ceil(16));
    let (first, rest) = payloads.split_at(ahead.min(payloads.len()));
    let (base, mut unsent, mut seen) =
        (job.submit_all(first.iter().cloned())?.start, rest.chunks(step), vec![false; payloads.len()]);
    for count in 1..=payloads.len() {
        let result = job.result().await?;
        let position = (result.index - base) as usize;
        ensure!(
            result.value == payloads[position] && !std::mem::replace(&mut seen[position], true),
            "a wrong result: {result:?}"
        );
        if count % step == 0
            && let Some(chunk) = unsent.next()
        {
            job.submit_all(chunk.iter().cloned())?;
        }
    }
    Ok(started.elapsed().as_secs_f64())
}

pub async fn rate(job: &mut Job, payloads: &[Bytes]) -> Result<f64> {
    Ok(payloads.len() as f64 / run(job, payloads, AHEAD).await?)
}

pub async fn micros_each(job: &mut Job, payloads: &[Bytes]) -> Result<f64> {
    Ok(run(job, payloads, 1).await? * 1e6 / payloads.len() as f64)
}

pub async fn empty() -> Result<()> {
    let (cluster, mut relay, payloads) =
        (Cluster::with_agent(&[], 2).await?, Relay::start().await?, payloads(2_000_000));
    let mut job = open(&cluster, "echo").await?;
    let [mut ours, mut bare, mut at_once, mut ours_single, mut bare_single]: [Samples; 5] = Default::default();
    for _ in 0..ROUNDS {
        ours.add(rate(&mut job, &payloads).await?);
        bare.add(relay.rate(&payloads).await?);
        at_once.add(payloads.len() as f64 / run(&mut job, &payloads, usize::MAX).await?);
        ours_single.add(micros_each(&mut job, &payloads[..5000]).await?);
        bare_single.add(relay.micros_each(&payloads[..5000]).await?);
    }
    let ours = ours.print("Empty tasks, Rust client to Rust handlers", "/s");
    at_once.print("The same, all 2,000,000 submitted at once", "/s");
    ratio("Empty tasks: Billet / relay", ours, bare.print("The bare relay", "/s"), AtLeast(0.7));
    ratio(
        "One task at a time: Billet / relay",
        ours_single.print("One empty task at a time", "µs"),
        bare_single.print("The bare relay", "µs"),
        AtMost(1.2),
    );

    let (_busy, [mut ours, mut bare]) = (keep_cpus_busy()?, <[Samples; 2]>::default());
    for _ in 0..ROUNDS {
        ours.add(micros_each(&mut job, &payloads[..5000]).await?);
        bare.add(relay.micros_each(&payloads[..5000]).await?);
    }
    ours.print("One empty task at a time, while other work fills every CPU", "µs");
    bare.print("The bare relay", "µs");
    Ok(())
}

/// Until the guard is dropped.
fn keep_cpus_busy() -> Result<DropGuard> {
    let stop = CancellationToken::new();
    for stop in (0..std::thread::available_parallelism()?.get()).map(|_| stop.child_token()) {
        std::thread::spawn(move || while !stop.is_cancelled() {});
    }
    Ok(stop.drop_guard())
}

pub async fn delayed() -> Result<()> {
    let mut medians = Vec::new();
    for (name, options, count) in [
        ("Empty tasks, 2 ms more of round trip to the node", &[][..], 500_000),
        ("The same, pipelining off", &OFF, 500),
    ] {
        let (mut cluster, payloads, mut samples) =
            (Cluster::start(options).await?, payloads(count), Samples::default());
        let far = cluster.add_delay()?;
        cluster.add_agent(2, &far).await?;
        let mut job = open(&cluster, "echo").await?;
        for _ in 0..ROUNDS {
            samples.add(rate(&mut job, &payloads).await?);
        }
        medians.push(samples.print(name, "/s"));
    }
    ratio("A distant node: pipelining on / off", medians[0], medians[1], AtLeast(100.0));
    Ok(())
}

async fn seconds(
    name: &str,
    options: &[&str],
    cpus: usize,
    before: &[Bytes],
    payloads: &[Bytes],
) -> Result<Option<f64>> {
    let (cluster, mut samples) = (Cluster::with_agent(options, cpus).await?, Samples::default());
    let mut job = open(&cluster, "sleep").await?;
    for _ in 0..3 {
        run(&mut job, before, usize::MAX).await?;
        samples.add(run(&mut job, payloads, usize::MAX).await? * 1e3);
    }
    Ok(samples.print(name, "ms"))
}

pub async fn mixed() -> Result<()> {
    let long = sleeps([1_000_000; 64]);
    seconds("64 tasks of 1 s on 64 CPUs", &[], 64, &[], &long).await?;
    let both = [sleeps(std::iter::repeat_n(0, 1_000_000)), long].concat();
    seconds("A million empty tasks alone", &[], 64, &[], &both[..1_000_000]).await?;
    seconds("A million empty tasks, and those 64 right behind", &[], 64, &[], &both).await?;

    let straggler = sleeps([vec![2000; 500], vec![1_000_000], vec![2000; 500]].concat());
    ratio(
        "One long task among short ones: real / ideal",
        seconds("500 tasks of 2 ms, one of 1 s, 500 of 2 ms", &[], 2, &[], &straggler).await?,
        Some(1500.0),
        AtMost(1.10),
    );

    for (name, least_micros, count) in [("100 µs", 100.0, 12_000), ("2 ms", 2000.0, 1000)] {
        // Pareto with a shape of 1.1, cut off at 400 ms.
        let mut random = fastrand::Rng::with_seed(count);
        let tail =
            sleeps((0..count).map(|_| (least_micros / (1.0 - random.f64()).powf(1.0 / 1.1)).min(400_000.0) as u64));
        let default = seconds(&format!("Heavy-tailed tasks from {name} on 8 CPUs"), &[], 8, &[], &tail).await?;
        let off = seconds("The same, pipelining off", &OFF, 8, &[], &tail).await?;
        let deep = seconds("The same, a fixed window of 64", &DEEP, 8, &[], &tail).await?;
        ratio(
            "Heavy tails: default / the better of the two",
            default,
            off.zip(deep).map(|(off, deep)| off.min(deep)),
            AtMost(1.05),
        );
    }
    Ok(())
}

pub async fn commands() -> Result<()> {
    const COUNT: usize = 5000;
    let (cluster, [mut ours, mut xargs]) = (Cluster::with_agent(&[], 2).await?, <[Samples; 2]>::default());
    let items = cluster.directory.path().join("items");
    std::fs::write(&items, (0..COUNT).map(|item| format!("{item}\n")).collect::<String>())?;
    let rate = |command: &mut Command| {
        let started = Instant::now();
        ensure!(command.status()?.success(), "{command:?} failed");
        Ok(COUNT as f64 / started.elapsed().as_secs_f64())
    };
    for _ in 0..ROUNDS {
        // None passes the item, since with an argument `true` loads the locale.
        ours.add(rate(cluster.billet().args(["run", "--array", &format!("1-{COUNT}"), "--", "/bin/true"]))?);
        xargs.add(rate(Command::new("xargs").args(["-P2", "-I{}", "-a"]).arg(&items).arg("/bin/true"))?);
    }
    let ([ray], [hyperqueue]) =
        (Peer::measure("ray", &[], ["commands 2000"])?, Peer::measure("hyperqueue", &[], ["commands 4000"])?);
    let ours = ours.print("/bin/true through billet run", "/s");
    hyperqueue.print("HyperQueue, whose client looks for the end once a second", "/s");
    ratio("Commands: Billet / xargs", ours, xargs.print("xargs -P2", "/s"), AtLeast(1.0));
    ratio("Commands: Billet / Ray", ours, ray.print("Ray, which starts each from Python", "/s"), AtLeast(2.0));
    Ok(())
}
