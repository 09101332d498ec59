//! What a host has, counting each GPU on its own, and the shares that are taken from it.

use std::iter::repeat_n;

use smallvec::SmallVec;

use crate::model::{Amount, Devices, NodeSpec, Resource, Resources, limits};

/// What is left of each GPU, in steps of 1/10,000.
pub type DeviceAmounts = SmallVec<i32, 8>;

const WHOLE: i32 = Amount::ONE.0 as i32;

/// Resources on one host, with the GPUs that they are tied to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Share {
    pub resources: Resources,
    pub devices: Devices,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Capacity {
    pub amounts: Resources,
    pub devices: DeviceAmounts,
}

impl Capacity {
    pub fn of_node(node: &NodeSpec) -> Self {
        Self { amounts: node.resources.trimmed(), devices: repeat_n(WHOLE, node.gpus.len()).collect() }
    }

    /// A bundle's capacity. It numbers its GPUs as its node does.
    pub fn of_bundle(node: &NodeSpec, share: &Share) -> Self {
        let mut capacity = Self { amounts: Resources::default(), devices: repeat_n(0, node.gpus.len()).collect() };
        capacity.add(share, 1);
        capacity
    }

    /// The capacity of a bundle that is on no particular node.
    pub fn of_amounts(amounts: Resources) -> Self {
        let gpu = amounts.get(&Resource::Gpu).0.min(i64::from(WHOLE) * limits::GPUS_PER_NODE as i64) as i32;
        let devices = (0..gpu).step_by(WHOLE as usize).map(|taken| WHOLE.min(gpu - taken)).collect();
        Self { amounts, devices }
    }

    pub fn copies(&self, need: &Resources) -> i64 {
        let amounts = need.iter().map(|(resource, need)| (self.amounts.get(resource).0, need.0));
        copies(amounts, &self.devices, need.get(&Resource::Gpu))
    }

    /// Adds the share `times` times. A negative number subtracts it.
    pub fn add(&mut self, share: &Share, times: i64) {
        self.amounts.add(&share.resources, times);
        add_to_devices(&mut self.devices, &share.devices, share.resources.get(&Resource::Gpu), times);
    }

    /// The GPUs to use, if `need` fits.
    pub fn fit(&self, need: &Resources) -> Option<Devices> {
        self.amounts.covers(need).then(|| pick_devices(&self.devices, need.get(&Resource::Gpu)))?
    }

    pub fn is_overbooked(&self) -> bool {
        self.amounts.named().any(|(_, amount)| amount < Amount::ZERO) || self.devices.iter().any(|left| *left < 0)
    }

    pub fn holds(&self, share: &Share) -> bool {
        let each = per_device(share.resources.get(&Resource::Gpu));
        let has_room = |device: &u16| self.devices.get(usize::from(*device)).is_some_and(|left| *left >= each);
        self.amounts.covers(&share.resources) && share.devices.iter().all(has_room)
    }
}

pub fn per_device(gpu: Amount) -> i32 {
    gpu.min(Amount::ONE).0 as i32
}

pub fn add_to_devices(left: &mut [i32], devices: &[u16], gpu: Amount, times: i64) {
    for device in devices {
        left[usize::from(*device)] += per_device(gpu) * times as i32;
    }
}

/// How many bundles fit side by side, from what is left and needed of each resource, and from the GPUs one by one.
pub fn copies(amounts: impl Iterator<Item = (i64, i64)>, devices: &[i32], gpu: Amount) -> i64 {
    let by_amount = amounts.filter_map(|(left, need)| left.max(0).checked_div(need));
    let on_devices = || devices.iter().map(|left| i64::from(left.max(&0) / per_device(gpu))).sum::<i64>();
    by_amount.chain((gpu > Amount::ZERO).then(|| on_devices() / gpu.ceiling() as i64)).min().unwrap_or(i64::MAX)
}

/// Takes whole GPUs in order. A fraction goes to the fullest device that has room for it, which keeps the others whole.
pub fn pick_devices(left: &[i32], gpu: Amount) -> Option<Devices> {
    let with_room = (0..).zip(left).filter(|(_, left)| **left >= per_device(gpu));
    let devices: Devices = match gpu {
        Amount::ZERO => return Some(Devices::new()),
        fraction if fraction < Amount::ONE => {
            with_room.min_by_key(|(_, left)| **left).map(|(at, _)| at).into_iter().collect()
        }
        _ => with_room.map(|(device, _)| device).take(gpu.ceiling()).collect(),
    };
    (devices.len() == gpu.ceiling()).then_some(devices)
}
