//! The thread pool on real threads. It is private, so its source is included.

#[path = "../src/pool.rs"]
mod pool;
#[path = "../src/sync.rs"]
mod sync;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use pool::Pool;

fn pool(threads: usize) -> Pool {
    Pool::new(threads, Duration::from_micros(100), drop).unwrap()
}

fn assert_runs_each_item_once(pool: &mut Pool, items: usize) {
    let counts: Vec<AtomicUsize> = (0..items).map(|_| AtomicUsize::new(0)).collect();
    pool.run(items, &|item, _| _ = counts[item].fetch_add(1, Relaxed));
    assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
}

#[test]
fn every_item_runs_once_with_more_threads_than_cores() {
    let mut pool = pool(64);
    (0..1000).for_each(|job| assert_runs_each_item_once(&mut pool, job % 167));
}

#[test]
fn sleeping_workers_wake_and_a_stuck_thread_loses_its_share() {
    let mut pool = pool(2);
    std::thread::sleep(Duration::from_millis(20));
    let done = AtomicUsize::new(0);
    pool.run(100, &|item, _| {
        while item == 0 && done.load(SeqCst) < 99 {
            std::thread::yield_now();
        }
        done.fetch_add(1, SeqCst);
    });
    assert_eq!(done.into_inner(), 100);
}

#[test]
fn a_panicking_item_releases_the_pool() {
    let mut pool = pool(3);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(50, &|item, _| assert_ne!(item, 40)))).is_err());
    assert_runs_each_item_once(&mut pool, 50);
}

#[test]
fn each_worker_prepares_itself_once() {
    let (sender, receiver) = std::sync::mpsc::channel();
    drop(Pool::new(64, Duration::ZERO, move |thread| sender.send(thread).unwrap()).unwrap());
    let mut prepared: Vec<usize> = receiver.iter().collect();
    prepared.sort();
    assert_eq!(prepared, Vec::from_iter(1..64));
}
