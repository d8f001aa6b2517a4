//! Finds and opens a vendor's libraries.

use std::env;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};

use crate::Vendor;
use crate::vendor::Part;

/// An open library of a vendor's.
pub(crate) struct Library {
    /// Drivers leave threads and exit handlers behind, so they are never unloaded.
    inner: ManuallyDrop<libloading::Library>,
    part: &'static Part,
}

/// Where to look. Given a bare name, Windows would try the working directory too, and run whatever it found there.
fn folders(vendor: Vendor) -> Vec<PathBuf> {
    if !cfg!(windows) {
        return vec![PathBuf::new(), vendor.facts().folder.into()];
    }
    let own = env::current_exe().ok().and_then(|program| program.parent().map(PathBuf::from));
    let system = env::var_os("SystemRoot").map(|root| Path::new(&root).join("System32"));
    let path = env::var_os("PATH").unwrap_or_default();
    own.into_iter().chain(system).chain(env::split_paths(&path)).filter(|folder| folder.is_absolute()).collect()
}

impl Library {
    /// Opens the file at `path`, or else the newest version of the library that the system has.
    pub(crate) fn open(vendor: Vendor, part: &'static Part, path: Option<&Path>) -> Result<Library> {
        // There is nothing to install, and the loader would search the working directory.
        if cfg!(target_vendor = "apple") && path.is_none() {
            return Err(Error::new(ErrorKind::NotFound, "there is no driver for Apple's systems; use Metal"));
        }
        let folders = folders(vendor);
        let installed = part.files.iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file)));
        let mut telling = None;
        for candidate in path.map_or_else(|| installed.collect(), |path| vec![path.to_owned()]) {
            if candidate.is_absolute() && !candidate.exists() {
                continue;
            }
            // SAFETY: this runs the initializers of the vendor's library, or of the one that the caller named.
            let cause = match unsafe { libloading::Library::new(&candidate) } {
                Ok(library) => return Ok(Library { inner: ManuallyDrop::new(library), part }),
                Err(error) => std::error::Error::source(&error).map_or(error.to_string(), <_>::to_string),
            };
            // Another cause, such as a missing dependency, says more than an absent version does.
            let name = candidate.to_string_lossy();
            if !cause.contains(&*name) {
                telling.get_or_insert(format!("{name}: {cause}"));
            } else if candidate.is_absolute() || !cause.to_lowercase().contains("no such file") {
                telling.get_or_insert(cause);
            }
        }
        let cause = telling.unwrap_or_else(|| format!("no {}", path.unwrap_or(part.files[0].as_ref()).display()));
        Err(Error::new(ErrorKind::NotFound, format_args!("{cause}; install {}", part.package)))
    }

    /// The first of these functions that it has, named without the prefix.
    ///
    /// # Safety
    /// `T` is the type of each of them.
    pub(crate) unsafe fn function<T: Copy>(&self, names: &[&str]) -> Result<T> {
        let Part { prefix, package, .. } = self.part;
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let find = |name: &&str| unsafe { self.inner.get::<T>(format!("{prefix}{name}").as_str()).ok().map(|f| *f) };
        names.iter().find_map(find).ok_or_else(|| {
            let message = format_args!("the library lacks {prefix}{}; install {package}", names[0]);
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}
