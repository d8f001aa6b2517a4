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
    /// As it was asked for, which may be a bare name.
    pub(crate) path: PathBuf,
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
        Library::open_first(vendor, part, path, |_| Ok(()))
    }

    /// The same, but passes over a version that fails `trial`. If `path` is a folder, the versions are looked for there.
    pub(crate) fn open_first(
        vendor: Vendor,
        part: &'static Part,
        path: Option<&Path>,
        trial: impl Fn(&Library) -> Result<()>,
    ) -> Result<Library> {
        // There is nothing to install, and the loader would search the working directory.
        if cfg!(target_vendor = "apple") && path.is_none() {
            return Err(Error::new(ErrorKind::NotFound, "there is no driver for Apple's systems; use Metal"));
        }
        let folders = path.map_or_else(|| folders(vendor), |folder| vec![folder.into()]);
        let installed = part.files.iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file)));
        let file = path.filter(|path| !path.is_dir());
        let (mut telling, mut refusal) = (None, None);
        for candidate in file.map_or_else(|| installed.collect(), |file| vec![file.to_owned()]) {
            if candidate.is_absolute() && !candidate.exists() {
                continue;
            }
            let name = candidate.to_string_lossy();
            // SAFETY: this runs the initializers of the vendor's library, or of the one that the caller named.
            let cause = match unsafe { libloading::Library::new(&candidate) } {
                Ok(inner) => {
                    let library = Library { inner: ManuallyDrop::new(inner), part, path: candidate.clone() };
                    let Err(error) = trial(&library) else { return Ok(library) };
                    refusal.get_or_insert(error.context(name));
                    continue;
                }
                Err(error) => std::error::Error::source(&error).map_or(error.to_string(), <_>::to_string),
            };
            // Another cause, such as a missing dependency, says more than an absent version does.
            if !cause.contains(&*name) {
                telling.get_or_insert(format!("{name}: {cause}"));
            } else if candidate.is_absolute() || !cause.to_lowercase().contains("no such file") {
                telling.get_or_insert(cause);
            }
        }
        let cause = telling.unwrap_or_else(|| format!("no {}", file.unwrap_or(part.files[0].as_ref()).display()));
        Err(refusal
            .unwrap_or_else(|| Error::new(ErrorKind::NotFound, format_args!("{cause}; install {}", part.package))))
    }

    /// The file that a symbol comes from, which may be one that this library depends on.
    #[cfg(unix)]
    pub(crate) fn home_of(&self, symbol: &str) -> Option<PathBuf> {
        use std::ffi::{CStr, OsStr, c_void};
        use std::os::unix::ffi::OsStrExt;

        // SAFETY: the address is only looked up, and the loader's text lasts while the library is loaded.
        unsafe {
            let (address, mut info) = (*self.inner.get::<*const c_void>(symbol).ok()?, std::mem::zeroed());
            let is_known = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
            is_known.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
        }
    }

    /// Elsewhere, a vendor's libraries are installed in one folder.
    #[cfg(not(unix))]
    pub(crate) fn home_of(&self, _symbol: &str) -> Option<PathBuf> {
        None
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
