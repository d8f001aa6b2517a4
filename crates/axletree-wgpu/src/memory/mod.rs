//! The three kinds of memory, and the budget that they share.

mod private;
mod wrapped;

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use axletree_core::{
    Buffer, BufferType, BufferTypeInfo, DType, Device, DeviceKind, Error, ErrorKind, HostMemory, Layout, Result,
};
use axletree_core::{Tensor, backend};

pub(crate) use private::PrivateBuffer;
pub(crate) use wrapped::WrappedBuffer;

use crate::card::{ALIGNMENT, Facts};
use crate::context::{Context, Gpu, TENSORS, describe_buffer, out_of_memory};
use crate::native;

/// A kind of memory. A device's default is `Shared` if Metal says that its memory is unified, and otherwise `Private`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// Host memory that the GPU reads and writes in place.
    Shared,
    /// The GPU's own memory, which the host reaches through staging copies.
    Private,
    /// For [`BufferType::import`], which here makes no copy. Of read-only memory, such as a mapped file, the GPU is
    /// given only the pages that hold tensors, so the whole may be larger than its largest buffer.
    Mapped,
}

impl Storage {
    /// This kind of a device's memory. `None` if it is another backend's, or if its driver cannot use host memory.
    pub fn on(self, device: &Device) -> Option<&BufferType> {
        device.buffer_types().iter().find(|memory| memory.downcast::<Memory>().is_some_and(|own| own.storage == self))
    }

    /// The default comes first.
    pub(crate) fn offered(facts: &Facts) -> &'static [Storage] {
        match (facts.page, facts.unified) {
            (None, _) => &[Storage::Private],
            (_, true) => &[Storage::Shared, Storage::Private, Storage::Mapped],
            (_, false) => &[Storage::Private, Storage::Shared, Storage::Mapped],
        }
    }
}

pub(crate) struct Memory {
    pub(crate) name: String,
    pub(crate) storage: Storage,
    gpu: Arc<Gpu>,
    maps_files: OnceLock<bool>,
}

impl Memory {
    pub(crate) fn new(name: String, storage: Storage, gpu: Arc<Gpu>) -> Memory {
        Memory { name, storage, gpu, maps_files: OnceLock::new() }
    }

    /// Some Vulkan drivers take only anonymous or writable pages. A constant lies in a read-only page of our own file.
    fn wraps_read_only_files(&self) -> Result<()> {
        static CONSTANT: [u64; 1] = [1];
        let file = WrappedBuffer::new(self.gpu.context()?, HostMemory::read_only(bytemuck::bytes_of(&CONSTANT)))?;
        file.place(&Layout::new(DType::I32, &[1])?).map(drop)
    }
}

// SAFETY: buffers are at least as large as asked, and nothing is repacked.
unsafe impl backend::BufferType for Memory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(&self.name).alignment(ALIGNMENT).max_size(self.gpu.card.max_buffer)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        let context = self.gpu.context()?;
        Ok(match self.storage {
            Storage::Private => Box::new(PrivateBuffer(Allocation::private(&context, size)?)),
            _ => Box::new(WrappedBuffer::new(context, HostMemory::zeroed(size)?)?),
        })
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        if self.storage != Storage::Mapped {
            return Err(Error::new(ErrorKind::Unsupported, "only mapped storage wraps host memory"));
        }
        Ok(Box::new(WrappedBuffer::new(self.gpu.context()?, memory)?))
    }

    fn suits_mapped_files(&self) -> bool {
        let card = &self.gpu.card;
        let ask_driver = || {
            let refusal = self.wraps_read_only_files().err();
            refusal.inspect(|error| tracing::info!("models are copied to {}: {error}", card.info.name)).is_none()
        };
        // A discrete GPU would fetch every weight over its bus for each token.
        self.storage == Storage::Mapped
            && card.maps_models
            && (card.facts.unified
                || !native::IS_METAL && card.kind() != DeviceKind::Gpu && *self.maps_files.get_or_init(ask_driver))
    }
}

/// One of the driver's buffers. While it lives, it is resident and counts against the budget.
pub(crate) struct Allocation {
    pub(crate) buffer: wgpu::Buffer,
    charge: u64,
    pub(crate) context: Arc<Context>,
}

impl Allocation {
    pub(crate) fn private(context: &Arc<Context>, size: usize) -> Result<Allocation> {
        Allocation::new(context, size as u64, || context.buffer(size, TENSORS))
    }

    /// Wraps whole pages, all of which hold some of `memory`.
    fn wrapping(context: &Arc<Context>, memory: &Arc<HostMemory>, pages: &Range<usize>) -> Result<Allocation> {
        let (start, descriptor) = (memory.as_ptr().with_addr(pages.start), describe_buffer(pages.len(), TENSORS));
        let charge = if context.card.facts.unified { descriptor.size } else { 0 };
        Allocation::new(context, charge, || {
            // SAFETY: the pages stay mapped while `memory` lives, and kernels touch only its own bytes.
            let wrapped =
                context.checked(|| unsafe { native::wrap(&context.device, start, &descriptor, memory.clone()) })?;
            wrapped.map_err(|cause| {
                let message =
                    format_args!("the driver cannot use this memory in place ({cause}); allocate and write instead");
                Error::new(ErrorKind::Unsupported, message)
            })
        })
    }

    fn new(context: &Arc<Context>, charge: u64, make: impl FnOnce() -> Result<wgpu::Buffer>) -> Result<Allocation> {
        // Drivers grant more than this, and then page or fail in the midst of a run.
        let total = context.card.facts.total_memory;
        let within = |used: u64| used.checked_add(charge).filter(|&used| used <= total);
        context.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within).map_err(|used| {
            out_of_memory(format_args!("{charge} more bytes are needed, and {used} of the GPU's {total} are in use"))
        })?;
        let buffer = make().inspect_err(|_| _ = context.used.fetch_sub(charge, Ordering::Relaxed))?;
        context.residency.add(&buffer);
        #[cfg(test)]
        crate::tests::RESIDENT.fetch_add(1, Ordering::Relaxed);
        Ok(Allocation { buffer, charge, context: context.clone() })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A write that still waits for a submission would keep the whole buffer alive.
        if self.context.staged.load(Ordering::Relaxed) > 0 {
            let _ = self.context.finish();
        }
        self.context.residency.remove(&self.buffer);
        #[cfg(test)]
        crate::tests::RESIDENT.fetch_sub(1, Ordering::Relaxed);
        self.context.used.fetch_sub(self.charge, Ordering::Relaxed);
    }
}

/// Where a tensor starts in one of the driver's buffers.
pub(crate) struct Place {
    pub(crate) buffer: wgpu::Buffer,
    pub(crate) offset: usize,
}

fn context_of(buffer: &Buffer) -> Option<&Arc<Context>> {
    let private = buffer.downcast::<PrivateBuffer>().map(|own| &own.0.context);
    private.or_else(|| buffer.downcast::<WrappedBuffer>().map(|own| &own.context))
}

pub(crate) fn is_ours(buffer: &Buffer) -> bool {
    context_of(buffer).is_some()
}

/// Finds a tensor that is not empty.
pub(crate) fn locate(buffer: &Buffer, layout: &Layout, context: &Arc<Context>) -> Result<Place> {
    match (buffer.downcast::<PrivateBuffer>(), buffer.downcast::<WrappedBuffer>()) {
        (Some(own), _) if Arc::ptr_eq(&own.0.context, context) => Ok(own.place(layout)),
        (_, Some(own)) if Arc::ptr_eq(&own.context, context) => own.place(layout),
        _ => {
            // One of the two is from before the device was lost.
            context.check().and(context_of(buffer).map_or(Ok(()), |other| other.check()))?;
            Err(Error::new(ErrorKind::InvalidInput, "the buffer is another device's"))
        }
    }
}

/// Queues a copy within the GPU, and says whether it could.
pub(crate) fn start_copy(source: &Tensor, buffer: &Buffer, layout: &Layout, context: &Arc<Context>) -> Result<bool> {
    let is_here = |buffer| context_of(buffer).is_some_and(|own| Arc::ptr_eq(own, context));
    if layout.is_empty() || !is_here(source.buffer()) || !is_here(buffer) {
        return Ok(false);
    }
    copy(context, &locate(source.buffer(), source.layout(), context)?, &locate(buffer, layout, context)?, layout.size())
}

/// wgpu copies only whole words, and only between two buffers.
fn copy(context: &Context, from: &Place, to: &Place, len: usize) -> Result<bool> {
    let can = (from.offset | to.offset | len).is_multiple_of(4) && from.buffer != to.buffer;
    if can {
        context.submit(|encoder| {
            encoder.copy_buffer_to_buffer(&from.buffer, from.offset as u64, &to.buffer, to.offset as u64, len as u64);
        })?;
    }
    Ok(can)
}
