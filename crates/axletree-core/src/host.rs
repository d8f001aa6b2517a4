//! Memory that the CPU can address.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;

use crate::{Error, ErrorKind, Layout, Result, backend};

/// A range of host memory, with whatever keeps it alive.
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the owner is `Send + Sync`, and the bytes are reached only through raw pointers under the core's ordering.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

#[cfg(not(axletree_asan))]
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn allocate(len: usize, is_sparse: bool) -> std::io::Result<HostMemory> {
    const HUGE_PAGE: usize = 2 << 20;
    let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
    let mut map = memmap2::MmapMut::map_anon(len.saturating_add(slack))?;
    // Only a hint: ordinary pages work too.
    #[cfg(target_os = "linux")]
    let _ = map.advise(if is_sparse { memmap2::Advice::NoHugePage } else { memmap2::Advice::HugePage });
    let skip = map.as_ptr().align_offset(slack);
    let start = NonNull::from(&mut map[skip..]).cast();
    Ok(HostMemory { start, len, writable: true, _owner: Box::new(map) })
}

/// AddressSanitizer guards the ends of what comes from the heap, but not of a mapping.
#[cfg(axletree_asan)]
fn allocate(len: usize, _: bool) -> std::io::Result<HostMemory> {
    struct Block(usize, std::alloc::Layout);

    impl Drop for Block {
        fn drop(&mut self) {
            // SAFETY: it was allocated with this layout.
            unsafe { std::alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.0), self.1) };
        }
    }

    let layout = std::alloc::Layout::from_size_align(len.max(1), 4096).map_err(std::io::Error::other)?;
    // SAFETY: the size is not zero.
    let start = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).ok_or(std::io::ErrorKind::OutOfMemory)?;
    Ok(HostMemory { start, len, writable: true, _owner: Box::new(Block(start.expose_provenance().get(), layout)) })
}

impl HostMemory {
    /// Page-aligned zeros, in huge pages where the system offers them.
    pub fn zeroed(len: usize) -> Result<HostMemory> {
        HostMemory::new(len, false)
    }

    /// Zeros in small pages, so that only what is used becomes resident. No part of the stable interface.
    #[doc(hidden)]
    pub fn sparse(len: usize) -> Result<HostMemory> {
        HostMemory::new(len, true)
    }

    fn new(len: usize, is_sparse: bool) -> Result<HostMemory> {
        allocate(len, is_sparse).map_err(|error| {
            let remedy = "free some memory, or use a smaller model or context";
            Error::new(
                ErrorKind::OutOfMemory,
                format_args!("cannot get {len} bytes of host memory ({error}); {remedy}"),
            )
        })
    }

    /// Read-only bytes that `owner` holds, such as a memory-mapped file.
    pub fn read_only(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> HostMemory {
        let owner = std::sync::Arc::new(owner);
        let bytes = (*owner).as_ref();
        HostMemory { start: NonNull::from(bytes).cast(), len: bytes.len(), writable: false, _owner: Box::new(owner) }
    }

    /// Writable memory from anywhere.
    ///
    /// # Safety
    /// The `len` bytes at `start` must be initialized and stay valid until `owner` is dropped, and nothing else may
    /// touch them while Axletree does.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, owner: impl Any + Send + Sync) -> HostMemory {
        HostMemory { start, len, writable: true, _owner: Box::new(owner) }
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether the bytes may be changed.
    pub fn is_writable(&self) -> bool {
        self.writable
    }
}

impl From<Vec<u8>> for HostMemory {
    fn from(mut bytes: Vec<u8>) -> HostMemory {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null");
        HostMemory { start, len: bytes.len(), writable: true, _owner: Box::new(bytes) }
    }
}

impl fmt::Debug for HostMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostMemory({} bytes)", self.len)
    }
}

// SAFETY: the buffer is the memory's only owner.
unsafe impl backend::Buffer for HostMemory {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the caller has checked the range and excluded other access.
        unsafe { self.as_ptr().add(tensor.offset() + offset).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller has checked the range and excluded writers.
        unsafe { self.as_ptr().add(tensor.offset() + offset).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    fn host_memory(&self) -> Option<&HostMemory> {
        Some(self)
    }
}

/// The buffer type behind [`BufferType::host`](crate::BufferType::host).
pub(crate) struct HostBufferType;

// SAFETY: the memory has the size asked for, and nothing is repacked.
unsafe impl backend::BufferType for HostBufferType {
    fn info(&self) -> crate::BufferTypeInfo {
        crate::BufferTypeInfo::new("Host").host(true)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(HostMemory::zeroed(size)?))
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(memory))
    }
}
