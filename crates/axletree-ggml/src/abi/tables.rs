//! Where each function lies in ggml's five tables. Slots that are not named here are optional, and stay null.

use std::ptr::null;

use super::Word;
use super::measure::{Geometry, compute_word};

/// The words of a host object, with room for the largest.
#[repr(C)]
pub(crate) struct Words([Word; 20]);

impl Words {
    /// Null words, but for runs that start at the given indices. A later run replaces an earlier one.
    fn of(runs: &[(usize, &[Word])]) -> Words {
        let mut words = [null(); 20];
        runs.iter().for_each(|&(start, run)| words[start..start + run.len()].copy_from_slice(run));
        Words(words)
    }

    /// `struct ggml_backend_event`
    pub(crate) fn event(device: Word) -> Words {
        Words::of(&[(0, &[device])])
    }

    pub(super) fn get(&self, index: usize) -> Word {
        self.0[index]
    }
}

/// `struct ggml_backend_reg`
pub(crate) struct RegistryTable {
    pub(crate) name: Word,
    pub(crate) device_count: Word,
    pub(crate) device: Word,
    pub(crate) extension: Word,
}

impl RegistryTable {
    pub(crate) fn words(&self, api_version: std::ffi::c_int) -> Words {
        // An `int` and its padding, on a little-endian machine.
        let version = std::ptr::without_provenance(api_version as usize);
        Words::of(&[(0, &[version, self.name, self.device_count, self.device, self.extension])])
    }
}

/// `struct ggml_backend_device`
pub(crate) struct DeviceTable {
    pub(crate) name: Word,
    pub(crate) description: Word,
    pub(crate) memory: Word,
    pub(crate) device_type: Word,
    pub(crate) properties: Word,
    pub(crate) open: Word,
    pub(crate) buffer_type: Word,
    pub(crate) pinned_buffer_type: Word,
    pub(crate) wrap: Word,
    pub(crate) supports_op: Word,
    pub(crate) supports_buffer_type: Word,
    pub(crate) offloads_op: Word,
    pub(crate) new_event: Word,
    pub(crate) free_event: Word,
    pub(crate) synchronize_event: Word,
    pub(crate) registry: Word,
}

impl DeviceTable {
    pub(crate) fn words(&self) -> Words {
        Words::of(&[
            (0, &[self.name, self.description, self.memory, self.device_type, self.properties, self.open]),
            (6, &[self.buffer_type, self.pinned_buffer_type, self.wrap]),
            (9, &[self.supports_op, self.supports_buffer_type, self.offloads_op]),
            (12, &[self.new_event, self.free_event, self.synchronize_event, self.registry]),
        ])
    }
}

/// `struct ggml_backend_buffer_type`
pub(crate) struct BufferTypeTable {
    pub(crate) name: Word,
    pub(crate) allocate: Word,
    pub(crate) alignment: Word,
    pub(crate) max_size: Word,
    pub(crate) tensor_size: Word,
    pub(crate) is_host: Word,
    pub(crate) device: Word,
}

impl BufferTypeTable {
    pub(crate) fn words(&self, geometry: &Geometry) -> Words {
        let slots = geometry.buffer_type_slots;
        Words::of(&[
            (0, &[self.name, self.allocate]),
            (if slots == 8 { 3 } else { 2 }, &[self.alignment, self.max_size, self.tensor_size]),
            (if slots == 8 { 7 } else { 5 }, &[self.is_host]),
            (slots, &[self.device]),
        ])
    }
}

/// `struct ggml_backend_buffer_i`
pub(crate) struct BufferTable {
    pub(crate) free: Word,
    pub(crate) base: Word,
    pub(crate) fill: Word,
    pub(crate) write: Word,
    pub(crate) read: Word,
    pub(crate) copy: Word,
    pub(crate) clear: Word,
}

impl BufferTable {
    pub(super) fn words(&self, geometry: &Geometry) -> Words {
        Words::of(&[
            (0, &[self.free, self.base]),
            (3, &[self.fill, self.write, self.read]),
            (if geometry.buffer_slots == 9 { 6 } else { 8 }, &[self.copy, self.clear]),
        ])
    }
}

/// `struct ggml_backend`, which Axletree calls a stream.
pub(crate) struct BackendTable {
    pub(crate) guid: &'static [u8; 16],
    pub(crate) name: Word,
    pub(crate) free: Word,
    pub(crate) compute: Word,
    pub(crate) record_event: Word,
    pub(crate) wait_for_event: Word,
    pub(crate) optimize: Word,
    pub(crate) device: Word,
    pub(crate) background: Option<BackgroundTable>,
}

/// The functions of a backend whose calls return before their work is done.
pub(crate) struct BackgroundTable {
    pub(crate) write: Word,
    pub(crate) read: Word,
    pub(crate) copy: Word,
    pub(crate) synchronize: Word,
}

impl BackendTable {
    pub(crate) fn words(&self, geometry: &Geometry) -> Words {
        let slots = geometry.backend_slots;
        let [write, read, copy, synchronize] = self
            .background
            .as_ref()
            .map_or([null(); 4], |table| [table.write, table.read, table.copy, table.synchronize]);
        Words::of(&[
            (0, &[self.guid.as_ptr().cast(), self.name, self.free, write, read]),
            (compute_word(slots) - 6, &[copy, synchronize]),
            (compute_word(slots), &[self.compute, self.record_event, self.wait_for_event, self.optimize, self.device]),
        ])
    }
}

/// What we replace in a copy of the stock CPU device.
pub(crate) struct CpuDeviceTable {
    pub(crate) open: Word,
    pub(crate) supports_op: Word,
    pub(crate) supports_buffer_type: Word,
    pub(crate) registry: Word,
}

impl CpuDeviceTable {
    /// # Safety
    /// `stock` is a device of a host with this geometry.
    pub(crate) unsafe fn over(&self, stock: Word, geometry: &Geometry) -> Words {
        let slots = geometry.device_slots;
        // SAFETY: its table is followed by its registry and its context.
        let stock = unsafe { std::slice::from_raw_parts(stock.cast(), slots + 2) };
        Words::of(&[
            (0, stock),
            (5, &[self.open]),
            (9, &[self.supports_op, self.supports_buffer_type]),
            (slots, &[self.registry]),
        ])
    }
}

/// What we replace in a copy of a stock CPU backend.
pub(crate) struct CpuBackendTable {
    pub(crate) free: Word,
    pub(crate) new_plan: Word,
    pub(crate) free_plan: Word,
    pub(crate) compute: Word,
    pub(crate) optimize: Word,
    pub(crate) device: Word,
}

impl CpuBackendTable {
    /// # Safety
    /// `stock` is a backend of a host with this geometry.
    pub(crate) unsafe fn over(&self, stock: Word, geometry: &Geometry) -> Words {
        let (slots, compute) = (geometry.backend_slots, compute_word(geometry.backend_slots));
        // SAFETY: its table lies between its identity and its device and context.
        let stock = unsafe { std::slice::from_raw_parts(stock.cast(), slots + 3) };
        Words::of(&[
            (0, stock),
            (2, &[self.free]),
            (compute - 4, &[self.new_plan, self.free_plan, null(), self.compute, self.compute]),
            (compute + 3, &[self.optimize]),
            (slots + 1, &[self.device]),
        ])
    }
}
