//! `ggml_backend_buffer_type_i`.
//!
//! A device's memory is offered twice. KV caches, activations and vectors go in the plain type. Matrices go in one
//! that repacks them.

use std::ffi::{CString, c_char};
use std::ptr::null;

use axletree_core::{BufferType, DType, Error, ErrorKind, Layout, Result, Split};

use super::{Object, buffer, c_string, caught, device, host, logged};
use crate::abi::{BufferTypeTable, Tensor, Word};

const NARROW: usize = 32;

pub(super) type Exported = Object<State>;

pub(super) struct State {
    pub(super) device: &'static device::Exported,
    pub(super) memory: BufferType,
    pub(super) role: Role,
    /// The devices that share its rows, in the role [`Role::Split`].
    pub(super) split: Option<Split>,
    name: CString,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Plain,
    Weights,
    /// Divides rows among several devices, and so can hold nothing but weights.
    Split,
    /// Host memory for staging, in which the device does not compute.
    Pinned,
}

impl Role {
    /// The layout of the tensor that owns `tensor`'s memory, at offset 0, if memory in this role repacks it.
    pub(super) fn weights(self, tensor: &Tensor) -> Option<Layout> {
        // The loader also asks for a matrix's scales as if they were matrices, so vectors stay plain.
        let root =
            Some(tensor.root()).filter(|root| self == Role::Split || self == Role::Weights && root.shape[1] > 1)?;
        let plain = root.layout(host().dtype(root).ok()?, 0).ok().filter(Layout::is_contiguous)?;
        // It also asks so about narrow F32 tables that a graph then adds, pads or slices.
        let is_table = plain.dtype() == DType::F32 && plain.shape()[..2].iter().any(|&len| len < NARROW);
        Layout::weights(plain.dtype(), &plain.shape()).ok().filter(|_| self == Role::Split || !is_table)
    }

    /// The layout of an operand that starts at `offset` in memory of this role.
    pub(super) fn layout(self, tensor: &Tensor, offset: usize) -> Result<Layout> {
        let plain = tensor.layout(host().dtype(tensor)?, offset)?;
        let Some(weights) = self.weights(tensor) else { return Ok(plain) };
        // A view may stack the same matrices along the other axis.
        if plain.is_contiguous() && plain.len() == weights.len() && plain.shape()[..2] == weights.shape()[..2] {
            return Layout::weights(plain.dtype(), &plain.shape())?.at(offset);
        }
        let message = format_args!("it takes a view of the repacked matrix {}", tensor.root().name());
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

pub(super) fn export(device: &'static device::Exported, memory: &BufferType, role: Role) -> &'static Exported {
    new(device, memory.clone(), role, None)
}

pub(super) fn export_split(main: &'static device::Exported, split: Split) -> &'static Exported {
    new(main, split.buffer_type().clone(), Role::Split, Some(split))
}

fn new(device: &'static device::Exported, memory: BufferType, role: Role, split: Option<Split>) -> &'static Exported {
    let table = BufferTypeTable {
        name: name as Word,
        allocate: allocate as Word,
        alignment: alignment as Word,
        max_size: max_size as Word,
        tensor_size: tensor_size as Word,
        is_host: is_host as Word,
        device: device.as_word(),
    };
    let suffix = match role {
        Role::Plain => "",
        Role::Weights => "_Repack",
        Role::Split => "_Split",
        Role::Pinned => "_Host",
    };
    let state = State { device, memory, role, split, name: c_string(&format!("{}{suffix}", device.name())) };
    Box::leak(Object::new(table.words(&host().geometry), state))
}

extern "C" fn name(buffer_type: &Exported) -> *const c_char {
    buffer_type.name.as_ptr()
}

extern "C" fn allocate(buffer_type: &'static Exported, size: usize) -> Word {
    logged(|| buffer::allocate(buffer_type, size)).unwrap_or(null())
}

pub(super) extern "C" fn alignment(buffer_type: &Exported) -> usize {
    buffer_type.memory.info().alignment
}

extern "C" fn max_size(buffer_type: &Exported) -> usize {
    buffer_type.memory.info().max_size
}

extern "C" fn tensor_size(buffer_type: &Exported, tensor: &Tensor) -> usize {
    let weights = || buffer_type.role.weights(tensor).filter(|_| !tensor.is_view());
    let padded = caught(|| Ok(weights().map(|weights| buffer_type.memory.padded_size(&weights))));
    padded.ok().flatten().unwrap_or_else(|| host().size_of(tensor))
}

/// llama.cpp's `--fit` does not count host memory against the device that it belongs to. So the CPU's claims to be none,
/// provided that it can run declined nodes on the stock backend itself.
extern "C" fn is_host(buffer_type: &Exported) -> bool {
    buffer_type.role != Role::Weights && buffer_type.memory.info().is_host && buffer_type.device.stock().is_none()
}
