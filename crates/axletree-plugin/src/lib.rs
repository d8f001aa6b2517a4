//! Backends in shared libraries.
//!
//! [`Plugins`] finds, scores and loads them: Axletree's own plugins, and ggml's stock backends.
//! [`export_backend!`] turns a Rust backend into a plugin.

mod candidate;
mod export;
mod library;
mod names;
mod plugins;
#[cfg_attr(not(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64"))), path = "no_stock.rs")]
mod stock;

pub use candidate::{Candidate, Fate};
#[doc(hidden)]
pub use export::support as __support;
pub use plugins::Plugins;

/// Sets what is called when a stock ggml library is about to abort the process, as it does when an RPC server dies.
///
/// The error names the device or the server. The hook may be called on any thread and must not use stock devices. It
/// may end the process its own way; if it returns, ggml aborts. Without a hook, the error is written to stderr.
pub fn on_fatal_error(hook: impl Fn(&axletree_core::Error) + Send + Sync + 'static) {
    stock::on_fatal_error(hook);
}

/// For the `axletree` command, and no part of the stable interface: the stock CPU library that would stand behind
/// ours in a ggml program's folder, or why the program would not use ours. The folder's libraries are run.
#[doc(hidden)]
pub fn inspect_cpu_host(
    folder: &std::path::Path,
    cpu: &axletree_core::Device,
) -> axletree_core::Result<std::path::PathBuf> {
    stock::inspect_cpu_host(folder, cpu)
}
