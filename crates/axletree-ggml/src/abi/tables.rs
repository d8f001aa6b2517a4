//! Where each function lies in ggml's five tables. Slots that are not named here are optional, and stay null.

use std::ptr::null;

use super::Word;
use super::measure::Geometry;

/// The words of a host object, with room for the largest.
#[repr(C)]
pub(crate) struct Words([Word; 20]);

impl Words {
    /// Null words, but for runs that start at the given indices.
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
    pub(crate) fn words(&self, geometry: &Geometry) -> Words {
        // An `int` and its padding, on a little-endian machine.
        let version = std::ptr::without_provenance(geometry.api_version as usize);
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
            (6, &[self.buffer_type, self.pinned_buffer_type]),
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
            (if slots == 6 { 2 } else { 3 }, &[self.alignment, self.max_size, self.tensor_size]),
            (slots - 1, &[self.is_host, self.device]),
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
}

impl BackendTable {
    pub(crate) fn words(&self, geometry: &Geometry) -> Words {
        let slots = geometry.backend_slots;
        Words::of(&[
            (0, &[self.guid.as_ptr().cast(), self.name, self.free]),
            (slots - 3, &[self.compute, self.record_event, self.wait_for_event, self.optimize, self.device]),
        ])
    }
}
