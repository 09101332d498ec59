//! How long calls fail after a leader is gone, with three servers on three members of etcd.

#[path = "../../tests/common/processes.rs"]
pub mod processes;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet::{Client, Settings, Strategy};
use rustix::process::{Pid, Signal, kill_process};

use self::processes::{Etcd, Process, new_address};
use crate::{
    cluster::{TOKEN, billet, until},
    groups::create,
    report::{ROUNDS, Samples, Target::AtMost, judge},
};

fn client(address: &str) -> Result<Client> {
    Ok(Client::new(Settings::new(address.parse()?, TOKEN.parse()?)))
}

pub async fn times() -> Result<()> {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (etcd, addresses) = (Etcd::start(3, directory.path(), &[]), [(); 3].map(|()| new_address()));
    let start = |address: &String| {
        let mut command = billet(address);
        command
            .args(["serve", "--listen", address, "--etcd", &etcd.addresses.join(",")])
            .env("RUST_LOG", "error")
            .spawn()
            .map(Process)
    };
    let mut servers = addresses.iter().map(start).collect::<Result<Vec<_>, _>>()?;
    for (signal, name, target) in [(Signal::KILL, "SIGKILL", 5000.0), (Signal::TERM, "SIGTERM", 1000.0)] {
        let mut samples = Samples::default();
        for _ in 0..ROUNDS {
            for address in &addresses {
                let client = client(address)?;
                until(async || client.status().await.is_ok()).await?;
            }
            let leader = client(&addresses[0])?.metadata().await?.leader;
            let leader = addresses.iter().position(|address| *address == leader).context("there is no leader")?;
            let (standby, started) = (client(&addresses[(leader + 1) % 3])?, Instant::now());
            kill_process(Pid::from_child(&servers[leader].0), signal)?;
            until(async || standby.metadata().await.is_ok_and(|metadata| metadata.leader != addresses[leader])).await?;
            let group = create(&standby, vec!["CPU=1".parse()?], Strategy::Pack, Duration::ZERO).await?;
            samples.add(started.elapsed().as_secs_f64() * 1e3);
            ensure!(!group.id.is_empty(), "no group was made");
            servers[leader].0.wait()?;
            servers[leader] = start(&addresses[leader])?;
        }
        let median = samples.print(&format!("From the leader's {name} to a write through another server"), "ms");
        judge(&format!("Failover after {name}, in ms"), median, AtMost(target));
    }
    Ok(())
}
