//! Makes a host that is given no device take either our CPU or an integrated GPU, whichever is faster.
//!
//! Both pass for integrated GPUs, and llama.cpp would split a model over all of those. But it takes none of them
//! where there is a GPU, so the faster passes for that, unless it would then take layers from a real one.

use axletree_core::{Device, DeviceKind, Registry, Trial};

use super::{host, log};
use crate::abi::{Level, device_type};

/// The devices to offer, best first, and whether each has won a trial.
pub(super) fn offered(registry: &Registry) -> Vec<(Device, bool)> {
    let ranked = match host_has_its_own() {
        true => registry.ranked().into_iter().map(|device| (device, None)).collect(),
        false => Trial::rank(registry),
    };
    for (device, trial) in &ranked {
        match trial {
            Some(Ok(trial)) => log(Level::Info, format_args!("{}: {trial}", device.name())),
            Some(Err(error)) => log(Level::Warning, format_args!("{} could not be timed: {error}", device.name())),
            None => {}
        }
    }
    let has_trials = ranked.iter().any(|(_, trial)| trial.is_some());
    let ranked = ranked.into_iter().enumerate().map(|(rank, (device, trial))| {
        (device, has_trials && rank == 0 || matches!(trial, Some(Ok(trial)) if trial.favours_gpu()))
    });
    ranked.chain(registry.devices_of_kind(DeviceKind::Accelerator).into_iter().map(|device| (device, false))).collect()
}

/// Whether the host would take a GPU of another backend's, and none of our integrated ones beside it.
pub(super) fn host_has_its_own() -> bool {
    // From API 3 on, llama.cpp keeps to the first backend that has an integrated GPU.
    let keeps_to_first = host().geometry.api_version >= 3;
    let types = host().device_types(|backend| !["Axletree", "RPC"].contains(&backend));
    types.contains(&device_type::GPU) || keeps_to_first && types.contains(&device_type::INTEGRATED_GPU)
}
