//! Any backend can be a llama.cpp plugin. This one offers two simulated GPUs, `Axletree-SIM0` and `Axletree-SIM1`,
//! and `Axletree-SIM2`, whose second run fails.

#![cfg(all(unix, any(target_arch = "x86_64", target_arch = "aarch64")))]

use axletree::Registry;
use axletree_conformance::{Fault, Simulator, SimulatorOptions};

fn registry() -> Registry {
    let gpus = ["SIM0", "SIM1", "SIM2"].map(|name| Simulator::new(name, SimulatorOptions::default().pinned(true)));
    gpus[2].fail(Fault::Run, 1);
    Registry::new().with(Simulator::backend("SIM", &gpus))
}

axletree_ggml::export_registry!(&registry());
