//! Finds an arrangement that fits. A graph's working memory depends on where its layers are, so this assigns, plans
//! and counts, and starts again with what it has learned until nothing overflows.

use axletree_core::{Device, Error, ErrorKind, Fallback, Op, Result};

use super::advice;
use super::arrangement::{Arrangement, Home};
use super::capacity::Capacities;
use super::request::{Request, names};
use super::usage::{self, DeviceUse};
use crate::errors::unsupported;
use crate::inventory::Inventory;
use crate::{ModelOptions, SplitMode};

#[derive(Clone, Debug)]
pub(super) struct Fit {
    pub(super) arrangement: Arrangement,
    pub(super) uses: Vec<DeviceUse>,
    pub(super) fallbacks: Vec<Fallback>,
    pub(super) notices: Vec<String>,
    pub(super) offloaded_layers: usize,
}

pub(super) struct Fitter<'a> {
    pub(super) inventory: &'a Inventory,
    pub(super) request: &'a Request,
    pub(super) capacities: &'a Capacities,
    pub(super) options: &'a ModelOptions,
    /// The items that stay on one device wherever their unit goes.
    pub(super) pins: Vec<Option<Home>>,
    pub(super) rows: Option<Home>,
    /// The most working memory that each device has been seen to need.
    reserves: Vec<(Device, u64)>,
    may_borrow: bool,
    /// Why items were pinned away from their unit.
    declined: Vec<(usize, Fallback)>,
    oversized: Vec<String>,
}

impl<'a> Fitter<'a> {
    pub(super) fn new(
        inventory: &'a Inventory,
        request: &'a Request,
        capacities: &'a Capacities,
        options: &'a ModelOptions,
    ) -> Result<Self> {
        let pins = inventory.items.iter().enumerate().map(|(index, item)| {
            let mut overrides = request.overrides.iter().filter(|_| index < inventory.weight_count());
            overrides
                .find(|(pattern, _)| pattern.is_match(&item.name).unwrap_or(false))
                .map(|(_, device)| Home::Whole(device.clone()))
        });
        let (reserves, declined, oversized) = Default::default();
        let fitter = Fitter {
            inventory,
            request,
            capacities,
            options,
            pins: pins.collect(),
            reserves,
            may_borrow: true,
            declined,
            oversized,
            rows: None,
        };
        Ok(Fitter { rows: fitter.row_split()?, ..fitter })
    }

    /// Each round pins a tensor, raises a reserve or gives up borrowing, so the rounds end.
    pub(super) fn fit(mut self) -> Result<Fit> {
        loop {
            let units = self.assign_units()?;
            let arrangement = self.arrange(&units);
            if self.pin_oversized(&arrangement)? {
                continue;
            }
            let (plan, ..) = arrangement.plan(self.inventory)?;
            if self.pin_declined(plan.fallbacks()) {
                continue;
            }
            let mut uses = usage::count(self.inventory, &arrangement, &plan, &self.request.cpu)?;
            for used in &mut uses {
                used.capacity = self.capacities.of(&used.device)?;
                used.layers =
                    (0..self.inventory.layers()).filter(|layer| units[layer + 1].involves(&used.device)).collect();
            }
            self.capacities.count_shared_once(&mut uses);
            let overfull: Vec<_> = uses.iter().filter(|used| self.is_overfull(used)).collect();
            let Some(first) = overfull.first() else {
                return self.finish(arrangement, uses, &units, plan.fallbacks());
            };
            if !self.make_room(&overfull) {
                return Err(shortfall(first));
            }
        }
    }

    /// The system pages mapped weights in and out, so only a limit that the user set counts them.
    fn is_overfull(&self, used: &DeviceUse) -> bool {
        let limit = if self.options.strict { used.capacity } else { self.capacities.budget(&used.device) };
        limit.is_some_and(|most| used.total() > most)
            || used.capacity.is_some_and(|most| used.total() - used.mapped > most)
    }

    pub(super) fn reserve(&self, device: &Device) -> u64 {
        self.reserves.iter().filter(|(known, _)| known == device).map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }

    fn arrange(&self, units: &[Home]) -> Arrangement {
        let Request { cpu, groups, main, .. } = self.request;
        let items = self.inventory.items.iter().zip(&self.pins);
        let homes: Vec<Home> = items.map(|(item, pin)| pin.as_ref().unwrap_or(&units[item.unit]).clone()).collect();
        let used = || homes.iter().map(Home::device);
        // With nothing on a GPU, a large batch can still borrow the main one.
        let lender = main.iter().filter(|_| self.may_borrow && used().all(|device| device == cpu));
        let ranked = self.rows.iter().map(Home::device).chain(groups.iter().flatten());
        let mut devices: Vec<Device> = Vec::new();
        for device in lender.chain(ranked.filter(|&device| used().any(|used| used == device))).chain(used()) {
            if device != cpu && !devices.contains(device) {
                devices.push(device.clone());
            }
        }
        devices.push(cpu.clone());
        Arrangement { homes, devices, may_borrow: self.may_borrow }
    }

    /// Moves to the CPU each tensor that no buffer of its device could hold.
    fn pin_oversized(&mut self, arrangement: &Arrangement) -> Result<bool> {
        let before = self.oversized.len();
        for ((item, home), pin) in self.inventory.items.iter().zip(&arrangement.homes).zip(&mut self.pins) {
            let (memory, home) = (home.memory(&item.layout), home.device());
            let (bytes, limit) = (memory.padded_size(&item.layout), memory.info().max_size);
            if bytes > limit {
                let reason = format!(
                    "{} takes {bytes} bytes, more than the largest buffer of {}, {limit}",
                    item.name,
                    home.name()
                );
                if *home == self.request.cpu {
                    return Err(Error::new(ErrorKind::OutOfMemory, reason));
                }
                *pin = Some(Home::Whole(self.request.cpu.clone()));
                self.oversized.push(reason);
            }
        }
        Ok(self.oversized.len() > before)
    }

    /// Moves a matrix or a cache to the device that has to run its node, rather than copy it there for every token.
    fn pin_declined(&mut self, fallbacks: &[Fallback]) -> bool {
        let before = self.declined.len();
        for fallback in fallbacks {
            let count = match fallback.node.op() {
                // The values follow the keys in the inventory.
                Op::Attention { .. } | Op::SetRows if fallback.label.starts_with("cache_k") => 2,
                Op::MatMul | Op::MatMulId | Op::GetRows | Op::SetRows | Op::GatedDeltaNet { .. } => 1,
                _ => continue,
            };
            let item = self.inventory.items.iter().position(|item| item.name == fallback.label);
            if let Some(item) = item.filter(|&item| self.pins[item].is_none()) {
                self.pins[item..item + count].fill(Some(Home::Whole(fallback.actual.clone())));
                self.declined.push((item, fallback.clone()));
            }
        }
        self.declined.len() > before
    }

    /// Whether another round could do better.
    fn make_room(&mut self, overfull: &[&DeviceUse]) -> bool {
        let grown: Vec<_> = overfull.iter().filter(|used| used.working() > self.reserve(&used.device)).collect();
        self.reserves.extend(grown.iter().map(|used| (used.device.clone(), used.working())));
        if grown.is_empty() && self.may_borrow {
            self.may_borrow = false;
            self.reserves.clear();
            return true;
        }
        !grown.is_empty()
    }

    fn finish(
        self,
        arrangement: Arrangement,
        uses: Vec<DeviceUse>,
        units: &[Home],
        remaining: &[Fallback],
    ) -> Result<Fit> {
        let layers = self.inventory.layers();
        let offloaded_layers = units[1..=layers].iter().filter(|home| *home.device() != self.request.cpu).count();
        // A later round may have sent a tensor's whole layer after it.
        let is_apart =
            |item: usize| units[self.inventory.items[item].unit].device() != arrangement.homes[item].device();
        let declined = self.declined.iter().filter(|(item, _)| is_apart(*item)).map(|(_, fallback)| fallback);
        let fallbacks: Vec<Fallback> = declined.chain(remaining).cloned().collect();

        let missing_gpu = self.request.missing_gpu.as_ref();
        let mut notices: Vec<_> =
            missing_gpu.iter().filter(|gpu| gpu.was_asked_for).map(|gpu| gpu.notice.clone()).collect();
        if missing_gpu.is_none() {
            notices
                .extend(self.capacities.failures().iter().map(|(_, error)| format!("a device is left out: {error}")));
        }
        if self.options.split_mode == SplitMode::Row && self.rows.is_none() && missing_gpu.is_none() {
            notices.push("rows are not split, since only one device can take them".to_owned());
        }
        notices.extend(self.spill_notice(units, layers - offloaded_layers));
        notices.extend(summary(&self.oversized, "tensors are kept on the CPU"));
        notices.extend(summary(&fallbacks, "ops leave their device"));
        if let Some(notice) = notices.first().filter(|_| self.options.strict) {
            return Err(unsupported(format!("strict placement forbids any fallback, but {notice}")));
        }

        notices.extend(missing_gpu.iter().filter(|gpu| !gpu.was_asked_for).map(|gpu| gpu.notice.clone()));
        notices.extend(advice::notices(self.inventory, self.request, self.options));
        Ok(Fit { arrangement, uses, fallbacks, notices, offloaded_layers })
    }

    fn spill_notice(&self, units: &[Home], spilled_layers: usize) -> Option<String> {
        let (gpus, cpu) = (self.request.groups.concat(), &self.request.cpu);
        let was_chosen = gpus.is_empty() || gpus.contains(cpu) || self.options.gpu_layers.is_some();
        let mut items = self.inventory.items.iter().zip(&self.pins);
        if was_chosen || !items.any(|(item, pin)| pin.is_none() && units[item.unit].device() == cpu) {
            return None;
        }
        let what = match spilled_layers {
            0 => "the embeddings".to_owned(),
            count => format!("{count} of {} layers", self.inventory.layers()),
        };
        Some(format!("{what} stay on the CPU, for lack of memory on {}", names(&gpus)))
    }
}

fn summary(cases: &[impl std::fmt::Display], what: &str) -> Option<String> {
    match cases {
        [] => None,
        [only] => Some(only.to_string()),
        [first, ..] => Some(format!("{} {what}; the first: {first}", cases.len())),
    }
}

fn shortfall(used: &DeviceUse) -> Error {
    let (total, capacity) = (used.total(), used.capacity.unwrap_or_default());
    let message = format!(
        "not enough memory: {} is {} bytes short; it needs {total} (weights {}, cache {}, working memory {}) and has {capacity}",
        used.device.name(),
        total - capacity,
        used.weights,
        used.cache,
        used.working(),
    );
    Error::new(ErrorKind::OutOfMemory, message)
}
