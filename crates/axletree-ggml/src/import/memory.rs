//! A device's memory, as Axletree's contract sees it. Devices that work in host memory use ours.

use std::sync::Arc;

use axletree_core::{Buffer, BufferTypeInfo, DType, HostMemory, Layout, Result, backend};

use super::allocation::Allocation;
use super::declined;
use super::device::Hardware;

pub(super) struct Memory(pub(super) Arc<Hardware>);

// SAFETY: a buffer is at least as large as asked, and weights get all the room that the backend wants.
unsafe impl backend::BufferType for Memory {
    fn info(&self) -> BufferTypeInfo {
        self.0.memory.clone()
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        if self.0.memory.is_host {
            return Ok(Box::new(HostMemory::zeroed(size)?));
        }
        let allocation = Allocation::new(&self.0, size)?;
        allocation.zero();
        Ok(Box::new(DeviceBuffer(Arc::new(allocation))))
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        self.0.room_for(weights)
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        if self.0.memory.is_host {
            Ok(Box::new(memory))
        } else {
            Err(declined("this device cannot wrap host memory; allocate and write instead"))
        }
    }
}

struct DeviceBuffer(Arc<Allocation>);

// SAFETY: it has no host memory.
unsafe impl backend::Buffer for DeviceBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.0.write(tensor, offset, data)
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        self.0.read(tensor, offset, data)
    }

    unsafe fn clear(&self, size: usize, value: u8) -> Result<()> {
        self.0.zero();
        if value == 0 {
            return Ok(());
        }
        // ggml's Vulkan backend would put the value in only one byte of each word.
        // SAFETY: the caller vouches for the whole buffer, which is allocated in whole words.
        unsafe { self.fill(&Layout::new(DType::I32, &[size.div_ceil(4)])?, 0, size, value) }
    }
}

/// The ggml buffer through which the device reaches one that it can use.
///
/// # Safety
/// `buffer` outlives every use of the result.
pub(super) unsafe fn reach(hardware: &Arc<Hardware>, buffer: &Buffer) -> Result<Arc<Allocation>> {
    match (buffer.downcast::<DeviceBuffer>(), buffer.host_memory().filter(|_| hardware.memory.is_host)) {
        (Some(own), _) if own.0.is_on(hardware) => Ok(own.0.clone()),
        // SAFETY: the device works in host memory, and the caller vouches for its life.
        (None, Some(memory)) => unsafe { Allocation::around(hardware, memory).map(Arc::new) },
        _ => Err(declined(format_args!("it cannot reach {buffer:?}"))),
    }
}
