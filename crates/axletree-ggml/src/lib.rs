//! Axletree's side of ggml's backend ABI, in both directions.
//!
//! `StockLibrary` makes one of ggml's own backend libraries, or a server behind its RPC backend, an Axletree
//! backend. The other direction, an Axletree backend inside llama.cpp, is offered by the `axletree-plugin` crate.
//! Neither ggml's headers nor its libraries are needed to build: their layout is measured when they are loaded.

#![cfg(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64")))]

mod abi;
mod export;
mod import;
mod ops;

#[doc(hidden)]
pub use export::cpu::{as_cpu_backend, inspect as inspect_cpu_host};
#[doc(hidden)]
pub use export::initialize;
pub use import::{StockBackend, StockLibrary, on_fatal_error};
