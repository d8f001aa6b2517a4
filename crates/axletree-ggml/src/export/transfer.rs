//! `ggml_backend_i`'s copies in the background.
//!
//! One that cannot be started is done at once by the buffer's own functions, which wait only for work on the same bytes.

use std::collections::VecDeque;

use axletree_core::{BufferType, Result};

use super::buffer::{self, Memory, bytes_of};
use super::progress::NAN_BYTE;
use super::{caught, host, lock, logged, pinned, stream};
use crate::abi::{Tensor, Word};

/// The host fills one piece of pinned memory while the GPU fetches the others.
const STAGES: usize = 4;
const STAGE_BYTES: usize = 4 << 20;

/// Pinned memory that is used in turn. The core makes each use wait for the last.
#[derive(Default)]
pub(super) struct Staging(VecDeque<axletree_core::Buffer>);

impl Staging {
    fn next(&mut self, memory: &BufferType, len: usize) -> Result<axletree_core::Tensor> {
        let oldest = if self.0.len() == STAGES { self.0.pop_front() } else { None };
        let fitting = oldest.filter(|buffer| buffer.size() >= len);
        let buffer = fitting.map_or_else(|| memory.allocate(len.next_power_of_two()), Ok)?;
        bytes_of(self.0.push_back_mut(buffer), 0, len)
    }
}

/// A part of one of the device's tensors, unless that is repacked.
fn plain(stream: &stream::Exported, tensor: &Tensor, offset: usize, len: usize) -> Option<axletree_core::Tensor> {
    caught(|| Memory::holding(stream.device, tensor)?.plain_bytes(tensor, offset, len)).ok()?
}

/// Starts copies, whose failure no call can return.
fn start(stream: &stream::Exported, len: usize, copies: impl FnOnce() -> Result<()>) {
    match logged(copies) {
        Ok(()) => lock(&stream.work).copied_bytes += len as u64,
        Err(error) => stream.progress.fail(error),
    }
}

/// Says whether the upload has been seen to.
///
/// # Safety
/// `data` holds `len` bytes. If they are pinned, they stay as they are until the host has waited for the stream.
unsafe fn upload(stream: &stream::Exported, tensor: &Tensor, data: *const u8, offset: usize, len: usize) -> bool {
    let (Some(memory), Some(to)) = (stream.device.device.pinned_buffer_type(), plain(stream, tensor, offset, len))
    else {
        return false;
    };
    start(stream, len, || {
        if let Some(from) = pinned::find(data, len) {
            return stream.stream.copy(&from, &to).map(drop);
        }
        // SAFETY: the caller vouches for the bytes.
        let pieces = unsafe { std::slice::from_raw_parts(data, len) }.chunks(STAGE_BYTES);
        pieces.zip((to.layout().offset()..).step_by(STAGE_BYTES)).try_for_each(|(piece, at)| {
            let to = bytes_of(to.buffer(), at, piece.len())?;
            // Pinning only saves time.
            let Ok(stage) = lock(&stream.staging).next(memory, piece.len()) else { return to.write(piece) };
            stage.write(piece).and_then(|()| stream.stream.copy(&stage, &to)).map(drop)
        })
    });
    true
}

pub(super) unsafe extern "C" fn write(
    stream: &stream::Exported,
    tensor: &Tensor,
    data: *const u8,
    offset: usize,
    len: usize,
) {
    // SAFETY: the host passes `len` bytes and one of its tensors.
    unsafe {
        if len > 0 && !upload(stream, tensor, data, offset, len) {
            stream.synchronize_unless_ours(tensor);
            (host().calls.backend_tensor_set)(tensor, data, offset, len);
        }
    }
}

pub(super) unsafe extern "C" fn read(
    stream: &stream::Exported,
    tensor: &Tensor,
    data: *mut u8,
    offset: usize,
    len: usize,
) {
    if len == 0 {
        return;
    }
    if let Some((to, from)) =
        pinned::find(data, len).filter(pinned::is_writable).zip(plain(stream, tensor, offset, len))
    {
        start(stream, len, || stream.stream.copy(&from, &to).map(drop));
        return stream.progress.promise(to);
    }
    // SAFETY: the host passes room for `len` bytes and one of its tensors.
    unsafe {
        if stream.synchronize() {
            (host().calls.backend_tensor_get)(tensor, data, offset, len);
        } else {
            data.write_bytes(NAN_BYTE, len);
        }
    }
}

/// If this returns false, the host waits for both streams and copies.
pub(super) unsafe extern "C" fn copy(source: Word, stream: &stream::Exported, from: &Tensor, to: &Tensor) -> bool {
    let len = host().size_of(from);
    // SAFETY: the host passes one of its backends.
    let Some(source) = (unsafe { stream::own(source) }).filter(|source| source.device.is_asynchronous()) else {
        let data = std::ptr::with_exposed_provenance(from.data);
        // SAFETY: weights in the host's memory lie at their address, and never change.
        return buffer::holds_host_weights(from) && unsafe { upload(stream, to, data, 0, len) };
    };
    let Some((from, to)) = plain(source, from, 0, len).zip(plain(stream, to, 0, len)) else { return false };
    let started = caught(|| {
        if stream.stream.try_copy(&from, &to)? {
            return Ok(true);
        }
        let Some(memory) = source.device.device.pinned_buffer_type() else { return Ok(false) };
        let stage = lock(&stream.staging).next(memory, len)?;
        source.stream.copy(&from, &stage).and_then(|_| stream.stream.copy(&stage, &to)).map(|_| true)
    });
    // Its failure would spoil this stream's results.
    stream.progress.follow(source.marks());
    let started = started.unwrap_or(false);
    lock(&stream.work).copied_bytes += if started { len as u64 } else { 0 };
    started
}
