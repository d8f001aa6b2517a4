//! Host memory that repacks weights.

use axletree_core::{BufferTypeInfo, HostMemory, Layout, Result, backend};

use crate::kernels::Kernels;
use crate::os;

pub(crate) struct CpuMemory(pub(crate) &'static Kernels);

// SAFETY: the memory has the size asked for, and weights stay within their packing's size.
unsafe impl backend::BufferType for CpuMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("CPU").host(true)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(CpuBuffer { memory: HostMemory::zeroed(size)?, kernels: self.0 }))
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        self.0.packing(weights).map_or(weights.size(), |packing| packing.size())
    }

    /// Imported bytes are in the ordinary format already, so weights in them are used as they lie.
    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(memory))
    }
}

pub(crate) struct CpuBuffer {
    memory: HostMemory,
    kernels: &'static Kernels,
}

// SAFETY: the buffer is the memory's only owner.
unsafe impl backend::Buffer for CpuBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and for all of the tensor if it is weights.
        unsafe {
            let Some(packing) = self.kernels.packing(tensor) else { return self.memory.write(tensor, offset, data) };
            packing.write(self.memory.as_ptr().add(tensor.offset()), offset, data);
        }
        Ok(())
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: as for `write`.
        unsafe {
            let Some(packing) = self.kernels.packing(tensor) else { return self.memory.read(tensor, offset, data) };
            packing.read(self.memory.as_ptr().add(tensor.offset()), offset, data);
        }
        Ok(())
    }

    unsafe fn clear(&self, size: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the whole buffer.
        unsafe {
            if value == 0 {
                os::zero(self.memory.as_ptr(), size)
            } else {
                self.memory.as_ptr().write_bytes(value, size)
            }
        }
        Ok(())
    }

    fn host_memory(&self) -> Option<&HostMemory> {
        Some(&self.memory)
    }
}
