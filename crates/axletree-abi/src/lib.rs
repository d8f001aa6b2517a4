//! Axletree's stable C plugin ABI, which `include/axletree.h` describes.
//!
//! [`import`] turns a plugin's tables into a [`Backend`](axletree_core::backend::Backend). The other direction is
//! `axletree_plugin::export_backend!`. No panic crosses the boundary either way.

mod export;
mod import;
mod message;
mod node;
mod raw;
mod sized;

use axletree_core::{DeviceKind, Error, ErrorKind};
#[doc(hidden)]
pub use export::export;
pub use import::{Imported, Init, import};

/// The major and minor version of the ABI. A plugin loads if its major version is the same.
pub const VERSION: (u32, u32) = (raw::AXLETREE_ABI_MAJOR, raw::AXLETREE_ABI_MINOR);

const KINDS: [(u32, DeviceKind); 5] = [
    (raw::AXLETREE_KIND_GPU, DeviceKind::Gpu),
    (raw::AXLETREE_KIND_INTEGRATED_GPU, DeviceKind::IntegratedGpu),
    (raw::AXLETREE_KIND_CPU, DeviceKind::Cpu),
    (raw::AXLETREE_KIND_ACCELERATOR, DeviceKind::Accelerator),
    (raw::AXLETREE_KIND_SOFTWARE, DeviceKind::Software),
];

fn mismatch(plugin: (u32, u32), host: (u32, u32)) -> Error {
    let [plugin, host] = [plugin, host].map(|(major, minor)| format!("{major}.{minor}"));
    let remedy = "use a build of the plugin for this Axletree";
    Error::new(ErrorKind::Unsupported, format_args!("the plugin has ABI {plugin}, but Axletree has {host}; {remedy}"))
}
