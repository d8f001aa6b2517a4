//! `ggml_backend_reg_i`: the list of devices, and the functions that hosts look up by name.

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use axletree_core::{DeviceKind, Registry};

use super::{Object, c_string, choice, device, host, log, pinned, split, stream};
use crate::abi::{Feature, Level, RegistryTable, Word};

pub(super) type Exported = Object<State>;

static DEVICES: OnceLock<Vec<&'static device::Exported>> = OnceLock::new();

pub(super) struct State {
    /// Ends with a null entry.
    features: Vec<Feature>,
}

// SAFETY: the features point to strings that live for ever and never change.
unsafe impl Sync for State {}

pub(super) fn export(registry: &Registry) -> &'static Exported {
    let forever = |text: &str| c_string(text).into_raw().cast_const();
    let features = registry.features().into_iter().flat_map(|(backend, features)| {
        features.into_iter().map(move |(name, value)| (format!("{backend}_{name}").to_uppercase(), value))
    });
    let features = features
        .map(|(name, value)| Feature { name: forever(&name), value: forever(&value) })
        .chain([Feature { name: null(), value: null() }])
        .collect();
    let table = RegistryTable {
        name: name as Word,
        device_count: device_count as Word,
        device: device_at as Word,
        extension: extension as Word,
    };
    let exported = Box::leak(Object::new(table.words(host().geometry.api_version), State { features }));
    let (offered, cpu) = (choice::offered(registry), registry.devices_of_kind(DeviceKind::Cpu).into_iter().next());
    let export = |(device, has_won)| device::export(exported.as_word(), device, has_won, cpu.clone());
    let devices = offered.into_iter().map(export).collect();
    let names: Vec<&str> = DEVICES.get_or_init(|| devices).iter().map(|device| device.name()).collect();
    let (ours, theirs) = (env!("CARGO_PKG_VERSION"), host().version());
    log(Level::Info, format_args!("version {ours} in ggml {theirs}; devices: {}", names.join(", ")));
    let level = if names.contains(&device::CPU_NAME) { Level::Info } else { Level::Warning };
    for skipped in registry.skipped() {
        log(level, format_args!("skipped {}: {}", skipped.name, skipped.reason));
    }
    exported
}

pub(super) fn devices() -> &'static [&'static device::Exported] {
    DEVICES.get().map_or(&[], Vec::as_slice)
}

extern "C" fn name(_: &Exported) -> *const c_char {
    c"Axletree".as_ptr()
}

extern "C" fn device_count(_: &Exported) -> usize {
    devices().len()
}

extern "C" fn device_at(_: &Exported, index: usize) -> Option<&'static device::Exported> {
    devices().get(index).copied()
}

unsafe extern "C" fn extension(_: &Exported, name: *const c_char) -> Word {
    // SAFETY: the host passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_get_features" => features as Word,
        b"ggml_backend_dev_get_extra_bufts" => device::extra_buffer_types as Word,
        b"ggml_backend_set_n_threads" => stream::set_threads as Word,
        b"ggml_backend_set_abort_callback" => stream::set_abort_callback as Word,
        b"ggml_backend_split_buffer_type" => split::buffer_type as Word,
        b"ggml_backend_register_host_buffer" => pinned::register as Word,
        b"ggml_backend_unregister_host_buffer" => pinned::unregister as Word,
        _ => null(),
    }
}

extern "C" fn features(registry: &Exported) -> *const Feature {
    registry.features.as_ptr()
}
