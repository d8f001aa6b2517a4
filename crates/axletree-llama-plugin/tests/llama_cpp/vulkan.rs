//! The Vulkan and Metal backend under llama.cpp, on lavapipe.

use std::env;
use std::path::PathBuf;

use crate::host::{built, hosts, work_of};
use crate::run::{Rounding, Run};

#[test]
fn whole_graphs_run_on_lavapipe() {
    let Some(tools) = env::var_os("AXLETREE_VULKAN_TOOLS").map(PathBuf::from) else {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_VULKAN_TOOLS to what scripts/install-vulkan-tools prints");
        return eprintln!("skipped: AXLETREE_VULKAN_TOOLS is not set; see scripts/install-vulkan-tools");
    };
    let plugin = built("examples/libsoftware_gpu.so");
    for mut host in hosts() {
        host.environment = vec![
            ("LD_LIBRARY_PATH", tools.join("loader")),
            ("VK_DRIVER_FILES", tools.join("share/vulkan/icd.d/lvp_icd.x86_64.json")),
            // Both spare lavapipe much compiling.
            ("GALLIVM_PERF", "nopt".into()),
            ("AXLETREE_WGPU_DISABLE", "matrices".into()),
        ];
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
