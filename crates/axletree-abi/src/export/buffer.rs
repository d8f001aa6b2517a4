//! Rust memory as tables. A buffer is the plugin's own [`Buffer`] handle, since programs are made of those.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use axletree_core::{Buffer, BufferType, Error, ErrorKind, HostMemory, Result, Tensor, backend};

use super::{Owned, borrow, give, release};
use crate::message::{answer, c_string, caught};
use crate::raw::AxletreeTensor;
use crate::raw::{AxletreeBufferTable, AxletreeBufferType, AxletreeLayout, AxletreeMessage, AxletreeStatus};
use crate::sized::{self, SizePrefixed};

pub(super) struct ExportedType {
    pub(super) table: AxletreeBufferType,
    pub(super) handle: BufferType,
    _name: CString,
}

pub(super) fn export(memory: Arc<dyn backend::BufferType>) -> Owned<ExportedType> {
    let handle = BufferType::new(memory);
    let (info, name) = (handle.info(), c_string(&handle.info().name));
    let table = AxletreeBufferType {
        size: AxletreeBufferType::SIZE,
        context: null_mut(),
        name: name.as_ptr(),
        alignment: info.alignment,
        max_size: info.max_size,
        is_host: info.is_host,
        allocate: Some(allocate),
        padded_size: Some(padded_size),
        wrap: Some(wrap),
    };
    Owned::new(ExportedType { table, handle, _name: name }, |exported| &mut exported.table.context)
}

/// # Safety
/// The context is that of an exported type, and `buffer` has room for the result.
unsafe fn make(
    context: *mut c_void,
    buffer: *mut *mut c_void,
    work: impl FnOnce(&BufferType) -> Result<Buffer>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let handle = &unsafe { borrow::<ExportedType>(context) }.handle;
    // The host's handle puts the name before the message again.
    let unnamed = |error: Error| {
        let (message, name) = (error.to_string(), format!("{}: ", handle.info().name));
        Error::new(error.kind(), message.strip_prefix(&name).unwrap_or(&message))
    };
    let made = work(handle).map_err(unnamed)?;
    // SAFETY: the caller's promise.
    unsafe { buffer.write(give(made)) };
    Ok(())
}

unsafe extern "C" fn allocate(
    context: *mut c_void,
    len: usize,
    buffer: *mut *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe { make(context, buffer, |memory| memory.allocate(len)) })
}

unsafe extern "C" fn padded_size(context: *mut c_void, weights: *const AxletreeLayout) -> usize {
    // SAFETY: the context is ours, and the layout the host's.
    caught(|| unsafe { Ok(borrow::<ExportedType>(context).handle.padded_size(&(*weights).decode()?)) }).unwrap_or(0)
}

unsafe extern "C" fn wrap(
    context: *mut c_void,
    start: *mut u8,
    len: usize,
    read_only: bool,
    buffer: *mut *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the host keeps the memory until it has released the buffer.
    answer(error, || unsafe { make(context, buffer, |memory| memory.import(lent(start, len, read_only)?)) })
}

/// # Safety
/// The host keeps these bytes for as long as the result is used.
unsafe fn lent(start: *mut u8, len: usize, read_only: bool) -> Result<HostMemory> {
    let start = NonNull::new(start).ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the memory is out of reach"))?;
    // SAFETY: the caller's promise.
    Ok(unsafe {
        if read_only {
            HostMemory::read_only(std::slice::from_raw_parts(start.as_ptr(), len))
        } else {
            HostMemory::from_raw(start, len, ())
        }
    })
}

/// The buffer that holds a tensor: ours, or a new one over another owner's host memory.
///
/// # Safety
/// The tensor is the host's, and its memory lives for as long as the result is used.
pub(super) unsafe fn holder(tensor: &AxletreeTensor) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        if tensor.buffer.is_null() {
            BufferType::host().import(lent(tensor.host, tensor.buffer_size, tensor.read_only)?)
        } else {
            Ok(borrow::<Buffer>(tensor.buffer).clone())
        }
    }
}

/// # Safety
/// As for [`holder`].
pub(super) unsafe fn placed(tensor: *const AxletreeTensor) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    unsafe { holder(&*tensor)?.tensor((*tensor).layout.decode()?) }
}

/// # Safety
/// The buffer is ours, and the layout the host's.
unsafe fn within(buffer: *mut c_void, layout: *const AxletreeLayout) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    unsafe { borrow::<Buffer>(buffer).tensor((*layout).decode()?) }
}

pub(super) static TABLE: AxletreeBufferTable = AxletreeBufferTable {
    size: AxletreeBufferTable::SIZE,
    release: Some(release::<Buffer>),
    write: Some(write),
    read: Some(read),
    host_memory: Some(host_memory),
    init_tensor: Some(init_tensor),
    reset: Some(reset),
    fill: Some(fill),
    clear: Some(clear),
    copy_from: Some(copy_from),
};

unsafe extern "C" fn write(
    buffer: *mut c_void,
    tensor: *const AxletreeLayout,
    offset: usize,
    data: *const u8,
    len: usize,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe { within(buffer, tensor)?.write_at(offset, sized::slice(data, len)) })
}

unsafe extern "C" fn read(
    buffer: *mut c_void,
    tensor: *const AxletreeLayout,
    offset: usize,
    data: *mut u8,
    len: usize,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe {
        let data = if len == 0 { &mut [] } else { std::slice::from_raw_parts_mut(data, len) };
        within(buffer, tensor)?.read_at(offset, data)
    })
}

unsafe extern "C" fn host_memory(buffer: *mut c_void) -> *mut u8 {
    // SAFETY: the buffer is ours.
    let memory = caught(|| Ok(unsafe { borrow::<Buffer>(buffer) }.host_memory()));
    memory.ok().flatten().map_or(null_mut(), HostMemory::as_ptr)
}

unsafe extern "C" fn init_tensor(
    buffer: *mut c_void,
    tensor: *const AxletreeLayout,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe { within(buffer, tensor) }.map(drop))
}

unsafe extern "C" fn reset(buffer: *mut c_void, error: *mut AxletreeMessage) -> AxletreeStatus {
    // SAFETY: the buffer is ours.
    answer(error, || unsafe { borrow::<Buffer>(buffer) }.reset())
}

unsafe extern "C" fn fill(
    buffer: *mut c_void,
    tensor: *const AxletreeLayout,
    offset: usize,
    len: usize,
    value: u8,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe { within(buffer, tensor) }?.fill(offset, len, value))
}

unsafe extern "C" fn clear(buffer: *mut c_void, value: u8, error: *mut AxletreeMessage) -> AxletreeStatus {
    // SAFETY: the buffer is ours.
    answer(error, || unsafe { borrow::<Buffer>(buffer) }.clear(value))
}

unsafe extern "C" fn copy_from(
    buffer: *mut c_void,
    tensor: *const AxletreeLayout,
    source: *const AxletreeTensor,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the arguments are the host's.
    answer(error, || unsafe { within(buffer, tensor)?.copy_from(&placed(source)?) })
}
