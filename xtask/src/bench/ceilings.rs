//! The machine's two limits: read bandwidth for generation, and the int8 multiply rate for prompts.

use std::hint::black_box;
use std::time::Instant;

use axletree_core::HostMemory;

const BYTES_PER_THREAD: usize = 512 << 20;
const TRIES: usize = 5;

/// A limit that cannot be measured on this CPU is 0.
#[derive(Clone, Copy, Default)]
pub(super) struct Ceilings {
    pub(super) bytes_per_second: f64,
    pub(super) operations_per_second: f64,
}

pub(super) fn measure(threads: usize) -> Ceilings {
    let bytes_per_second = HostMemory::zeroed(threads * BYTES_PER_THREAD).map_or(0.0, |memory| {
        // SAFETY: the memory is initialized, aligned to a page and ours alone.
        let words = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr().cast::<u64>(), memory.size() / 8) };
        words.fill(1);
        let share = |thread: usize| &words[thread * BYTES_PER_THREAD / 8..][..BYTES_PER_THREAD / 8];
        let rates = [read::<1>, read::<4>, read::<8>].map(|read| best_rate(threads, |thread| read(share(thread))));
        rates.into_iter().fold(0.0, f64::max)
    });
    Ceilings { bytes_per_second, operations_per_second: best_rate(threads, |_| multiply()) }
}

/// The most units a second, when every thread does `work` and returns the units that it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let rate = |_| {
        let (start, work) = (Instant::now(), &work);
        let units: usize = std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            workers.into_iter().flat_map(|worker| worker.join()).sum()
        });
        units as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(rate).fold(0.0, f64::max)
}

/// One word brings in a whole cache line. How many streams are fastest depends on the processor.
fn read<const STREAMS: usize>(words: &[u64]) -> usize {
    let (len, mut sum) = (words.len() / STREAMS, 0);
    for line in 0..len / 8 {
        for stream in 0..STREAMS {
            let word = &words[stream * len + 8 * line];
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                let words_ahead = if STREAMS == 1 { 512 } else { 64 };
                _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(word).wrapping_add(words_ahead).cast());
            }
            sum ^= word;
        }
    }
    black_box(sum);
    size_of_val(words)
}

#[cfg(target_arch = "x86_64")]
fn multiply() -> usize {
    const STEPS: usize = 5_000_000;
    /// Repeats instructions over twelve independent sums, and returns the operations done on `$bytes` per vector.
    macro_rules! chains {
        ($bytes:literal, $($instruction:literal),+) => {{
            // SAFETY: the CPU has the instructions, which touch only registers that a call may change.
            unsafe {
                std::arch::asm!(
                    "2:", ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11", $($instruction,)+ ".endr", "dec rcx", "jnz 2b", "vzeroupper",
                    inout("rcx") STEPS => _, clobber_abi("sysv64"), options(nomem, nostack),
                );
            }
            2 * $bytes * 12 * STEPS
        }};
    }
    if is_x86_feature_detected!("avx512vnni") {
        chains!(64, r"vpdpbusd zmm\sum, zmm14, zmm15")
    } else if is_x86_feature_detected!("avxvnni") {
        chains!(32, r"{{vex}} vpdpbusd ymm\sum, ymm14, ymm15")
    } else if is_x86_feature_detected!("avx2") {
        chains!(32, "vpmaddubsw ymm13, ymm14, ymm15", "vpmaddwd ymm13, ymm13, ymm15", r"vpaddd ymm\sum, ymm\sum, ymm13")
    } else {
        0
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn multiply() -> usize {
    0
}
