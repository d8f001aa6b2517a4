//! Hosts whose GPUs are lavapipe, or the CUDA backend's stand-in driver.

use std::env;
use std::path::PathBuf;

use crate::host::{Host, hosts};

#[cfg(feature = "cuda")]
#[path = "../../../axletree-cuda/tests/stand_in/build.rs"]
mod stand_in;

fn vulkan_tools() -> Option<PathBuf> {
    let tools = env::var_os("AXLETREE_VULKAN_TOOLS").map(PathBuf::from);
    if tools.is_none() {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_VULKAN_TOOLS to what scripts/install-vulkan-tools prints");
        eprintln!("skipped: AXLETREE_VULKAN_TOOLS is not set; see scripts/install-vulkan-tools");
    }
    tools
}

pub fn hosts_on_lavapipe() -> Vec<Host> {
    let Some(tools) = vulkan_tools() else { return Vec::new() };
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

impl Host {
    /// The same host on lavapipe, under the validation layer.
    pub fn validated(mut self) -> Host {
        self.environment.extend([
            ("VK_LAYER_PATH", vulkan_tools().unwrap().join("share/vulkan/explicit_layer.d")),
            ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation".into()),
            ("VK_LOADER_DEBUG", "layer".into()),
            ("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true".into()),
            // naga gives arrays in group memory a stride, which drivers accept.
            ("VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684".into()),
        ]);
        self
    }
}

/// The plugin finds two cards, `Axletree-CUDA0` and `Axletree-CUDA1`, and no other GPU.
#[cfg(feature = "cuda")]
pub fn hosts_on_the_stand_in() -> Vec<Host> {
    static FOLDER: std::sync::LazyLock<Option<PathBuf>> = std::sync::LazyLock::new(|| {
        let library = stand_in::library()?;
        let folder = library.with_extension("driver");
        if std::fs::create_dir(&folder).is_ok() {
            std::os::unix::fs::symlink(library, folder.join("libcuda.so.1")).unwrap();
        }
        Some(folder)
    });
    let mut hosts = hosts();
    let Some(folder) = hosts.first().and_then(|_| FOLDER.as_ref()) else {
        eprintln!("skipped: it needs the hosts and g++");
        return Vec::new();
    };
    for host in &mut hosts {
        host.environment = vec![
            ("LD_LIBRARY_PATH", folder.clone()),
            ("AXLETREE_CUDA_TUNE", "blas=0".into()),
            ("VK_DRIVER_FILES", "absent".into()),
        ];
    }
    hosts
}
