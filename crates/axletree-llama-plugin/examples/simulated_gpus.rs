//! Any backend can be a llama.cpp plugin. This one offers two simulated GPUs, `Axletree-SIM0` and `Axletree-SIM1`,
//! and `Axletree-SIM2`, whose second run fails. All are worth borrowing for a prompt's experts.

use axletree_conformance::{Fault, Simulator, SimulatorOptions};
use axletree_core::backend::Backend;
use axletree_core::{Node, Op, Support};

fn backend() -> impl Backend {
    let supports = |node: &Node| match node.op() {
        Op::MatMulId if node.output().layout.shape()[2] > 1 => Support::Offload,
        _ => Support::Yes,
    };
    let gpus =
        ["SIM0", "SIM1", "SIM2"].map(|name| Simulator::new(name, SimulatorOptions::default().supports(supports)));
    gpus[2].fail(Fault::Run, 1);
    Simulator::backend("SIM", &gpus)
}

axletree_plugin::export_backend!(backend());
