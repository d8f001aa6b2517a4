//! Host memory that is locked in place, so that a GPU can copy to and from it on its own.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axletree_core::{BufferTypeInfo, HostMemory, Result, backend};

use crate::context::Context;
use crate::driver::{REGISTER_PORTABLE, REGISTER_READ_ONLY, call};
use crate::gpu::Gpu;

/// Keeps a range pinned.
struct Registration {
    context: Arc<Context>,
    start: usize,
}

impl Registration {
    /// Pinning only saves time, so a refusal is a warning.
    ///
    /// # Safety
    /// The range stays allocated until the registration is dropped.
    unsafe fn new(context: &Arc<Context>, start: *mut u8, len: usize, is_writable: bool) -> Option<Registration> {
        if len == 0 {
            return None;
        }
        let flags = REGISTER_PORTABLE | if is_writable { 0 } else { REGISTER_READ_ONLY };
        let register = || {
            let _entered = context.enter()?;
            // SAFETY: the caller keeps the range allocated.
            unsafe { call!(context.driver(), register(start.cast(), len, flags)) }
        };
        if register().is_ok() {
            return Some(Registration { context: context.clone(), start: start.expose_provenance() });
        }
        if !context.driver().has_refused_pinning.swap(true, Ordering::Relaxed) {
            let name = &context.card.name;
            tracing::warn!("{name} cannot pin {len} bytes of host RAM, so copies will be slower; free some host RAM");
        }
        None
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the range is registered and still allocated.
        unsafe { (self.context.driver().functions.unregister)(std::ptr::with_exposed_provenance_mut(self.start)) };
    }
}

/// The same memory, pinned for as long as it lives if the driver agrees.
pub(crate) fn pin(context: &Arc<Context>, memory: HostMemory) -> HostMemory {
    let (Some(start), len, is_writable) = (NonNull::new(memory.as_ptr()), memory.size(), memory.is_writable()) else {
        return memory;
    };
    // SAFETY: the new owner holds the memory, and drops the registration first.
    unsafe {
        let owner = Registered { _registration: Registration::new(context, start.as_ptr(), len, is_writable), memory };
        if is_writable { HostMemory::from_raw(start, len, owner) } else { HostMemory::read_only(owner) }
    }
}

struct Registered {
    _registration: Option<Registration>,
    memory: HostMemory,
}

impl AsRef<[u8]> for Registered {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: only read-only memory is asked for its bytes.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.memory.size()) }
    }
}

pub(crate) struct PinnedMemory(pub(crate) Arc<Gpu>);

// SAFETY: the memory has the size asked for, and nothing is repacked.
unsafe impl backend::BufferType for PinnedMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(format!("{}_Host", self.0.card.name)).host(true)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        self.import(HostMemory::zeroed(size)?)
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(pin(&self.0.context()?, memory)))
    }
}

/// Your own bytes, pinned until this is dropped. Reads and writes of tensors through them skip a copy in the driver.
pub struct Pinned {
    registration: Option<Registration>,
    bytes: Vec<u8>,
}

impl Pinned {
    pub(crate) fn new(context: &Arc<Context>, mut bytes: Vec<u8>) -> Pinned {
        // SAFETY: the vector is never resized, and the registration is dropped before it.
        Pinned { registration: unsafe { Registration::new(context, bytes.as_mut_ptr(), bytes.len(), true) }, bytes }
    }

    /// Whether the driver agreed. If not, these are ordinary bytes.
    pub fn is_pinned(&self) -> bool {
        self.registration.is_some()
    }

    /// Unpins the bytes and gives them back.
    pub fn unpin(self) -> Vec<u8> {
        self.bytes
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl std::fmt::Debug for Pinned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pinned").field("len", &self.len()).field("is_pinned", &self.is_pinned()).finish()
    }
}
