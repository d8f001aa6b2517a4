//! Float matrices as they lie: row by row for a few tokens, and transposed into panels on the fly for many.

use super::{Chunk, Lane, token_stride};
use crate::isa::{Floats, Ints, Isa, MAX_LANES, pinned};
use crate::kernels::matmul::{BLOCK_ROWS, Call, Matrix, PANELS, prefetch_bytes};

/// Rows that share each load of activations, and whose sums are reduced together.
const ROWS: usize = 4;

/// The values of each row must be adjacent.
#[inline(always)]
pub(super) unsafe fn direct<S: Isa, L: Lane<S>>(call: &Call, first_rows: [usize; PANELS]) {
    let Call { matrix, activations, tokens, results, .. } = *call;
    let (len, stride, x_stride) = (matrix.columns / L::VALUES, matrix.strides[1], token_stride::<S, L>(matrix.columns));
    let ahead = stride.wrapping_mul(ROWS * prefetch_bytes::<S>().div_ceil(ROWS * L::BYTES * len.max(1)));
    for (panel, first_row) in first_rows.into_iter().enumerate() {
        if panel > 0 && first_row == first_rows[0] {
            break;
        }
        for lane in (0..S::LANES.min(matrix.rows - first_row)).step_by(ROWS) {
            // Past the end, the last row stands in.
            let rows = [0, 1, 2, 3].map(|row| matrix.data.add((first_row + lane + row).min(matrix.rows - 1) * stride));
            let mut token = 0;
            while token < tokens {
                let x = activations.cast::<f32>().add(token * x_stride);
                let results = results.add(token * BLOCK_ROWS + panel * S::LANES + lane);
                token += match tokens - token {
                    6 | 9.. if S::HAS_MANY_REGISTERS => dots::<S, L, 6>(rows, ahead, len, x, x_stride, results),
                    3 | 5.. if S::HAS_MANY_REGISTERS => dots::<S, L, 3>(rows, ahead, len, x, x_stride, results),
                    2.. if S::UNROLLS => dots::<S, L, 2>(rows, ahead, len, x, x_stride, results),
                    _ => dots::<S, L, 1>(rows, ahead, len, x, x_stride, results),
                };
            }
        }
    }
}

/// The activations are followed by zeros, to the end of a vector.
#[inline(always)]
unsafe fn dots<S: Isa, L: Lane<S>, const TOKENS: usize>(
    mut rows: [*const u8; ROWS],
    ahead: usize,
    len: usize,
    mut x: *const f32,
    x_stride: usize,
    results: *mut f32,
) -> usize {
    let (mut sums, mut tails) = ([[S::F::splat(0.0); ROWS]; TOKENS], None);
    for vectors in [len / S::LANES, 1] {
        for _ in 0..vectors {
            let mut values = [S::F::splat(0.0); TOKENS];
            for token in 0..TOKENS {
                values[token] = S::F::load(x.add(token * x_stride));
            }
            for row in 0..ROWS {
                S::prefetch(rows[row].wrapping_add(ahead));
                let weights = L::load(rows[row]);
                rows[row] = rows[row].add(S::LANES * L::BYTES);
                for token in 0..TOKENS {
                    sums[token][row] = pinned::<S>(L::mul_add(weights, values[token], sums[token][row]));
                }
            }
            x = x.add(S::LANES);
        }
        if len.is_multiple_of(S::LANES) || tails.is_some() {
            break;
        }
        rows = copy_tails(rows, len % S::LANES * L::BYTES, tails.insert([[0; 4 * MAX_LANES]; ROWS]));
    }
    for token in 0..TOKENS {
        results.add(token * BLOCK_ROWS).cast::<[f32; ROWS]>().write(S::F::sums(sums[token]));
    }
    TOKENS
}

#[inline(never)]
unsafe fn copy_tails(rows: [*const u8; ROWS], len: usize, to: &mut [[u8; 4 * MAX_LANES]; ROWS]) -> [*const u8; ROWS] {
    for (row, to) in rows.into_iter().zip(&mut *to) {
        to.as_mut_ptr().copy_from_nonoverlapping(row, len);
    }
    to.each_ref().map(|row| row.as_ptr())
}

/// Transposes 16 bytes of each row at a time, so it may write beyond the chunk's depth, to a multiple of that.
#[inline(always)]
pub(super) unsafe fn unpack<S: Isa, L: Lane<S>>(matrix: &Matrix, Chunk { row, first, depth, width, to, spare }: Chunk) {
    let (per_word, bytes, [value_stride, row_stride]) = (4 / L::BYTES, depth * L::BYTES, matrix.strides);
    let (is_adjacent, is_dense) = (value_stride == L::BYTES / L::VALUES, matrix.is_dense());
    // Rows with gaps are asked for here: their next chunk, or else the first chunk of the next block of rows.
    let ahead = match (first + depth) * L::VALUES < matrix.columns {
        true => bytes,
        false => BLOCK_ROWS.wrapping_mul(row_stride).wrapping_sub(first * L::BYTES),
    };
    for vector in 0..width {
        let row = row + vector * S::LANES;
        let start = matrix.data.wrapping_add(row * row_stride + first * L::VALUES * value_stride);
        let (mut rows, mut stride) = (start, row_stride);
        if !(is_adjacent && row + S::LANES <= matrix.rows && bytes.is_multiple_of(16)) {
            (rows, stride) = (spare.cast_const(), bytes.next_multiple_of(16));
            copy_rows(matrix, start, S::LANES.min(matrix.rows.saturating_sub(row)), depth * L::VALUES, spare, stride);
        }
        for part in 0..bytes.div_ceil(16) {
            for lane in 0..if is_dense { 0 } else { S::LANES / 4 } {
                let lane = part % 4 * (S::LANES / 4) + lane;
                S::prefetch(start.wrapping_add(ahead).wrapping_add(lane * row_stride + part / 4 * 64 + 63));
            }
            let words = S::I::load_columns(rows.add(16 * part), stride);
            for index in 0..4 * per_word {
                let values = L::from_word(words[index / per_word], index % per_word);
                values.store(to.add(((4 * per_word * part + index) * width + vector) * S::LANES));
            }
        }
    }
}

#[inline(never)]
unsafe fn copy_rows(matrix: &Matrix, start: *const u8, rows: usize, values: usize, to: *mut u8, stride: usize) {
    let (size, [value_stride, row_stride]) = (matrix.dtype.block_bytes(), matrix.strides);
    for row in 0..rows {
        let (from, to) = (start.add(row * row_stride), to.add(row * stride));
        let copy_each = |size: usize| {
            (0..values)
                .for_each(|value| to.add(value * size).copy_from_nonoverlapping(from.add(value * value_stride), size))
        };
        match size {
            _ if value_stride == size => to.copy_from_nonoverlapping(from, values * size),
            4 => copy_each(4),
            2 => copy_each(2),
            _ => copy_each(1),
        }
    }
}
