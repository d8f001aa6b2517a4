//! Opens a backend library, finds its entry points, and checks which `libggml-base` the system bound it to.

use std::ffi::c_int;
use std::fs;
use std::path::{Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};

use super::api::Handle;
use super::declined;
use crate::abi::Library;

/// A library that was built to be linked has no `ggml_backend_init`, only `ggml_backend_NAME_reg`.
const REGISTRY_NAMES: [&str; 16] = [
    "blas", "cann", "cpu", "cuda", "et", "hexagon", "metal", "opencl", "openvino", "rpc", "sycl", "virtgpu", "vk",
    "webgpu", "zdnn", "zendnn",
];

const ONE_BUILD: &str = cfg_select! {
    windows => "a process can hold only one ggml-base.dll, so take all stock backends from one build",
    _ => "a process can hold only one ggml 0.x and one 1.x, so take all stock backends from one build",
};

pub(super) struct Binding {
    pub(super) library: Library,
    pub(super) init: unsafe extern "C" fn() -> Handle,
    pub(super) score: Option<unsafe extern "C" fn() -> c_int>,
}

impl Binding {
    /// # Safety
    /// Loading runs the file's code, and whatever it exports under ggml's names is ggml's.
    pub(super) unsafe fn open(path: &Path) -> Result<Binding> {
        // A library finds its dependencies beside the path that it was opened by, so a link to it would not do.
        let path = path.canonicalize().map_err(|error| Error::new(ErrorKind::Io, error))?;
        // SAFETY: the caller vouches for the file.
        let library = unsafe { Library::open_for_good(&path) }.map_err(|error| {
            let is_foreign = error.to_string().contains("undefined symbol: ggml_");
            if is_foreign {
                declined(format_args!("it is bound to another build's libggml-base ({error}); {ONE_BUILD}"))
            } else {
                error
            }
        })?;
        // A name is also looked up in the library's dependencies, which may be other backends.
        let is_own = |name: &str| library.file_of(name).is_some_and(|file| is_same(&file, &path));
        let names = REGISTRY_NAMES.map(|name| format!("ggml_backend_{name}_reg"));
        let entry = std::iter::once("ggml_backend_init").chain(names.iter().map(String::as_str)).find(|n| is_own(n));
        let entry = entry.ok_or_else(|| Error::new(ErrorKind::NotFound, "it has no entry point of a ggml backend"))?;
        if let Some(bound) = library.file_of("ggml_init") {
            check_base(&path, &bound)?;
        }
        // SAFETY: these are ggml's declarations, and the library is never unloaded.
        unsafe {
            let score = is_own("ggml_backend_score").then(|| library.function("ggml_backend_score")).transpose()?;
            Ok(Binding { init: library.function(entry)?, score, library })
        }
    }
}

/// Every 0.x build names its base `libggml-base.so.0`, and the first to be loaded serves them all.
fn check_base(backend: &Path, bound: &Path) -> Result<()> {
    let Some((folder, name)) = backend.parent().zip(bound.file_name()) else { return Ok(()) };
    let own: Option<PathBuf> =
        ["", "../lib", ".."].iter().map(|place| folder.join(place).join(name)).find(|own| own.exists());
    match own {
        Some(own) if !is_same(&own, bound) => Err(declined(format_args!(
            "it is bound to the wrong libggml-base: {}, not its own {}; {ONE_BUILD}",
            bound.display(),
            own.display()
        ))),
        _ => Ok(()),
    }
}

/// Whether two paths lead to one file, or to copies of it.
fn is_same(a: &Path, b: &Path) -> bool {
    fn agree<'a, T: PartialEq>(a: &'a Path, b: &'a Path, ask: impl Fn(&'a Path) -> std::io::Result<T>) -> bool {
        matches!((ask(a), ask(b)), (Ok(a), Ok(b)) if a == b)
    }
    agree(a, b, fs::canonicalize) || agree(a, b, |path| Ok(path.metadata()?.len())) && agree(a, b, fs::read)
}
