//! Measures the limits that a benchmark is held against.

use std::sync::Arc;
use std::time::Instant;

use axletree_core::{DType, Result};

use crate::blas::{Blas, Gemm};
use crate::context::{Context, Owned};
use crate::driver::call;

/// What a card does at best.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Rates {
    /// The bytes read plus the bytes written in a second of copying within its memory.
    pub copy_bytes_per_second: f64,
    /// The multiplications plus additions in a second of the vendor's F16 matmul, if that library is in use.
    pub blas_operations_per_second: Option<f64>,
}

pub(crate) fn rates(context: &Arc<Context>, blas: bool) -> Result<Rates> {
    let (stream, _entered) = (context.stream()?, context.enter()?);
    // Both sizes are far beyond the caches of a card with this many multiprocessors.
    let bytes = context.card.multiprocessors * (8 << 20);
    let side = (context.card.multiprocessors * 64).next_multiple_of(128).min(8192);
    let (from, to) = (context.allocate(bytes)?, context.allocate(bytes)?);
    // SAFETY: both allocations have this size, and outlive the wait.
    let seconds =
        time(&stream, || unsafe { call!(context.driver(), copy(to.address, from.address, bytes, stream.handle)) })?;
    let mut rates = Rates { copy_bytes_per_second: 2.0 * bytes as f64 / seconds, blas_operations_per_second: None };
    if blas {
        // Zeros would draw less power, and so run faster than real weights.
        let mut factors = vec![0; 4 * side * side];
        axletree_quant::fill_random(DType::F16, 1, 1.0, &mut factors)?;
        from.write(0, &factors)?;
        let (blas, len, x) = (Blas::new(&stream)?, side as i32, from.address + factors.len() as u64 / 2);
        let (w, x, out) = ((from.address, len), (x, len), (to.address, len));
        let gemm = Gemm { dtype: DType::F16, depth: len, rows: len, tokens: len, w, x, out };
        // SAFETY: the factors fit, as they were written, and the result is as large as both.
        let seconds = time(&stream, || unsafe { blas.multiply(&gemm) })?;
        rates.blas_operations_per_second = Some(2.0 * (side as f64).powi(3) / seconds);
    }
    Ok(rates)
}

/// The mean seconds of the work, after a round that warms the card up.
fn time(stream: &Owned, start: impl Fn() -> Result<()>) -> Result<f64> {
    const REPEATS: u32 = 20;
    let round = || {
        let began = Instant::now();
        let started = (0..REPEATS).try_for_each(|_| start());
        // SAFETY: the stream is alive.
        started.and(unsafe { call!(stream.context.driver(), synchronize(stream.handle)) })?;
        Ok((began.elapsed() / REPEATS).as_secs_f64())
    };
    round()?;
    round()
}
