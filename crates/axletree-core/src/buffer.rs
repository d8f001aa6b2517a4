//! The handles for kinds of memory and for allocations.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use crate::error::ensure;
use crate::order::{self, Access, Claims};
use crate::planner::Planner;
use crate::{BufferTypeInfo, Error, ErrorKind, HostMemory, Layout, Result, Tensor, backend};

/// Makes clones of a handle equal, and everything else unequal.
macro_rules! identity {
    ($handle:ty) => {
        impl PartialEq for $handle {
            fn eq(&self, other: &Self) -> bool {
                std::sync::Arc::ptr_eq(&self.0, &other.0)
            }
        }

        impl Eq for $handle {}

        impl std::hash::Hash for $handle {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                std::sync::Arc::as_ptr(&self.0).hash(state);
            }
        }
    };
}
pub(crate) use identity;

/// A kind of memory.
#[derive(Clone)]
pub struct BufferType(Arc<(BufferTypeInfo, Arc<dyn backend::BufferType>)>);
identity!(BufferType);

impl BufferType {
    /// Wraps a backend's buffer type. Devices do this for their own.
    pub fn new(implementation: Arc<dyn backend::BufferType>) -> BufferType {
        let info = implementation.info();
        let alignment = info.alignment;
        BufferType(Arc::new((info.alignment(alignment), implementation)))
    }

    /// Ordinary host memory, which belongs to no device.
    pub fn host() -> BufferType {
        static HOST: LazyLock<BufferType> = LazyLock::new(|| BufferType::new(Arc::new(crate::host::HostBufferType)));
        HOST.clone()
    }

    /// What it is.
    pub fn info(&self) -> &BufferTypeInfo {
        &self.0.0
    }

    /// The backend's own object, if it is a `T`.
    pub fn downcast<T: backend::BufferType>(&self) -> Option<&T> {
        (&*self.0.1 as &dyn Any).downcast_ref()
    }

    /// The bytes that a tensor takes here, before alignment.
    pub fn padded_size(&self, layout: &Layout) -> usize {
        if layout.is_weights() { self.0.1.padded_size(layout).max(layout.size()) } else { layout.size() }
    }

    /// Allocates `size` zero bytes.
    pub fn allocate(&self, size: usize) -> Result<Buffer> {
        let BufferTypeInfo { name, max_size, .. } = self.info();
        if size > *max_size {
            let message = format_args!("{name}: a buffer of {size} bytes exceeds the largest, {max_size}");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        self.wrap(self.0.1.allocate(size).map_err(|error| error.context(name))?, size, true)
    }

    /// Uses host memory as a buffer, without a copy. It must start at a multiple of 8.
    pub fn import(&self, memory: HostMemory) -> Result<Buffer> {
        let (size, writable) = (memory.size(), memory.is_writable());
        self.wrap(self.0.1.import(memory).map_err(|error| error.context(&self.info().name))?, size, writable)
    }

    pub(crate) fn suits_mapped_files(&self) -> bool {
        self.0.1.suits_mapped_files()
    }

    /// Allocates one tensor of zeros.
    pub fn tensor(&self, layout: Layout) -> Result<Tensor> {
        let layout = layout.at(0)?;
        self.allocate(self.padded_size(&layout))?.tensor(layout)
    }

    /// Allocates tensors of zeros, in as few buffers as the limit on a buffer allows.
    pub fn tensors(&self, layouts: &[Layout]) -> Result<Vec<Tensor>> {
        let mut planner = Planner::new(self.info());
        let slots: Vec<_> = layouts.iter().map(|layout| planner.allocate(self.padded_size(layout))).collect();
        let buffers = planner.sizes().into_iter().map(|size| self.allocate(size)).collect::<Result<Vec<_>>>()?;
        slots.iter().zip(layouts).map(|(slot, layout)| buffers[slot.buffer].tensor(layout.at(slot.offset)?)).collect()
    }

    /// The most bytes that [`BufferType::tensors`] takes for a tensor.
    pub fn allocated_size(&self, layout: &Layout) -> usize {
        self.padded_size(layout).next_multiple_of(self.info().alignment)
    }

    pub(crate) fn wrap(&self, implementation: Box<dyn backend::Buffer>, size: usize, writable: bool) -> Result<Buffer> {
        let (name, memory) = (&self.info().name, implementation.host_memory());
        ensure!(memory.is_some() || !self.info().is_host, "{name} claims to be host memory but gave none");
        if let Some(memory) = memory {
            ensure!(memory.size() >= size, "{name} gave {} bytes for a buffer of {size}", memory.size());
            ensure!(size == 0 || memory.as_ptr().addr().is_multiple_of(8), "{name}: the memory must be aligned to 8");
        }
        let writable = writable && memory.is_none_or(HostMemory::is_writable);
        Ok(Buffer(Arc::new(Inner {
            implementation,
            buffer_type: self.clone(),
            size,
            writable,
            claims: Mutex::default(),
            resets: AtomicU64::new(0),
        })))
    }
}

impl fmt::Debug for BufferType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferType({})", self.info().name)
    }
}

/// An allocation, which lives until its last tensor and the last work on it are gone.
#[derive(Clone)]
pub struct Buffer(Arc<Inner>);
identity!(Buffer);

struct Inner {
    implementation: Box<dyn backend::Buffer>,
    buffer_type: BufferType,
    size: usize,
    writable: bool,
    claims: Mutex<Vec<Claims>>,
    resets: AtomicU64,
}

impl Buffer {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Its kind of memory.
    pub fn buffer_type(&self) -> &BufferType {
        &self.0.buffer_type
    }

    /// The backend's own object, if it is a `T`.
    pub fn downcast<T: backend::Buffer>(&self) -> Option<&T> {
        (self.implementation() as &dyn Any).downcast_ref()
    }

    /// Its bytes, if the CPU can address them. Only backends, inside a run or copy, may follow the pointer.
    pub fn host_memory(&self) -> Option<&HostMemory> {
        self.0.implementation.host_memory()
    }

    /// The tensor with this layout.
    pub fn tensor(&self, layout: Layout) -> Result<Tensor> {
        self.check_holds(&layout)?;
        order::on_host([(self, Access::NO_RESET)], || self.0.implementation.init_tensor(&layout))?;
        Ok(Tensor::new(self.clone(), layout))
    }

    /// Sets every byte. Weights are left with unspecified values unless `value` is 0.
    pub fn clear(&self, value: u8) -> Result<()> {
        self.check_writable()?;
        // SAFETY: the range is the whole buffer, which is writable and claimed.
        order::on_host([(self, Access::Write(0..self.size()))], || unsafe {
            self.0.implementation.clear(self.size(), value)
        })
    }

    /// Waits for all work on the buffer, and lets the backend forget the tensors so far. One that is used again is
    /// announced again, and an executable over the buffer is compiled again.
    pub fn reset(&self) -> Result<()> {
        order::on_host([(self, Access::RESET)], || {
            self.0.resets.fetch_add(1, Ordering::Relaxed);
            self.0.implementation.reset()
        })
    }

    /// How often it has been reset. The count holds still for whoever has a claim on the buffer.
    pub(crate) fn resets(&self) -> u64 {
        self.0.resets.load(Ordering::Relaxed)
    }

    /// Announces a claimed tensor again, if a reset may have made the backend forget it.
    pub(crate) fn recall(&self, layout: &Layout) -> Result<()> {
        if self.resets() == 0 { Ok(()) } else { self.0.implementation.init_tensor(layout) }
    }

    pub(crate) fn implementation(&self) -> &dyn backend::Buffer {
        &*self.0.implementation
    }

    pub(crate) fn claims(&self) -> &Mutex<Vec<Claims>> {
        &self.0.claims
    }

    pub(crate) fn keep_alive(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    pub(crate) fn span(&self, layout: &Layout) -> Range<usize> {
        layout.offset()..layout.offset().saturating_add(self.buffer_type().padded_size(layout))
    }

    pub(crate) fn check_holds(&self, layout: &Layout) -> Result<()> {
        let span = self.span(layout);
        ensure!(span.end <= self.size(), "{layout} at bytes {span:?} lies outside its buffer of {}", self.size());
        ensure!(!layout.is_weights() || span.start.is_multiple_of(8), "weights must start at a multiple of 8");
        Ok(())
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        ensure!(self.0.writable, "the buffer is read-only");
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({}, {} bytes)", self.buffer_type().info().name, self.size())
    }
}
