//! The thread pool's own source under loom, which tries its interleavings and the memory model's reorderings.
//!
//! loom fails a run that deadlocks, or in which two threads touch a cell with no ordering between them.

#[path = "../../crates/axletree-cpu/src/pool.rs"]
mod pool;

use loom::cell::UnsafeCell;
use pool::Pool;

mod sync {
    use std::sync::atomic::Ordering::{self, SeqCst};
    use std::time::Duration;

    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
    pub(crate) use loom::sync::{Condvar, Mutex};
    pub(crate) use loom::thread::{Builder, JoinHandle};

    /// One look stands for any number, since each way out is still tried.
    pub(crate) fn spin_until(_: Duration, condition: impl Fn() -> bool) -> bool {
        condition()
    }

    /// loom weakens `SeqCst` accesses to `AcqRel`, but models `SeqCst` fences. A fence after each such change restores
    /// what the sleepers' handshake rests on: of two threads that each change one counter and read the other, one sees
    /// both changes.
    #[derive(Default)]
    pub(crate) struct AtomicUsize(loom::sync::atomic::AtomicUsize);

    fn fenced(value: usize, order: Ordering) -> usize {
        if order == SeqCst {
            loom::sync::atomic::fence(SeqCst);
        }
        value
    }

    impl AtomicUsize {
        pub(crate) fn load(&self, order: Ordering) -> usize {
            self.0.load(order)
        }

        pub(crate) fn store(&self, value: usize, order: Ordering) {
            self.0.store(value, order);
        }

        pub(crate) fn fetch_add(&self, value: usize, order: Ordering) -> usize {
            fenced(self.0.fetch_add(value, order), order)
        }

        pub(crate) fn fetch_sub(&self, value: usize, order: Ordering) -> usize {
            fenced(self.0.fetch_sub(value, order), order)
        }
    }
}

/// Memory that only the pool orders, as a kernel's tensors are.
struct Cell(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and fails on any access that would race.
unsafe impl Sync for Cell {}

impl Cell {
    fn add(&self, amount: usize) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe {
            *value += amount;
            *value
        })
    }
}

/// Runs jobs of these sizes in a row on one pool, and then closes it.
fn model(threads: usize, jobs: &'static [usize], preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let cells = |count| (0..count).map(|_| Cell(UnsafeCell::new(0))).collect::<Vec<_>>();
        let (mut pool, scratch) = (Pool::new(threads, std::time::Duration::ZERO, drop).unwrap(), cells(threads));
        for (job, &items) in jobs.iter().enumerate() {
            let results = cells(items);
            pool.run(items, &|item, thread| {
                scratch[thread].add(1);
                results[item].add(job + 1);
            });
            assert!(results.iter().all(|result| result.add(0) == job + 1), "an item did not run exactly once");
        }
        assert_eq!(scratch.iter().map(|count| count.add(0)).sum::<usize>(), jobs.iter().sum::<usize>());
    });
}

#[test]
fn a_worker_that_is_late_for_one_job_may_take_part_in_the_next() {
    model(2, &[2, 2], 3);
}

#[test]
fn two_workers_steal_from_each_other_and_all_wake() {
    model(3, &[3], 2);
}
