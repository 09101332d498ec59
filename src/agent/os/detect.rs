//! What this process may use: CPUs, memory and GPUs.

use std::env;

use anyhow::ensure;
use nvml_wrapper::{Device, Nvml, error::NvmlError};

use crate::{
    model::{Amount, Resource, Resources, limits},
    system,
};

/// The variables that limit which GPUs a process sees. AMD's runtime reads both, and prefers the first.
const VISIBLE_DEVICES: [&str; 2] = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

#[derive(Default)]
pub struct Gpus {
    /// Each GPU's name in `CUDA_VISIBLE_DEVICES`.
    pub names: Vec<String>,
    /// Whether the names are NVML's indexes, which match CUDA's only under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    pub are_in_bus_order: bool,
}

/// Returns the resources to offer, and the GPUs. An amount in `given` replaces the detected one.
pub fn offer(given: &Resources) -> anyhow::Result<(Resources, Gpus)> {
    let mut resources = given.clone();
    if !given.names(&Resource::Cpu) {
        // This follows the affinity mask and the cgroup's quota.
        resources.set(Resource::Cpu, Amount::new(std::thread::available_parallelism()?.get() as f64)?);
    }
    if !given.names(&Resource::Memory) {
        resources.set(Resource::Memory, Amount::new(system::usable_memory() as f64)?);
    }
    let Gpus { names: mut gpus, are_in_bus_order } = match VISIBLE_DEVICES.iter().find_map(|name| env::var(name).ok()) {
        Some(list) => Gpus { names: listed_gpus(&list), are_in_bus_order: false },
        None => installed_gpus(),
    };
    if given.names(&Resource::Gpu) {
        let amount = given.get(&Resource::Gpu);
        let count = given.get(&Resource::Gpu).ceiling();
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
    Ok((resources.trimmed(), Gpus { names: gpus, are_in_bus_order }))
}

/// Parses the list as CUDA does: an invalid entry, such as -1, hides itself and all entries after it.
fn listed_gpus(list: &str) -> Vec<String> {
    let is_valid =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    itertools::Itertools::unique(list.split(',').map(str::trim).take_while(is_valid)).map(Into::into).collect()
}

fn installed_gpus() -> Gpus {
    let nvml = match Nvml::init() {
        Ok(nvml) => nvml,
        // A machine without the driver's library is taken to have no GPUs.
        Err(NvmlError::LibloadingError(_)) => return Gpus::default(),
        Err(error) => return none_because(&error),
    };
    let count = match nvml.device_count() {
        Ok(count) => count,
        Err(error) => return none_because(&error),
    };
    let devices = (0..count).map(|index| nvml.device_by_index(index));
    let usable = devices.filter_map(|device| {
        device.inspect_err(|error| tracing::warn!(%error, "NVML cannot open a GPU, so it is not offered")).ok()
    });
    let devices: Vec<_> = usable.collect();
    // Indexes are preferred, since some libraries cannot read UUIDs. They cannot be used if a GPU is missing or has MIG
    // slices.
    if devices.len() == count as usize && !devices.iter().any(uses_mig) {
        return Gpus { names: (0..count).map(|index| index.to_string()).collect(), are_in_bus_order: true };
    }
    Gpus { names: devices.iter().flat_map(uuids).collect(), are_in_bus_order: false }
}

fn none_because(error: &NvmlError) -> Gpus {
    tracing::warn!(%error, "NVML does not work, so no GPU is offered");
    Gpus::default()
}

fn uses_mig(device: &Device) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current == 1)
}

/// Returns the GPU's UUID, or the UUIDs of its MIG slices.
fn uuids(device: &Device) -> Vec<String> {
    if !uses_mig(device) {
        return device.uuid().into_iter().collect();
    }
    // NVML counts the slices that could exist, and fails to find those that have not been made.
    let slices = (0..device.mig_device_count().unwrap_or(0)).filter_map(|index| device.mig_device_by_index(index).ok());
    slices.filter_map(|slice| slice.uuid().ok()).collect()
}
