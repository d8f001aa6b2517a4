//! How many bytes each device may be given. A device is asked only when it is about to be used, and only once.

use std::cell::{OnceCell, RefCell};

use axletree_core::{Device, Error, Registry, Result};

use super::DeviceUse;
use super::request;
use super::trials::Trials;
use crate::ModelOptions;

/// A GPU's driver needs some of the free memory for code and command buffers: a sixteenth, up to this.
const MAX_DRIVER_BYTES: u64 = 256 << 20;

pub(super) struct Capacities {
    budgets: Vec<(Device, u64)>,
    answers: RefCell<Vec<(Device, Result<Option<u64>>)>>,
    trials: Trials,
    cpu: Device,
    host_memory: OnceCell<Option<u64>>,
}

impl Capacities {
    pub(super) fn new(registry: &Registry, options: &ModelOptions) -> Result<Capacities> {
        let budgets = options.budgets.iter().map(|(name, bytes)| Ok((registry.device(name)?, *bytes)));
        let (budgets, cpu) = (budgets.collect::<Result<_>>()?, request::cpu(registry)?);
        let trials = Trials::new(registry, options, &cpu);
        let answers = RefCell::new(trials.losers().map(|(device, reason)| (device, Err(reason))).collect());
        Ok(Capacities { budgets, answers, trials, cpu, host_memory: OnceCell::new() })
    }

    /// `None` if there is no known limit.
    pub(super) fn of(&self, device: &Device) -> Result<Option<u64>> {
        let mut answers = self.answers.borrow_mut();
        let index = answers.iter().position(|(known, _)| known == device).unwrap_or_else(|| {
            answers.push((device.clone(), self.ask(device)));
            answers.len() - 1
        });
        answers[index].1.clone()
    }

    pub(super) fn budget(&self, device: &Device) -> Option<u64> {
        self.budgets.iter().filter(|(limited, _)| limited == device).map(|&(_, bytes)| bytes).min()
    }

    /// For an integrated GPU: the most that it and the CPU may be given together.
    pub(super) fn shared_with_cpu(&self, device: &Device) -> Option<u64> {
        device.memory_beside(&self.cpu).and_then(|own| Some(own + self.host_memory()?))
    }

    /// Takes out of the CPU's capacity what integrated GPUs hold of its memory.
    pub(super) fn count_shared_once(&self, uses: &mut [DeviceUse]) {
        let of_host = |used: &DeviceUse| Some(used.total().saturating_sub(used.device.memory_beside(&self.cpu)?));
        let Some(taken) = uses.iter().filter_map(of_host).reduce(u64::saturating_add) else { return };
        for used in uses.iter_mut().filter(|used| used.device == self.cpu) {
            let left = self.host_memory().map(|free| free.saturating_sub(taken));
            used.capacity = used.capacity.into_iter().chain(left).min();
        }
    }

    /// The devices that are not to be used, and why.
    pub(super) fn failures(&self) -> Vec<(Device, Error)> {
        self.answers
            .borrow()
            .iter()
            .filter_map(|(device, answer)| Some((device.clone(), answer.clone().err()?)))
            .collect()
    }

    fn host_memory(&self) -> Option<u64> {
        *self.host_memory.get_or_init(|| usable(&self.cpu).ok()?)
    }

    fn ask(&self, device: &Device) -> Result<Option<u64>> {
        let usable = usable(device)?;
        self.trials.check(device)?;
        Ok(self.budget(device).into_iter().chain(usable).min())
    }
}

fn usable(device: &Device) -> Result<Option<u64>> {
    let is_host = device.buffer_type().info().is_host;
    let free = device.free_memory()?.or(device.info().total_memory);
    Ok(free.map(|free| if is_host { free } else { free - (free / 16).min(MAX_DRIVER_BYTES) }))
}
