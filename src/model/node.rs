//! What an agent offers.

use std::collections::BTreeSet;

use super::{DirectoryId, Labels, Resources};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSpec {
    pub name: String,
    /// Its amount of GPU is the length of `gpus`.
    pub resources: Resources,
    pub labels: Labels,
    /// What `CUDA_VISIBLE_DEVICES` calls each GPU.
    pub gpus: Vec<String>,
    pub handlers: BTreeSet<String>,
    /// The host at which other nodes reach this one.
    pub advertise: String,
    pub directory: DirectoryId,
}

impl NodeSpec {
    /// What `CUDA_VISIBLE_DEVICES` calls these devices.
    pub fn gpu_names(&self, devices: &[u16]) -> Vec<String> {
        devices.iter().filter_map(|device| self.gpus.get(usize::from(*device)).cloned()).collect()
    }
}
