//! Our Vulkan backend under llama.cpp, and our CPU backend beside llama.cpp's Vulkan one, on lavapipe.

use std::env;
use std::path::PathBuf;

use crate::host::{Host, hosts, plugin, work_of};
use crate::run::{Rounding, Run};

fn hosts_on_lavapipe() -> Vec<Host> {
    let Some(tools) = env::var_os("AXLETREE_VULKAN_TOOLS").map(PathBuf::from) else {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_VULKAN_TOOLS to what scripts/install-vulkan-tools prints");
        eprintln!("skipped: AXLETREE_VULKAN_TOOLS is not set; see scripts/install-vulkan-tools");
        return Vec::new();
    };
    let mut hosts = hosts();
    for host in &mut hosts {
        host.environment = vec![
            ("LD_LIBRARY_PATH", tools.join("loader")),
            ("VK_DRIVER_FILES", tools.join("share/vulkan/icd.d/lvp_icd.x86_64.json")),
            // Both spare lavapipe much compiling.
            ("GALLIVM_PERF", "nopt".into()),
            ("AXLETREE_WGPU_DISABLE", "matrices".into()),
        ];
    }
    hosts
}

#[test]
fn experts_run_repacked_beside_a_stock_gpu() {
    // One host will do, since lavapipe takes long over each one's shaders.
    if let Some(mut host) = hosts_on_lavapipe().into_iter().find(|host| host.name == "llama") {
        // Stock passes over a software device unless it is named, and would borrow it for the prompt's experts.
        host.environment.extend([("GGML_VK_VISIBLE_DEVICES", "0".into()), ("GGML_OP_OFFLOAD_MIN_BATCH", "999".into())]);
        let model = "qwen3moe-quantized";
        let stock = Run::stock(&host, model, &["flash=0", "devices=Vulkan0", "experts=CPU"]);
        let run = Run::new(&host, Some(&plugin()), model, &["flash=0", "devices=Vulkan0,Axletree", "experts=Axletree"]);
        let elsewhere = run.assert_matches(&stock, Rounding::EightBits).ops_elsewhere();
        assert!(elsewhere.contains(&"MUL_MAT") && !elsewhere.contains(&"MUL_MAT_ID"), "{elsewhere:?}");
        assert!(run.log.contains("## SPLIT #1: Vulkan0") && work_of("Axletree", &run.log)[0] > 0);
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn whole_graphs_run_on_lavapipe() {
    let plugin = crate::host::built("examples/libsoftware_gpu.so");
    for host in hosts_on_lavapipe() {
        for (model, options, rounding) in [
            ("llama-f16", ["flash=0", "scenario=shift"], Rounding::F16),
            ("llama-quantized", ["flash=1", "cache=q8_0"], Rounding::EightBits),
        ] {
            let ours = Run::new(&host, Some(&plugin), model, &[options[0], options[1], "devices=Axletree-Vulkan0"]);
            ours.assert_matches(&Run::stock(&host, model, &options), rounding).assert_whole();
            assert!(work_of("Axletree-Vulkan0", &ours.log)[0] > 0);
        }
    }
}
