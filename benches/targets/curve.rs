//! Throughput and finishing time against task length: with pipelining off, a fixed window, and the default.

use std::{
    fmt::Write,
    io::Write as _,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cluster::Cluster,
    peers,
    report::Samples,
    tasks::{DEEP, OFF, open, run, sleeps},
};

const CPUS: usize = 8;
/// Few enough for one fixed window to swallow them all.
const BURST: usize = 64;
const MICROS: [u64; 7] = [0, 100, 300, 1000, 3000, 10_000, 30_000];

pub async fn lengths() -> Result<()> {
    let mut table = String::from("setting,microseconds,tasks_per_second,burst_milliseconds\n");
    for (setting, options) in [("Pipelining off", &OFF[..]), ("A fixed window of 64", &DEEP), ("The default", &[])] {
        let mut cluster = Cluster::start(options).await?;
        let far = cluster.add_delay()?;
        cluster.add_agent(CPUS, &far).await?;
        let mut job = open(&cluster, "sleep").await?;
        for micros in MICROS {
            let [mut rates, mut bursts] = <[Samples; 2]>::default();
            let mut count = BURST * CPUS;
            for _ in 0..3 {
                let rate = count as f64 / run(&mut job, &sleeps(vec![micros; count]), usize::MAX).await?;
                rates.add(rate);
                // About half a second of work in the next round.
                count = (rate as usize / 2).next_multiple_of(BURST * CPUS);
                bursts.add(run(&mut job, &sleeps(vec![micros; BURST]), usize::MAX).await? * 1e3);
            }
            let [rate, burst] = [rates, bursts].map(|samples| samples.percentile(50).unwrap_or(f64::NAN));
            writeln!(table, "{setting},{micros},{rate:.0},{burst:.1}")?;
        }
    }
    print!("{table}");
    let Some(python) = peers::python() else { return Ok(()) };
    let (script, picture) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/benches/plot.py"),
        concat!(env!("CARGO_TARGET_TMPDIR"), "/pipelining.svg"),
    );
    let mut plot = Command::new(python).args([script, picture]).stdin(Stdio::piped()).spawn()?;
    plot.stdin.take().context("it has no input")?.write_all(table.as_bytes())?;
    ensure!(plot.wait()?.success(), "the plot failed");
    println!("The plot is {picture}");
    Ok(())
}
