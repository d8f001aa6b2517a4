//! Many threads, interruptions and long prompts.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use axletree::llm::{Context, Model, ModelFile, Sample, Sampler};
use axletree::{Cancel, DType, ErrorKind};

use crate::support::{load, options, tokens};

fn model(context_len: usize, batch_len: usize) -> Model {
    load(&ModelFile::random("tiny", DType::Q4_K).unwrap(), &options().context_len(context_len).batch_len(batch_len))
}

/// The logits after a prompt of `len` tokens and after each of eight sampled ones.
fn converse(context: &mut Context, len: usize) -> Vec<f32> {
    let (mut sampler, mut next, mut all) = (Sampler::default().seed(len as u64), tokens(len), Vec::new());
    context.truncate(0);
    for _ in 0..9 {
        let logits = context.eval(&next).unwrap();
        all.extend(logits);
        next = vec![sampler.sample(logits)];
    }
    all
}

#[test]
fn eight_threads_share_a_model_outlive_its_handle_and_get_the_results_of_one() {
    let model = model(128, 32);
    let lengths = (1..=8).map(|index| index * 9);
    let expected: Vec<_> = lengths.clone().map(|len| converse(&mut model.context().unwrap(), len)).collect();
    let (handles, start) = (vec![model; 8], Barrier::new(8));
    thread::scope(|scope| {
        for ((handle, len), expected) in handles.into_iter().zip(lengths).zip(&expected) {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                let mut context = handle.context().unwrap();
                drop(handle);
                for threads in [0, 1, 2] {
                    context.set_threads(threads);
                    assert_eq!(&converse(&mut context, len), expected);
                }
            });
        }
    });
}

#[test]
fn more_threads_than_cores_beside_a_busy_neighbour_change_no_result() {
    let mut context = model(64, 32).context().unwrap();
    let expected = converse(&mut context, 40);
    context.set_threads(4096);
    let is_done = AtomicBool::new(false);
    let crowded = thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let crowded = scope.spawn(|| converse(&mut context, 40)).join();
        is_done.store(true, Ordering::Relaxed);
        crowded
    });
    assert_eq!(crowded.unwrap(), expected);
}

#[test]
fn cancelling_from_another_thread_at_random_moments_never_spoils_the_next_run() {
    let (mut context, cancel) = (model(128, 16).context().unwrap(), Cancel::new());
    let (prompt, mut random) = (tokens(100), fastrand::Rng::with_seed(4));
    let start = Instant::now();
    let expected = context.eval(&prompt).unwrap().to_vec();
    let span = start.elapsed().min(Duration::from_millis(20));
    context.set_threads(2);
    context.set_cancel(cancel.clone());
    let mut cancelled = 0;
    while cancelled < 30 {
        context.truncate(16 * random.usize(..6));
        let (kept, delay) = (context.tokens().len(), span.mul_f32(random.f32()));
        let outcome = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(delay);
                cancel.cancel();
            });
            context.eval(&vec![9; 128 - kept]).map(drop)
        });
        if let Err(error) = outcome {
            assert_eq!((error.kind(), context.tokens()), (ErrorKind::Cancelled, &prompt[..kept]));
            cancelled += 1;
        }
        cancel.reset();
        context.truncate(kept);
        assert_eq!(context.eval(&prompt[kept..]).unwrap(), expected);
    }
}

#[test]
fn ten_times_the_prompt_takes_ten_times_the_memory_and_work_apart_from_attention() {
    let costs = |len: usize| {
        let model = model(len, 512);
        let mut context = model.context().unwrap();
        context.set_profiling(true);
        context.eval(&tokens(len)).unwrap();
        let events = context.take_events();
        let work = |is_attention| {
            let chosen = events.iter().filter(|event| event.name.contains("attention") == is_attention);
            chosen.map(|event| event.operations).sum::<u64>()
        };
        let cpu = &model.placement().devices()[0];
        [cpu.total() - cpu.weights, work(false), work(true)]
    };
    let ([memory, work, attention], long) = (costs(512), costs(5120));
    // Each of the ten batches attends to itself and those before it: 1 + 2 + ... + 10.
    let allowed = [10 * memory, 10 * work, 55 * attention];
    assert!(long.iter().zip(allowed).all(|(&cost, most)| cost > 0 && cost <= most), "{long:?} against {allowed:?}");
}
