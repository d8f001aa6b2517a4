//! Host memory that the GPU uses in place, through views of whole pages.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use axletree_core::{Error, ErrorKind, HostMemory, Layout, Result, backend};

use super::{Allocation, Place};
use crate::context::Context;
use crate::lock;

pub(crate) struct WrappedBuffer {
    /// The addresses that each view covers. Neighbours may share a page, so that each tensor is whole in one.
    pub(crate) views: Mutex<Vec<(Range<usize>, Allocation)>>,
    memory: Arc<HostMemory>,
    pub(super) context: Arc<Context>,
}

impl WrappedBuffer {
    pub(super) fn new(context: Arc<Context>, memory: HostMemory) -> Result<WrappedBuffer> {
        let buffer = WrappedBuffer { views: Mutex::default(), memory: Arc::new(memory), context };
        // Drivers order accesses buffer by buffer, so what can be written must have only one view.
        if buffer.memory.is_writable() && buffer.memory.size() > 0 {
            buffer.view(0..buffer.memory.size())?;
        }
        Ok(buffer)
    }

    pub(super) fn place(&self, layout: &Layout) -> Result<Place> {
        self.view(layout.offset()..layout.offset().saturating_add(layout.size())).map_err(|error| error.context(layout))
    }

    /// Finds or makes a view that holds these bytes.
    fn view(&self, bytes: Range<usize>) -> Result<Place> {
        let (card, base) = (&self.context.card, self.memory.as_ptr().addr());
        if bytes.end > self.memory.size() {
            let message = format_args!("bytes {bytes:?} lie outside the buffer of {}", self.memory.size());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (start, end) = (base + bytes.start, base + bytes.end);
        let place = |(pages, view): &(Range<usize>, Allocation)| Place {
            buffer: view.buffer.clone(),
            offset: start - pages.start,
        };
        let mut views = lock(&self.views);
        if let Some(view) = views.iter().find(|(pages, _)| pages.start <= start && end <= pages.end) {
            return Ok(place(view));
        }
        let page = card.facts.page.expect("only a device that can wrap pages offers this memory");
        let pages = start / page * page..end.next_multiple_of(page);
        if pages.len() > card.max_buffer {
            let (needed, limit) = (pages.len(), card.max_buffer);
            let message = format_args!(
                "its pages take {needed} bytes, more than the largest buffer, {limit}; keep it on another device"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let view = Allocation::wrapping(&self.context, &self.memory, &pages)?;
        Ok(place(views.push_mut((pages, view))))
    }
}

// SAFETY: the memory never changes, and views use it only for work on this buffer.
unsafe impl backend::Buffer for WrappedBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory.write(tensor, offset, data) }
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory.read(tensor, offset, data) }
    }

    fn host_memory(&self) -> Option<&HostMemory> {
        Some(&self.memory)
    }

    fn init_tensor(&self, tensor: &Layout) -> Result<()> {
        if tensor.is_empty() { Ok(()) } else { self.place(tensor).map(drop) }
    }
}
