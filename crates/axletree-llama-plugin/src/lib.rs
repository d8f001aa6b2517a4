//! The library that offers Axletree's devices to llama.cpp as `libggml-axletree.so`, and is its CPU backend as
//! `libggml-cpu-axletree.so`. See `docs/llama-cpp.md`.

// The host loads its own backends, so only the built-in ones are offered. One build runs on every machine.
#[cfg(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64")))]
axletree_ggml::export_registry!(
    &axletree::new_registry(),
    score = 1,
    cpu = axletree::Registry::new().with(axletree::CpuBackend::new()).device("CPU")
);
