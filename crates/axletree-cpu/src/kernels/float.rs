//! Products in `f32`: repacked float weights, and matrices of any type that are not repacked.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use axletree_core::DType;

use super::convert::{self, Element};
use super::product::{BLOCK_ROWS, Call, Form, Matrix, Product, STREAMS, UNPACKED_BYTES, Way, even_chunk};
use crate::isa::{Floats, Isa};
use crate::pack::Field;

/// A matrix whose values are broadcast one at a time.
#[derive(Clone, Copy)]
pub(super) struct Scalars {
    pub(super) data: *const f32,
    pub(super) row_stride: usize,
    pub(super) depth_stride: usize,
}

/// For each of `rows` rows of `x`, adds its products with the two vectors of `panel[depth]` to `results[row * stride]`.
#[inline(always)]
pub(super) unsafe fn tiles<S: Isa>(
    panel: *const f32,
    depth: usize,
    x: Scalars,
    rows: usize,
    results: *mut f32,
    stride: usize,
) {
    let mut row = 0;
    while row < rows {
        let (x, results) = (Scalars { data: x.data.add(row * x.row_stride), ..x }, results.add(row * stride));
        row += match rows - row {
            1 => tile::<S, 1>(panel, depth, x, results, stride),
            2 | 3 => tile::<S, 2>(panel, depth, x, results, stride),
            4 | 5 | 8 => tile::<S, 4>(panel, depth, x, results, stride),
            _ => tile::<S, 6>(panel, depth, x, results, stride),
        };
    }
}

#[inline(always)]
unsafe fn tile<S: Isa, const ROWS: usize>(
    panel: *const f32,
    depth: usize,
    x: Scalars,
    results: *mut f32,
    stride: usize,
) -> usize {
    let mut totals = [[S::F::splat(0.0); 2]; ROWS];
    for index in 0..depth {
        let pair = [S::F::load(panel.add(2 * index * S::LANES)), S::F::load(panel.add((2 * index + 1) * S::LANES))];
        for row in 0..ROWS {
            let value = S::F::splat(x.data.add(row * x.row_stride + index * x.depth_stride).read());
            totals[row] = [pair[0].mul_add(value, totals[row][0]), pair[1].mul_add(value, totals[row][1])];
        }
    }
    for row in 0..ROWS {
        for half in 0..2 {
            let results = results.add(row * stride + half * S::LANES);
            (S::F::load(results) + totals[row][half]).store(results);
        }
    }
    ROWS
}

fn token_stride(columns: usize) -> usize {
    Form::Floats.row_bytes(columns) / 4
}

unsafe fn prepare(values: &[f32], tile: *mut u8, slot: usize, _width: usize) {
    tile.cast::<f32>().add(slot * token_stride(values.len())).copy_from_nonoverlapping(values.as_ptr(), values.len());
}

/// Runs the tiles over chunks of columns, which `unpack(row, first column, count, panel)` lays out.
#[inline(always)]
unsafe fn batch<S: Isa>(call: &Call, first_row: usize, unit: usize, unpack: impl Fn(usize, usize, usize, *mut f32)) {
    let Call { matrix, activations, tokens, results, scratch } = *call;
    results.write_bytes(0, tokens * BLOCK_ROWS);
    let chunk = even_chunk(matrix.columns / unit, (UNPACKED_BYTES / (8 * S::LANES * unit)).max(1)) * unit;
    for first in (0..matrix.columns).step_by(chunk) {
        let depth = chunk.min(matrix.columns - first);
        let x = Scalars {
            data: activations.cast::<f32>().add(first),
            row_stride: token_stride(matrix.columns),
            depth_stride: 1,
        };
        for row in (0..BLOCK_ROWS.min(matrix.rows - first_row)).step_by(2 * S::LANES) {
            unpack(first_row + row, first, depth, scratch.cast());
            tiles::<S>(scratch.cast(), depth, x, tokens, results.add(row), BLOCK_ROWS);
        }
    }
}

#[inline(always)]
unsafe fn unpack_panels<S: Isa, E: Element>(
    matrix: &Matrix,
    row: usize,
    first: usize,
    depth: usize,
    unpacked: *mut f32,
) {
    for half in 0..2 {
        let panel = matrix.data.add((row + half * S::LANES) * matrix.strides[1] + first * S::LANES * E::BYTES);
        for index in 0..depth {
            let at = panel.add(index * S::LANES * E::BYTES);
            S::prefetch(at.wrapping_add(2 * S::LANES * matrix.strides[1]));
            E::load::<S>(at).store(unpacked.add((2 * index + half) * S::LANES));
        }
    }
}

#[inline(always)]
unsafe fn direct_panels<S: Isa, E: Element>(call: &Call, first_rows: [usize; STREAMS]) {
    /// Few enough columns that later tokens find them in the cache, and loads stay in flight meanwhile.
    const CHUNK: usize = 16;
    let Call { matrix, activations, tokens, results, .. } = *call;
    let (panels, step) = (first_rows.map(|row| matrix.data.add(row * matrix.strides[1])), S::LANES * E::BYTES);
    results.write_bytes(0, tokens * BLOCK_ROWS);
    for first in (0..matrix.columns).step_by(CHUNK) {
        for panel in panels {
            (0..CHUNK * step).step_by(64).for_each(|line| S::prefetch(panel.wrapping_add(first * step + 512 + line)));
        }
        for token in 0..tokens {
            let x = activations.cast::<f32>().add(token * token_stride(matrix.columns));
            let mut totals = [S::F::splat(0.0); STREAMS];
            for index in first..matrix.columns.min(first + CHUNK) {
                let value = S::F::splat(x.add(index).read());
                for stream in 0..STREAMS {
                    totals[stream] = E::load::<S>(panels[stream].add(index * step)).mul_add(value, totals[stream]);
                }
            }
            for stream in 0..STREAMS {
                let results = results.add(token * BLOCK_ROWS + stream * S::LANES);
                (S::F::load(results) + totals[stream]).store(results);
            }
        }
    }
}

const fn product(
    fields: Option<&'static [Field]>,
    direct_tokens: usize,
    direct: unsafe fn(&Call, [usize; STREAMS]),
    batch: unsafe fn(&Call, usize),
) -> Product {
    Product {
        fields,
        direct: Way { form: Form::Floats, prepare, multiply: direct },
        batch: Way { form: Form::Floats, prepare, multiply: batch },
        tile_tokens: 6,
        direct_tokens,
    }
}

pub(super) const fn repacked_product<S: Isa, E: Element>() -> Product {
    product(
        Some(&[]),
        5,
        kernel!(S, |call, rows| direct_panels::<S, E>(call, rows)),
        kernel!(S, |call, row| batch::<S>(
            call,
            row,
            1,
            #[inline(always)]
            |row, first, depth, panel| unpack_panels::<S, E>(&call.matrix, row, first, depth, panel)
        )),
    )
}

/// Columns of an unrepacked row that are decoded at once: whole blocks of any type.
const DECODED: usize = 1024;

#[inline(always)]
unsafe fn decode_part<S: Isa>(matrix: &Matrix, row: usize, first: usize, values: &mut [f32]) {
    let start = matrix.data.add(row * matrix.strides[1] + first / matrix.dtype.block_len() * matrix.strides[0]);
    convert::decode::<S>(matrix.dtype, start, matrix.strides[0], values);
}

#[inline(always)]
unsafe fn direct_rows<S: Isa>(call: &Call, first_rows: [usize; STREAMS]) {
    let Call { matrix, activations, tokens, results, scratch } = *call;
    results.write_bytes(0, tokens * BLOCK_ROWS);
    for (stream, first_row) in first_rows.into_iter().enumerate() {
        for lane in 0..S::LANES.min(matrix.rows - first_row) {
            for first in (0..matrix.columns).step_by(DECODED) {
                let len = DECODED.min(matrix.columns - first);
                let in_place = matrix.dtype == DType::F32 && matrix.strides[0] == 4;
                let weights = if in_place {
                    matrix.data.add((first_row + lane) * matrix.strides[1]).cast::<f32>().add(first)
                } else {
                    decode_part::<S>(
                        &matrix,
                        first_row + lane,
                        first,
                        std::slice::from_raw_parts_mut(scratch.cast(), len),
                    );
                    scratch.cast()
                };
                for token in 0..tokens {
                    let x = activations.cast::<f32>().add(token * token_stride(matrix.columns) + first);
                    *results.add(token * BLOCK_ROWS + stream * S::LANES + lane) +=
                        super::rows::dot::<S>(weights, x, len);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn transpose_rows<S: Isa>(matrix: &Matrix, row: usize, first: usize, depth: usize, unpacked: *mut f32) {
    let values = &mut [0.0; UNPACKED_BYTES / 32][..depth];
    for lane in 0..2 * S::LANES {
        decode_part::<S>(matrix, (row + lane).min(matrix.rows - 1), first, values);
        for (index, &value) in values.iter().enumerate() {
            unpacked.add(2 * index * S::LANES + lane).write(value);
        }
    }
}

pub(super) const fn plain_product<S: Isa>() -> Product {
    product(
        None,
        8,
        kernel!(S, |call, rows| direct_rows::<S>(call, rows)),
        kernel!(S, |call, row| batch::<S>(
            call,
            row,
            call.matrix.dtype.block_len(),
            #[inline(always)]
            |row, first, depth, panel| transpose_rows::<S>(&call.matrix, row, first, depth, panel)
        )),
    )
}
