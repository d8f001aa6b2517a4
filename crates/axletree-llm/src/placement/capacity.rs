//! How many bytes each device may be given. A device is asked only when it is about to be used, and only once.

use std::cell::RefCell;

use axletree_core::{Device, Error, Registry, Result};

use crate::ModelOptions;

/// A GPU's driver needs some of the free memory for code and command buffers: a sixteenth, up to this.
const MAX_DRIVER_BYTES: u64 = 256 << 20;

pub(super) struct Capacities {
    budgets: Vec<(Device, u64)>,
    answers: RefCell<Vec<(Device, Result<Option<u64>>)>>,
}

impl Capacities {
    pub(super) fn new(registry: &Registry, options: &ModelOptions) -> Result<Capacities> {
        let budgets = options.budgets.iter().map(|(name, bytes)| Ok((registry.device(name)?, *bytes)));
        Ok(Capacities { budgets: budgets.collect::<Result<_>>()?, answers: RefCell::default() })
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

    /// The devices that could not be asked, and why.
    pub(super) fn failures(&self) -> Vec<(Device, Error)> {
        self.answers
            .borrow()
            .iter()
            .filter_map(|(device, answer)| Some((device.clone(), answer.clone().err()?)))
            .collect()
    }

    fn ask(&self, device: &Device) -> Result<Option<u64>> {
        let is_host = device.buffer_type().info().is_host;
        let free = device.free_memory()?.or(device.info().total_memory);
        let usable = free.map(|free| if is_host { free } else { free - (free / 16).min(MAX_DRIVER_BYTES) });
        Ok(self.budget(device).into_iter().chain(usable).min())
    }
}
