//! Counts what an arrangement takes on each device.

use axletree_core::{Device, Plan, Result};

use super::Arrangement;
use crate::inventory::Inventory;

/// One device's part of a [`Placement`](super::Placement). Sizes are in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceUse {
    /// The device.
    pub device: Device,
    /// The layers that it was given, in order.
    pub layers: Vec<usize>,
    /// Its weights, as it stores them.
    pub weights: u64,
    /// Its keys and values at the full context.
    pub cache: u64,
    /// The graph's temporary tensors at the full batch. For the CPU, also inputs, logits, tokenizer and program.
    pub arena: u64,
    /// Its backend's private working memory.
    pub scratch: u64,
    /// The most that it may be given, if that is known.
    pub capacity: Option<u64>,
    /// The part of its weights that stays in the mapped file, and that the system may page out.
    pub(super) mapped: u64,
}

impl DeviceUse {
    /// All that it holds.
    pub fn total(&self) -> u64 {
        self.weights + self.cache + self.working()
    }

    pub(super) fn working(&self) -> u64 {
        self.arena + self.scratch
    }
}

/// Layers and capacities are for the caller to fill in.
pub(super) fn count(
    inventory: &Inventory,
    arrangement: &Arrangement,
    plan: &Plan,
    cpu: &Device,
) -> Result<Vec<DeviceUse>> {
    let mut uses: Vec<DeviceUse> = Vec::new();
    let mut add = |device: &Device, bytes: u64, field: fn(&mut DeviceUse) -> &mut u64| {
        let index = uses.iter().position(|used| used.device == *device).unwrap_or_else(|| {
            let device = device.clone();
            uses.push(DeviceUse {
                device,
                layers: Vec::new(),
                weights: 0,
                cache: 0,
                arena: 0,
                scratch: 0,
                capacity: None,
                mapped: 0,
            });
            uses.len() - 1
        });
        *field(&mut uses[index]) += bytes;
    };
    for device in &arrangement.devices {
        add(device, 0, |used| &mut used.weights);
    }
    for (index, (item, home)) in inventory.items.iter().zip(&arrangement.homes).enumerate() {
        let is_weight = index < inventory.weight_count();
        for (device, bytes) in home.bytes(&item.layout)? {
            add(&device, bytes, if is_weight { |used| &mut used.weights } else { |used| &mut used.cache });
            if home.is_host() && home.maps(item) {
                add(&device, bytes, |used| &mut used.mapped);
            }
        }
    }
    for memory in plan.memory() {
        let device = memory.device.as_ref().unwrap_or(cpu);
        add(device, memory.bytes, if memory.is_scratch { |used| &mut used.scratch } else { |used| &mut used.arena });
    }
    add(cpu, inventory.host_bytes(), |used| &mut used.arena);
    uses.retain(|used| used.total() > 0);
    uses.sort_by_key(|used| used.device == *cpu);
    Ok(uses)
}
