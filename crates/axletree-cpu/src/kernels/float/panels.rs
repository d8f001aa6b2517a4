//! Repacked float matrices.

use super::{Chunk, Lane, token_stride};
use crate::isa::{Floats, Isa};
use crate::kernels::matmul::{BLOCK_ROWS, Call, Matrix, PANELS, prefetch_bytes};

#[inline(always)]
pub(super) unsafe fn direct<S: Isa, L: Lane<S>>(call: &Call, first_rows: [usize; PANELS]) {
    let Call { matrix, tokens, results, .. } = *call;
    let len = matrix.columns / L::VALUES;
    results.write_bytes(0, tokens * BLOCK_ROWS);
    for first_panel in (0..PANELS).step_by(S::STREAMS) {
        if first_panel > 0 && first_rows[first_panel] == first_rows[0] {
            break;
        }
        let mut done = 0;
        while done < len {
            let mut count = 0;
            for panel in first_panel..first_panel + S::STREAMS {
                let weights = matrix.data.add(first_rows[panel] * matrix.strides[1] + done * S::LANES * L::BYTES);
                count = match len - done {
                    16.. if S::HAS_MANY_REGISTERS => {
                        add_columns::<S, L, 16>(call, weights, done, results.add(panel * S::LANES))
                    }
                    8.. => add_columns::<S, L, 8>(call, weights, done, results.add(panel * S::LANES)),
                    _ => add_columns::<S, L, 1>(call, weights, done, results.add(panel * S::LANES)),
                };
            }
            done += count;
        }
    }
}

/// Holds some columns of a panel in registers while the tokens pass.
#[inline(always)]
unsafe fn add_columns<S: Isa, L: Lane<S>, const COUNT: usize>(
    call: &Call,
    weights: *const u8,
    first: usize,
    results: *mut f32,
) -> usize {
    let (step, mut columns) = (S::LANES * L::BYTES, [S::F::splat(0.0); COUNT]);
    for line in 0..(COUNT * step).div_ceil(64) {
        S::prefetch(weights.wrapping_add(prefetch_bytes::<S>() + 64 * line));
    }
    for column in 0..COUNT {
        columns[column] = L::load(weights.add(column * step));
    }
    for token in 0..call.tokens {
        let x = call.activations.cast::<f32>().add(token * token_stride::<S, L>(call.matrix.columns) + first);
        let mut sums = [S::F::splat(0.0); 2];
        for column in 0..COUNT {
            sums[column % 2] = L::mul_add(columns[column], S::F::splat(x.add(column).read()), sums[column % 2]);
        }
        let results = results.add(token * BLOCK_ROWS);
        (S::F::load(results) + (sums[0] + sums[1])).store(results);
    }
    COUNT
}

#[inline(always)]
pub(super) unsafe fn unpack<S: Isa, L: Lane<S>>(matrix: &Matrix, Chunk { row, first, depth, width, to, .. }: Chunk) {
    let (row_bytes, step) = (matrix.strides[1], S::LANES * L::BYTES);
    for vector in 0..width {
        for index in 0..depth {
            let at = matrix.data.add((row + vector * S::LANES) * row_bytes + (first + index) * step);
            S::prefetch(at.wrapping_add(depth * step));
            L::load(at).store(to.add((width * index + vector) * S::LANES));
        }
    }
}
