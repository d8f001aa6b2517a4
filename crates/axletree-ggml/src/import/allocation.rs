//! One of ggml's buffers, and the tensors that lie in it.
//!
//! Plain tensors are views of one tensor of bytes that covers the buffer, so backends neither pad nor repack them.
//! Each matrix of weights is a lasting tensor that is only ever stored whole, since a backend may repack it then and
//! keep its notes in the tensor.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use axletree_core::{ErrorKind, HostMemory, Layout, Result};

use super::api::{Handle, Raw, check};
use super::device::Hardware;
use super::lower::Context;
use super::{declined, lock};

/// `GGML_TYPE_I8`
const BYTES: u32 = 24;
/// `GGML_BACKEND_BUFFER_USAGE_WEIGHTS`
const HOLDS_WEIGHTS: c_int = 1;

pub(super) struct Allocation {
    hardware: Arc<Hardware>,
    buffer: Handle,
    whole: Raw,
    size: usize,
    weights: Mutex<Weights>,
    _context: Context,
}

#[derive(Default)]
struct Weights {
    tensors: HashMap<Layout, (Raw, Context)>,
    /// The first bytes of matrices that are being written in pieces.
    arriving: HashMap<Layout, Vec<u8>>,
}

impl Allocation {
    /// At least `size` bytes, of any value.
    pub(super) fn new(hardware: &Arc<Hardware>, size: usize) -> Result<Allocation> {
        // GPUs fill and copy whole words, and ggml gives an empty buffer no address.
        let (api, size) = (&hardware.api, size.max(1).next_multiple_of(4));
        // SAFETY: the buffer type is this ggml's, and the buffer is checked before it is used.
        let (buffer, start) = unsafe {
            let _turn = hardware.gate.enter();
            let fits = size <= hardware.memory.max_size;
            let buffer = if fits { (api.backend_buft_alloc_buffer)(hardware.buffer_type, size) } else { Handle::NULL };
            let remedy = "use fewer layers there, or a smaller model or context";
            let buffer = buffer.or(ErrorKind::OutOfMemory, format_args!("cannot allocate {size} bytes; {remedy}"))?;
            (buffer, (api.backend_buffer_get_base)(buffer))
        };
        Allocation::over(hardware, buffer, start, size)
    }

    /// # Safety
    /// The device works in host memory, and `memory` outlives every use of the result.
    pub(super) unsafe fn around(hardware: &Arc<Hardware>, memory: &HostMemory) -> Result<Allocation> {
        if memory.size() == 0 {
            // Its address may round down to null, on which ggml aborts.
            return Allocation::new(hardware, 0);
        }
        // ggml wants a buffer to be aligned, though not its tensors. The bytes before ours are never touched.
        let (start, size) = (memory.as_ptr(), memory.size());
        let skew = start.addr() % hardware.memory.alignment;
        // SAFETY: this only notes the range.
        let buffer = unsafe { (hardware.api.backend_cpu_buffer_from_ptr)(start.wrapping_sub(skew), skew + size) };
        Allocation::over(hardware, buffer, start, size)
    }

    fn over(hardware: &Arc<Hardware>, buffer: Handle, start: *mut u8, size: usize) -> Result<Allocation> {
        let context = Context::new(&hardware.api, 1, 0);
        let (hardware, whole) = (hardware.clone(), context.dense(BYTES, [size, 1, 1, 1]));
        let allocation = Allocation { hardware, buffer, whole, size, weights: Mutex::default(), _context: context };
        allocation.put(whole, start, 0)?;
        Ok(allocation)
    }

    /// Makes a new tensor the owner of its bytes, `offset` after `start`.
    fn put(&self, tensor: Raw, start: *mut u8, offset: usize) -> Result<()> {
        let (api, _turn) = (&self.hardware.api, self.hardware.gate.enter());
        // SAFETY: the tensor is new, and lies in the buffer with all the room that the backend wants for it.
        unsafe {
            // A graph would otherwise name it, while another thread may be reading it.
            (api.set_name)(tensor, c"axletree".as_ptr());
            check((api.backend_tensor_alloc)(self.buffer, tensor, start.wrapping_add(offset)), "place a tensor")
        }
    }

    pub(super) fn is_on(&self, hardware: &Arc<Hardware>) -> bool {
        Arc::ptr_eq(&self.hardware, hardware)
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// The tensor through which a graph reads or writes `layout`.
    pub(super) fn tensor(&self, context: &Context, layout: &Layout) -> Result<Raw> {
        if layout.is_weights() {
            return self.matrix(&mut lock(&self.weights), layout);
        }
        let tensor = context.tensor(layout);
        self.place(tensor, layout).map(|()| tensor)
    }

    /// Moves a new tensor to the bytes of a plain layout.
    pub(super) fn place(&self, tensor: Raw, layout: &Layout) -> Result<()> {
        let _turn = self.hardware.gate.enter();
        // SAFETY: the tensor is new, and the layout lies in the buffer.
        unsafe {
            (*tensor.0).move_into(self.whole.0, layout.offset());
            check((self.hardware.api.backend_view_init)(tensor), "place a view")
        }
    }

    fn matrix(&self, weights: &mut Weights, layout: &Layout) -> Result<Raw> {
        if let Some(&(tensor, _)) = weights.tensors.get(layout) {
            return Ok(tensor);
        }
        let api = &self.hardware.api;
        if !layout.offset().is_multiple_of(self.hardware.memory.alignment) && !self.hardware.memory.is_host {
            return Err(declined(format_args!(
                "weights must start at a multiple of {}",
                self.hardware.memory.alignment
            )));
        }
        let context = Context::new(api, 1, 0);
        let tensor = context.tensor(layout);
        // SAFETY: the buffer and its tensor of bytes are alive.
        let start = unsafe {
            let _turn = self.hardware.gate.enter();
            (api.backend_buffer_set_usage)(self.buffer, HOLDS_WEIGHTS);
            std::ptr::with_exposed_provenance_mut((*self.whole.0).data)
        };
        self.put(tensor, start, layout.offset())?;
        weights.tensors.insert(*layout, (tensor, context));
        Ok(tensor)
    }

    /// Weights of a type that this ggml lacks are only bytes to it.
    fn is_matrix(&self, layout: &Layout) -> bool {
        layout.is_weights() && !layout.is_empty() && self.hardware.api.has_type(layout.dtype())
    }

    /// Stores `data` at `offset` in a tensor that lies in the buffer.
    pub(super) fn write(&self, layout: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        let weights = &mut *lock(&self.weights);
        if !self.is_matrix(layout) {
            self.settle_within(weights, layout)?;
            self.set(self.whole, layout.offset() + offset, data);
            return Ok(());
        }
        let mut arrived = weights.arriving.remove(layout).unwrap_or_default();
        self.settle_within(weights, layout)?;
        if data.len() == layout.size() {
            self.store(weights, layout, data)
        } else if offset != arrived.len() {
            self.patch(weights, layout, &[(0, &arrived), (offset, data)])
        } else {
            arrived.extend_from_slice(data);
            if arrived.len() == layout.size() {
                return self.store(weights, layout, &arrived);
            }
            weights.arriving.insert(*layout, arrived);
            Ok(())
        }
    }

    /// Fills `data` from `offset` in a tensor that lies in the buffer.
    pub(super) fn read(&self, layout: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        let weights = &mut *lock(&self.weights);
        self.settle_within(weights, layout)?;
        if self.is_matrix(layout) {
            data.copy_from_slice(&self.load(weights, layout)?[offset..][..data.len()]);
        } else {
            self.get(self.whole, layout.offset() + offset, data);
        }
        Ok(())
    }

    pub(super) fn zero(&self) {
        lock(&self.weights).arriving.clear();
        let _turn = self.hardware.gate.enter();
        // SAFETY: the buffer is alive.
        unsafe { (self.hardware.api.backend_buffer_clear)(self.buffer, 0) }
    }

    /// Stores the pieces of weights that a run on these tensors would otherwise miss.
    pub(super) fn settle(&self) -> Result<()> {
        self.settle_where(&mut lock(&self.weights), |_| true)
    }

    fn settle_within(&self, weights: &mut Weights, layout: &Layout) -> Result<()> {
        let end = |layout: &Layout| layout.offset() + layout.size();
        self.settle_where(weights, |other| other.offset() < end(layout) && layout.offset() < end(other))
    }

    fn settle_where(&self, weights: &mut Weights, is_due: impl Fn(&Layout) -> bool) -> Result<()> {
        let due: Vec<_> = weights.arriving.extract_if(|layout, _| is_due(layout)).collect();
        due.iter().try_for_each(|(layout, arrived)| self.patch(weights, layout, &[(0, arrived)]))
    }

    fn patch(&self, weights: &mut Weights, layout: &Layout, pieces: &[(usize, &[u8])]) -> Result<()> {
        let mut bytes = self.load(weights, layout)?;
        pieces.iter().for_each(|&(offset, piece)| bytes[offset..][..piece.len()].copy_from_slice(piece));
        self.store(weights, layout, &bytes)
    }

    fn load(&self, weights: &mut Weights, layout: &Layout) -> Result<Vec<u8>> {
        let mut bytes = vec![0; layout.size()];
        self.get(self.matrix(weights, layout)?, 0, &mut bytes);
        Ok(bytes)
    }

    fn store(&self, weights: &mut Weights, layout: &Layout, bytes: &[u8]) -> Result<()> {
        // Kernels may read the padding, which an arena will have used for other things.
        let padding = vec![0; self.hardware.room_for(layout).saturating_sub(bytes.len())];
        self.set(self.whole, layout.offset() + bytes.len(), &padding);
        self.set(self.matrix(weights, layout)?, 0, bytes);
        Ok(())
    }

    fn set(&self, tensor: Raw, offset: usize, data: &[u8]) {
        let _turn = self.hardware.gate.enter();
        // SAFETY: the tensor is placed, and ggml checks the range.
        unsafe { (self.hardware.api.backend_tensor_set)(tensor, data.as_ptr(), offset, data.len()) }
    }

    fn get(&self, tensor: Raw, offset: usize, data: &mut [u8]) {
        let _turn = self.hardware.gate.enter();
        // SAFETY: the tensor is placed, and ggml checks the range.
        unsafe { (self.hardware.api.backend_tensor_get)(tensor, data.as_mut_ptr(), offset, data.len()) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut turn = self.hardware.gate.enter();
        turn.frees += 1;
        // SAFETY: every graph that uses the buffer holds this allocation.
        unsafe { (self.hardware.api.backend_buffer_free)(self.buffer) }
    }
}
