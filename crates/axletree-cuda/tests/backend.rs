//! The unchanged backend on a stand-in driver, which runs the shipped PTX and the kernels' source on the CPU.
#![cfg(target_os = "linux")]

mod stand_in;

#[path = "backend/conformance.rs"]
mod conformance;
#[path = "backend/discovery.rs"]
mod discovery;
#[path = "backend/faults.rs"]
mod faults;
#[path = "backend/interpreter.rs"]
mod interpreter;
#[path = "backend/layers.rs"]
mod layers;
#[path = "backend/model.rs"]
mod model;
#[path = "backend/shipped_ptx.rs"]
mod shipped_ptx;
