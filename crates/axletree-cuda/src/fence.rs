//! An event, with the word in which kernels report a bad index.

use std::sync::Arc;

use axletree_core::{Error, ErrorKind, HostMemory, Result, backend};

use crate::context::{Context, Owned};
use crate::driver::{Address, EVENT_WITHOUT_TIME, Handle, NOT_READY, call};
use crate::pinned;

pub(crate) struct CudaFence {
    pub(crate) event: Owned,
    /// The status of the work before it, once that has ended. Most work can report nothing, and needs none.
    status: Option<HostMemory>,
}

impl CudaFence {
    pub(crate) fn new(context: &Arc<Context>, has_status: bool) -> Result<CudaFence> {
        let status =
            has_status.then(|| HostMemory::zeroed(4).map(|memory| pinned::pin(context, memory))).transpose()?;
        Ok(CudaFence { event: context.event(EVENT_WITHOUT_TIME)?, status })
    }

    pub(crate) fn has_status(&self) -> bool {
        self.status.is_some()
    }

    /// Puts the fence behind the stream's work, taking and clearing the word at `status` if it has a place for it.
    ///
    /// # Safety
    /// The context is current. Nothing else holds the fence, and it lives until the stream has passed it.
    pub(crate) unsafe fn record(&self, stream: Handle, status: Address) -> Result<()> {
        let driver = self.event.context.driver();
        // SAFETY: both words outlive the copy, and nobody reads the host's until the event has passed.
        unsafe {
            if let Some(host) = &self.status {
                call!(driver, download(host.as_ptr().cast(), status, 4, stream))?;
                call!(driver, fill(status, 0, 4, stream))?;
            }
            call!(driver, record_event(self.event.handle, stream))
        }
    }
}

impl backend::Fence for CudaFence {
    fn wait(&self) -> Result<()> {
        let context = &self.event.context;
        let _entered = context.enter()?;
        // SAFETY: the event is alive. Once it has passed, the word is written and stays as it is.
        let faulted = unsafe {
            call!(context.driver(), wait_event(self.event.handle))?;
            self.status.as_ref().is_some_and(|host| host.as_ptr().cast::<u32>().read_volatile() != 0)
        };
        if faulted { Err(Error::new(ErrorKind::BadIndex, "a row or expert index is out of range")) } else { Ok(()) }
    }

    fn poll(&self) -> bool {
        let context = &self.event.context;
        let _entered = context.enter();
        // SAFETY: the event is alive.
        unsafe { (context.driver().functions.query_event)(self.event.handle) != NOT_READY }
    }
}
