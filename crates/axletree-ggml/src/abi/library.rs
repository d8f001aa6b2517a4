//! Finds ggml's functions by name.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};

use super::loader::{self, Module, file_holding};

/// A loaded library, with those of ggml's that it depends on, in the order in which they are searched.
pub(crate) struct Library(Vec<Module>);

impl Library {
    /// The library that holds this code, or else the program itself.
    ///
    /// A host that was opened privately, as by Python's ctypes, is visible only through its own handle.
    pub(crate) fn containing(code: *const c_void) -> Library {
        Library(loader::with_dependencies(loader::module_holding(code)))
    }

    /// # Safety
    /// Loading runs the file's code.
    pub(crate) unsafe fn open(path: &Path) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        unsafe { Library::load(path, false) }
    }

    /// Loads a file that is never unloaded, since ggml leaves threads and a terminate handler behind.
    ///
    /// # Safety
    /// Loading runs the file's code.
    pub(crate) unsafe fn open_for_good(path: &Path) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        unsafe { Library::load(path, true) }
    }

    unsafe fn load(path: &Path, is_for_good: bool) -> Result<Library> {
        // SAFETY: the caller vouches for the file.
        let module =
            unsafe { loader::open(path, is_for_good) }.map_err(|error| match std::error::Error::source(&error) {
                Some(cause) => Error::new(ErrorKind::Io, format_args!("{}: {cause}", path.display())),
                None => Error::new(ErrorKind::Io, &error),
            })?;
        Ok(Library(loader::with_dependencies(module)))
    }

    /// The file that provides a function: this library's, or that of one that it depends on.
    pub(crate) fn file_of(&self, name: &str) -> Option<PathBuf> {
        // SAFETY: only its address is used.
        file_holding(unsafe { self.function(name) }.ok()?)
    }

    /// # Safety
    /// `F` is the function's type, and is not called after the library is dropped.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let symbol = self.0.iter().find_map(|module| unsafe { module.get::<F>(name.as_bytes()) }.ok());
        symbol.map(|symbol| *symbol).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format_args!("it does not export {name} ({})", loader::STATIC_REMEDY))
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        // SAFETY: it is never called.
        unsafe { self.function::<extern "C" fn()>(name) }.is_ok()
    }
}
