//! The choices from which a graph's plan follows.

use axletree_core::{BufferType, Device, Layout, Plan, PlanOptions, Result, Split, Value};

use crate::graph::{self, Inputs};
use crate::inventory::{Inventory, Item};

const LARGEST_PAGE: usize = 16 << 10;

/// Where a tensor lives.
#[derive(Clone, Debug)]
pub(super) enum Home {
    Whole(Device),
    /// A matrix is divided among the members, and anything else is on the first, which is the main one.
    Rows {
        split: Split,
        members: Vec<Device>,
    },
}

impl Home {
    /// The device that a plan sees.
    pub(super) fn device(&self) -> &Device {
        match self {
            Home::Whole(device) => device,
            Home::Rows { split, .. } => split.device(),
        }
    }

    pub(super) fn involves(&self, device: &Device) -> bool {
        match self {
            Home::Whole(own) => own == device,
            Home::Rows { members, .. } => members.contains(device),
        }
    }

    pub(super) fn memory(&self, layout: &Layout) -> &BufferType {
        match self {
            Home::Rows { split, .. } if layout.is_weights() => split.buffer_type(),
            _ => self.device().buffer_type(),
        }
    }

    /// Whether it is the built-in CPU backend, which computes in any host memory.
    pub(super) fn is_host(&self) -> bool {
        matches!(self, Home::Whole(device) if device.name() == "CPU" && device.info().feature("tier").is_some())
    }

    /// Whether the item stays in the mapped file.
    pub(super) fn maps(&self, item: &Item) -> bool {
        self.mapping(item).is_some()
    }

    /// The memory that the item is imported into, if it stays in the mapped file.
    fn mapping(&self, item: &Item) -> Option<&BufferType> {
        let bytes = item.mappable_bytes?;
        let memory = match self {
            Home::Whole(cpu) if self.is_host() => Some(cpu.buffer_type()).filter(|_| !item.repacks),
            Home::Whole(gpu) => gpu.mapped_buffer_type(),
            Home::Rows { .. } => None,
        }?;
        // A buffer must have room for padding, even if that is never read, and a GPU takes whole pages.
        let size = memory.padded_size(&item.layout);
        (size as u64 <= bytes && size + 2 * LARGEST_PAGE <= memory.info().max_size).then_some(memory)
    }

    /// What a tensor takes on each real device.
    pub(super) fn bytes(&self, layout: &Layout) -> Result<Vec<(Device, u64)>> {
        let device = match self {
            Home::Rows { split, .. } if layout.is_weights() => return split.weight_bytes(layout),
            Home::Rows { members, .. } => &members[0],
            Home::Whole(device) => device,
        };
        Ok(vec![(device.clone(), device.buffer_type().allocated_size(layout) as u64)])
    }
}

#[derive(Clone, Debug)]
pub(super) struct Arrangement {
    /// One for each item in the inventory.
    pub(super) homes: Vec<Home>,
    /// Best first, and the CPU last.
    pub(super) devices: Vec<Device>,
    pub(super) may_borrow: bool,
}

impl Arrangement {
    pub(super) fn memories(&self, inventory: &Inventory) -> Vec<BufferType> {
        let memory = |(home, item): (&Home, &Item)| home.mapping(item).unwrap_or(home.memory(&item.layout)).clone();
        self.homes.iter().zip(&inventory.items).map(memory).collect()
    }

    pub(super) fn plan(&self, inventory: &Inventory) -> Result<(Plan, Inputs, Value)> {
        let (graph, inputs, logits) = graph::build(inventory, &self.memories(inventory))?;
        let plan = Plan::with_options(graph, &self.devices, &PlanOptions::default().borrow(self.may_borrow))?;
        Ok((plan, inputs, logits))
    }
}
