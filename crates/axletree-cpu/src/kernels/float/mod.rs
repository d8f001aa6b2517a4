//! Products summed in `f32`: repacked float weights, and matrices of any type that are not repacked.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use axletree_core::DType;

use super::convert::{self, Element};
use super::matmul::{
    BLOCK_ROWS, Call, Form, MatMulKernels, Matrix, PANELS, UNPACKED_BYTES, Way, even_chunk, in_sweeps, prefetch_bytes,
};
use crate::isa::{DotsBf16, Floats, Isa};
use crate::pack::Field;

/// What a vector lane holds of a row of weights or activations, and how two such lanes are multiplied.
pub(super) trait Lane<S: Isa> {
    const FORM: Form = Form::Floats { per_lane: Self::VALUES };
    const VALUES: usize;
    /// Bytes of stored weights.
    const BYTES: usize;
    unsafe fn load(weights: *const u8) -> S::F;
    unsafe fn store(activations: &[f32], to: *mut f32);
    unsafe fn mul_add(weights: S::F, x: S::F, totals: S::F) -> S::F;
}

impl<S: Isa, E: Element> Lane<S> for E {
    const VALUES: usize = 1;
    const BYTES: usize = E::BYTES;

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> S::F {
        E::load::<S>(weights)
    }

    #[inline(always)]
    unsafe fn store(activations: &[f32], to: *mut f32) {
        to.copy_from_nonoverlapping(activations.as_ptr(), activations.len());
    }

    #[inline(always)]
    unsafe fn mul_add(weights: S::F, x: S::F, totals: S::F) -> S::F {
        weights.mul_add(x, totals)
    }
}

/// Two neighbouring BF16 values, for rows of even length.
pub(super) struct Bf16Pair;

impl<S: DotsBf16> Lane<S> for Bf16Pair {
    const VALUES: usize = 2;
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> S::F {
        S::F::load(weights.cast())
    }

    #[inline(always)]
    unsafe fn store(activations: &[f32], to: *mut f32) {
        let (to, whole) = (to.cast::<u8>(), activations.len() / S::LANES * S::LANES);
        for at in (0..whole).step_by(S::LANES) {
            S::store_bf16(S::F::load(activations.as_ptr().add(at)), to.add(2 * at));
        }
        convert::encode::<S>(DType::BF16, &activations[whole..], to.add(2 * whole), 2);
    }

    #[inline(always)]
    unsafe fn mul_add(weights: S::F, x: S::F, totals: S::F) -> S::F {
        S::dot_bf16(totals, weights, x)
    }
}

/// A matrix whose values are broadcast one at a time.
#[derive(Clone, Copy)]
pub(super) struct Scalars {
    pub(super) data: *const f32,
    pub(super) row_stride: usize,
    pub(super) depth_stride: usize,
}

/// Multiplies each of `rows` rows of `x` by the `WIDTH` vectors of `panel[depth]`, and calls `finish(row, products)`.
#[inline(always)]
pub(super) unsafe fn tiles<S: Isa, L: Lane<S>, const WIDTH: usize>(
    panel: *const f32,
    depth: usize,
    x: Scalars,
    rows: usize,
    mut finish: impl FnMut(usize, [S::F; WIDTH]),
) {
    let mut row = 0;
    while row < rows {
        row += match rows - row {
            1 => tile::<S, L, WIDTH, 1>(panel, depth, x, row, &mut finish),
            2 | 3 => tile::<S, L, WIDTH, 2>(panel, depth, x, row, &mut finish),
            4 | 5 | 8 => tile::<S, L, WIDTH, 4>(panel, depth, x, row, &mut finish),
            _ => tile::<S, L, WIDTH, 6>(panel, depth, x, row, &mut finish),
        };
    }
}

#[inline(always)]
unsafe fn tile<S: Isa, L: Lane<S>, const WIDTH: usize, const ROWS: usize>(
    panel: *const f32,
    depth: usize,
    x: Scalars,
    first: usize,
    finish: &mut impl FnMut(usize, [S::F; WIDTH]),
) -> usize {
    let mut totals = [[S::F::splat(0.0); WIDTH]; ROWS];
    for index in 0..depth {
        let mut vectors = [S::F::splat(0.0); WIDTH];
        for vector in 0..WIDTH {
            vectors[vector] = S::F::load(panel.add((WIDTH * index + vector) * S::LANES));
        }
        for row in 0..ROWS {
            let value = S::F::splat(x.data.add((first + row) * x.row_stride + index * x.depth_stride).read());
            for vector in 0..WIDTH {
                totals[row][vector] = L::mul_add(vectors[vector], value, totals[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        finish(first + row, totals[row]);
    }
    ROWS
}

fn token_stride<S: Isa, L: Lane<S>>(columns: usize) -> usize {
    L::FORM.row_bytes(columns) / 4
}

/// Runs the tiles over chunks of a row's lanes, which `unpack(row, first lane, count, panel)` lays out.
#[inline(always)]
unsafe fn batch<S: Isa, L: Lane<S>, const WIDTH: usize>(
    call: &Call,
    first_row: usize,
    unit: usize,
    unpack: impl Fn(usize, usize, usize, *mut f32),
) {
    let Call { matrix, activations, tokens, results, scratch } = *call;
    let (len, row_stride) = (matrix.columns / L::VALUES, token_stride::<S, L>(matrix.columns));
    results.write_bytes(0, tokens * BLOCK_ROWS);
    let chunk = even_chunk(len / unit, (UNPACKED_BYTES / (4 * WIDTH * S::LANES * unit)).max(1)) * unit;
    for first in (0..len).step_by(chunk) {
        let depth = chunk.min(len - first);
        let x = Scalars { data: activations.cast::<f32>().add(first), row_stride, depth_stride: 1 };
        for row in (0..BLOCK_ROWS.min(matrix.rows - first_row)).step_by(WIDTH * S::LANES) {
            unpack(first_row + row, first, depth, scratch.cast());
            tiles::<S, L, WIDTH>(
                scratch.cast(),
                depth,
                x,
                tokens,
                #[inline(always)]
                |token, products| {
                    for vector in 0..WIDTH {
                        let results = results.add(token * BLOCK_ROWS + row + vector * S::LANES);
                        (S::F::load(results) + products[vector]).store(results);
                    }
                },
            );
        }
    }
}

#[inline(always)]
unsafe fn batch_of_panels<S: Isa, L: Lane<S>, const WIDTH: usize>(call: &Call, first_row: usize) {
    let Matrix { data, strides: [_, row_bytes], .. } = call.matrix;
    batch::<S, L, WIDTH>(
        call,
        first_row,
        1,
        #[inline(always)]
        |row, first, depth, unpacked| {
            // The weights that are unpacked next: the rows below these, or else the same rows' next chunk.
            let ahead =
                if WIDTH * S::LANES < BLOCK_ROWS { WIDTH * S::LANES * row_bytes } else { depth * S::LANES * L::BYTES };
            for index in 0..depth {
                for vector in 0..WIDTH {
                    let at = data.add((row + vector * S::LANES) * row_bytes + (first + index) * S::LANES * L::BYTES);
                    S::prefetch(at.wrapping_add(ahead));
                    L::load(at).store(unpacked.add((WIDTH * index + vector) * S::LANES));
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn direct_panels<S: Isa, L: Lane<S>>(call: &Call, panels: [*const u8; PANELS], results: *mut f32) {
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

const fn product<S: Isa, L: Lane<S>>(
    fields: Option<&'static [Field]>,
    direct_tokens: usize,
    direct: unsafe fn(&Call, [usize; PANELS]),
    batch: unsafe fn(&Call, usize),
) -> MatMulKernels {
    let prepare: unsafe fn(&[f32], *mut u8, usize, usize) = kernel!(S, |values, tile, slot, _width| {
        L::store(values, tile.cast::<f32>().add(slot * token_stride::<S, L>(values.len())))
    });
    MatMulKernels {
        fields,
        direct: Way { form: L::FORM, prepare, multiply: direct },
        batch: Way { form: L::FORM, prepare, multiply: batch },
        tile_tokens: 6,
        direct_tokens,
    }
}

pub(super) const fn repacked_product<S: Isa, L: Lane<S>>() -> MatMulKernels {
    product::<S, L>(
        Some(const { &[(L::BYTES, 1)] }),
        5,
        kernel!(S, |call, rows| {
            call.results.write_bytes(0, call.tokens * BLOCK_ROWS);
            in_sweeps::<S>(
                call,
                rows,
                #[inline(always)]
                |panels, to| direct_panels::<S, L>(call, panels, to),
            )
        }),
        // The rows are padded only to pairs of panels.
        kernel!(S, |call, row| if S::HAS_MANY_REGISTERS && call.matrix.rows - row >= BLOCK_ROWS {
            batch_of_panels::<S, L, 4>(call, row)
        } else {
            batch_of_panels::<S, L, 2>(call, row)
        }),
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
unsafe fn direct_rows<S: Isa>(call: &Call, first_rows: [usize; PANELS]) {
    let Call { matrix, activations, tokens, results, scratch } = *call;
    results.write_bytes(0, tokens * BLOCK_ROWS);
    for (panel, first_row) in first_rows.into_iter().enumerate() {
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
                    let x = activations.cast::<f32>().add(token * token_stride::<S, f32>(matrix.columns) + first);
                    *results.add(token * BLOCK_ROWS + panel * S::LANES + lane) +=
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

pub(super) const fn plain_product<S: Isa>() -> MatMulKernels {
    product::<S, f32>(
        None,
        8,
        kernel!(S, |call, rows| direct_rows::<S>(call, rows)),
        kernel!(S, |call, row| batch::<S, f32, 2>(
            call,
            row,
            call.matrix.dtype.block_len(),
            #[inline(always)]
            |row, first, depth, panel| transpose_rows::<S>(&call.matrix, row, first, depth, panel)
        )),
    )
}
