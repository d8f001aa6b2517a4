//! What ggml's structs and functions look like, in every version from 0.9 to 1.0.

mod graph;
mod host;
mod library;
#[cfg_attr(unix, path = "loader/unix.rs")]
#[cfg_attr(windows, path = "loader/windows.rs")]
mod loader;
mod measure;
mod tables;
mod tensor;

use std::ffi::{c_char, c_int, c_void};

pub(crate) use graph::Graph;
pub(crate) use host::{Host, Level, text};
pub(crate) use library::Library;
pub(crate) use loader::{BASE_NAMES, CPU_PREFIX, SUFFIX, file_holding, keep_loaded};
pub(crate) use tables::{
    BackendTable, BackgroundTable, BufferTable, BufferTypeTable, CpuBackendTable, CpuDeviceTable, DeviceTable,
    RegistryTable, Words,
};
pub(crate) use tensor::{MAX_SOURCES, PARAMETER_WORDS, Tensor};

/// One pointer-sized field of a host object.
pub(crate) type Word = *const c_void;

/// `enum ggml_status`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(crate) enum Status {
    AllocationFailed = -2,
    Failed = -1,
    Success = 0,
    Aborted = 1,
}

/// `enum ggml_backend_dev_type`
pub(crate) mod device_type {
    pub(crate) const CPU: i32 = 0;
    pub(crate) const GPU: i32 = 1;
    pub(crate) const INTEGRATED_GPU: i32 = 2;
}

/// `struct ggml_backend_dev_props`
#[repr(C)]
pub(crate) struct DeviceProperties {
    pub(crate) name: *const c_char,
    pub(crate) description: *const c_char,
    pub(crate) memory_free: usize,
    pub(crate) memory_total: usize,
    pub(crate) device_type: c_int,
    pub(crate) device_id: *const c_char,
    pub(crate) asynchronous: bool,
    pub(crate) host_buffer: bool,
    pub(crate) buffer_from_host_pointer: bool,
    pub(crate) events: bool,
    /// Padding before 0.20.
    pub(crate) mmap: bool,
}

/// `struct ggml_init_params`
#[repr(C)]
pub(crate) struct ContextParameters {
    size: usize,
    memory: *mut c_void,
    without_data: bool,
}

impl ContextParameters {
    /// A context of `size` bytes, which holds tensors' descriptions but not their values.
    pub(crate) fn without_data(size: usize) -> ContextParameters {
        ContextParameters { size, memory: std::ptr::null_mut(), without_data: true }
    }
}

/// `struct ggml_backend_feature`
#[repr(C)]
pub(crate) struct Feature {
    pub(crate) name: *const c_char,
    pub(crate) value: *const c_char,
}

/// The fields of `struct ggml_backend_buffer` that follow its table.
#[repr(C)]
pub(crate) struct BufferFields {
    pub(crate) buffer_type: Word,
    pub(crate) context: Word,
    pub(crate) size: usize,
    usage: c_int,
}

impl BufferFields {
    /// Whether the graph allocator owns the buffer, and so reuses the memory of every tensor that is no output.
    pub(crate) fn is_arena(&self) -> bool {
        self.usage == 2
    }

    pub(crate) fn holds_weights(&self) -> bool {
        self.usage == 1
    }

    /// Whether it is the empty buffer with which the model loader asks if a weight may go in its buffer type.
    pub(crate) fn is_trial(&self) -> bool {
        self.size == 0
    }
}

/// `ggml_abort_callback`
pub(crate) type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;
