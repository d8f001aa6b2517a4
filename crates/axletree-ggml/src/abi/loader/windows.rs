//! The dynamic loader of Windows.

use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use libloading::os::windows::LOAD_WITH_ALTERED_SEARCH_PATH;
pub(super) use libloading::os::windows::Library as Module;

/// A CPU backend's file is named with this, its variant, and [`SUFFIX`].
pub(crate) const CPU_PREFIX: &str = "ggml-cpu";
pub(crate) const SUFFIX: &str = ".dll";
pub(crate) const BASE_NAMES: &[&str] = &["ggml-base.dll", "libggml-base.dll"];
pub(super) const STATIC_REMEDY: &str = "a static build cannot be used; take one with ggml-base.dll";

// The flags of `GetModuleHandleExW`.
const PIN: u32 = 1;
const UNCHANGED_REFCOUNT: u32 = 2;
const FROM_ADDRESS: u32 = 4;

#[link(name = "kernel32")]
unsafe extern "system" {
    fn GetModuleHandleExW(flags: u32, address: *const c_void, module: &mut isize) -> i32;
    fn GetModuleFileNameW(module: isize, name: *mut u16, capacity: u32) -> u32;
}

/// What the file depends on is sought beside it first.
///
/// # Safety
/// Loading runs the file's code.
pub(super) unsafe fn open(path: &Path, is_for_good: bool) -> Result<Module, libloading::Error> {
    // SAFETY: the caller vouches for the file.
    let module = unsafe { Module::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH) }?;
    if is_for_good {
        module.pin()?;
    }
    Ok(module)
}

/// A handle searches only its own library. Windows binds by name, so the base that it uses is the first one loaded.
pub(super) fn with_dependencies(module: Module) -> Vec<Module> {
    std::iter::once(module).chain(BASE_NAMES.iter().find_map(|name| Module::open_already_loaded(name).ok())).collect()
}

pub(super) fn module_holding(code: *const c_void) -> Module {
    match handle(code, 0) {
        // SAFETY: the handle is ours to close.
        Some(handle) => unsafe { Module::from_raw(handle) },
        None => Module::this().expect("a program has a handle to itself"),
    }
}

pub(crate) fn keep_loaded(code: *const c_void) {
    handle(code, PIN);
}

pub(crate) fn file_holding(code: *const c_void) -> Option<PathBuf> {
    const LONGEST_PATH: u32 = 1 << 15;
    let mut name = vec![0; LONGEST_PATH as usize];
    // SAFETY: the buffer has this capacity.
    let len = unsafe { GetModuleFileNameW(handle(code, UNCHANGED_REFCOUNT)?, name.as_mut_ptr(), LONGEST_PATH) };
    (len > 0).then(|| OsString::from_wide(&name[..len as usize]).into())
}

fn handle(code: *const c_void, flags: u32) -> Option<isize> {
    let mut module = 0;
    // SAFETY: it takes any address.
    (unsafe { GetModuleHandleExW(FROM_ADDRESS | flags, code, &mut module) } != 0).then_some(module)
}
