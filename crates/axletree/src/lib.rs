//! Runs tensor graphs and language models on whatever hardware a machine has.
//!
//! A matrix product on the best device:
//!
//! ```
#![doc = include_str!("../examples/matmul.rs")]
//! ```
//!
//! Language models are in the `llm` module, and the traits for a new backend in [`backend`].

#![forbid(unsafe_code)]

use std::sync::LazyLock;

pub use axletree_core::*;
pub use axletree_cpu::CpuBackend;

/// NVIDIA, AMD and Moore Threads GPUs. This backend has not yet run on one.
#[cfg(feature = "cuda")]
pub mod cuda {
    pub use axletree_cuda::{CudaBackend, CudaDevice, Pinned, Rates, Vendor};
}

/// Apple GPUs through Metal, and others through Vulkan. This backend has not yet run on a GPU.
#[cfg(feature = "wgpu")]
pub mod wgpu {
    pub use axletree_wgpu::{Storage, WgpuBackend, WgpuDevice};
}

/// Converting between F32 values and the block formats of [`DType`].
pub mod quant {
    pub use axletree_quant::{Error, can_decode, can_encode, decode, encode};
}

/// Language and embedding models.
///
/// ```no_run
#[cfg_attr(feature = "hub", doc = include_str!("../examples/generate.rs"))]
/// ```
#[cfg(feature = "llm")]
pub mod llm {
    pub use axletree_llm::*;

    /// Loads a model onto the best devices of the default [`registry`](crate::registry).
    ///
    /// `name` is a GGUF file, a checkpoint folder or, with the `hub` feature, a name on the Hugging Face hub.
    /// Show your users the [notices](Placement::notices) of its placement.
    pub fn load(name: &str, options: &ModelOptions) -> crate::Result<Model> {
        cfg_select! {
            feature = "hub" => Placement::new(crate::registry(), &Hub::default().open(name)?, options)?.load(),
            _ => load_path(name, options),
        }
    }

    /// Like [`load`], for a GGUF file or a checkpoint folder on this machine. It never asks the hub.
    pub fn load_path(path: impl AsRef<std::path::Path>, options: &ModelOptions) -> crate::Result<Model> {
        Placement::new(crate::registry(), &ModelFile::open(path)?, options)?.load()
    }
}

/// Backends in shared libraries: Axletree's plugins, and ggml's stock backends.
#[cfg(feature = "plugins")]
pub mod plugin {
    use std::sync::LazyLock;

    #[doc(hidden)]
    pub use axletree_plugin::inspect_cpu_host;
    pub use axletree_plugin::{Candidate, Fate, Plugins, on_fatal_error};

    /// What the default [`registry`](crate::registry) loads: where it looked, and what became of each library.
    pub fn loaded() -> &'static Plugins {
        static PLUGINS: LazyLock<Plugins> = LazyLock::new(|| {
            let mut plugins = Plugins::new();
            plugins.load_all();
            plugins
        });
        &PLUGINS
    }

    /// A new registry with every built-in backend and these plugins.
    ///
    /// Where two backends see the same hardware, a plugin ranks below our CUDA and above our Metal and Vulkan.
    pub fn registry(plugins: &Plugins) -> crate::Registry {
        crate::built_in(|registry| plugins.register(registry))
    }
}

/// The default registry: every built-in backend and, with the `plugins` feature, every installed plugin.
///
/// It is built on first use. Its backends look for devices only when asked.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        cfg_select! {
            feature = "plugins" => plugin::registry(plugin::loaded()),
            _ => new_registry(),
        }
    });
    &REGISTRY
}

/// A new registry with every built-in backend and no plugin, to which you can add your own.
pub fn new_registry() -> Registry {
    built_in(|registry| registry)
}

fn built_in(add_plugins: impl FnOnce(Registry) -> Registry) -> Registry {
    let registry =
        dirs::cache_dir().map_or_else(Registry::new, |cache| Registry::new().cache_in(cache.join("axletree")));
    #[cfg(feature = "cuda")]
    let registry = cuda::Vendor::ALL.iter().copied().map(cuda::CudaBackend::new).fold(registry, Registry::with);
    // Before the plugins, so that none can take its name.
    let registry = add_plugins(registry.with(CpuBackend::new()));
    cfg_select! {
        feature = "wgpu" => registry.with(wgpu::WgpuBackend::new()),
        _ => registry,
    }
}
