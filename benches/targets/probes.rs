//! Health checks under `h2load -c8 -m32`, and the health-check command.

use std::{path::Path, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};

use crate::{
    cluster::Cluster,
    peers::{self, Peer},
    relay::Relay,
    report::{ROUNDS, Samples, Target::AtLeast, ratio},
};

fn load(address: &str, method: &str, requests: usize, body: &Path) -> Result<f64> {
    let mut command = Command::new("h2load");
    command.args([
        "-c8",
        "-m32",
        "-H",
        "content-type: application/grpc",
        "-H",
        "te: trailers",
        "-n",
        &requests.to_string(),
        "-d",
    ]);
    let output = command.arg(body).arg(format!("http://{address}/{method}")).output().context("cannot run h2load")?;
    let report = String::from_utf8(output.stdout)?;
    let before = |marker: &str| {
        report.split_once(marker).and_then(|(head, _)| head.rsplit([' ', '(']).next()).with_context(|| report.clone())
    };
    // A gRPC error is an HTTP success too, but has no message.
    let has_messages = before(") data")?.parse::<usize>()? >= requests * 5;
    ensure!(before(" succeeded")?.parse::<usize>()? == requests && has_messages, "calls failed: {report}");
    Ok(before(" req/s")?.parse()?)
}

fn milliseconds(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    ensure!(command.output()?.status.success(), "{command:?} failed");
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

pub async fn check_alive() -> Result<()> {
    let (cluster, relay) = (Cluster::with_agent(&[], 2).await?, Relay::start().await?);
    let body = cluster.directory.path().join("empty-message");
    std::fs::write(&body, [0; 5])?;
    let [mut ours, mut bare, mut theirs, mut command, mut their_command]: [Samples; 5] = Default::default();
    for _ in 0..ROUNDS {
        ours.add(load(&cluster.address, "billet.v1.ClusterService/CheckAlive", 300_000, &body)?);
        bare.add(load(&relay.address, "billet.bench.Relay/CheckAlive", 300_000, &body)?);
        command.add(milliseconds(cluster.billet().arg("health-check"))?);
    }
    if let Some((ray, python)) = Peer::start("ray", &[])?.zip(peers::python()) {
        for _ in 0..ROUNDS {
            theirs.add(load(&ray.address, "ray.rpc.NodeInfoGcsService/CheckAlive", 50_000, &body)?);
            let mut check = Command::new(python.with_file_name("ray"));
            their_command.add(milliseconds(
                check.args(["health-check", "--address", &ray.address]).env("RAY_AUTH_MODE", "disabled"),
            )?);
        }
    }
    let ours = ours.print("CheckAlive", "/s");
    ratio("CheckAlive: Billet / bare tonic", ours, bare.print("Bare tonic", "/s"), AtLeast(0.8));
    ratio("CheckAlive: Billet / Ray", ours, theirs.print("Ray", "/s"), AtLeast(3.0));
    let command = command.print("billet health-check", "ms");
    ratio("The health check: Ray / Billet", their_command.print("ray health-check", "ms"), command, AtLeast(50.0));
    Ok(())
}
