//! Measures Billet as users run it, beside its peers in the same run. `benches/run` sets the peers up.
//!
//! The helper processes are this same program, started with `--role`.

mod actors;
mod cluster;
mod curve;
mod failover;
mod footprint;
mod groups;
mod peers;
mod placement;
mod probes;
mod python;
mod recovery;
mod relay;
mod report;
mod scale;
mod sharing;
mod simulated;
mod tasks;
mod values;
mod wide;

use anyhow::{Result, bail};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PARTS: [&str; 31] = [
    "tasks",
    "delay",
    "python",
    "mixed",
    "commands",
    "groups",
    "probes",
    "start",
    "memory",
    "scale",
    "placement",
    "recovery",
    "failover",
    "payloads",
    "owners",
    "keys",
    "deployments",
    "functions",
    "steady",
    "unary",
    "grid-search",
    "models",
    "actors",
    "rust-actors",
    "many-actors",
    "values",
    "value-sizes",
    "rust-values",
    "preemption",
    "namespaces",
    "curve",
];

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
            ["--role", "simulated", address, count] => simulated::run(address, count.parse()?).await,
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
            "placement" => placement::placement().await?,
            "recovery" => recovery::detached_and_restart().await?,
            "failover" => failover::times().await?,
            "python" => python::functions().await?,
            "functions" => python::unusual_functions().await?,
            "steady" => python::steady_load().await?,
            "grid-search" => python::grid_search().await?,
            "unary" => python::unary_calls().await?,
            "models" => python::models().await?,
            "actors" => actors::python().await?,
            "rust-actors" => actors::rust().await?,
            "many-actors" => actors::scale().await?,
            "values" => values::python().await?,
            "value-sizes" => values::sizes().await?,
            "rust-values" => values::rust().await?,
            "preemption" => sharing::preemption().await?,
            "namespaces" => sharing::namespaces().await?,
            "start" => footprint::start().await?,
            "scale" => scale::nodes().await?,
            "payloads" => wide::payload_sizes().await?,
            "owners" => wide::owners().await?,
            "keys" => wide::keys().await?,
            "deployments" => wide::deployments().await?,
            "curve" => curve::lengths().await?,
            "memory" => footprint::memory().await?,
            _ => bail!("the parts are {}", PARTS.join(", ")),
        }
    }
    report::print_verdict();
    Ok(())
}
