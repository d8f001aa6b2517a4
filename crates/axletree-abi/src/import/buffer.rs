//! A plugin's memory.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use axletree_core::{BufferTypeInfo, Error, ErrorKind, HostMemory, Layout, Result, Tensor, backend};

use super::{Module, Object, invalid, required};
use crate::message::{attempt, call, string};
use crate::raw::{AxletreeBufferTable, AxletreeBufferType, AxletreeLayout, AxletreeTensor};
use crate::sized;

const MAX_ALIGNMENT: usize = 1 << 30;

#[derive(Clone)]
pub(super) struct BufferType {
    module: Arc<Module>,
    address: *const AxletreeBufferType,
    table: AxletreeBufferType,
    info: BufferTypeInfo,
}

// SAFETY: the contract lets any thread call a buffer type, whose table never changes.
unsafe impl Send for BufferType {}
// SAFETY: as above.
unsafe impl Sync for BufferType {}

impl BufferType {
    /// # Safety
    /// A device of the module gave this table.
    pub(super) unsafe fn new(module: &Arc<Module>, address: *const AxletreeBufferType) -> Result<BufferType> {
        // SAFETY: the caller's promise.
        let table = unsafe { sized::read(address) };
        // SAFETY: as above.
        let name = required(unsafe { string(table.name) }, "AxletreeBufferType.name")?;
        required(table.allocate, "AxletreeBufferType.allocate")?;
        if table.alignment > MAX_ALIGNMENT {
            let message = format_args!("{name} asks for an alignment of {}, over {MAX_ALIGNMENT}", table.alignment);
            return Err(Error::new(ErrorKind::Backend, message));
        }
        let info = BufferTypeInfo::new(name)
            .alignment(if table.alignment == 0 { 64 } else { table.alignment })
            .max_size(if table.max_size == 0 { usize::MAX } else { table.max_size })
            .host(table.is_host);
        Ok(BufferType { module: module.clone(), address, table, info })
    }

    /// The plugin's own table, if this is memory of that module.
    pub(super) fn address_in(&self, module: &Arc<Module>) -> Option<*const AxletreeBufferType> {
        Arc::ptr_eq(&self.module, module).then_some(self.address)
    }

    /// Whether this is the kind of memory that the plugin made `buffer` in.
    pub(super) fn made(&self, buffer: &axletree_core::Buffer) -> bool {
        buffer.downcast::<Buffer>().is_some_and(|own| own.kind.address_in(&self.module) == Some(self.address))
    }

    fn adopt(&self, pointer: *mut c_void, len: usize, lent: Option<HostMemory>) -> Result<Box<dyn backend::Buffer>> {
        if pointer.is_null() {
            return Err(Error::new(ErrorKind::Backend, "the plugin reported success, but gave no buffer"));
        }
        let table = &self.module.buffer;
        // SAFETY: the plugin has just made the buffer.
        let start = table.host_memory.and_then(|host_memory| NonNull::new(unsafe { host_memory(pointer) }));
        let is_lent = start.is_some_and(|start| lent.as_ref().is_some_and(|lent| lent.as_ptr() == start.as_ptr()));
        // SAFETY: the bytes live until the object beside them is released.
        let own = start.filter(|_| !is_lent).map(|start| unsafe { HostMemory::from_raw(start, len, ()) });
        let (memory, _lent) = if is_lent { (lent, None) } else { (own, lent) };
        let basic = Basic(Object::new(&self.module, pointer, table.release));
        Ok(Box::new(Buffer { basic, kind: self.clone(), len, memory, _lent }))
    }
}

// SAFETY: the header asks the same of a plugin: buffers of the size asked for, and weights within their padded size.
unsafe impl backend::BufferType for BufferType {
    fn info(&self) -> BufferTypeInfo {
        self.info.clone()
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        if size > self.info.max_size {
            let message = format_args!("a buffer of {size} bytes exceeds the largest, {}", self.info.max_size);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let (allocate, mut buffer) = (required(self.table.allocate, "allocate")?, null_mut());
        // SAFETY: the context is the type's own.
        call(|error| unsafe { allocate(self.table.context, size, &mut buffer, error) })?;
        self.adopt(buffer, size, None)
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        let Some(padded_size) = self.table.padded_size.filter(|_| weights.is_weights()) else { return weights.size() };
        // SAFETY: the layout lives for the call.
        unsafe { padded_size(self.table.context, &AxletreeLayout::new(weights)) }
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        let unsupported =
            || Error::new(ErrorKind::Unsupported, "it cannot wrap host memory; allocate and write instead");
        let (wrap, mut buffer) = (self.table.wrap.ok_or_else(unsupported)?, null_mut());
        let (start, len, read_only) = (memory.as_ptr(), memory.size(), !memory.is_writable());
        if len > 0 && !start.addr().is_multiple_of(8) {
            return Err(invalid("the memory must be aligned to 8"));
        }
        // SAFETY: the buffer keeps the memory until it has been released.
        call(|error| unsafe { wrap(self.table.context, start, len, read_only, &mut buffer, error) })?;
        self.adopt(buffer, len, Some(memory))
    }
}

/// Only the required functions, so that the contract's defaults stand in for those that a plugin lacks.
struct Basic(Object);

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for Basic {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        let (write, tensor) = (required(self.0.module.buffer.write, "write")?, AxletreeLayout::new(tensor));
        // SAFETY: the caller's promise is the header's.
        call(|error| unsafe { write(self.0.pointer, &tensor, offset, data.as_ptr(), data.len(), error) })
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        let (read, tensor) = (required(self.0.module.buffer.read, "read")?, AxletreeLayout::new(tensor));
        // SAFETY: the caller's promise is the header's.
        call(|error| unsafe { read(self.0.pointer, &tensor, offset, data.as_mut_ptr(), data.len(), error) })
    }
}

struct Buffer {
    /// First, so that it is released before the memory that it wraps.
    basic: Basic,
    kind: BufferType,
    len: usize,
    memory: Option<HostMemory>,
    _lent: Option<HostMemory>,
}

impl Buffer {
    fn parts(&self) -> (&AxletreeBufferTable, *mut c_void) {
        (&self.basic.0.module.buffer, self.basic.0.pointer)
    }
}

/// A tensor as `module` sees it.
pub(super) fn place(module: &Arc<Module>, buffer: &axletree_core::Buffer, layout: &Layout) -> AxletreeTensor {
    let own = buffer.downcast::<Buffer>().map(|own| &own.basic.0).filter(|own| own.belongs_to(module));
    // Only their owner knows the format of weights.
    let memory = buffer.host_memory().filter(|_| own.is_some() || !layout.is_weights());
    AxletreeTensor {
        layout: AxletreeLayout::new(layout),
        buffer: own.map_or(null_mut(), |own| own.pointer),
        host: memory.map_or(null_mut(), HostMemory::as_ptr),
        buffer_size: buffer.size(),
        read_only: memory.is_some_and(|memory| !memory.is_writable()),
    }
}

// SAFETY: the memory is asked for once, and the header makes it the buffer's alone. In each unsafe method, the caller's
// promise is the header's.
unsafe impl backend::Buffer for Buffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.basic.write(tensor, offset, data) }
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.basic.read(tensor, offset, data) }
    }

    fn host_memory(&self) -> Option<&HostMemory> {
        self.memory.as_ref()
    }

    fn init_tensor(&self, tensor: &Layout) -> Result<()> {
        let (&AxletreeBufferTable { init_tensor: Some(init), .. }, buffer) = self.parts() else { return Ok(()) };
        let size = backend::BufferType::padded_size(&self.kind, tensor).max(tensor.size());
        if tensor.offset().saturating_add(size) > self.len || tensor.is_weights() && !tensor.offset().is_multiple_of(8)
        {
            return Err(invalid(format_args!(
                "a buffer of {} bytes cannot hold {tensor} at {}",
                self.len,
                tensor.offset()
            )));
        }
        // SAFETY: the buffer holds the tensor.
        call(|error| unsafe { init(buffer, &AxletreeLayout::new(tensor), error) })
    }

    fn reset(&self) -> Result<()> {
        let (&AxletreeBufferTable { reset: Some(reset), .. }, buffer) = self.parts() else { return Ok(()) };
        // SAFETY: the buffer is alive. Whoever has work in flight on it has promised that nothing conflicts with that.
        call(|error| unsafe { reset(buffer, error) })
    }

    unsafe fn fill(&self, tensor: &Layout, offset: usize, len: usize, value: u8) -> Result<()> {
        let (table, buffer) = self.parts();
        // SAFETY: the caller's promise.
        unsafe {
            let Some(fill) = table.fill else { return self.basic.fill(tensor, offset, len, value) };
            call(|error| fill(buffer, &AxletreeLayout::new(tensor), offset, len, value, error))
        }
    }

    unsafe fn clear(&self, size: usize, value: u8) -> Result<()> {
        let (table, buffer) = self.parts();
        // SAFETY: the caller's promise.
        unsafe {
            let Some(clear) = table.clear else { return self.basic.clear(size, value) };
            call(|error| clear(buffer, value, error))
        }
    }

    unsafe fn copy_from(&self, tensor: &Layout, source: &Tensor) -> Result<bool> {
        let ((table, buffer), source) = (self.parts(), place(&self.basic.0.module, source.buffer(), source.layout()));
        let Some(copy_from) = table.copy_from.filter(|_| !source.buffer.is_null()) else { return Ok(false) };
        // SAFETY: the caller's promise.
        attempt(|error| unsafe { copy_from(buffer, &AxletreeLayout::new(tensor), &source, error) })
    }
}
