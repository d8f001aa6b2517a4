//! What the core itself costs, over devices that do nothing.

#[path = "../tests/support/mod.rs"]
mod support;

use axletree_core::{Device, Plan, RunOptions};
use divan::Bencher;
use support::{LAYER_NODES, Transformer, idle_device};

fn main() {
    divan::main();
}

fn devices(count: usize) -> Vec<Device> {
    (0..count).map(|_| idle_device()).collect()
}

/// Places a transformer of about this many nodes on four devices.
#[divan::bench(args = [1_000, 10_000, 100_000], sample_count = 20)]
fn plan(bencher: Bencher, nodes: usize) {
    let devices = devices(4);
    let model = Transformer::new(nodes / LAYER_NODES, &devices).unwrap();
    bencher
        .counter(nodes)
        .with_inputs(|| model.graph.clone())
        .bench_local_values(|graph| Plan::new(graph, &devices).unwrap());
}

/// The first step at a new size, which builds its programs.
#[divan::bench(args = [1_000, 10_000, 100_000], sample_count = 20)]
fn first_step(bencher: Bencher, nodes: usize) {
    let devices = devices(4);
    let model = Transformer::new(nodes / LAYER_NODES, &devices).unwrap();
    let bencher = bencher.counter(nodes).with_inputs(|| model.start(&devices).unwrap());
    bencher.bench_local_refs(|session| model.decode(session, &RunOptions::new()).unwrap());
}

/// Resizes, writes four inputs, runs 32 layers over this many devices, and reads the result.
#[divan::bench(args = [1, 2, 4], sample_count = 1000, sample_size = 20)]
fn cached_decode_step(bencher: Bencher, count: usize) {
    let (devices, options) = (devices(count), RunOptions::new());
    let model = Transformer::new(32, &devices).unwrap();
    let mut session = model.start(&devices).unwrap();
    model.decode(&mut session, &options).unwrap();
    bencher.bench_local(|| model.decode(&mut session, &options).unwrap());
}
