//! Repacked float matrices.

use super::{Chunk, Lane, token_stride};
use crate::isa::{Floats, Isa};
use crate::kernels::matmul::{BLOCK_ROWS, Call, Matrix, PANELS, prefetch_bytes};

#[inline(always)]
pub(super) unsafe fn direct<S: Isa, L: Lane<S>>(call: &Call, first_rows: [usize; PANELS]) {
    call.results.write_bytes(0, call.tokens * BLOCK_ROWS);
    for first in (0..PANELS).step_by(S::STREAMS) {
        let panel =
            |stream: usize| call.matrix.data.add(first_rows[(first + stream) % PANELS] * call.matrix.strides[1]);
        sweep::<S, L>(call, std::array::from_fn(panel), call.results.add(first * S::LANES));
    }
}

#[inline(always)]
unsafe fn sweep<S: Isa, L: Lane<S>>(call: &Call, panels: [*const u8; PANELS], results: *mut f32) {
    /// Few enough columns that later tokens find them in the cache, and loads stay in flight meanwhile.
    const CHUNK: usize = 16;
    let Call { matrix, activations, tokens, .. } = *call;
    let (len, step) = (matrix.columns / L::VALUES, S::LANES * L::BYTES);
    for first in (0..len).step_by(CHUNK) {
        for stream in 0..S::STREAMS {
            let ahead = panels[stream].wrapping_add(first * step + prefetch_bytes::<S>());
            (0..CHUNK * step).step_by(64).for_each(|line| S::prefetch(ahead.wrapping_add(line)));
        }
        for token in 0..tokens {
            let x = activations.cast::<f32>().add(token * token_stride::<S, L>(matrix.columns));
            let mut totals = [S::F::splat(0.0); PANELS];
            for index in first..len.min(first + CHUNK) {
                let value = S::F::splat(x.add(index).read());
                for stream in 0..S::STREAMS {
                    totals[stream] = L::mul_add(L::load(panels[stream].add(index * step)), value, totals[stream]);
                }
            }
            for stream in 0..S::STREAMS {
                let results = results.add(token * BLOCK_ROWS + stream * S::LANES);
                (S::F::load(results) + totals[stream]).store(results);
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn unpack<S: Isa, L: Lane<S>>(matrix: &Matrix, Chunk { row, first, depth, width, to, .. }: Chunk) {
    let (row_bytes, step) = (matrix.strides[1], S::LANES * L::BYTES);
    // The weights that are unpacked next: the rows below these, or else the same rows' next chunk.
    let ahead = if width * S::LANES < BLOCK_ROWS { width * S::LANES * row_bytes } else { depth * step };
    for vector in 0..width {
        for index in 0..depth {
            let at = matrix.data.add((row + vector * S::LANES) * row_bytes + (first + index) * step);
            S::prefetch(at.wrapping_add(ahead));
            L::load(at).store(to.add((width * index + vector) * S::LANES));
        }
    }
}
