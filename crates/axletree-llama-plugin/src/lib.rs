//! The library that offers Axletree's devices to llama.cpp as `libggml-axletree.so`, and is its CPU backend as
//! `libggml-cpu-axletree.so`. See `docs/llama-cpp.md`.

#![cfg(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64")))]

use axletree_core::Registry;
use axletree_cpu::CpuBackend;

/// The host loads its own backends, so only ours are offered. They rank as in `axletree::new_registry`.
fn built_in() -> Registry {
    let registry =
        dirs::cache_dir().map_or_else(Registry::new, |cache| Registry::new().cache_in(cache.join("axletree")));
    #[cfg(feature = "cuda")]
    let registry =
        axletree_cuda::Vendor::ALL.iter().copied().map(axletree_cuda::CudaBackend::new).fold(registry, Registry::with);
    let registry = registry.with(CpuBackend::new());
    cfg_select! {
        feature = "wgpu" => registry.with(axletree_wgpu::WgpuBackend::new()),
        _ => registry,
    }
}

// One build runs on every machine.
axletree_ggml::export_registry!(&built_in(), score = 1, cpu = Registry::new().with(CpuBackend::new()).device("CPU"));
