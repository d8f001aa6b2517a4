//! The host memory that GPUs can copy to and from on their own, found by its address.

use std::sync::Mutex;

use axletree_core::{Buffer, Tensor};

use super::buffer::{bytes_of, read_only};
use super::{lock, logged, registry};

/// Locked pages cannot be paged out, so ggml too waits to be asked.
const REGISTER_VARIABLE: &str = "GGML_CUDA_REGISTER_HOST";

static PINNED: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());

pub(super) fn add(buffer: &Buffer) {
    lock(&PINNED).push(buffer.clone());
}

pub(super) fn remove(buffer: &Buffer) {
    lock(&PINNED).retain(|known| known != buffer);
}

/// These bytes, if they are pinned.
pub(super) fn find(start: *const u8, len: usize) -> Option<Tensor> {
    let (buffer, offset) = lock(&PINNED).iter().find_map(|buffer| {
        let offset = start.addr().checked_sub(buffer.host_memory()?.as_ptr().addr())?;
        (offset.saturating_add(len) <= buffer.size()).then(|| (buffer.clone(), offset))
    })?;
    bytes_of(&buffer, offset, len).ok()
}

/// `ggml_backend_register_host_buffer`: pins weights that the host has mapped.
pub(super) unsafe extern "C" fn register(start: *const u8, size: usize) -> bool {
    let is_wanted = !start.is_null() && std::env::var_os(REGISTER_VARIABLE).is_some();
    let memory = registry::devices().iter().find_map(|exported| exported.device.pinned_buffer_type());
    // SAFETY: the host keeps the memory until it has unregistered it.
    let pin = |memory: &axletree_core::BufferType| logged(|| memory.import(unsafe { read_only(start, size) })).ok();
    memory.filter(|_| is_wanted).and_then(pin).inspect(add).is_some()
}

pub(super) extern "C" fn unregister(start: *const u8) {
    let Some(registered) = find(start, 1).filter(|byte| !is_writable(byte)) else { return };
    remove(registered.buffer());
    // This waits for the copies from it.
    let _ = logged(move || registered.buffer().reset());
}

pub(super) fn is_writable(bytes: &Tensor) -> bool {
    bytes.buffer().host_memory().is_some_and(|memory| memory.is_writable())
}
