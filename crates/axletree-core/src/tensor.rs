//! A layout in a buffer, and the host's blocking access to it.

use std::ops::Range;

use crate::error::{ensure, invalid};
use crate::order::{self, Access};
use crate::{Buffer, Element, Error, ErrorKind, Layout, Result, element};

/// Staged copies move about this much at a time.
const STAGING_BYTES: usize = 1 << 20;

/// Values in a buffer. Clones share them.
///
/// Reads and writes block until conflicting work has ended. Their offsets are bytes from the tensor's first value,
/// in its ordinary format, whatever the backend stores.
///
/// ```
/// use axletree_core::{BufferType, DType, Layout};
///
/// let tensor = BufferType::host().tensor(Layout::new(DType::F32, &[3])?)?;
/// tensor.write_at(4, &[1.5, 2.5])?;
/// assert_eq!(tensor.to_vec::<f32>()?, [0.0, 1.5, 2.5]);
/// assert!(tensor.write(&[1, 2, 3]).is_err(), "these are not F32 values");
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    buffer: Buffer,
    layout: Layout,
}

impl Tensor {
    /// The caller has checked that the buffer holds the layout.
    pub(crate) fn new(buffer: Buffer, layout: Layout) -> Tensor {
        Tensor { buffer, layout }
    }

    /// The buffer that holds it.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Its type, shape and place.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Replaces all of it.
    pub fn write<T: Element>(&self, data: &[T]) -> Result<()> {
        self.check_whole::<T>(data.len())?;
        self.write_at(0, data)
    }

    /// Replaces a part of it.
    pub fn write_at<T: Element>(&self, offset: usize, data: &[T]) -> Result<()> {
        element::check::<T>(&self.layout)?;
        self.buffer.check_writable()?;
        let claim = Access::Write(self.claim(offset, size_of_val(data))?);
        // SAFETY: the range is checked, writable and claimed.
        order::on_host([(&self.buffer, claim)], || unsafe {
            self.recall()?;
            self.buffer.implementation().write(&self.layout, offset, bytemuck::cast_slice(data))
        })
    }

    /// Reads a part of it, or all.
    pub fn read_at<T: Element>(&self, offset: usize, data: &mut [T]) -> Result<()> {
        element::check::<T>(&self.layout)?;
        let claim = Access::Read(self.claim(offset, size_of_val(data))?);
        // SAFETY: the range is checked and claimed.
        order::on_host([(&self.buffer, claim)], || unsafe {
            self.recall()?;
            self.buffer.implementation().read(&self.layout, offset, bytemuck::cast_slice_mut(data))
        })
    }

    /// Reads all of it.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let len = self.layout.size() / size_of::<T>();
        self.check_whole::<T>(len)?;
        let mut data = bytemuck::try_zeroed_vec(len).map_err(|()| {
            Error::new(
                ErrorKind::OutOfMemory,
                format_args!("the host has no room for {}; read it in parts", self.layout),
            )
        })?;
        self.read_at(0, &mut data)?;
        Ok(data)
    }

    /// Sets `len` bytes to `value`.
    pub fn fill(&self, offset: usize, len: usize, value: u8) -> Result<()> {
        self.buffer.check_writable()?;
        let claim = Access::Write(self.claim(offset, len)?);
        // SAFETY: the range is checked, writable and claimed.
        order::on_host([(&self.buffer, claim)], || unsafe {
            self.recall()?;
            self.buffer.implementation().fill(&self.layout, offset, len, value)
        })
    }

    /// Copies a contiguous tensor of the same type and shape from any device.
    pub fn copy_from(&self, source: &Tensor) -> Result<()> {
        order::on_host(self.copy_accesses(source)?, || {
            source.recall().and(self.recall())?;
            // SAFETY: the copy is checked and claimed.
            unsafe { self.copy_claimed(source) }
        })
    }

    pub(crate) fn recall(&self) -> Result<()> {
        self.buffer.recall(&self.layout)
    }

    /// Checks a copy from `source`, and says what it touches.
    pub(crate) fn copy_accesses<'a>(&'a self, source: &'a Tensor) -> Result<[(&'a Buffer, Access); 2]> {
        let (from, to) = (&source.layout, &self.layout);
        ensure!((from.dtype(), from.shape()) == (to.dtype(), to.shape()), "{from} cannot be copied to {to}");
        ensure!(from.is_contiguous() && to.is_contiguous(), "only contiguous tensors can be copied outside a graph");
        self.buffer.check_writable()?;
        let (read, written) = (source.buffer.span(from), self.buffer.span(to));
        ensure!(source.buffer != self.buffer || !order::intersect(&read, &written), "the tensors of a copy overlap");
        Ok([(&source.buffer, Access::Read(read)), (&self.buffer, Access::Write(written))])
    }

    /// Fills a plain tensor in another buffer, of host memory, with the bytes from `offset` on.
    pub(crate) fn read_into(&self, offset: usize, host: &Tensor) -> Result<()> {
        host.buffer.check_writable()?;
        let bytes = host.plain_bytes().filter(|_| host.buffer != self.buffer);
        let bytes = bytes.ok_or_else(|| invalid!("{} is not host memory of its own", host.layout))?;
        let (read, written) = (self.claim(offset, bytes.len())?, host.claim(0, bytes.len())?);
        // SAFETY: both ranges are checked and claimed, and lie apart.
        order::on_host([(&self.buffer, Access::Read(read)), (&host.buffer, Access::Write(written))], || unsafe {
            self.recall()?;
            self.buffer.implementation().read(&self.layout, offset, &mut *bytes)
        })
    }

    /// Copies the same bytes of `source`, counted in the ordinary format.
    pub(crate) fn copy_part_from(&self, source: &Tensor, bytes: Range<usize>, staging: &mut Vec<u8>) -> Result<()> {
        self.claim(bytes.start, bytes.len())?;
        order::on_host(self.copy_accesses(source)?, || {
            source.recall().and(self.recall())?;
            // SAFETY: the copy and the range are checked and claimed.
            unsafe { self.copy_through_host(source, bytes, staging) }
        })
    }

    /// # Safety
    /// The caller holds the claims of [`Tensor::copy_accesses`].
    pub(crate) unsafe fn copy_claimed(&self, source: &Tensor) -> Result<()> {
        let size = self.layout.size();
        let may_be_direct = source.plain_bytes().or(self.plain_bytes()).is_none();
        // SAFETY: both tensors are claimed, equally large and apart.
        unsafe {
            if may_be_direct && (size == 0 || self.buffer.implementation().copy_from(&self.layout, source)?) {
                return Ok(());
            }
            self.copy_through_host(source, 0..size, &mut Vec::new())
        }
    }

    /// # Safety
    /// As for [`Tensor::copy_claimed`], and the bytes lie in the tensor.
    unsafe fn copy_through_host(&self, source: &Tensor, bytes: Range<usize>, staging: &mut Vec<u8>) -> Result<()> {
        let (reader, writer) = (source.buffer.implementation(), self.buffer.implementation());
        // SAFETY: both tensors are claimed, equally large and apart.
        unsafe {
            if let Some(all) = source.plain_bytes() {
                return writer.write(&self.layout, bytes.start, &(&*all)[bytes]);
            }
            if let Some(all) = self.plain_bytes() {
                return reader.read(&source.layout, bytes.start, &mut (&mut *all)[bytes]);
            }
            // Whole groups of rows spare a repacking backend from merging.
            let group = self.layout.row_bytes().saturating_mul(64).max(1);
            let chunk = if self.layout.is_weights() { STAGING_BYTES.next_multiple_of(group) } else { STAGING_BYTES };
            staging.resize(staging.len().max(chunk.min(bytes.len())), 0);
            bytes.clone().step_by(chunk).try_for_each(|offset| {
                let part = &mut staging[..chunk.min(bytes.end - offset)];
                reader.read(&source.layout, offset, part)?;
                writer.write(&self.layout, offset, part)
            })
        }
    }

    fn plain_bytes(&self) -> Option<*mut [u8]> {
        let memory = self.buffer.host_memory().filter(|_| !self.layout.is_weights())?;
        Some(std::ptr::slice_from_raw_parts_mut(memory.as_ptr().wrapping_add(self.layout.offset()), self.layout.size()))
    }

    fn check_whole<T: Element>(&self, len: usize) -> Result<()> {
        element::check::<T>(&self.layout)?;
        let bytes = len * size_of::<T>();
        ensure!(self.layout.is_contiguous(), "{} is not contiguous; copy it in a graph first", self.layout);
        ensure!(bytes == self.layout.size(), "{} holds {} bytes, not {bytes}", self.layout, self.layout.size());
        Ok(())
    }

    /// The buffer bytes that an access may touch.
    fn claim(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let (start, size) = (self.layout.offset(), self.layout.size());
        ensure!(offset <= size && len <= size - offset, "{len} bytes at {offset} lie outside {}", self.layout);
        Ok(if self.layout.is_weights() { self.buffer.span(&self.layout) } else { start + offset..start + offset + len })
    }
}
