//! Memory that the host reaches only through copies, which move whole words.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axletree_core::{Layout, Result, Tensor, backend};

use super::{Allocation, Place};
use crate::context::{READABLE, Turn};

/// The most that passes through one staging buffer.
const CHUNK: usize = 8 << 20;
/// Writes wait for the GPU once this much is staged.
const MAX_STAGED: usize = 64 << 20;

pub(crate) struct PrivateBuffer(pub(crate) Allocation);

/// The bytes before the first whole word, the whole words, and the bytes after them.
fn by_words(range: Range<usize>) -> [Range<usize>; 3] {
    let start = range.start.next_multiple_of(4).min(range.end);
    let end = (range.end / 4 * 4).max(start);
    [range.start..start, start..end, end..range.end]
}

impl PrivateBuffer {
    pub(super) fn place(&self, layout: &Layout) -> Place {
        Place { buffer: self.0.buffer.clone(), offset: layout.offset() }
    }

    /// The bytes are taken at once, and arrive before any later work.
    pub(crate) fn upload(&self, at: usize, data: &[u8]) -> Result<()> {
        let context = &self.0.context;
        let [head, body, tail] = by_words(at..at + data.len());
        let bytes = |range: &Range<usize>| &data[range.start - at..range.end - at];
        for (chunk, start) in bytes(&body).chunks(CHUNK).zip(body.clone().step_by(CHUNK)) {
            if self.stage(start, chunk)? >= MAX_STAGED {
                context.finish()?;
            }
        }
        for edge in [head, tail].iter().filter(|edge| !edge.is_empty()) {
            // Holding the turn keeps anything else from changing the rest of the word meanwhile.
            let (mut turn, mut word, start) = (context.turn(), [0; 4], edge.start / 4 * 4);
            self.download(&mut turn, start, &mut word)?;
            word[edge.start - start..edge.end - start].copy_from_slice(bytes(edge));
            self.stage(start, &word)?;
        }
        Ok(())
    }

    /// Returns the bytes that are now staged.
    fn stage(&self, at: usize, words: &[u8]) -> Result<usize> {
        let context = &self.0.context;
        context.checked(|| context.queue.write_buffer(&self.0.buffer, at as u64, words))?;
        Ok(context.staged.fetch_add(words.len(), Ordering::Relaxed) + words.len())
    }

    /// Reads at most a chunk.
    fn download(&self, turn: &mut Turn, at: usize, data: &mut [u8]) -> Result<()> {
        let (context, start) = (turn.context, at / 4 * 4);
        let len = (at + data.len()).next_multiple_of(4) - start;
        let staging = match turn.staging.take().filter(|staging| staging.size() >= len as u64) {
            Some(staging) => staging,
            None => context.buffer(len.next_power_of_two().min(CHUNK + 4), READABLE)?,
        };
        let copy = context
            .record(|encoder| encoder.copy_buffer_to_buffer(&self.0.buffer, start as u64, &staging, 0, len as u64))?;
        context.read_back(&staging, len, &turn.submit([copy])?, |words| {
            data.copy_from_slice(&words[at - start..][..data.len()]);
        })?;
        *turn.staging = Some(staging);
        Ok(())
    }
}

// SAFETY: it has no host memory.
unsafe impl backend::Buffer for PrivateBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.upload(tensor.offset() + offset, data)
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        let starts = (tensor.offset() + offset..).step_by(CHUNK);
        data.chunks_mut(CHUNK)
            .zip(starts)
            .try_for_each(|(chunk, at)| self.download(&mut self.0.context.turn(), at, chunk))
    }

    unsafe fn fill(&self, tensor: &Layout, offset: usize, len: usize, value: u8) -> Result<()> {
        let [head, mut body, tail] = by_words(tensor.offset() + offset..tensor.offset() + offset + len);
        if value == 0 && !body.is_empty() {
            let (context, words) = (&self.0.context, std::mem::take(&mut body));
            let (at, len) = (words.start as u64, words.len() as u64);
            context.wait(&context.submit(|encoder| encoder.clear_buffer(&self.0.buffer, at, Some(len)))?)?;
        }
        let chunk = vec![value; body.len().clamp(4, CHUNK)];
        [head, body, tail].into_iter().try_for_each(|part| {
            part.clone().step_by(CHUNK).try_for_each(|at| self.upload(at, &chunk[..CHUNK.min(part.end - at)]))
        })
    }

    unsafe fn copy_from(&self, tensor: &Layout, source: &Tensor) -> Result<bool> {
        let context = &self.0.context;
        let Some(other) =
            source.buffer().downcast::<PrivateBuffer>().filter(|other| Arc::ptr_eq(&other.0.context, context))
        else {
            return Ok(false);
        };
        let started = super::copy(context, &other.place(source.layout()), &self.place(tensor), tensor.size())?;
        if started {
            context.finish()?;
        }
        Ok(started)
    }
}
