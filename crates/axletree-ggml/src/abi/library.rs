//! Finds ggml's functions by name.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use axletree_core::{Error, ErrorKind, Result};
use libloading::os::unix;

/// A loaded library, with those that it depends on.
pub(crate) struct Library(unix::Library);

impl Library {
    /// The library that holds this code, or else the program itself.
    ///
    /// A host that was opened privately, as by Python's ctypes, is visible only through its own handle.
    pub(crate) fn containing(code: *const c_void) -> Library {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `dladdr` takes any address and names a loaded file, and reopening that runs no code.
        let reopened = unsafe {
            libc::dladdr(code, info.as_mut_ptr());
            let path = info.assume_init().dli_fname;
            (!path.is_null()).then(|| CStr::from_ptr(path)).and_then(|path| {
                unix::Library::open(Some(OsStr::from_bytes(path.to_bytes())), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
            })
        };
        Library(reopened.unwrap_or_else(unix::Library::this))
    }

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
