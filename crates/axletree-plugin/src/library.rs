//! Opens one file, of either ABI.
//!
//! A library is trusted as the program itself is: whoever put it where plugins are sought vouches for it.

use std::path::Path;

use axletree_abi::{Imported, Init};
use axletree_core::backend::Backend;
use axletree_core::{Error, ErrorKind, Registry, Result};
use libloading::Library;

use crate::stock::{StockBackend, StockLibrary};

/// A library whose backend has not been started.
pub(crate) enum Opened {
    Own(Library, Init),
    Stock(StockLibrary),
}

pub(crate) enum Started {
    Own(Imported),
    Stock(StockLibrary, StockBackend),
}

/// Resolves every symbol now, so that a missing one is an error rather than a crash later.
fn open_library(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: the file is trusted.
    unsafe {
        cfg_select! {
            unix => {
                use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
                Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map(Into::into)
            }
            _ => {
                use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};
                let flags = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
                libloading::os::windows::Library::load_with_flags(path, flags).map(Into::into)
            }
        }
    }
}

impl Opened {
    /// `path` is absolute, so that the system searches for nothing.
    pub(crate) fn new(path: &Path) -> Result<Opened> {
        let library = open_library(path).map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            let cause = cause.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&cause);
            Error::new(ErrorKind::Io, format_args!("{cause}; install what it needs, or remove it"))
        })?;
        // SAFETY: the header gives this name this type.
        if let Ok(init) = unsafe { library.get::<Init>(b"axletree_backend_init") }.map(|init| *init) {
            return Ok(Opened::Own(library, init));
        }
        // SAFETY: the file is trusted.
        unsafe { StockLibrary::open(path) }.map(Opened::Stock).map_err(|error| match error.kind() {
            ErrorKind::NotFound => error.context("it has no axletree_backend_init, and as a ggml backend"),
            _ => error,
        })
    }

    pub(crate) fn score(&self) -> Option<u32> {
        match self {
            // SAFETY: the header gives this name this type.
            Opened::Own(library, _) => unsafe {
                library.get::<unsafe extern "C" fn() -> u32>(b"axletree_backend_score").ok().map(|score| score())
            },
            Opened::Stock(library) => library.score(),
        }
    }

    pub(crate) fn start(self) -> Result<Started> {
        match self {
            // SAFETY: the file is trusted, and the backend keeps it loaded.
            Opened::Own(library, init) => unsafe { axletree_abi::import(init, library) }.map(Started::Own),
            Opened::Stock(library) => library.backend().map(|backend| Started::Stock(library, backend)),
        }
    }
}

impl Started {
    pub(crate) fn name(&self) -> &str {
        match self {
            Started::Own(backend) => backend.name(),
            Started::Stock(_, backend) => backend.name(),
        }
    }

    pub(crate) fn register(&self, registry: Registry) -> Registry {
        match self {
            Started::Own(backend) => registry.with(backend.clone()),
            Started::Stock(_, backend) => registry.with(backend.clone()),
        }
    }
}
