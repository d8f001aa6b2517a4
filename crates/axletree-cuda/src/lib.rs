//! Axletree's backend for NVIDIA (CUDA), AMD (HIP) and Moore Threads (MUSA) GPUs.
//!
//! Nothing is linked: the vendor's driver is opened when devices are first listed. On NVIDIA the driver alone is
//! enough. The other two compile the same kernels at first use.
//!
//! **This backend has not run on a GPU.** It is tested on a stand-in driver that runs the kernels' source on the CPU,
//! and by compiling them for NVIDIA and AMD cards. Nothing specific to MUSA has been tested.
//!
//! ```
//! use axletree_core::Registry;
//! use axletree_cuda::{CudaBackend, Vendor};
//!
//! let registry = Registry::new().with(CudaBackend::new(Vendor::Nvidia));
//! match registry.device("CUDA0") {
//!     Ok(device) => println!("{}: {:?} bytes free", device.info().description, device.free_memory()),
//!     Err(reason) => println!("{reason}"),
//! }
//! ```

mod backend;
mod blas;
mod compiler;
mod context;
mod device;
mod driver;
mod engine;
mod executable;
mod fence;
mod gpu;
mod library;
mod lower;
mod measure;
mod memory;
mod modules;
mod peer;
mod pinned;
mod repack;
mod rocblas;
mod source;
mod stream;
#[doc(hidden)]
pub mod tooling;
mod tuning;
mod vendor;

pub use backend::CudaBackend;
pub use device::CudaDevice;
pub use measure::Rates;
pub use pinned::Pinned;
pub use vendor::Vendor;

/// Locks a mutex whose data stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
