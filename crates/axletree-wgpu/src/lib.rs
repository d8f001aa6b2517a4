//! Axletree's backend for Apple GPUs (Metal, `MTL0`…) and, on other systems, for Vulkan (`Vulkan0`…).
//!
//! Both run the same WGSL kernels through wgpu. Only a few bare calls differ: wrapping host memory, residency, memory
//! figures and capture.
//!
//! **This backend has not run on a GPU, nor on Apple hardware.** It is tested on lavapipe, which is Vulkan on the CPU.
//! For Metal, its Rust is type-checked and its kernels are translated to Metal's language.
//!
//! On macOS, start a program with `AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1`, or set it before any thread starts. Otherwise the
//! system may abandon a long command buffer for "impacting interactivity". A library cannot safely set it.
//!
//! ```
//! use axletree_core::Registry;
//! use axletree_wgpu::{Storage, WgpuBackend};
//!
//! for device in Registry::new().with(WgpuBackend::new()).devices() {
//!     println!("{} can map a file: {}", device.name(), Storage::Mapped.on(&device).is_some());
//! }
//! ```

mod backend;
mod card;
mod codebooks;
mod context;
mod device;
mod executable;
mod fence;
#[cfg(any(target_vendor = "apple", test))]
mod heartbeat;
mod kernel;
mod lower;
mod memory;
#[cfg_attr(target_vendor = "apple", path = "native/metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "native/vulkan.rs")]
mod native;
mod pace;
mod settings;
mod stream;
#[cfg(test)]
mod tests;

pub use backend::WgpuBackend;
pub use device::WgpuDevice;
pub use memory::Storage;

/// Locks a mutex whose data stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
