//! What this repository's own commands and tests need. It is no part of the stable interface.

use std::path::{Path, PathBuf};

use axletree_core::Result;

use crate::backend::Paths;
use crate::compiler::Compiler;
use crate::engine::Engine;
use crate::source::{self, Module, Sources};
use crate::{CudaBackend, CudaDevice, Vendor};

/// The backend with these files as the vendor's driver, compiler and BLAS, this kernel cache, and these settings.
///
/// # Safety
/// Each file must be the library that it is said to be, or be absent.
pub unsafe fn backend(vendor: Vendor, libraries: [PathBuf; 3], cache: PathBuf, tuning: &str) -> CudaBackend {
    let [driver, compiler, blas] = libraries.map(Some);
    CudaBackend::with(vendor, Paths { driver, compiler, blas, cache: Some(cache), kernels: None }, tuning)
}

/// Whether prefill uses our tensor-core kernels, and the vendor's BLAS library. This runs the self-test.
pub fn fast_paths(device: &CudaDevice) -> Result<[bool; 2]> {
    device.abilities().map(|abilities| [abilities.tensor_cores, abilities.blas])
}

/// The capabilities that PTX is embedded for.
pub const PTX_TARGETS: [u32; 3] = source::PTX_TARGETS;

/// The name of each module and the text that it is compiled from.
pub fn modules(tensor_cores: bool) -> Vec<(&'static str, String)> {
    Module::all(&Engine::ALL[..if tensor_cores { Engine::ALL.len() } else { 1 }])
        .into_iter()
        .map(|module| (module.name(), module.text()))
        .collect()
}

/// Compiles the wanted modules for an architecture such as `sm_80` or `gfx1100`, and gives each one's name and code.
///
/// # Safety
/// `library` must be the vendor's run-time compiler.
pub unsafe fn compile(
    vendor: Vendor,
    library: &Path,
    architecture: &str,
    warp_size: usize,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let (compiler, sources) = (Compiler::open(vendor, Some(library))?, Sources::built_in());
    let compile = |module: Module| Ok((module.name(), compiler.compile(&sources, module, architecture, warp_size)?));
    let engines = match (vendor, Engine::of(architecture, warp_size)) {
        (Vendor::Nvidia, Some(engine)) => vec![engine],
        (Vendor::Amd, Some(engine)) => vec![Engine::Dp4a, engine],
        _ => vec![Engine::Dp4a],
    };
    Module::all(&engines).into_iter().filter(|module| is_wanted(module.name())).map(compile).collect()
}

/// The file to embed, from what [`compile`] gave.
pub fn archive(modules: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = Sources::built_in().fingerprint("").into_bytes();
    bytes.push(0);
    modules.iter().for_each(|(_, ptx)| bytes.extend(ptx));
    miniz_oxide::deflate::compress_to_vec_zlib(&bytes, 9)
}

/// Each module's name and embedded PTX, unless the source has changed since. NVRTC's output varies from run to run, so
/// comparing the PTX itself would not tell.
pub fn embedded(target: u32) -> Option<Vec<(&'static str, Vec<u8>)>> {
    let archive = source::archive(target);
    let is_fresh = archive.starts_with(Sources::built_in().fingerprint("").as_bytes());
    is_fresh.then(|| source::entries(target, &archive).map(|(module, ptx)| (module.name(), ptx.to_vec())).collect())
}

/// Where `scripts/install-gpu-tools` puts the vendors' compilers and headers.
pub fn tools_folder() -> PathBuf {
    let usual = || std::env::home_dir().unwrap_or_default().join(".cache/axletree-gpu");
    std::env::var_os("AXLETREE_GPU_TOOLS").map_or_else(usual, PathBuf::from)
}
