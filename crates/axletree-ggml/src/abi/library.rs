//! Finds ggml's functions by name.

use std::ffi::c_void;
#[cfg(unix)]
use std::path::{Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};
#[cfg(unix)]
use libloading::os::unix as system;
#[cfg(windows)]
use libloading::os::windows as system;

/// A loaded library, with those that it depends on.
pub(crate) struct Library(system::Library);

#[cfg(unix)]
impl Library {
    /// The library that holds this code, or else the program itself.
    ///
    /// A host that was opened privately, as by Python's ctypes, is visible only through its own handle.
    pub(crate) fn containing(code: *const c_void) -> Library {
        // SAFETY: reopening a loaded file runs no code.
        let reopen = |path| unsafe { system::Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
        Library(file_holding(code).and_then(reopen).unwrap_or_else(system::Library::this))
    }

    /// # Safety
    /// Loading runs the file's code.
    pub(crate) unsafe fn open(path: &Path) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        unsafe { Library::open_with(path, 0) }
    }

    /// Loads a file that is never unloaded, since ggml leaves threads and a terminate handler behind.
    ///
    /// # Safety
    /// Loading runs the file's code.
    pub(crate) unsafe fn open_for_good(path: &Path) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        unsafe { Library::open_with(path, libc::RTLD_NODELETE) }
    }

    unsafe fn open_with(path: &Path, flags: std::ffi::c_int) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        unsafe { system::Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL | flags) }
            .map(Library)
            .map_err(|error| Error::new(ErrorKind::Io, error))
    }

    /// The file that provides a function: this library's, or that of one that it depends on.
    pub(crate) fn file_of(&self, name: &str) -> Option<PathBuf> {
        // SAFETY: only its address is used.
        file_holding(unsafe { self.function(name) }.ok()?)
    }
}

#[cfg(unix)]
pub(crate) fn file_holding(code: *const c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and names a loaded file.
    unsafe {
        libc::dladdr(code, info.as_mut_ptr());
        let path = info.assume_init().dli_fname;
        (!path.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).into())
    }
}

#[cfg(windows)]
impl Library {
    /// ggml's base library, or else the program itself. Windows does not look for a name in a library's dependencies.
    pub(crate) fn containing(_code: *const c_void) -> Library {
        let mut names = ["ggml-base.dll", "libggml-base.dll"].into_iter();
        let base = names.find_map(|name| system::Library::open_already_loaded(name).ok());
        Library(base.unwrap_or_else(|| system::Library::this().expect("a program has a handle to itself")))
    }
}

impl Library {
    /// # Safety
    /// `F` is the function's type, and is not called after the library is dropped.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.0.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| {
            let remedy = "a static build must be linked with -rdynamic";
            Error::new(ErrorKind::Unsupported, format_args!("it does not export {name} ({remedy})"))
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        // SAFETY: it is never called.
        unsafe { self.function::<extern "C" fn()>(name) }.is_ok()
    }
}
