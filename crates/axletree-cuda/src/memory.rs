//! Device memory as the core sees it.

use std::sync::Arc;

use axletree_core::{BufferTypeInfo, Layout, Result, Tensor, backend};

use crate::context::{Allocation, Context};
use crate::gpu::Gpu;
use crate::peer;
use crate::repack::Placement;

/// Weights are repacked this much at a time, which stays in the CPU's cache.
const STAGING_BYTES: usize = 2 << 20;

pub(crate) struct DeviceMemory(pub(crate) Arc<Gpu>);

// SAFETY: `Placement` gives both the padded size and the place of every byte.
unsafe impl backend::BufferType for DeviceMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(&self.0.card.name).alignment(256)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        // Kernels read blocks as the aligned words that they touch.
        Ok(Box::new(DeviceBuffer(self.0.context()?.allocate(size.checked_next_multiple_of(4).unwrap_or(size))?)))
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        Placement::padded_size(weights)
    }
}

pub(crate) struct DeviceBuffer(pub(crate) Allocation);

impl DeviceBuffer {
    /// A tensor's allocation and place, if `context` can copy from it directly.
    pub(crate) fn reachable<'a>(tensor: &'a Tensor, context: &Arc<Context>) -> Option<(&'a Allocation, Placement)> {
        let DeviceBuffer(allocation) = tensor.buffer().downcast()?;
        peer::can_copy(&allocation.context, context).then(|| (allocation, Placement::of(tensor.layout())))
    }
}

// SAFETY: it has no host memory.
unsafe impl backend::Buffer for DeviceBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        let placement = Placement::of(tensor);
        if !placement.is_repacked() {
            return self.0.write(placement.offset + offset, data);
        }
        let mut staging = vec![0; data.len().min(STAGING_BYTES)];
        for (part, start) in data.chunks(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES)) {
            for stripe in placement.stripes(start..start + part.len()) {
                let staging = &mut staging[..stripe.stored.len()];
                stripe.gather(part, staging);
                self.0.write(stripe.stored.start, staging)?;
            }
        }
        Ok(())
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        let placement = Placement::of(tensor);
        if !placement.is_repacked() {
            return self.0.read(placement.offset + offset, data);
        }
        let mut staging = vec![0; data.len().min(STAGING_BYTES)];
        for (part, start) in data.chunks_mut(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES)) {
            for stripe in placement.stripes(start..start + part.len()) {
                let staging = &mut staging[..stripe.stored.len()];
                self.0.read(stripe.stored.start, staging)?;
                stripe.scatter(staging, part);
            }
        }
        Ok(())
    }

    unsafe fn fill(&self, tensor: &Layout, offset: usize, len: usize, value: u8) -> Result<()> {
        let placement = Placement::of(tensor);
        if !placement.is_repacked() {
            return self.0.fill(placement.offset + offset, len, value);
        }
        placement
            .stripes(offset..offset + len)
            .try_for_each(|stripe| self.0.fill(stripe.stored.start, stripe.stored.len(), value))
    }

    unsafe fn copy_from(&self, tensor: &Layout, source: &Tensor) -> Result<bool> {
        let to = Placement::of(tensor);
        match DeviceBuffer::reachable(source, &self.0.context) {
            Some((source, from)) if from.capacity == to.capacity => {
                self.0.copy(to.offset, source, from.offset, to.size).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}
