//! `ggml_backend_buffer_i`.

use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Once, OnceLock};

use axletree_core::{Buffer, DType, Error, ErrorKind, HostMemory, Layout, Result, Split};

use super::buffer_type::{self, Role};
use super::progress::NAN_BYTE;
use super::{device, host, lock, log, logged, pages, pinned, release, repacks};
use crate::abi::{BufferTable, Level, Tensor, Word};

/// A mapped file is copied, and given back, this many bytes at a time.
const CHUNK: usize = 4 << 20;

/// What lies behind one of the host's buffer objects.
pub(super) struct Memory {
    buffer_type: &'static buffer_type::Exported,
    buffer: Buffer,
    /// The address of the first byte for the host, which is made up unless the host may follow it.
    base: usize,
    /// The host's reads and writes have no status, so their failure is kept to fail every later graph.
    failure: OnceLock<Error>,
    /// The stacks of experts that have been repacked in plain memory.
    experts: Mutex<HashSet<Layout>>,
    /// Whether weights have been copied here, and whether locking them has been seen to.
    has_weights: OnceLock<()>,
    locked: Once,
}

pub(super) fn allocate(buffer_type: &'static buffer_type::Exported, size: usize) -> Result<Word> {
    let buffer = buffer_type.memory.allocate(size.div_ceil(4).saturating_mul(4))?;
    if buffer_type.role == Role::Pinned {
        pinned::add(&buffer);
    }
    let is_addressable = buffer_type.memory.info().is_host;
    Ok(export(buffer_type, buffer, size, is_addressable))
}

/// # Safety
/// The `size` bytes at `start` outlive the buffer.
pub(super) unsafe fn wrap(buffer_type: &'static buffer_type::Exported, start: *mut u8, size: usize) -> Result<Word> {
    let start = NonNull::new(start).ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the host's memory is null"))?;
    let mapped = buffer_type.device.device.mapped_buffer_type();
    // SAFETY: the caller vouches for the bytes.
    let bytes = unsafe {
        // A GPU takes writable memory whole, and read-only memory in views of the tensors that are used.
        let is_file = || pages::MappedFile::holding(std::slice::from_raw_parts(start.as_ptr(), size)).is_some();
        let is_read_only = mapped.is_some_and(|memory| size > memory.info().max_size / 2 || is_file());
        if is_read_only { read_only(start.as_ptr(), size) } else { HostMemory::from_raw(start, size, ()) }
    };
    Ok(export(buffer_type, mapped.unwrap_or(&buffer_type.memory).import(bytes)?, size, true))
}

/// # Safety
/// The `size` bytes at `start` outlive the result.
pub(super) unsafe fn read_only(start: *const u8, size: usize) -> HostMemory {
    // SAFETY: the caller vouches for the bytes.
    HostMemory::read_only(unsafe { std::slice::from_raw_parts(start, size) })
}

/// Bytes of a buffer, whatever they hold, as a tensor of the one type whose values are a byte each.
pub(super) fn bytes_of(buffer: &Buffer, offset: usize, len: usize) -> Result<axletree_core::Tensor> {
    buffer.tensor(Layout::new(DType::F8_E4M3, &[len])?.at(offset)?)
}

/// Whether the tensor is a model's, in memory that the CPU can address.
pub(super) fn holds_host_weights(tensor: &Tensor) -> bool {
    // SAFETY: a tensor's buffer has one of the host's buffer types.
    let is_host = |buffer_type| unsafe { (host().calls.backend_buft_is_host)(buffer_type) };
    host().buffer_of(tensor).is_some_and(|buffer| buffer.holds_weights() && is_host(buffer.buffer_type))
}

fn export(buffer_type: &'static buffer_type::Exported, buffer: Buffer, size: usize, is_addressable: bool) -> Word {
    let base = match buffer.host_memory() {
        Some(memory) if is_addressable => memory.as_ptr().expose_provenance(),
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
    let memory = Arc::into_raw(Arc::new(Memory {
        buffer_type,
        buffer,
        base,
        failure: OnceLock::new(),
        experts: Mutex::default(),
        has_weights: OnceLock::new(),
        locked: Once::new(),
    }));
    host().new_buffer(buffer_type.as_word(), &table, memory.cast(), size)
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
        &self.buffer
    }

    pub(super) fn split(&self) -> Option<&'static Split> {
        self.buffer_type.split.as_ref()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone().context("an earlier transfer failed")))
    }

    pub(super) fn layout(&self, tensor: &Tensor) -> Result<Layout> {
        self.role_of(tensor).layout(tensor, self.offset(tensor)?)
    }

    pub(super) fn role_of(&self, tensor: &Tensor) -> Role {
        let is_repacked = self.as_experts(tensor).is_some_and(|experts| lock(&self.experts).contains(&experts));
        if is_repacked { Role::Weights } else { self.buffer_type.role }
    }

    /// `-ot exps=Axletree` can name only the plain type. Nothing but a matmul's weights is a stack of quantized matrices.
    fn as_experts(&self, tensor: &Tensor) -> Option<Layout> {
        let root = Some(tensor.root()).filter(|root| root.shape[2] > 1 && self.buffer_type.role == Role::Plain)?;
        let experts = Role::Weights.weights(root).filter(|experts| experts.dtype().is_quantized())?;
        experts
            .at(self.offset(root).ok()?)
            .ok()
            .filter(|_| self.buffer_type.memory.padded_size(&experts) == experts.size())
    }

    /// Notes that the model loader is about to store this many bytes of a tensor.
    fn expect_weights(&self, tensor: &Tensor, size: usize) {
        self.has_weights.get_or_init(|| ());
        let repacks = repacks() && self.buffer_type.device.is_cpu() && !tensor.is_view();
        lock(&self.experts).extend(self.as_experts(tensor).filter(|experts| repacks && experts.size() == size));
    }

    /// `--mlock` passes over buffers that are not the host's own. It is asked late, when it has locked those.
    pub(super) fn lock_if_the_host_does(&self) {
        let Some(bytes) = self.buffer().host_memory().filter(|_| self.has_weights.get().is_some()) else { return };
        self.locked.call_once(|| {
            if let Some(Err(error)) = pages::host_locks_memory().then(|| pages::lock(bytes)) {
                let remedy = "raise `ulimit -l`, or set AXLETREE_REPACK=0";
                log(
                    Level::Warning,
                    format_args!("cannot lock {} bytes of weights in memory ({error}); {remedy}", bytes.size()),
                );
            }
        });
    }

    fn offset(&self, tensor: &Tensor) -> Result<usize> {
        tensor.data.checked_sub(self.base).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format_args!("the tensor {} has no memory", tensor.name()))
        })
    }

    /// One of our tensors that holds the host's, and where in it the host's starts.
    pub(super) fn locate(&self, tensor: &Tensor) -> Result<(axletree_core::Tensor, usize)> {
        match self.role_of(tensor).weights(tensor) {
            Some(weights) => Ok((self.buffer().tensor(weights.at(self.offset(tensor.root())?)?)?, tensor.view_offset)),
            None => Ok((bytes_of(&self.buffer, self.offset(tensor)?, host().size_of(tensor))?, 0)),
        }
    }

    /// Some bytes of a tensor, unless it is repacked.
    pub(super) fn plain_bytes(
        &self,
        tensor: &Tensor,
        offset: usize,
        len: usize,
    ) -> Result<Option<axletree_core::Tensor>> {
        self.check()?;
        let start = self.offset(tensor)? + offset;
        self.role_of(tensor).weights(tensor).is_none().then(|| bytes_of(&self.buffer, start, len)).transpose()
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
        pinned::remove(&memory.buffer);
        // The host may unmap its file next, so work in flight has to end.
        let _ = logged(|| memory.buffer.reset());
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
        let are_weights = host().buffer_fields(buffer).is_some_and(|fields| fields.holds_weights());
        Memory::behind(buffer).filter(|_| are_weights).inspect(|memory| memory.expect_weights(tensor, size));
        access(buffer, tensor, offset, |holder, offset| {
            // When the stock backend has worked in place in our memory, the scheduler copies the result "back" to
            // where it already lies, or nearly.
            let own = holder.buffer().host_memory().map(|own| own.as_ptr().addr()..own.as_ptr().addr() + own.size());
            if own.is_some_and(|own| own.contains(&data.addr())) {
                holder.write_at(offset, &Vec::from(bytes()))
            } else if are_weights
                && size >= CHUNK / 64
                && let Some(file) = pages::MappedFile::holding(bytes())
            {
                // Backends repack rows in groups, and every group's size divides 64.
                let rows = if holder.layout().is_weights() { 64 * holder.layout().row_bytes() } else { 1 };
                let mut chunks = bytes().chunks(CHUNK.next_multiple_of(rows));
                chunks
                    .try_fold(offset, |at, chunk| {
                        holder.write_at(at, chunk)?;
                        file.release(chunk);
                        Ok(at + chunk.len())
                    })
                    .map(drop)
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
        let is_suspect = |memory: &Memory| {
            host().buffer_fields(buffer).is_some_and(|fields| !fields.holds_weights())
                && memory.buffer_type.device.streams.any_has_failed()
        };
        if !access(buffer, tensor, offset, |holder, offset| holder.read_at(offset, data))
            || Memory::behind(buffer).is_some_and(is_suspect)
        {
            data.fill(NAN_BYTE);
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
