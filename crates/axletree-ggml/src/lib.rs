//! Axletree's side of ggml's backend ABI.
//!
//! [`export_registry!`] turns a `cdylib` into a plugin that unmodified llama.cpp can load. Neither ggml's headers nor
//! its libraries are needed to build: the host's layout is measured when the plugin is loaded.

#![cfg(all(unix, any(target_arch = "x86_64", target_arch = "aarch64")))]

mod abi;
mod export;
mod ops;

#[doc(hidden)]
pub use export::initialize;
