//! What this process may use: CPUs, memory and GPUs.

use std::env;

use anyhow::ensure;
use nvml_wrapper::Nvml;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::model::{Amount, Resource, Resources, limits};

/// The resources to offer, and the names of the GPUs. `given` overrides what it names.
pub fn offer(given: &Resources) -> anyhow::Result<(Resources, Vec<String>)> {
    let mut resources = given.clone();
    if !given.names(&Resource::Cpu) {
        // Follows the affinity mask and the cgroup's quota.
        resources.set(Resource::Cpu, Amount::new(std::thread::available_parallelism()?.get() as f64)?);
    }
    if !given.names(&Resource::Memory) {
        resources.set(Resource::Memory, Amount::new(memory()? as f64)?);
    }
    let mut gpus = env::var("CUDA_VISIBLE_DEVICES").map_or_else(|_| installed_gpus(), |list| listed_gpus(&list));
    if given.names(&Resource::Gpu) {
        let (amount, count) = (given.get(&Resource::Gpu), given.get(&Resource::Gpu).ceiling());
        ensure!(amount == Amount::new(count as f64)?, "a node offers whole GPUs, and not {}", amount.to_f64());
        limits::check("GPUs", count, limits::GPUS_PER_NODE)?;
        ensure!(
            gpus.is_empty() || count <= gpus.len(),
            "cannot offer {count} GPUs, since this process sees only {}",
            gpus.len()
        );
        gpus = (0..count).map(|index| gpus.get(index).cloned().unwrap_or_else(|| index.to_string())).collect();
    }
    resources.set(Resource::Gpu, Amount::new(gpus.len() as f64)?);
    Ok((resources.trimmed(), gpus))
}

fn memory() -> anyhow::Result<u64> {
    let (mut system, pid) = (System::new()?, sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limit = system.process(pid).and_then(|process| process.cgroup_limits()).or_else(|| system.cgroup_limits());
    Ok(limit.map_or(u64::MAX, |limit| limit.total_memory).min(system.total_memory()))
}

/// As CUDA reads the list: an entry that is not valid, such as -1, hides itself and all after it.
fn listed_gpus(list: &str) -> Vec<String> {
    let is_valid =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    itertools::Itertools::unique(list.split(',').map(str::trim).take_while(is_valid)).map(Into::into).collect()
}

/// By UUID, since the driver's numbering need not be CUDA's. A machine without the driver has none.
fn installed_gpus() -> Vec<String> {
    let Ok(nvml) = Nvml::init() else { return Vec::new() };
    (0..nvml.device_count().unwrap_or(0))
        .filter_map(|index| nvml.device_by_index(index).and_then(|gpu| gpu.uuid()).ok())
        .collect()
}
