//! Products of float matrices, summed in `f32`.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

mod panels;
mod rows;

use axletree_core::DType;

use super::convert::{self, Element};
use super::matmul::{BLOCK_ROWS, Call, Form, MatMulKernels, Matrix, Prepare, UNPACKED_BYTES, Way, even_chunk};
use crate::isa::{DotsBf16, Floats, Ints, Isa};

/// What a vector lane holds of a row of weights or activations, and how two such lanes are multiplied.
pub(super) trait Lane<S: Isa> {
    const FORM: Form = Form::Floats { per_lane: Self::VALUES };
    const VALUES: usize;
    /// Bytes of stored weights.
    const BYTES: usize;
    /// What it is once it has been loaded.
    type Unpacked: Lane<S>;
    unsafe fn load(weights: *const u8) -> S::F;
    /// One of the stored weights in each lane's four bytes.
    unsafe fn from_word(word: S::I, index: usize) -> S::F;
    unsafe fn store(activations: &[f32], to: *mut f32);
    unsafe fn mul_add(weights: S::F, x: S::F, totals: S::F) -> S::F;
}

impl<S: Isa, E: Element> Lane<S> for E {
    const VALUES: usize = 1;
    const BYTES: usize = E::BYTES;
    type Unpacked = f32;

    #[inline(always)]
    unsafe fn from_word(word: S::I, index: usize) -> S::F {
        E::from_word::<S>(word, index)
    }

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
    type Unpacked = Bf16Pair;

    #[inline(always)]
    unsafe fn from_word(word: S::I, _: usize) -> S::F {
        word.as_floats()
    }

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

/// A part of a matrix to lay out for the tiles, as `to[lane of the row][vector of rows]`.
#[derive(Clone, Copy)]
struct Chunk {
    row: usize,
    /// The first of a row's lanes, and their count.
    first: usize,
    depth: usize,
    /// Vectors of rows.
    width: usize,
    to: *mut f32,
    spare: *mut u8,
}

type Unpack = unsafe fn(&Matrix, Chunk);

/// Runs the tiles over each chunk of a block of rows.
#[inline(always)]
unsafe fn batch<S: Isa, L: Lane<S>, const WIDTH: usize>(call: &Call, first_row: usize, unpack: Unpack) {
    /// A chunk's rows are whole 16-byte pieces in every type.
    const UNIT: usize = 16;
    let Call { matrix, activations, tokens, results, scratch, .. } = *call;
    let (len, row_stride) = (matrix.columns / L::VALUES, token_stride::<S, L>(matrix.columns));
    results.write_bytes(0, tokens * BLOCK_ROWS);
    let (lane_bytes, is_dense) = (L::VALUES * matrix.dtype.block_bytes(), matrix.is_dense());
    let chunk = even_chunk(len.div_ceil(UNIT), UNPACKED_BYTES / (4 * WIDTH * S::LANES * UNIT)) * UNIT;
    for first in (0..len).step_by(chunk) {
        let (depth, to, spare) = (chunk.min(len - first), scratch.cast(), scratch.add(UNPACKED_BYTES));
        let x = Scalars { data: activations.cast::<f32>().add(first), row_stride, depth_stride: 1 };
        for row in (0..BLOCK_ROWS.min(matrix.rows - first_row)).step_by(WIDTH * S::LANES) {
            unpack(&matrix, Chunk { row: first_row + row, first, depth, width: WIDTH, to, spare });
            // The next block of rows arrives from memory in the order of its bytes, a little with each token.
            let ahead = (first * BLOCK_ROWS + row * depth) * lane_bytes;
            let ahead = call.ahead_of(
                matrix.data.wrapping_add(first_row * matrix.strides[1]),
                BLOCK_ROWS * matrix.strides[1] + ahead,
            );
            let share = if is_dense { (WIDTH * S::LANES * depth * lane_bytes).div_ceil(tokens) } else { 0 };
            tiles::<S, L, WIDTH>(
                to,
                depth,
                x,
                tokens,
                #[inline(always)]
                |token, products| {
                    let mut line = 0;
                    while line < share {
                        S::prefetch(ahead.wrapping_add(token * share + line));
                        line += 64;
                    }
                    for vector in 0..WIDTH {
                        let results = results.add(token * BLOCK_ROWS + row + vector * S::LANES);
                        (S::F::load(results) + products[vector]).store(results);
                    }
                },
            );
        }
    }
}

/// One copy serves all the types that unpack to `L`.
const fn batch_kernel<S: Isa, L: Lane<S>>() -> unsafe fn(&Call, usize, Unpack) {
    // Repacked rows are padded only to pairs of panels.
    kernel!(S, |call, row, unpack| if S::HAS_MANY_REGISTERS && call.matrix.rows - row > 3 * S::LANES {
        batch::<S, L, 4>(call, row, unpack)
    } else {
        batch::<S, L, 2>(call, row, unpack)
    })
}

const fn prepare<S: Isa, L: Lane<S>>() -> Prepare {
    kernel!(S, |_form, values, tile, slot, _width| {
        let row = tile.cast::<f32>().add(slot * token_stride::<S, L>(values.len()));
        L::store(values, row);
        S::F::splat(0.0).store(row.add(values.len() / L::VALUES));
    })
}

/// The kernels for a matrix as it lies.
pub(super) const fn plain_product<S: Isa, L: Lane<S>>() -> MatMulKernels {
    MatMulKernels {
        fields: None,
        prepare: prepare::<S, L::Unpacked>(),
        direct: Way { form: L::FORM, multiply: kernel!(S, |call, first_rows| rows::direct::<S, L>(call, first_rows)) },
        batch: Way {
            form: L::FORM,
            multiply: |call, row| {
                let unpack: Unpack = kernel!(S, |matrix, chunk| rows::unpack::<S, L>(matrix, chunk));
                // SAFETY: the entry's type is an unsafe function, whose caller makes the module's promises.
                unsafe { (const { batch_kernel::<S, L::Unpacked>() })(call, row, unpack) }
            },
        },
        tile_tokens: 6,
        direct_tokens: if S::HAS_MANY_REGISTERS { 32 } else { 9 },
    }
}

/// The kernels for a matrix as it lies, and for a repacked one.
pub(super) const fn products<S: Isa, L: Lane<S>>() -> [MatMulKernels; 2] {
    let plain = plain_product::<S, L>();
    let repacked = MatMulKernels {
        fields: Some(const { &[(L::BYTES, 1)] }),
        direct: Way {
            form: L::FORM,
            multiply: kernel!(S, |call, first_rows| panels::direct::<S, L>(call, first_rows)),
        },
        batch: Way {
            form: L::FORM,
            multiply: |call, row| {
                let unpack: Unpack = kernel!(S, |matrix, chunk| panels::unpack::<S, L>(matrix, chunk));
                // SAFETY: as for a matrix as it lies.
                unsafe { (const { batch_kernel::<S, L::Unpacked>() })(call, row, unpack) }
            },
        },
        direct_tokens: 9,
        ..plain
    };
    [plain, repacked]
}
