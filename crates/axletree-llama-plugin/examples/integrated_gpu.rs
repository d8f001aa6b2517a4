//! Our CPU beside a simulated integrated GPU, `Axletree-SIM0`, to test which of them a host takes.
//!
//! The trial between them is taken from the folder that `TRIAL_FOLDER` names, where this first notes that the GPU runs
//! at `TRIAL_SPEED` times the CPU's speed.

use std::env;

use axletree_conformance::{Simulator, SimulatorOptions};
use axletree_core::{DeviceKind, Registry, Trial};
use axletree_cpu::CpuBackend;

fn registry() -> Registry {
    let gpu = Simulator::new("SIM0", SimulatorOptions::default().kind(DeviceKind::IntegratedGpu));
    let registry = Registry::new().with(Simulator::backend("SIM", &[gpu])).with(CpuBackend::new());
    let (folder, speed) = (env::var("TRIAL_FOLDER").unwrap(), env::var("TRIAL_SPEED").unwrap().parse().unwrap());
    let [gpu, cpu] = ["SIM0", "CPU"].map(|name| registry.device(name).unwrap());
    Trial { generation: speed, prompt: speed }.keep(&gpu, &cpu, folder.as_ref()).unwrap();
    registry.cache_in(folder)
}

#[cfg(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64")))]
axletree_ggml::export_registry!(&registry(), score = 1);
