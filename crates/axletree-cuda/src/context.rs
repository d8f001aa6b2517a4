//! A card's context, and owners for the things that live in it.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};

use axletree_core::Result;

use crate::driver::{Address, Driver, Handle, OUT_OF_MEMORY, STREAM_NON_BLOCKING, call};
use crate::gpu::Card;
use crate::library::Library;
use crate::modules::Modules;

/// The card's primary context, which is shared with any other user of the GPU in the process.
pub(crate) struct Context {
    pub(crate) card: Arc<Card>,
    /// Null in HIP.
    pub(crate) handle: Handle,
    pub(crate) modules: Mutex<Modules>,
    /// For each other card that has been tried, whether direct copies from it work.
    pub(crate) peers: Mutex<Vec<(c_int, bool)>>,
    /// The version of the BLAS library that serves this card, once one has been found.
    pub(crate) blas: OnceLock<Library>,
    /// For blocking reads and writes. The default stream would wait for other programs' work.
    host_stream: Handle,
}

/// Keeps a context current on this thread.
pub(crate) struct Entered<'a> {
    driver: &'a Driver,
    undo: Undo,
    _this_thread: PhantomData<*const ()>,
}

enum Undo {
    PopContext,
    SetDevice(c_int),
    Nothing,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let (functions, mut popped) = (&self.driver.functions, Handle::NULL);
        match self.undo {
            // SAFETY: this thread pushed a context.
            Undo::PopContext => _ = unsafe { (functions.pop_context)(&mut popped) },
            // SAFETY: it takes no pointers.
            Undo::SetDevice(device) => _ = unsafe { (functions.set_device)(device) },
            Undo::Nothing => {}
        }
    }
}

impl Context {
    pub(crate) fn new(card: Arc<Card>) -> Result<Arc<Context>> {
        let (mut handle, mut host_stream) = (Handle::NULL, Handle::NULL);
        if card.driver.has_contexts() {
            // SAFETY: it writes one handle.
            unsafe { call!(card.driver, retain_context(&mut handle, card.handle))? };
        }
        let (modules, peers, blas) = Default::default();
        let mut context = Context { card, handle, modules, peers, blas, host_stream };
        let entered = context.enter()?;
        // SAFETY: it writes one handle.
        unsafe { call!(context.driver(), create_stream(&mut host_stream, STREAM_NON_BLOCKING))? };
        drop(entered);
        context.host_stream = host_stream;
        Ok(Arc::new(context))
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.card.driver
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        let (driver, mut current) = (self.driver(), 0);
        // SAFETY: the context is retained, and `current_device` writes one integer.
        let undo = unsafe {
            if driver.has_contexts() {
                call!(driver, push_context(self.handle)).map(|()| Undo::PopContext)?
            } else if call!(driver, current_device(&mut current)).map(|()| current == self.card.handle)? {
                Undo::Nothing
            } else {
                call!(driver, set_device(self.card.handle)).map(|()| Undo::SetDevice(current))?
            }
        };
        Ok(Entered { driver, undo, _this_thread: PhantomData })
    }

    /// Lets `start` queue work on a stream, and waits for whatever it queued, even if it then failed.
    pub(crate) fn blocking(&self, start: impl FnOnce(&Driver, Handle) -> Result<()>) -> Result<()> {
        let _entered = self.enter()?;
        let started = start(self.driver(), self.host_stream);
        // SAFETY: the stream lives as long as the context.
        started.and(unsafe { call!(self.driver(), synchronize(self.host_stream)) })
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        let (_entered, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: it writes two sizes.
        unsafe { call!(self.driver(), memory_info(&mut free, &mut total))? };
        Ok(free as u64)
    }

    /// Allocates zeros.
    pub(crate) fn allocate(self: &Arc<Self>, size: usize) -> Result<Allocation> {
        let (_entered, mut address) = (self.enter()?, 0);
        if size > 0 {
            let code = if self.card.integrated || size <= self.card.total_memory {
                // SAFETY: it writes one address.
                unsafe { (self.driver().functions.allocate)(&mut address, size) }
            } else {
                // A driver may call an absurd size invalid, which would suggest the wrong remedy.
                OUT_OF_MEMORY
            };
            (self.driver().check("allocate", code))
                .map_err(|error| error.context(format_args!("cannot allocate {size} bytes")))?;
        }
        let allocation = Allocation { context: self.clone(), address, size };
        allocation.fill(0, size, 0)?;
        Ok(allocation)
    }

    pub(crate) fn stream(self: &Arc<Self>) -> Result<Owned> {
        let functions = &self.driver().functions;
        self.create("create_stream", functions.create_stream, STREAM_NON_BLOCKING, functions.destroy_stream)
    }

    pub(crate) fn event(self: &Arc<Self>, flags: c_uint) -> Result<Owned> {
        let functions = &self.driver().functions;
        self.create("create_event", functions.create_event, flags, functions.destroy_event)
    }

    fn create(self: &Arc<Self>, name: &str, create: Create, flags: c_uint, destroy: Destroy) -> Result<Owned> {
        let (_entered, mut handle) = (self.enter()?, Handle::NULL);
        // SAFETY: it writes one handle, which `destroy` frees.
        unsafe { self.driver().check(name, create(&mut handle, flags)).map(|()| Owned::new(self, handle, destroy)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let functions = &self.card.driver.functions;
        let entered = self.enter();
        // SAFETY: everything that could use these holds the context, and so is gone.
        unsafe {
            crate::lock(&self.modules).handles().for_each(|module| _ = (functions.unload_module)(module));
            if self.host_stream != Handle::NULL {
                (functions.destroy_stream)(self.host_stream);
            }
            drop(entered);
            if self.card.driver.has_contexts() {
                (functions.release_context)(self.card.handle);
            }
        }
    }
}

type Create = unsafe extern "system" fn(*mut Handle, c_uint) -> c_int;
pub(crate) type Destroy = unsafe extern "system" fn(Handle) -> c_int;

/// A stream, event, graph or BLAS handle that is destroyed when dropped.
pub(crate) struct Owned {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: Handle,
    destroy: Destroy,
}

impl Owned {
    /// # Safety
    /// The handle belongs to the context and to nothing else, and `destroy` is its destructor.
    pub(crate) unsafe fn new(context: &Arc<Context>, handle: Handle, destroy: Destroy) -> Owned {
        Owned { context: context.clone(), handle, destroy }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: as `new` was promised.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// Device memory. Its blocking methods take ranges that the caller has checked.
pub(crate) struct Allocation {
    pub(crate) context: Arc<Context>,
    pub(crate) address: Address,
    pub(crate) size: usize,
}

impl Allocation {
    fn at(&self, offset: usize, len: usize) -> Address {
        assert!(offset <= self.size && len <= self.size - offset, "a range lies outside its allocation");
        self.address + offset as u64
    }

    fn unless_empty(&self, len: usize, start: impl FnOnce(&Driver, Handle) -> Result<()>) -> Result<()> {
        if len == 0 { Ok(()) } else { self.context.blocking(start) }
    }

    pub(crate) fn fill(&self, offset: usize, len: usize, value: u8) -> Result<()> {
        // SAFETY: the range is in the allocation.
        self.unless_empty(len, |driver, stream| unsafe {
            call!(driver, fill(self.at(offset, len), value, len, stream))
        })
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the range is in the allocation, and the copy ends before `data` is given back.
        self.unless_empty(data.len(), |driver, stream| unsafe {
            call!(driver, upload(self.at(offset, data.len()), data.as_ptr().cast(), data.len(), stream))
        })
    }

    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: the range is in the allocation, and the copy ends before `data` is given back.
        self.unless_empty(data.len(), |driver, stream| unsafe {
            call!(driver, download(data.as_mut_ptr().cast(), self.at(offset, data.len()), data.len(), stream))
        })
    }

    pub(crate) fn copy(&self, offset: usize, source: &Allocation, source_offset: usize, len: usize) -> Result<()> {
        // SAFETY: each range is in its allocation.
        self.unless_empty(len, |driver, stream| unsafe {
            call!(driver, copy(self.at(offset, len), source.at(source_offset, len), len, stream))
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.size > 0 {
            let _entered = self.context.enter();
            // SAFETY: the memory is ours, and its owners outlive all work on it.
            unsafe { (self.context.driver().functions.free)(self.address) };
        }
    }
}
