//! A simulator's own memory, and its pinned host memory.

use std::sync::{Arc, Mutex};

use axletree_core::{Buffer, BufferTypeInfo, Error, ErrorKind, HostMemory, Layout, Result, Tensor, backend};

use super::{Fault, Hardware, lock};

/// Weights take this much more room than their plain size.
const PADDING: usize = 40;

pub(super) struct DeviceMemory(pub(super) Arc<Hardware>);

// SAFETY: its buffers are vectors of the size asked for, and every access is checked.
unsafe impl backend::BufferType for DeviceMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(&self.0.name).alignment(self.0.options.alignment).max_size(self.0.options.max_buffer)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        let reservation = Reservation::new(&self.0, size)?;
        let bytes = bytemuck::try_zeroed_vec(size)
            .map_err(|()| Error::new(ErrorKind::OutOfMemory, format_args!("the host cannot simulate {size} bytes")))?;
        Ok(Box::new(Allocation(Arc::new(Bytes { bytes: Mutex::new(bytes), reservation }))))
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        weights.size() + PADDING
    }
}

/// A share of the device's capacity.
pub(super) struct Reservation {
    hardware: Arc<Hardware>,
    size: u64,
}

impl Reservation {
    pub(super) fn new(hardware: &Arc<Hardware>, size: usize) -> Result<Reservation> {
        hardware.attempt(Fault::Allocation)?;
        let (mut state, size) = (hardware.state(), size as u64);
        let free = hardware.options.capacity - state.used;
        if size > free {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format_args!("{size} bytes are wanted, but {free} are free"),
            ));
        }
        state.used += size;
        state.peak = state.peak.max(state.used);
        Ok(Reservation { hardware: hardware.clone(), size })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.hardware.state().used -= self.size;
    }
}

/// The contents of a buffer. Weights lie after their padding, so that using them as plain bytes goes wrong.
pub(super) struct Bytes {
    bytes: Mutex<Vec<u8>>,
    reservation: Reservation,
}

impl Bytes {
    /// Lends `len` bytes of a tensor from `offset`.
    pub(super) fn with<T>(&self, tensor: &Layout, offset: usize, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let start = tensor.offset() + offset + if tensor.is_weights() { PADDING } else { 0 };
        work(&mut lock(&self.bytes)[start..start + len])
    }

    pub(super) fn load(&self, tensor: &Layout) -> Vec<u8> {
        self.with(tensor, 0, tensor.size(), |bytes| bytes.to_vec())
    }

    pub(super) fn store(&self, tensor: &Layout, data: &[u8]) {
        self.with(tensor, 0, data.len(), |bytes| bytes.copy_from_slice(data));
    }
}

struct Allocation(Arc<Bytes>);

/// A buffer's contents, if `hardware` can copy them directly.
pub(super) fn reach<'a>(hardware: &Arc<Hardware>, buffer: &'a Buffer) -> Option<&'a Arc<Bytes>> {
    let Allocation(bytes) = buffer.downcast()?;
    (hardware.options.peer_copies || Arc::ptr_eq(hardware, &bytes.reservation.hardware)).then_some(bytes)
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for Allocation {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.0.reservation.hardware.attempt(Fault::Copy)?;
        self.0.with(tensor, offset, data.len(), |bytes| bytes.copy_from_slice(data));
        Ok(())
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        self.0.reservation.hardware.attempt(Fault::Copy)?;
        self.0.with(tensor, offset, data.len(), |bytes| data.copy_from_slice(bytes));
        Ok(())
    }

    unsafe fn copy_from(&self, tensor: &Layout, source: &Tensor) -> Result<bool> {
        let hardware = &self.0.reservation.hardware;
        let Some(from) = reach(hardware, source.buffer()) else { return Ok(false) };
        hardware.attempt(Fault::Copy)?;
        self.0.store(tensor, &from.load(source.layout()));
        Ok(true)
    }
}

pub(super) struct PinnedMemory(pub(super) Arc<Hardware>);

// SAFETY: the memory has the size asked for, and nothing is repacked.
unsafe impl backend::BufferType for PinnedMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(format!("{} pinned", self.0.name)).host(true)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        self.0.attempt(Fault::Pinning)?;
        Ok(Box::new(HostMemory::zeroed(size)?))
    }
}
