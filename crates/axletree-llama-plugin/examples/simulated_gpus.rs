//! Any backend can be a llama.cpp plugin. This one offers two simulated GPUs, `Axletree-SIM0` and `Axletree-SIM1`,
//! and `Axletree-SIM2`, whose second run fails.

use axletree::backend::Backend;
use axletree_conformance::{Fault, Simulator, SimulatorOptions};

fn backend() -> impl Backend {
    let gpus = ["SIM0", "SIM1", "SIM2"].map(|name| Simulator::new(name, SimulatorOptions::default().pinned(true)));
    gpus[2].fail(Fault::Run, 1);
    Simulator::backend("SIM", &gpus)
}

axletree_plugin::export_backend!(backend());
