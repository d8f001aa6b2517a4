//! What a model allocates on the heap. The counter is the whole process's, so this file holds one test.

#![cfg(feature = "llm")]

use std::alloc::System;

use axletree::DType;
use axletree::llm::{ModelFile, ModelOptions, Placement, Sample, Sampler};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_steady_decode_step_allocates_nothing() {
    let file = ModelFile::random("tiny", DType::Q4_0).unwrap();
    let options = ModelOptions::default().devices(["CPU"]).context_len(256).batch_len(8).threads(2);
    let mut context = Placement::new(axletree::registry(), &file, &options).unwrap().load().unwrap().context().unwrap();
    context.eval(&[1, 2, 3]).unwrap();

    let (mut sampler, mut token) = (Sampler::default(), 0);
    let mut allocations_in = |steps| {
        let region = Region::new(ALLOCATOR);
        (0..steps).for_each(|_| token = sampler.sample(context.eval(&[token]).unwrap()));
        region.change().allocations + region.change().reallocations
    };
    // The first step compiles, and a worker thread allocates whenever it gets to start.
    let counts = [1, 60, 60, 60, 60].map(&mut allocations_in);
    assert!(counts[0] > 0 && counts.iter().filter(|&&count| count == 0).count() >= 2, "{counts:?}");
}
