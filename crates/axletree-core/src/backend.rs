//! The contract that a backend implements.
//!
//! Users hold the handles of the same names at the crate's root. Between the two, the core checks every range and
//! shape, and orders all reads and writes. A backend in turn promises:
//!
//! - Fresh memory reads as zero.
//! - No bytes in a tensor make a kernel misbehave. An index out of range is an [`ErrorKind::BadIndex`] error.
//! - It declines whatever it does not know, and supports a node at every smaller size if it does at one.
//! - It honours [`RunOptions::is_cancelled`] between nodes. After a cancelled or failed run the next one is correct,
//!   or fails with [`ErrorKind::DeviceLost`].
//! - A method that returns an error leaves nothing of its own work in flight. A [`Stream::signal`] that fails is
//!   called once more, and a second failure must mean that nothing is in flight at all.
//!
//! Safe code can also call these traits without the core. So a safe method must stay sound, though it may fail, for
//! arguments that the core would have refused.

use std::any::Any;
use std::sync::Arc;

use crate::{BufferTypeInfo, DeviceInfo, Error, ErrorKind, HostMemory, Layout, Node, Program, Result, RunOptions};
use crate::{Support, Tensor};

/// A family of devices.
pub trait Backend: Any + Send + Sync {
    /// Such as `CPU` or `CUDA`.
    fn name(&self) -> &str;

    /// Finds the devices, without creating a context or compiling anything. An error stands for a device, or the
    /// whole family, that cannot be used, and names the cause and the remedy.
    fn devices(&self) -> Vec<Result<Arc<dyn Device>>>;

    /// Names and values that describe this build and machine.
    fn features(&self) -> Vec<(String, String)> {
        Vec::new()
    }
}

/// Something that computes.
///
/// # Safety
/// The core runs on its streams any node that it [supports](Device::supports), in its own buffer types and in those
/// that it [can use](Device::can_use). They must then touch only the node's operands, and only until the next fence.
pub unsafe trait Device: Any + Send + Sync {
    /// What it is. Asked once.
    fn info(&self) -> DeviceInfo;

    /// The kinds of memory that it owns, the default first. Asked once.
    fn buffer_types(&self) -> Vec<Arc<dyn BufferType>>;

    /// Whether it can run this node.
    fn supports(&self, node: &Node) -> Support;

    /// Opens a queue of work.
    fn open(&self) -> Result<Box<dyn Stream>>;

    /// The bytes that can be allocated now. It may create a context.
    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Host memory that it copies to and from quickly. Asked once.
    fn pinned_buffer_type(&self) -> Option<Arc<dyn BufferType>> {
        None
    }

    /// Whether its kernels can read and write plain tensors in another owner's memory.
    fn can_use(&self, _foreign: &crate::BufferType) -> bool {
        false
    }

    /// The bytes of its own memory that a stream needs to run this node. A stream holds the most that any node needs.
    fn scratch_size(&self, _node: &Node) -> usize {
        0
    }
}

/// A kind of memory.
///
/// # Safety
/// Each buffer has the size that was asked for, and keeps weights within their [padded size](BufferType::padded_size).
pub unsafe trait BufferType: Any + Send + Sync {
    /// What it is. Asked once.
    fn info(&self) -> BufferTypeInfo;

    /// Allocates `size` zero bytes. The size may be 0.
    fn allocate(&self, size: usize) -> Result<Box<dyn Buffer>>;

    /// The bytes that [weights](Layout::weights) take once repacked; never less than their plain size. Plain tensors
    /// are not padded.
    fn padded_size(&self, weights: &Layout) -> usize {
        weights.size()
    }

    /// Wraps host memory without a copy.
    fn import(&self, _memory: HostMemory) -> Result<Box<dyn Buffer>> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this kind of memory cannot wrap host memory; allocate and write instead",
        ))
    }

    /// Whether a model is best run from its read-only, mapped file, [imported](BufferType::import) here, rather than
    /// from a copy. It may create a context.
    fn suits_mapped_files(&self) -> bool {
        false
    }
}

/// An allocation.
///
/// Offsets count from the start of `tensor`, in its ordinary format, even if the buffer repacks it. Repacking must
/// keep every bit, and must keep zeros as zeros.
///
/// # Safety
/// The implementer promises that [`Buffer::host_memory`] always gives the same memory, which no other buffer holds.
///
/// The caller of each unsafe method promises that the tensor lies in the buffer and the range in the tensor, that
/// the buffer is writable if it is written, and that nothing conflicting is in flight. For weights, that covers the
/// whole tensor; for other tensors, the range.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Buffer: Any + Send + Sync {
    /// Stores `data`.
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()>;

    /// Fills `data`.
    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()>;

    /// The bytes, if the CPU can address them.
    fn host_memory(&self) -> Option<&HostMemory> {
        None
    }

    /// Told of each tensor before it is used, perhaps more than once.
    fn init_tensor(&self, _tensor: &Layout) -> Result<()> {
        Ok(())
    }

    /// Told that the tensors so far are no longer used, once all work on them has ended. Their bytes stay.
    fn reset(&self) -> Result<()> {
        Ok(())
    }

    /// Sets `len` bytes to `value`.
    unsafe fn fill(&self, tensor: &Layout, offset: usize, len: usize, value: u8) -> Result<()> {
        let chunk = vec![value; len.min(1 << 20)];
        (0..len).step_by(1 << 20).try_for_each(|done| {
            // SAFETY: a part of the range that the caller vouches for.
            unsafe { self.write(tensor, offset + done, &chunk[..chunk.len().min(len - done)]) }
        })
    }

    /// Sets the whole buffer, of `size` bytes, to `value`. By default it fills them as one plain tensor, which may be
    /// up to three bytes longer than the buffer.
    unsafe fn clear(&self, size: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the whole buffer.
        unsafe { self.fill(&Layout::new(crate::DType::I32, &[size.div_ceil(4)])?, 0, size, value) }
    }

    /// Copies `source`, which is contiguous and has `tensor`'s type and shape, without passing through the host.
    /// Returns false if it cannot.
    unsafe fn copy_from(&self, _tensor: &Layout, _source: &Tensor) -> Result<bool> {
        Ok(false)
    }
}

/// A queue whose work happens in order, now or later.
pub trait Stream: Any + Send {
    /// Prepares a program whose nodes the device supports, in buffers that it can use.
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>>;

    /// Starts a run.
    ///
    /// # Safety
    /// `compiled` came from this stream's `compile` of `program`, which the device can run, and no buffer of it has
    /// been reset since. Both stay alive, and nothing conflicting touches the program's tensors, until the next fence
    /// has been waited for.
    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()>;

    /// A fence behind all work so far, or `None` if that has all finished. Called after each run and copy.
    fn signal(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(None)
    }

    /// Makes later work wait for another stream's fence, without blocking the host. Returns false if it cannot.
    fn wait(&mut self, _fence: &Arc<dyn Fence>) -> Result<bool> {
        Ok(false)
    }

    /// Starts a copy between contiguous tensors of one type and shape. Returns false if it cannot.
    ///
    /// # Safety
    /// As for [`Stream::run`], with the two tensors, which do not overlap. The destination is writable.
    unsafe fn copy(&mut self, _source: &Tensor, _destination: &Tensor) -> Result<bool> {
        Ok(false)
    }
}

/// A point in a stream.
pub trait Fence: Any + Send + Sync {
    /// Blocks until the work before it has ended, even if it failed. It may be called again, from any thread.
    fn wait(&self) -> Result<()>;

    /// Whether `wait` would return at once. False is always a correct answer.
    fn poll(&self) -> bool {
        false
    }
}
