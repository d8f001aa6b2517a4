//! `--gpu-capture`: a recording of one run, for Xcode.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use axletree::llm::Placement;
use axletree::wgpu::WgpuDevice;

use crate::failure::{Failure, Result};

static FILE: OnceLock<PathBuf> = OnceLock::new();

pub(crate) fn request(file: &Path) {
    FILE.get_or_init(|| file.into());
}

/// If a capture was asked for, tells the placement's best Metal device to record its next run.
pub(crate) fn arm(placement: &Placement) -> Result {
    let Some(file) = FILE.get() else { return Ok(()) };
    let gpu = placement.devices().iter().find_map(|used| used.device.downcast::<WgpuDevice>());
    let gpu = gpu.ok_or_else(|| Failure::Error("--gpu-capture needs a Metal device, such as --device MTL0".into()))?;
    Ok(gpu.capture_next(file)?)
}
