//! Decides whether we should be a host's CPU backend, and which of its own stands behind us.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::ptr::null;

use axletree_core::{Device, Error, ErrorKind, Result};

use crate::abi::{BASE_NAMES, CPU_PREFIX, Feature, Host, Library, SUFFIX, Word, text};

/// `1` takes the host's place even where we have no measured lead, and `0` never does.
const VARIABLE: &str = "AXLETREE_CPU_BACKEND";

/// The stock CPU library that the host would have loaded, and the ggml that it is bound to.
pub(super) struct Choice {
    pub(super) file: PathBuf,
    pub(super) host: Host,
    pub(super) registry: Word,
    pub(super) device: Word,
    pub(super) features: Vec<Feature>,
}

fn refused(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, reason)
}

/// Everything that could fail is tried here: once a host has chosen us, it has no other CPU backend to fall back on.
///
/// # Safety
/// The folder's libraries are run, and are ggml's if they have its names.
pub(super) unsafe fn choose(folder: &Path, cpu: &Device) -> Result<Choice> {
    let setting = std::env::var_os(VARIABLE).unwrap_or_default();
    if setting == "0" {
        return Err(refused(format_args!("{VARIABLE} is 0")));
    }
    let needs_lead = |has_lead: bool, place: &str| match has_lead || setting == "1" {
        true => Ok(()),
        false => Err(refused(format_args!("Axletree has no measured lead {place}; set {VARIABLE}=1 to use it anyway"))),
    };
    needs_lead(cfg!(target_arch = "x86_64"), "on Arm")?;
    needs_lead(cpu.info().feature("tier") != Some("portable"), "on a CPU without AVX2")?;
    // SAFETY: the caller vouches for the libraries, and each function is called as ggml declares it.
    unsafe {
        let file = best_stock_library(folder)?;
        let library = Library::open_for_good(&file)?;
        let registry = library.function::<unsafe extern "C" fn() -> Word>("ggml_backend_init")?();
        // The host's base library may be private, or even a second copy, but it is the one that this library uses.
        let host = Host::new(library)?;
        if registry.is_null() || (host.calls.backend_reg_dev_count)(registry) != 1 {
            return Err(refused(format_args!("{} has no CPU device", file.display())));
        }
        let list =
            host.extension::<unsafe extern "C" fn(Word) -> *const Feature>(registry, c"ggml_backend_get_features");
        let all = list.into_iter().flat_map(|list| (0..).map(move |index| list(registry).add(index).read()));
        let features: Vec<Feature> = all.take_while(|feature| !feature.name.is_null()).collect();
        needs_lead(features.iter().all(|feature| text(feature.name) != "AMX_INT8"), "over ggml's AMX code")?;
        let device = (host.calls.backend_reg_dev_get)(registry, 0);
        check_thread_count(&host, registry, device)?;
        Ok(Choice { file, host, registry, device, features })
    }
}

/// As ggml's loader chooses: the highest score, or else the library that is not a variant.
unsafe fn best_stock_library(folder: &Path) -> Result<PathBuf> {
    let entries =
        folder.read_dir().map_err(|error| refused(format_args!("cannot list {}: {error}", folder.display())))?;
    let score = |file: &Path| {
        let variant = file.file_name()?.to_str()?.strip_prefix(CPU_PREFIX)?.strip_suffix(SUFFIX)?;
        // SAFETY: the caller vouches for the library, which outlives its function.
        unsafe {
            let library = Library::open(file).ok().filter(|library| library.has("ggml_backend_init"))?;
            let score = library.function::<unsafe extern "C" fn() -> c_int>("ggml_backend_score").map(|score| score());
            if variant.is_empty() { score.unwrap_or(1).min(1) } else { score.ok()?.saturating_mul(2) }.try_into().ok()
        }
    };
    let files = entries.flatten().map(|entry| entry.path()).filter(|file| !super::is_ours(file));
    let scored = files.filter_map(|file| Some((score(&file).filter(|&score: &u32| score > 0)?, file)));
    scored.max().map(|(_, file)| file).ok_or_else(|| {
        let cause = "holds no CPU library of ggml's that is loaded at run time and runs here";
        refused(format_args!("{} {cause}; if the program's is linked in, use `-dev Axletree`", folder.display()))
    })
}

/// Ollama sets the count through its own copy of ggml, so we have to read it where the stock backend keeps it.
unsafe fn check_thread_count(host: &Host, registry: Word, device: Word) -> Result<()> {
    // SAFETY: these are ggml's declarations, and the backend is ours.
    unsafe {
        let set = host.extension::<unsafe extern "C" fn(Word, c_int)>(registry, c"ggml_backend_set_n_threads");
        let backend = (host.calls.backend_dev_init)(device, null());
        let Some(set) = set.filter(|_| !backend.is_null()) else {
            return Err(refused("the stock CPU backend did not start"));
        };
        let is_found = [3, 5].into_iter().all(|threads| {
            set(backend, threads);
            host.cpu_threads(backend) == threads
        });
        (host.calls.backend_free)(backend);
        if is_found { Ok(()) } else { Err(refused("its CPU backend is not one that Axletree knows")) }
    }
}

/// The stock library that would stand behind ours in this folder, or why a host there would not use ours.
pub fn inspect(folder: &Path, cpu: &Device) -> Result<PathBuf> {
    // SAFETY: whoever installs into a program's folder trusts that program. It would have loaded its base library.
    unsafe {
        let base = BASE_NAMES.iter().map(|name| folder.join(name)).find(|base| base.exists());
        base.map(|base| Library::open_for_good(&base)).transpose()?;
        choose(folder, cpu).map(|choice| choice.file)
    }
}
