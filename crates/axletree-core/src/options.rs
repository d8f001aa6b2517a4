//! What a caller can say about one run.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::order::{contain, lock};

/// Stops runs from any thread. Clones share one state.
///
/// ```
/// use axletree_core::{Cancel, RunOptions};
///
/// let cancel = Cancel::new();
/// let options = RunOptions::new().cancel(cancel.clone());
/// std::thread::spawn(move || cancel.cancel()).join().unwrap();
/// assert!(options.is_cancelled());
/// ```
#[derive(Clone, Default)]
pub struct Cancel {
    flag: Arc<AtomicBool>,
    callback: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Cancel {
    /// A token that has not fired.
    pub fn new() -> Cancel {
        Cancel::default()
    }

    /// A token that also counts as fired whenever `callback` returns true. It is called between nodes, and must not
    /// use the stream or tensors of the run. A panic in it counts as true.
    pub fn when(callback: impl Fn() -> bool + Send + Sync + 'static) -> Cancel {
        Cancel { callback: Some(Arc::new(callback)), ..Cancel::default() }
    }

    /// Fires the token.
    pub fn cancel(&self) {
        self.flag.store(true, Ordering::Relaxed);
    }

    /// Makes the token usable again.
    pub fn reset(&self) {
        self.flag.store(false, Ordering::Relaxed);
    }

    /// Whether it has fired.
    pub fn is_cancelled(&self) -> bool {
        // Backends ask with work in flight, which unwinding would abandon.
        self.flag.load(Ordering::Relaxed)
            || self.callback.as_deref().is_some_and(|callback| contain(callback).unwrap_or(true))
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel").field("fired", &self.flag).finish_non_exhaustive()
    }
}

/// What a ggml program asks of its CPU threads. For Axletree's own bridges, and no part of the stable interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolSettings {
    /// The CPUs to run on. Empty for any.
    pub cpus: Vec<usize>,
    /// Whether each thread keeps to one of them.
    pub is_strict: bool,
    /// ggml's level, from -1 to 3. 0 changes nothing.
    pub priority: i32,
    /// How hard idle threads look for work, from 0 to 100.
    pub poll: Option<u32>,
    /// Whether to use only the NUMA node that the caller is on.
    pub stays_on_node: bool,
}

type Timing = (Range<usize>, Range<Instant>);

/// The settings of one run. Cloning allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    cancel: Option<Cancel>,
    threads: Option<usize>,
    pool: Option<Arc<PoolSettings>>,
    timings: Option<Arc<Mutex<Vec<Timing>>>>,
}

impl RunOptions {
    /// No cancellation, and each backend's own thread count.
    pub fn new() -> RunOptions {
        RunOptions::default()
    }

    /// Stops the run when this fires.
    #[must_use]
    pub fn cancel(self, cancel: Cancel) -> RunOptions {
        RunOptions { cancel: Some(cancel), ..self }
    }

    /// Sets the CPU threads, the caller's among them. 0 is the backend's default.
    #[must_use]
    pub fn threads(self, threads: usize) -> RunOptions {
        RunOptions { threads: (threads > 0).then_some(threads), ..self }
    }

    /// The thread count, if one was set.
    pub fn thread_count(&self) -> Option<usize> {
        self.threads
    }

    /// Whether the run must stop.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(Cancel::is_cancelled)
    }

    /// Whether the backend should [`record`](RunOptions::record) its nodes' times.
    pub fn is_timed(&self) -> bool {
        self.timings.is_some()
    }

    /// Notes when these nodes of the program ran. Optional: a backend that records nothing is timed as a whole.
    pub fn record(&self, nodes: Range<usize>, time: Range<Instant>) {
        if let Some(timings) = &self.timings {
            lock(timings).push((nodes, time));
        }
    }

    /// For Axletree's own bridges, and no part of the stable interface.
    #[doc(hidden)]
    pub fn timed(&self) -> RunOptions {
        RunOptions { timings: Some(Arc::default()), ..self.clone() }
    }

    /// As for `timed`.
    #[doc(hidden)]
    #[must_use]
    pub fn pool_settings(self, pool: Option<Arc<PoolSettings>>) -> RunOptions {
        RunOptions { pool, ..self }
    }

    /// As for `timed`.
    #[doc(hidden)]
    pub fn pool(&self) -> Option<&PoolSettings> {
        self.pool.as_deref()
    }

    /// As for `timed`.
    #[doc(hidden)]
    pub fn take_timings(&self) -> Vec<Timing> {
        self.timings.as_ref().map(|timings| std::mem::take(&mut *lock(timings))).unwrap_or_default()
    }
}
