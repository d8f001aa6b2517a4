//! `ggml_backend_buffer_i`.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use axletree_core::{Buffer, DType, Error, ErrorKind, Layout, Result};

use super::{buffer_type, device, host, logged, release};
use crate::abi::{BufferTable, Tensor, Word};

/// What lies behind one of the host's buffer objects.
pub(super) struct Memory {
    buffer_type: &'static buffer_type::Exported,
    /// All of the buffer, through which plain tensors of any type are read and written.
    bytes: axletree_core::Tensor,
    /// The address of the first byte for the host, which is made up unless the host may follow it.
    base: usize,
    /// The host's reads and writes have no status, so their failure is kept to fail every later graph.
    failure: OnceLock<Error>,
}

pub(super) fn allocate(buffer_type: &'static buffer_type::Exported, size: usize) -> Result<Word> {
    let words = Layout::new(DType::I32, &[size.div_ceil(4)])?;
    let bytes = buffer_type.memory.allocate(words.size())?.tensor(words)?;
    let base = match bytes.buffer().host_memory() {
        Some(memory) if buffer_type::is_host(buffer_type) => memory.as_ptr().expose_provenance(),
        _ => buffer_type::alignment(buffer_type).max(4096),
    };
    let table = BufferTable {
        free: free as Word,
        base: base_address as Word,
        fill: fill as Word,
        write: write as Word,
        read: read as Word,
        copy: copy as Word,
        clear: clear as Word,
    };
    let memory = Arc::into_raw(Arc::new(Memory { buffer_type, bytes, base, failure: OnceLock::new() }));
    Ok(host().new_buffer(buffer_type.as_word(), &table, memory.cast(), size))
}

impl Memory {
    /// The memory that holds a tensor, if it is this device's.
    pub(super) fn holding(device: &'static device::Exported, tensor: &Tensor) -> Result<Arc<Memory>> {
        let own = host().buffer_of(tensor).filter(|buffer| device.own_buffer_type(buffer.buffer_type).is_some());
        let Some(memory) = own.map(|buffer| buffer.context.cast::<Memory>()).filter(|memory| !memory.is_null()) else {
            let message = format_args!("the tensor {} is not in {}'s memory", tensor.name(), device.name());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        // SAFETY: a tensor's buffer of our type came from `allocate`, and holds a count until it is freed.
        unsafe {
            Arc::increment_strong_count(memory);
            Ok(Arc::from_raw(memory))
        }
    }

    /// # Safety
    /// `buffer` came from [`allocate`] and lives for `'a`.
    unsafe fn behind<'a>(buffer: Word) -> Option<&'a Memory> {
        // SAFETY: the caller vouches for the buffer, whose context is its memory.
        unsafe { host().buffer_fields(buffer)?.context.cast::<Memory>().as_ref() }
    }

    pub(super) fn buffer(&self) -> &Buffer {
        self.bytes.buffer()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone().context("an earlier transfer failed")))
    }

    pub(super) fn layout(&self, tensor: &Tensor) -> Result<Layout> {
        self.buffer_type.role.layout(tensor, self.offset(tensor)?)
    }

    fn offset(&self, tensor: &Tensor) -> Result<usize> {
        tensor.data.checked_sub(self.base).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format_args!("the tensor {} has no memory", tensor.name()))
        })
    }

    /// One of our tensors that holds the host's, and where in it the host's starts.
    fn locate(&self, tensor: &Tensor) -> Result<(axletree_core::Tensor, usize)> {
        match self.buffer_type.role.weights(tensor) {
            Some(weights) => Ok((self.buffer().tensor(weights.at(self.offset(tensor.root())?)?)?, tensor.view_offset)),
            None => Ok((self.bytes.clone(), self.offset(tensor)?)),
        }
    }

    /// Says whether `work` succeeded.
    fn attempt(&self, work: impl FnOnce() -> Result<()>) -> bool {
        logged(work).map_err(|error| self.failure.set(error)).is_ok()
    }
}

/// Does `work` on the bytes of a tensor from `offset` on, and says whether it succeeded.
///
/// # Safety
/// `buffer` came from [`allocate`].
unsafe fn access(
    buffer: Word,
    tensor: &Tensor,
    offset: usize,
    work: impl FnOnce(&axletree_core::Tensor, usize) -> Result<()>,
) -> bool {
    // SAFETY: the caller vouches for the buffer.
    unsafe { Memory::behind(buffer) }.is_some_and(|memory| {
        memory.attempt(|| {
            let (holder, start) = memory.locate(tensor)?;
            work(&holder, start + offset).map_err(|error| error.context(tensor.name()))
        })
    })
}

unsafe extern "C" fn free(buffer: Word) {
    // SAFETY: the host frees each of our buffers once, which gives up the count from `allocate`.
    let memory = unsafe { host().buffer_fields(buffer).map(|fields| Arc::from_raw(fields.context.cast::<Memory>())) };
    if let Some(memory) = memory {
        release((memory.buffer_type.device.caches.forget(&memory), memory));
    }
}

unsafe extern "C" fn base_address(buffer: Word) -> *mut c_void {
    // SAFETY: the host passes our buffer.
    std::ptr::with_exposed_provenance_mut(unsafe { Memory::behind(buffer) }.map_or(0, |memory| memory.base))
}

unsafe extern "C" fn fill(buffer: Word, tensor: &Tensor, value: u8, offset: usize, size: usize) {
    // SAFETY: the host passes our buffer.
    unsafe { access(buffer, tensor, offset, |holder, offset| holder.fill(offset, size, value)) };
}

unsafe extern "C" fn write(buffer: Word, tensor: &Tensor, data: *const u8, offset: usize, size: usize) {
    // SAFETY: the host passes our buffer and `size` bytes, never 0.
    unsafe {
        let bytes = || std::slice::from_raw_parts(data, size);
        access(buffer, tensor, offset, |holder, offset| {
            // When the stock backend has worked in place in our memory, the scheduler copies the result "back" to
            // where it already lies, or nearly.
            let own = holder.buffer().host_memory().map(|own| own.as_ptr().addr()..own.as_ptr().addr() + own.size());
            if own.is_some_and(|own| own.contains(&data.addr())) {
                holder.write_at(offset, &Vec::from(bytes()))
            } else {
                holder.write_at(offset, bytes())
            }
        });
    }
}

unsafe extern "C" fn read(buffer: Word, tensor: &Tensor, data: *mut u8, offset: usize, size: usize) {
    // SAFETY: the host passes our buffer and room for `size` bytes, never 0.
    unsafe {
        let data = std::slice::from_raw_parts_mut(data, size);
        if !access(buffer, tensor, offset, |holder, offset| holder.read_at(offset, data)) {
            // NaNs cannot be taken for a result.
            data.fill(0xff);
        }
    }
}

/// Copies within a device. If this returns false the host copies through its own memory.
unsafe extern "C" fn copy(buffer: Word, source: &Tensor, destination: &Tensor) -> bool {
    // SAFETY: the host passes our buffer.
    let Some(memory) = (unsafe { Memory::behind(buffer) }) else { return false };
    let whole = |memory: &Memory, tensor| memory.buffer().tensor(memory.layout(tensor)?);
    super::caught(|| {
        let from = Memory::holding(memory.buffer_type.device, source)?;
        from.check()?;
        whole(memory, destination)?.copy_from(&whole(&from, source)?)
    })
    .is_ok()
}

unsafe extern "C" fn clear(buffer: Word, value: u8) {
    // SAFETY: the host passes our buffer.
    if let Some(memory) = unsafe { Memory::behind(buffer) } {
        memory.attempt(|| memory.buffer().clear(value));
    }
}
