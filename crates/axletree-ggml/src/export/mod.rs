//! Shows Axletree's devices to a ggml host.
//!
//! The host calls the `extern "C"` functions here with the objects that we gave it, which is what makes their
//! reference parameters valid. No panic leaves them.

mod buffer;
mod buffer_type;
mod cache;
mod choice;
pub(crate) mod cpu;
mod device;
mod event;
mod lifetimes;
mod pages;
mod pinned;
mod program;
mod progress;
mod registry;
mod reorder;
mod report;
mod split;
mod stock;
mod stream;
mod transfer;

use std::ffi::{CString, c_void};
use std::fmt::Display;
use std::io::Write;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use axletree_core::{Error, ErrorKind, Registry, Result};

use crate::abi::{Host, Level, Library, Word, Words};

/// Defines ggml's two entry points, which offer the devices of the [`Registry`](axletree_core::Registry) that the
/// expression gives. Use it once, in a `cdylib`.
///
/// The CPU is named `Axletree`, and other devices `Axletree-CUDA0` and so on. With `cpu`, a copy of the library that is
/// named `libggml-cpu-axletree.so` instead makes the device that this expression gives the host's CPU backend.
#[doc(hidden)]
#[macro_export]
macro_rules! export_registry {
    ($registry:expr, score = $score:expr $(, cpu = $cpu:expr)?) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn ggml_backend_score() -> ::std::ffi::c_int {
                $(
                    // SAFETY: only ggml calls its entry point.
                    if let Some((score, _)) = unsafe { $crate::as_cpu_backend(|| $cpu) } {
                        return score;
                    }
                )?
                let score: u32 = $score;
                score.try_into().unwrap_or(::std::ffi::c_int::MAX)
            }

            // Passes on the return address, which tells which ggml is calling.
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn ggml_backend_init() -> *const ::std::ffi::c_void {
                #[cfg(all(target_arch = "x86_64", windows))]
        ::std::arch::naked_asm!("mov rcx, [rsp]", "jmp {}", sym axletree_ggml_init);
                #[cfg(all(target_arch = "x86_64", unix))]
        ::std::arch::naked_asm!("mov rdi, [rsp]", "jmp {}", sym axletree_ggml_init);
                #[cfg(target_arch = "aarch64")]
        ::std::arch::naked_asm!("mov x0, x30", "b {}", sym axletree_ggml_init);
            }

            unsafe extern "C" fn axletree_ggml_init(caller: *const ::std::ffi::c_void) -> *const ::std::ffi::c_void {
                $(
                    // SAFETY: only ggml calls its entry point.
                    if let Some((_, registry)) = unsafe { $crate::as_cpu_backend(|| $cpu) } {
                        return registry;
                    }
                )?
                let with_registry = |export: &mut dyn FnMut(&_)| export($registry);
                // SAFETY: only ggml calls its entry point.
                unsafe { $crate::initialize(caller, with_registry) }
            }
        };
    };
}

static HOST: OnceLock<Host> = OnceLock::new();

/// Gives the `ggml_backend_reg_t` for the ggml whose code holds `caller`, or says why not and gives null.
///
/// # Safety
/// Whatever that library exports under ggml's names is ggml's.
pub unsafe fn initialize(
    caller: *const c_void,
    with_registry: impl FnOnce(&mut dyn FnMut(&Registry)),
) -> *const c_void {
    static EXPORTED: OnceLock<&registry::Exported> = OnceLock::new();
    let exported = caught(|| {
        // SAFETY: the caller vouches for the library.
        let calling = unsafe { Host::new(Library::containing(caller)) }.map_err(|error| {
            let remedy = "use a llama.cpp with ggml 0.9 to 1.0, or a newer Axletree";
            Error::new(error.kind(), format_args!("{error}; {remedy}"))
        })?;
        if calling.is_ollama() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "Ollama takes Axletree only as its CPU backend; see `axletree plugin install`",
            ));
        }
        if HOST.set(calling).is_err_and(|calling| !calling.is_same_as(host())) {
            let message = "another ggml in this process has loaded this file; give each its own copy of the file";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        stay_loaded();
        with_registry(&mut |registry| {
            EXPORTED.get_or_init(|| registry::export(registry));
        });
        report::loaded();
        Ok(EXPORTED.get().map_or(std::ptr::null(), |exported| exported.as_word()))
    });
    exported.unwrap_or_else(|error| {
        // An unknown host's log cannot be trusted, and some tools hide theirs.
        let _ = writeln!(std::io::stderr(), "axletree: not loaded: {error}");
        report::refused(error);
        std::ptr::null()
    })
}

/// The host may close the library while our threads are running, and we never free the objects that we give it.
fn stay_loaded() {
    crate::abi::keep_loaded(stay_loaded as Word);
}

fn host() -> &'static Host {
    HOST.get().expect("the host has no object of ours before it is known")
}

/// Whether matrices are copied into the faster form. If not, they are used where the host has mapped its file.
fn repacks() -> bool {
    static REPACKS: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("AXLETREE_REPACK").is_none_or(|value| value != "0"));
    *REPACKS
}

/// Tools hide the host's log, or lose its end when they exit, so a variable can send our lines past it.
fn log(level: Level, message: impl Display) {
    let line = format!("axletree: {message}\n");
    if std::env::var_os("AXLETREE_PLUGIN_LOG").is_some_and(|value| !value.is_empty() && value != "0") {
        let _ = std::io::stderr().write_all(line.as_bytes());
    } else {
        host().log(level, &c_string(&line));
    }
}

/// An object as the host sees it, followed by our own state. So the host's pointer leads to both, in any layout.
#[repr(C)]
struct Object<T> {
    words: Words,
    state: T,
}

// SAFETY: the words point to functions and to objects that live for ever, and never change.
unsafe impl<T: Sync> Sync for Object<T> {}

impl<T> Object<T> {
    fn new(words: Words, state: T) -> Box<Object<T>> {
        Box::new(Object { words, state })
    }

    fn as_word(&self) -> Word {
        std::ptr::from_ref(self).cast()
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Backend, "Axletree panicked; please report this")))
}

/// Does `work`, and logs its failure or panic.
fn logged<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    caught(work).inspect_err(|error| {
        if error.kind() != ErrorKind::Cancelled {
            log(Level::Error, error);
        }
    })
}

/// Drops what the host has finished with.
fn release(value: impl Sized) {
    let _ = logged(|| {
        drop(value);
        Ok(())
    });
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
