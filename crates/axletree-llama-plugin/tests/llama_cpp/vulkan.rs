//! Our Vulkan backend under llama.cpp, and our CPU backend beside llama.cpp's Vulkan one, on lavapipe.

use crate::drivers::hosts_on_lavapipe;
use crate::host::{Host, plugin, work_of};
use crate::run::{Rounding, Run};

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

#[cfg(feature = "wgpu")]
#[test]
fn a_model_runs_from_its_mapped_file_with_no_private_copy() {
    let plugin = crate::host::built("examples/libsoftware_gpu.so");
    // The hosts map files alike.
    if let Some(host) = hosts_on_lavapipe().into_iter().map(Host::validated).next() {
        let (model, folder) = (host.model("llama-quantized"), tempfile::tempdir().unwrap());
        // The file holds no weights until after it has been loaded.
        let mut hollow = std::fs::read(&model).unwrap();
        hollow[64 << 10..].fill(0);
        std::fs::write(folder.path().join("hollow.gguf"), hollow).unwrap();
        let (name, overwrite) = (folder.path().join("hollow"), format!("overwrite={}", model.display()));
        let options = ["prompt=3", "steps=1", "devices=Axletree-Vulkan0", &overwrite];
        let ours = Run::new(&host, Some(&plugin), name.to_str().unwrap(), &options);
        ours.assert_matches(&Run::stock(&host, "llama-quantized", &options[..2]), Rounding::EightBits);
        ours.assert_whole().assert_validated();
        let log = crate::host::printed(host.command("interfaces", Some(&plugin)).arg("Axletree-Vulkan0"));
        assert!(log.contains("mapped a file") && !log.contains("Validation Error"), "{log}");
    }
}
