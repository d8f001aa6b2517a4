//! `struct ggml_tensor`, which is the same in every version.

use std::ffi::{c_char, c_int};

use axletree_core::{DType, Error, ErrorKind, Layout, Result};

use super::Word;

pub(crate) const MAX_SOURCES: usize = 10;
pub(crate) const PARAMETER_WORDS: usize = 16;

/// A tensor that the host owns. Whoever makes a reference to one vouches for the tensors that it points to.
#[derive(Clone)]
#[repr(C)]
pub(crate) struct Tensor {
    pub(crate) type_id: u32,
    pub(crate) buffer: Word,
    pub(crate) shape: [i64; 4],
    pub(crate) strides: [usize; 4],
    pub(crate) op: c_int,
    pub(crate) parameters: [u32; PARAMETER_WORDS],
    pub(crate) flags: u32,
    sources: [*const Tensor; MAX_SOURCES],
    view_source: *const Tensor,
    pub(crate) view_offset: usize,
    /// Only an address: the memory may be a device's.
    pub(crate) data: usize,
    name: [c_char; 64],
    extra: Word,
    padding: [u8; 8],
}

const _: () = assert!(size_of::<Tensor>() == 336 && std::mem::offset_of!(Tensor, data) == 248);

impl Tensor {
    pub(crate) const OUTPUT: u32 = 2;
    pub(super) const COMPUTE: u32 = 16;

    pub(crate) fn source(&self, index: usize) -> Option<&Tensor> {
        // SAFETY: a tensor's sources live as long as it does.
        unsafe { self.sources[index].as_ref() }
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        (0..MAX_SOURCES).filter_map(|index| self.source(index))
    }

    /// A bit for each source that is set.
    pub(crate) fn occupied_source_slots(&self) -> usize {
        self.sources.iter().fold(0, |bits, source| bits << 1 | usize::from(!source.is_null()))
    }

    /// The tensor that owns the memory: this one, unless it is a view.
    pub(crate) fn root(&self) -> &Tensor {
        // SAFETY: a view's source lives as long as it does.
        unsafe { self.view_source.as_ref() }.unwrap_or(self)
    }

    /// Makes it a view of `root` that `ggml_backend_view_init` has yet to place.
    pub(crate) fn move_into(&mut self, root: *const Tensor, offset: usize) {
        (self.view_source, self.view_offset, self.buffer, self.data) = (root, offset, std::ptr::null(), 0);
    }

    /// A copy whose values lie at this address, in no buffer.
    pub(crate) fn moved_to(&self, data: usize) -> Tensor {
        Tensor { data, buffer: std::ptr::null(), view_source: std::ptr::null(), view_offset: 0, ..self.clone() }
    }

    /// The source must outlive every use of this tensor.
    pub(crate) fn set_source(&mut self, index: usize, source: &Tensor) {
        self.sources[index] = source;
    }

    pub(crate) fn is_view(&self) -> bool {
        !self.view_source.is_null()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// What tells this tensor from others.
    pub(crate) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn name(&self) -> String {
        let bytes: Vec<u8> = self.name.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// Its shape and strides, at a byte offset.
    pub(crate) fn layout(&self, dtype: DType, offset: usize) -> Result<Layout> {
        if self.shape.iter().any(|&len| len < 0) {
            return Err(Error::new(ErrorKind::InvalidInput, format_args!("the shape {:?} is negative", self.shape)));
        }
        Layout::strided(dtype, self.shape.map(|len| len as usize), self.strides, offset)
    }
}

#[cfg(test)]
impl Tensor {
    /// A contiguous F32 tensor that lives for ever.
    pub(crate) fn sample(shape: [i64; 4], sources: &[&Tensor]) -> &'static mut Tensor {
        // SAFETY: every field may be zero.
        let tensor: &mut Tensor = Box::leak(Box::new(unsafe { std::mem::zeroed() }));
        tensor.shape = shape;
        tensor.strides = std::array::from_fn(|axis| 4 * shape[..axis].iter().product::<i64>() as usize);
        sources.iter().enumerate().for_each(|(index, source)| tensor.set_source(index, source));
        tensor
    }

    pub(crate) fn view_of(&mut self, root: &Tensor) -> &mut Tensor {
        self.view_source = root;
        self
    }
}
