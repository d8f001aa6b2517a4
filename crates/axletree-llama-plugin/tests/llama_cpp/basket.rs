//! The models that people run, cut down, are whole on our GPU backends and give the stock CPU backend's logits.

use std::path::Path;

use crate::host::{Host, work_of};
use crate::run::{Rounding, Run};

/// Between them they have every op of the rest. CI has time for no more.
const SAMPLE: [&str; 3] = ["qwen35moe-iq3_xxs", "deepseek2", "granitehybrid"];
const REST: [&str; 8] =
    ["llama-q4_k", "llama-iq3_s", "llama-iq2_xs", "gemma3", "qwen35", "qwen35moe", "gpt-oss", "lfm2"];

/// Runs each model in the first host that knows all of them. `AXLETREE_TEST_MODEL` picks one.
fn check(hosts: Vec<Host>, plugin: &Path, device: &str, models: &[&str], look: impl Fn(&Run)) {
    if hosts.is_empty() {
        return;
    }
    let host = hosts.into_iter().find(|host| host.knows("qwen35moe-quantized")).expect("no host is recent enough");
    let only = std::env::var("AXLETREE_TEST_MODEL").ok();
    for model in models.iter().filter(|&model| only.as_ref().is_none_or(|only| only == model)) {
        // The prompt is long enough for the kernels of large batches.
        let (model, options) = (format!("basket-{model}"), ["prompt=18", "steps=2", &format!("devices={device}")]);
        let ours = Run::new(&host, Some(plugin), &model, &options);
        let declined: Vec<_> = ours.log.lines().filter(|line| line.contains(&format!("{device} leaves"))).collect();
        assert!(declined.is_empty() && work_of(device, &ours.log)[0] > 0, "{model}: {declined:#?}");
        look(ours.assert_matches(&Run::stock(&host, &model, &options[..2]), Rounding::EightBits).assert_whole());
    }
}

#[cfg(feature = "cuda")]
fn on_the_stand_in(models: &[&str]) {
    check(crate::drivers::hosts_on_the_stand_in(), &crate::host::plugin(), "Axletree-CUDA0", models, |_| {});
}

#[cfg(feature = "wgpu")]
fn on_lavapipe(models: &[&str]) {
    let hosts = crate::drivers::hosts_on_lavapipe().into_iter().map(Host::validated).collect();
    check(hosts, &crate::host::built("examples/libsoftware_gpu.so"), "Axletree-Vulkan0", models, Run::assert_validated);
}

#[cfg(feature = "cuda")]
#[test]
fn a_sample_on_the_stand_in() {
    on_the_stand_in(&SAMPLE);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "slow"]
fn the_rest_on_the_stand_in() {
    on_the_stand_in(&REST);
}

#[cfg(feature = "wgpu")]
#[test]
fn a_sample_on_lavapipe() {
    on_lavapipe(&SAMPLE);
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "slow"]
fn the_rest_on_lavapipe() {
    on_lavapipe(&REST);
}
