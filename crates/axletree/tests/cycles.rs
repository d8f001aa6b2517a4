//! Loading again and again. The measures are the whole process's, so this file holds one test.

#![cfg(all(feature = "llm", target_os = "linux"))]

#[path = "llm/support/gguf.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod gguf;

use std::alloc::System;
use std::fs;

use axletree::llm::{self, Message, ModelOptions, Sampler};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Heap blocks, mappings, resident pages, threads and open files.
fn holdings() -> [usize; 5] {
    let (heap, read) = (ALLOCATOR.stats(), |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap());
    let entries = |name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count();
    let resident = read("statm").split(' ').nth(1).unwrap().parse().unwrap();
    [heap.allocations - heap.deallocations, read("maps").lines().count(), resident, entries("task"), entries("fd")]
}

#[test]
fn a_thousand_cycles_of_load_run_and_drop_keep_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = gguf::Gguf::tiny().write(folder.path(), "tiny.gguf");
    let options = ModelOptions::default().devices(["CPU"]).context_len(64).threads(2);
    let after = |cycles| {
        for _ in 0..cycles {
            let mut context = llm::load(path.to_str().unwrap(), &options).unwrap().context().unwrap();
            let reply = context.reply(&[Message::user("hi")], Sampler::greedy()).unwrap();
            assert_eq!(reply.take(2).map(Result::unwrap).count(), 2);
        }
        holdings()
    };
    let (warm, last) = (after(50), after(1000));
    // Keeping one of anything in each cycle would add a thousand.
    assert!(warm.iter().zip(last).all(|(warm, last)| last < warm + 250), "{warm:?} grew to {last:?}");
}
