//! The CPU backend.
//!
//! Kernels are written once over a small set of vector operations and compiled for each instruction tier; the best
//! tier that the CPU runs is chosen at run time. Weights are repacked as they are written, so that each vector lane
//! holds one row.

mod affinity;
mod buffer;
mod compile;
mod device;
mod isa;
mod kernels;
mod limits;
mod ops;
#[cfg_attr(target_os = "linux", path = "os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "os/other.rs")]
mod os;
mod pack;
mod pool;
mod stream;
mod sync;
mod threads;
mod tier;
mod view;

pub use device::CpuBackend;
