//! A persistent thread pool that waits for work items, never for threads.
//!
//! Each thread has a contiguous share of a job's items, so that its reads stay sequential, and takes from the others'
//! shares when its own is done. A thread that is asleep or descheduled between items therefore holds nobody up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result};

use super::sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Builder, Condvar, JoinHandle, Mutex, spin_until};

/// How long the caller waits for the last items before it sleeps, which frees its core for a descheduled worker.
const CALLER_PATIENCE: Duration = Duration::from_micros(150);

/// Takes the item and the thread's index.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

/// Where threads wait for a condition that others make true.
#[derive(Default)]
struct WaitQueue {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl WaitQueue {
    fn wait(&self, patience: Duration, is_open: impl Fn() -> bool) {
        if spin_until(patience, &is_open) {
            return;
        }
        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        while !is_open() {
            guard = self.wake.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        drop(guard);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

#[derive(Default)]
struct Shared {
    /// Each thread's next item in the low half, and the end of its share in the high half.
    shares: Vec<OwnLine<AtomicU64>>,
    /// Valid while any item is unfinished.
    work: AtomicPtr<Work<'static>>,
    jobs: OwnLine<AtomicUsize>,
    unfinished: OwnLine<AtomicUsize>,
    panicked: AtomicBool,
    closing: AtomicBool,
    job_posted: WaitQueue,
    job_done: WaitQueue,
}

impl Shared {
    fn take_part(&self, thread: usize) {
        let mut finished = 0;
        for OwnLine(share) in self.shares[thread..].iter().chain(&self.shares[..thread]) {
            let claim = |range: u64| ((range as u32) < (range >> 32) as u32).then_some(range + 1);
            while let Ok(range) = share.fetch_update(AcqRel, Acquire, claim) {
                // SAFETY: the job cannot end, nor its closure be dropped, until the item just claimed is counted.
                let work = unsafe { *self.work.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| work(range as u32 as usize, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 && self.unfinished.0.fetch_sub(finished, SeqCst) == finished {
            self.job_done.notify();
        }
    }

    fn serve(&self, thread: usize, patience: Duration) {
        let mut seen = 0;
        loop {
            self.job_posted.wait(patience, || self.jobs.0.load(SeqCst) != seen);
            seen = self.jobs.0.load(SeqCst);
            if self.closing.load(SeqCst) {
                return;
            }
            self.take_part(thread);
        }
    }

    fn post(&self) {
        self.jobs.0.fetch_add(1, SeqCst);
        self.job_posted.notify();
    }
}

/// The first item of a thread's share.
pub(crate) fn share_start(items: usize, thread: usize, threads: usize) -> usize {
    (items as u64 * thread as u64).div_ceil(threads as u64) as usize
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads` threads, of which the caller is the first. Each worker starts by calling `prepare` with its
    /// index, and later looks for the next job for `patience` before it sleeps.
    pub(crate) fn new(
        threads: usize,
        patience: Duration,
        prepare: impl Fn(usize) + Clone + Send + 'static,
    ) -> Result<Pool> {
        let shares = (0..threads).map(|_| OwnLine::default()).collect();
        let mut pool = Pool { shared: Arc::new(Shared { shares, ..Shared::default() }), workers: Vec::new() };
        for thread in 1..threads {
            let (shared, prepare) = (pool.shared.clone(), prepare.clone());
            let worker = Builder::new().name(format!("axletree-{thread}")).spawn(move || {
                prepare(thread);
                shared.serve(thread, patience);
            });
            pool.workers.push(worker.map_err(|error| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    format_args!("cannot start {threads} threads ({error}); ask for fewer"),
                )
            })?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `work(item, thread)` for every item, and returns when all are done. If any call panics, so does this,
    /// and the pool stays usable.
    pub(crate) fn run(&mut self, items: usize, work: Work) {
        let (shared, threads) = (&*self.shared, self.threads());
        if items <= 1 || threads == 1 || u32::try_from(items).is_err() {
            return (0..items).for_each(|item| work(item, 0));
        }
        shared.work.store(std::ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(items, Relaxed);
        let start = |thread: usize| share_start(items, thread, threads) as u64;
        for (thread, OwnLine(share)) in shared.shares.iter().enumerate() {
            share.store(start(thread + 1) << 32 | start(thread), Release);
        }
        shared.post();
        shared.take_part(0);
        shared.job_done.wait(CALLER_PATIENCE, || shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.post();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}
