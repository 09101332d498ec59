//! Measures Billet as users run it, beside its peers in the same run. `benches/run` sets the peers up.
//!
//! The helper processes are this same program, started with `--role`.

mod cluster;
mod failover;
mod groups;
mod peers;
mod probes;
mod recovery;
mod relay;
mod report;
mod scale;
mod tasks;

use anyhow::{Result, bail};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PARTS: [&str; 11] =
    ["tasks", "delay", "mixed", "commands", "groups", "probes", "placement", "recovery", "failover", "memory", "keys"];

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    // The same shapes of runtime as Billet's: several threads for a server, and one for each of its peers.
    let mut runtime = match args[..] {
        ["--role", "relay", ..] => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    runtime.enable_all().build()?.block_on(async {
        match args[..] {
            ["--role", "relay", address] => relay::serve(address).await,
            ["--role", "relay-worker", address] => relay::work(address).await,
            ["--role", "agent", cpus, directory] => cluster::run_agent(cpus, directory).await,
            ["--role", "delay", address, target] => cluster::run_delay(address, target),
            [] => run(&PARTS).await,
            _ => run(&args).await,
        }
    })
}

async fn run(parts: &[&str]) -> Result<()> {
    println!("Medians, with the least and the most in brackets.");
    for part in parts {
        println!("\n## {part}");
        match *part {
            "tasks" => tasks::empty().await?,
            "delay" => tasks::delayed().await?,
            "mixed" => tasks::mixed().await?,
            "commands" => tasks::commands().await?,
            "groups" => groups::cycles().await?,
            "probes" => probes::check_alive().await?,
            "placement" => scale::placement().await?,
            "recovery" => recovery::detached_and_restart().await?,
            "failover" => failover::times().await?,
            "keys" => scale::keys().await?,
            "memory" => scale::memory().await?,
            _ => bail!("the parts are {}", PARTS.join(", ")),
        }
    }
    Ok(())
}
