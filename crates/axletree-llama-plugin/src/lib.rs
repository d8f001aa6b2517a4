//! The library that `GGML_BACKEND_PATH` names, which offers Axletree's devices to llama.cpp. See `docs/llama-cpp.md`.

#[cfg(all(unix, any(target_arch = "x86_64", target_arch = "aarch64")))]
axletree_ggml::export_registry!(axletree::registry());
