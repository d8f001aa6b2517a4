//! The dynamic loader of Linux and macOS.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) use libloading::os::unix::Library as Module;

/// A CPU backend's file is named with this, its variant, and [`SUFFIX`].
pub(crate) const CPU_PREFIX: &str = "libggml-cpu";
/// On macOS too.
pub(crate) const SUFFIX: &str = ".so";
pub(crate) const BASE_NAMES: &[&str] = &["libggml-base.so", "libggml-base.so.0", "libggml-base.so.1"];
pub(super) const STATIC_REMEDY: &str = "a static build must be linked with -rdynamic";

/// # Safety
/// Loading runs the file's code.
pub(super) unsafe fn open(path: &Path, is_for_good: bool) -> Result<Module, libloading::Error> {
    let lifetime = if is_for_good { libc::RTLD_NODELETE } else { 0 };
    // SAFETY: the caller vouches for the file.
    unsafe { Module::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL | lifetime) }
}

/// A handle already searches what its library depends on.
pub(super) fn with_dependencies(module: Module) -> Vec<Module> {
    vec![module]
}

pub(super) fn module_holding(code: *const c_void) -> Module {
    reopen(code, 0).unwrap_or_else(Module::this)
}

pub(crate) fn keep_loaded(code: *const c_void) {
    std::mem::forget(reopen(code, libc::RTLD_NODELETE));
}

fn reopen(code: *const c_void, flags: c_int) -> Option<Module> {
    // SAFETY: reopening a loaded file runs no code.
    unsafe { Module::open(Some(file_holding(code)?), libc::RTLD_LAZY | libc::RTLD_NOLOAD | flags) }.ok()
}

pub(crate) fn file_holding(code: *const c_void) -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and names a loaded file.
    unsafe {
        libc::dladdr(code, info.as_mut_ptr());
        let path = info.assume_init().dli_fname;
        (!path.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).into())
    }
}
