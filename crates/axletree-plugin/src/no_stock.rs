//! What stands for ggml's stock backends on the systems where they cannot be loaded.

use std::path::{Path, PathBuf};

pub(crate) use axletree_abi::Imported as StockBackend;
use axletree_core::{Device, Error, ErrorKind, Result};

pub(crate) enum StockLibrary {}

impl StockLibrary {
    pub(crate) unsafe fn open(_: &Path) -> Result<StockLibrary> {
        Err(Error::new(ErrorKind::Unsupported, "ggml's backends load only on x86-64 and AArch64"))
    }

    pub(crate) fn score(&self) -> Option<u32> {
        match *self {}
    }

    pub(crate) fn backend(&self) -> Result<StockBackend> {
        match *self {}
    }

    pub(crate) fn connect(&self, _: &str) -> Result<StockBackend> {
        match *self {}
    }
}

pub(crate) fn on_fatal_error(_: impl Fn(&Error)) {}

pub(crate) fn inspect_cpu_host(_: &Path, _: &Device) -> Result<PathBuf> {
    Err(Error::new(ErrorKind::Unsupported, "Axletree is a ggml program's CPU backend only on x86-64 and AArch64"))
}
