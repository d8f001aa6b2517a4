//! What the thread pool synchronizes with. `fuzz/loom` puts loom's models in the place of this module.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
pub(crate) use std::sync::{Condvar, Mutex};
pub(crate) use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

/// Whether the condition came true in time.
pub(crate) fn spin_until(patience: Duration, condition: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..128 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > patience {
            return false;
        }
        // The thread that we wait for may need this very core.
        std::thread::yield_now();
    }
}
