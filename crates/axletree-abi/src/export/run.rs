//! The host's settings for a run, as [`RunOptions`].

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Instant;

use axletree_core::{Cancel, RunOptions};

use crate::raw::AxletreeRun;
use crate::sized;

/// Options that call the host until this is dropped. A backend may keep a clone of them for longer than that.
pub(super) struct Lease {
    pub(super) options: RunOptions,
    host: Arc<RwLock<Option<Host>>>,
}

struct Host {
    address: *const AxletreeRun,
    run: AxletreeRun,
}

// SAFETY: any thread may call a run's functions.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

fn with_host<T>(host: &RwLock<Option<Host>>, work: impl FnOnce(&Host) -> Option<T>) -> Option<T> {
    host.read().unwrap_or_else(PoisonError::into_inner).as_ref().and_then(work)
}

impl Lease {
    /// # Safety
    /// The run is the host's, and outlives the lease.
    pub(super) unsafe fn new(address: *const AxletreeRun) -> Lease {
        // SAFETY: the caller's promise.
        let run = unsafe { sized::read(address) };
        let host = Arc::new(RwLock::new(Some(Host { address, run })));
        let asked = host.clone();
        let cancel = Cancel::when(move || {
            // SAFETY: the lease has not ended.
            with_host(&asked, |host| Some(unsafe { host.run.is_cancelled?(host.address) })).unwrap_or(false)
        });
        let options = RunOptions::new().threads(run.threads).cancel(cancel);
        Lease { options: if run.record.is_some() { options.timed() } else { options }, host }
    }

    /// Passes on the times that the backend has recorded.
    pub(super) fn report_timings(&self) {
        with_host(&self.host, |host| {
            let record = host.run.record?;
            // SAFETY: the lease has not ended.
            let (theirs, ours) = (unsafe { host.run.now?() }, Instant::now());
            let nanos = |time: Instant| theirs.saturating_sub(ours.duration_since(time).as_nanos() as u64);
            for (nodes, time) in self.options.take_timings() {
                // SAFETY: as above.
                unsafe { record(host.address, nodes.start, nodes.len(), nanos(time.start), nanos(time.end)) };
            }
            Some(())
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *self.host.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
