//! Python functions, beside Ray, Dask and a process pool.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::{
    cluster::Cluster,
    peers::{self, Peer},
    report::{ROUNDS, Samples, Target::*, judge, ratio},
};

const SYSTEMS: [&str; 4] = ["Billet", "Ray", "Dask", "ProcessPoolExecutor"];

/// Prints one measure of each system, and returns the medians.
fn compare<const N: usize>(all: &[[Samples; N]], at: usize, name: &str, unit: &str) -> Vec<Option<f64>> {
    all.iter().zip(SYSTEMS).map(|(samples, system)| samples[at].print(&format!("{name}: {system}"), unit)).collect()
}

pub async fn functions() -> Result<()> {
    // Each system gets as many tasks as it runs in a second or two.
    let measure = |system, env: &[_], [submit, map, single, sleep]: [usize; 4]| {
        let counts = [("submit", submit), ("map", map), ("single", single), ("sleep", sleep), ("straggler", 500)];
        let measures = counts.map(|(name, count)| format!("{name} {count}"));
        Peer::measure(system, env, measures.each_ref().map(String::as_str))
    };
    let ours = measure("billet", &Cluster::with_python().await?.env, [100_000, 500_000, 3000, 2000])?;
    let all = [
        ours,
        measure("ray", &[], [4000, 4000, 1000, 1000])?,
        measure("dask", &[], [500, 1000, 50, 500])?,
        measure("pool", &[], [15_000, 15_000, 3000, 2000])?,
    ];
    let submit = compare(&all, 0, "Empty functions, submit", "/s");
    ratio("submit: Billet / Ray", submit[0], submit[1], AtLeast(60.0));
    let map = compare(&all, 1, "Empty functions, map", "/s");
    ratio("map: Billet / Ray", map[0], map[1], AtLeast(250.0));
    let single = compare(&all, 2, "One at a time", "µs");
    ratio("One function at a time: Ray / Billet", single[1], single[0], AtLeast(3.0));
    let sleep = compare(&all, 3, "Sleeps of 1 ms, ideal / real", "");
    ratio("Sleeps of 1 ms: Billet / ProcessPoolExecutor", sleep[0], sleep[3], AtLeast(0.95));
    let straggler = compare(&all, 4, "500 of 2 ms, one of 1 s, 500 of 2 ms, real / ideal", "");
    judge("One long function among short ones: real / ideal", straggler[0], AtMost(1.10));
    Ok(())
}

pub async fn steady_load() -> Result<()> {
    let [ours] = Peer::measure("billet", &Cluster::with_python().await?.env, ["steady 2000"])?;
    let [ray] = Peer::measure("ray", &[], ["steady 2000"])?;
    let cpu = compare(&[[ours], [ray]], 0, "CPU of all processes for each task, at 1,000 a second", "µs");
    ratio("CPU at a steady load: Billet / Ray", cpu[0], cpu[1], AtMost(0.25));
    Ok(())
}

pub async fn grid_search() -> Result<()> {
    let measures = ["search-short 0", "search-large 0"];
    let ours = Peer::measure("billet", &Cluster::with_python().await?.env, measures)?;
    let [ray, own] = [Peer::measure("ray", &[], measures)?, Peer::measure("pool", &[], measures)?];
    for (at, name) in
        ["A grid search of 500 short fits", "100 fits on samples of a 100 MB array"].into_iter().enumerate()
    {
        let ours = ours[at].print(&format!("{name}: Billet"), "s");
        own[at].print(&format!("{name}: joblib's own backend"), "s");
        ratio(&format!("{name}: Ray / Billet"), ray[at].print(&format!("{name}: Ray"), "s"), ours, AtLeast(1.0));
    }
    Ok(())
}

pub async fn unary_calls() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let [mut submissions, mut creations]: [Samples; 2] = Default::default();
    if let Some(python) = peers::python() {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/stock_client.py");
        let output = Command::new(python).arg(script).envs(cluster.env.clone()).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "the stock client failed");
        for (submit, create) in String::from_utf8(output.stdout)?.split_whitespace().tuples() {
            submissions.add(submit.parse()?);
            creations.add(create.parse()?);
        }
    }
    let submissions = submissions.print("Stock grpcio, 64 at a time: a Submit for each empty task", "/s");
    ratio(
        "Unary calls: Submit / CreateOrGet",
        submissions,
        creations.print("The same: CreateOrGet", "/s"),
        AtLeast(0.5),
    );
    Ok(())
}

pub async fn unusual_functions() -> Result<()> {
    let measures = ["functions 1000"];
    let ours = Peer::measure("billet", &Cluster::with_python().await?.env, measures)?;
    compare(&[ours, Peer::measure("ray", &[], measures)?], 0, "A new function for each task", "/s");
    Ok(())
}

pub async fn models() -> Result<()> {
    let cluster = Cluster::with_python().await?;
    let [cpu, gpu, shared] =
        Peer::measure("billet", &cluster.env, ["model-CPU 20", "model-GPU 20", "shared-gpus 100"])?;
    let cpu = cpu.print("20 calls one at a time to a model that loads for 2 s: a CPU", "s");
    ratio("The same with a GPU / with a CPU", gpu.print("The same: a GPU", "s"), cpu, AtMost(1.10));
    judge(
        "Three programs of 100 calls on two GPUs, seconds",
        shared.print("Three programs on two GPUs", "s"),
        AtMost(15.0),
    );

    let mut first_results = Vec::new();
    for _ in 0..ROUNDS {
        first_results.extend(Peer::start("billet", &cluster.env)?.map(|mut peer| peer.ask("start 0")).transpose()?);
    }
    Samples::from_iter(first_results).print("A new program's first result on a running cluster", "ms");
    Ok(())
}
