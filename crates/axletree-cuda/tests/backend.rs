//! The unchanged backend on a stand-in driver, which runs the kernels' own source on the CPU.
#![cfg(target_os = "linux")]

mod stand_in;

#[path = "backend/conformance.rs"]
mod conformance;
#[path = "backend/discovery.rs"]
mod discovery;
#[path = "backend/faults.rs"]
mod faults;
#[path = "backend/model.rs"]
mod model;
