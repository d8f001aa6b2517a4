//! Our CPU device as *the* CPU backend of a host, which takes the `libggml-cpu-*.so` with the highest score.
//!
//! Our device and backend objects are copies of the stock library's, with a few functions replaced. So whatever a host
//! asks that we do not know of is still answered, and stock's setters take our backend for their own.

mod choose;
mod threads;

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::OnceLock;

use axletree_core::{Device, Error, ErrorKind, Result};
pub use choose::inspect;

use super::stock::StockDevice;
use super::{HOST, Object, c_string, caught, device, host, log, logged, report, stay_loaded, stream};
use crate::abi::{
    CPU_PREFIX, CpuBackendTable, CpuDeviceTable, Feature, Level, RegistryTable, Tensor, Word, file_holding,
};

/// Above any of stock's, which have a bit for each instruction set.
const SCORE: c_int = 1 << 30;

type Exported = Object<State>;

struct State {
    stock_registry: Word,
    device: OnceLock<&'static device::Exported>,
    /// Ends with a null entry.
    features: Vec<Feature>,
}

// SAFETY: the pointers lead to what lives for ever and never changes.
unsafe impl Sync for State {}

static EXPORTED: OnceLock<Option<&'static Exported>> = OnceLock::new();

fn is_ours(file: &Path) -> bool {
    let variant = file.file_name().and_then(|name| name.as_encoded_bytes().strip_prefix(CPU_PREFIX.as_bytes()));
    variant.is_some_and(|variant| variant.starts_with(b"-axletree"))
}

/// The folder of this library, if it goes by the name of a CPU backend. One file serves under both its names.
fn own_folder() -> Option<PathBuf> {
    let file = file_holding(own_folder as Word).filter(|file| is_ours(file))?;
    Some(std::path::absolute(file).ok()?.parent()?.into())
}

/// If this library goes by the name of a CPU backend: its score and its registry, or 0 and null.
///
/// # Safety
/// The libraries beside it are ggml's if they have its names.
pub unsafe fn as_cpu_backend(cpu: impl FnOnce() -> Result<Device>) -> Option<(c_int, Word)> {
    let folder = own_folder()?;
    let exported = EXPORTED.get_or_init(|| {
        // The host closes each library that it has scored.
        stay_loaded();
        // SAFETY: the caller vouches for the libraries.
        let exported = caught(|| unsafe { export(&folder, cpu()?) });
        exported
            .inspect(|_| report::loaded())
            .inspect_err(|error| {
                let _ = writeln!(std::io::stderr(), "axletree: leaving the CPU to ggml's own backend: {error}");
                report::refused(error);
            })
            .ok()
    });
    Some(exported.map_or((0, null()), |exported| (SCORE, exported.as_word())))
}

unsafe fn export(folder: &Path, cpu: Device) -> Result<&'static Exported> {
    // SAFETY: the caller vouches for the libraries.
    let choice = unsafe { choose::choose(folder, &cpu) }?;
    if HOST.set(choice.host).is_err() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this file is also loaded as a device; make the two names two files",
        ));
    }
    let (tier, mut features) = (cpu.info().feature("tier").unwrap_or("1").to_owned(), choice.features);
    features.push(Feature { name: c"AXLETREE".as_ptr(), value: c_string(&tier).into_raw() });
    features.push(Feature { name: null(), value: null() });
    let table = RegistryTable {
        name: name as Word,
        device_count: device_count as Word,
        device: device_at as Word,
        extension: extension as Word,
    };
    // SAFETY: a registry starts with its version.
    let words = table.words(unsafe { choice.registry.cast::<c_int>().read() });
    let exported =
        Box::leak(Object::new(words, State { stock_registry: choice.registry, device: OnceLock::new(), features }));
    let table = CpuDeviceTable {
        open: open as Word,
        supports_op: supports_op as Word,
        supports_buffer_type: supports_buffer_type as Word,
        registry: exported.as_word(),
    };
    // SAFETY: the device is the host's.
    let words = unsafe { table.over(choice.device, &host().geometry) };
    exported.device.get_or_init(|| device::export_as_cpu(words, cpu, StockDevice(choice.device)));
    let (ours, theirs, behind) = (env!("CARGO_PKG_VERSION"), host().version(), choice.file.display());
    log(
        Level::Info,
        format_args!("version {ours} is the CPU backend ({tier}) in ggml {theirs}; {behind} runs what it declines"),
    );
    Ok(exported)
}

fn stock_device() -> StockDevice {
    let device = EXPORTED.get().and_then(|exported| exported.as_ref()?.device.get()?.stock());
    device.expect("the host has no function of ours before the device exists")
}

extern "C" fn name(_: &Exported) -> *const c_char {
    c"CPU".as_ptr()
}

extern "C" fn device_count(_: &Exported) -> usize {
    1
}

extern "C" fn device_at(registry: &Exported, _: usize) -> Option<&'static device::Exported> {
    registry.device.get().copied()
}

unsafe extern "C" fn extension(registry: &Exported, name: *const c_char) -> Word {
    // SAFETY: the host passes a C string.
    let name = unsafe { CStr::from_ptr(name) };
    // SAFETY: only the address is used.
    let stock = unsafe { host().extension::<Word>(registry.stock_registry, name) };
    match name.to_bytes() {
        b"ggml_backend_dev_get_extra_bufts" => device::extra_buffer_types as Word,
        _ if stock.is_none() => null(),
        b"ggml_backend_get_features" => features as Word,
        b"ggml_backend_set_abort_callback" => stream::set_abort_callback as Word,
        b"ggml_backend_cpu_set_use_ref" => set_use_reference as Word,
        b"ggml_backend_cpu_set_threadpool" => threads::set as Word,
        b"ggml_backend_cpu_numa_init" => threads::numa_init as Word,
        b"ggml_threadpool_new" => threads::new as Word,
        b"ggml_threadpool_free" => threads::free as Word,
        _ => stock.unwrap_or(null()),
    }
}

extern "C" fn features(registry: &Exported) -> *const Feature {
    registry.features.as_ptr()
}

extern "C" fn open(device: &'static device::Exported, _: *const c_char) -> Option<Box<stream::Exported>> {
    let table = CpuBackendTable {
        free: stream::free as Word,
        new_plan: new_plan as Word,
        free_plan: free_plan as Word,
        compute: stream::compute as Word,
        optimize: stream::optimize as Word,
        device: device.as_word(),
    };
    logged(|| {
        let stock = stock_device().open()?;
        // SAFETY: the backend is the host's, and our stream keeps it alive.
        let words = unsafe { table.over(stock.backend, &host().geometry) };
        Ok(Object::new(words, stream::State::new(device, Some(stock))?))
    })
    .ok()
}

/// A plan is its graph, which the host must keep as it does for stock's.
extern "C" fn new_plan(_: &stream::Exported, graph: Word) -> Word {
    graph
}

extern "C" fn free_plan(_: &stream::Exported, _: Word) {}

/// ggml's own tests take the CPU backend for their reference, and mean stock's.
unsafe extern "C" fn set_use_reference(stream: &stream::Exported, is_reference: bool) {
    stream.leave_all_to_stock(is_reference);
    // SAFETY: this is ggml's declaration, and our backend passes for the stock one.
    unsafe {
        let set = stock_device().extension::<unsafe extern "C" fn(Word, bool)>(c"ggml_backend_cpu_set_use_ref");
        set.inspect(|set| set(stream.as_word(), is_reference));
    }
}

/// Whatever stock accepts. The model loader also asks whether a tensor may go in the buffer type that repacks.
extern "C" fn supports_op(device: &'static device::Exported, node: &Tensor) -> bool {
    // F32 matrices gain little, and are what programs train.
    let repacks = |matrix: &Tensor| host().type_name(matrix) != "f32" && device.is_repackable(node);
    caught(|| {
        Ok(stock_device().supports(node)
            && node.sources().find(|source| device.role_on_trial(source).is_some()).is_none_or(repacks))
    })
    .unwrap_or(false)
}

extern "C" fn supports_buffer_type(device: &'static device::Exported, buffer_type: Word) -> bool {
    // SAFETY: the host passes one of its buffer types.
    device.own_buffer_type(buffer_type).is_some() || unsafe { (host().calls.backend_buft_is_host)(buffer_type) }
}
