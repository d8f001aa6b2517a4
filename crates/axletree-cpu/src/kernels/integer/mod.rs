//! Products of quantized weights and 8-bit activations.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use super::activations::{self, CODES, SCALE, START, SUM, record_bytes};
use super::formats::{Block, Format};
use super::matmul::{
    BLOCK_ROWS, Call, Form, MatMulKernels, PANELS, UNPACKED_BYTES, Way, even_chunk, in_sweeps, prefetch_bytes,
};
use crate::isa::{Floats, Ints, Isa, pinned};

/// Repeats a body for each group of a block, with a constant index.
macro_rules! each_group {
    ($group:ident in $count:expr, $body:block) => {
        each_group!(@ $group, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $group:ident, $count:expr, $body:block, $($index:literal)*) => {
        $(if const { $index < $count } {
            let $group: usize = $index;
            $body
        })*
    };
}

/// The constants that follow from a tier and a format.
struct Pair<S, W>(S, W);

impl<S: Isa, W: Format> Pair<S, W> {
    const OFFSET: i32 = if W::FULL_BYTES { S::BYTE_BIAS } else { W::OFFSET };
    const WIDE: bool = W::FULL_BYTES && S::WIDENS_BYTES;
    const VECTOR: usize = 4 * S::LANES;
    const BLOCK: usize = W::DTYPE.block_bytes() * S::LANES;
    const TILE_STEPS: usize = if Self::WIDE { 2 * W::STEPS } else { W::STEPS };
    /// Bytes for an unpacked group: pairs of code vectors, of scales and of minimums.
    const UNPACKED: usize = 2 * Self::VECTOR * (Self::TILE_STEPS + 1 + W::HAS_MINIMUM as usize);

    #[inline(always)]
    unsafe fn codes(block: Block<S>, group: usize, step: usize) -> S::I {
        let codes = W::codes(block, group, step);
        if W::FULL_BYTES { S::bias_bytes(codes) } else { codes }
    }

    #[inline(always)]
    unsafe fn start(record: *const u8) -> S::I {
        S::I::splat(if Self::OFFSET == 0 { 0 } else { record.add(START).cast::<i32>().read() })
    }

    #[inline(always)]
    unsafe fn x(record: *const u8, step: usize) -> S::I {
        S::I::splat(record.add(CODES + 4 * step).cast::<i32>().read())
    }

    #[inline(always)]
    unsafe fn dot(sums: S::I, codes: S::I, x: S::I) -> S::I {
        if W::FULL_BYTES { S::dot_bytes(sums, codes, x) } else { S::dot_codes(sums, codes, x) }.pinned()
    }

    /// Adds one group's scaled sums to a token's totals.
    #[inline(always)]
    unsafe fn add_group(mut total: S::F, sums: S::I, scale: S::F, minimum: S::F, record: *const u8) -> S::F {
        let sums = if W::FULL_BYTES { sums } else { S::finish_codes(sums) };
        if W::HAS_MINIMUM {
            total = minimum.mul_add(S::F::splat(record.add(SUM).cast::<f32>().read()), total);
        }
        pinned::<S>(sums.to_floats().mul_add(scale * S::F::splat(record.add(SCALE).cast::<f32>().read()), total))
    }

    /// Asks for one group's share of the weights that lie ahead.
    #[inline(always)]
    fn prefetch(panels: &[*const u8; PANELS], block: usize, stream: usize, group: usize) {
        let lines_before = |group: usize| (group * Self::BLOCK / W::GROUPS).div_ceil(64);
        for line in lines_before(group)..lines_before(group + 1) {
            S::prefetch(if W::GROUPS == 1 || S::STREAMS == 1 {
                panels[stream].wrapping_add(block * Self::BLOCK + prefetch_bytes::<S>() + 64 * line)
            } else {
                // A large block would keep one stream busy alone, so each fetches a part of all the next blocks.
                panels[line % S::STREAMS].wrapping_add(
                    (block + 1) * Self::BLOCK + stream * (Self::BLOCK / S::STREAMS) + line / S::STREAMS * 64,
                )
            });
        }
    }

    #[inline(always)]
    unsafe fn one_token(call: &Call, panels: [*const u8; PANELS], results: *mut f32) {
        // Streams that step together share each broadcast, but the code for large blocks would outgrow the op cache.
        let together = if W::GROUPS == 1 { S::STREAMS } else { 1 };
        let Call { matrix, activations, .. } = *call;
        let mut totals = [S::F::splat(0.0); PANELS];
        for index in 0..matrix.columns / const { W::DTYPE.block_len() } {
            for first in 0..S::STREAMS / together {
                let block = |stream: usize| Block::<S>::at(panels[first + stream].add(index * Self::BLOCK));
                each_group!(group in W::GROUPS, {
                    let record = activations.add((index * W::GROUPS + group) * record_bytes(W::STEPS, false));
                    let mut sums = [Self::start(record); PANELS];
                    for step in 0..W::STEPS {
                        let x = Self::x(record, step);
                        for stream in 0..together {
                            sums[stream] = Self::dot(sums[stream], Self::codes(block(stream), group, step), x);
                        }
                    }
                    for stream in 0..together {
                        Self::prefetch(&panels, index, first + stream, group);
                        let (scale, minimum) = (W::scale(block(stream), group), W::minimum(block(stream), group));
                        totals[first + stream] = Self::add_group(totals[first + stream], sums[stream], scale, minimum, record);
                    }
                });
            }
        }
        for stream in 0..S::STREAMS {
            totals[stream].store(results.add(stream * S::LANES));
        }
    }

    /// Holds each group's codes in registers while the tokens pass.
    #[inline(always)]
    unsafe fn few_tokens(call: &Call, panels: [*const u8; PANELS], results: *mut f32) {
        let Call { matrix, activations, tokens, .. } = *call;
        let record_bytes = record_bytes(W::STEPS, false);
        for index in 0..matrix.columns / const { W::DTYPE.block_len() } {
            for stream in 0..S::STREAMS {
                let block = Block::<S>::at(panels[stream].add(index * Self::BLOCK));
                each_group!(group in W::GROUPS, {
                    Self::prefetch(&panels, index, stream, group);
                    let records = activations.add((index * W::GROUPS + group) * tokens * record_bytes);
                    let (scale, minimum) = (W::scale(block, group), W::minimum(block, group));
                    let mut codes = [S::I::splat(0); 8];
                    for step in 0..W::STEPS {
                        codes[step] = Self::codes(block, group, step).pinned();
                    }
                    for token in 0..tokens {
                        let record = records.add(token * record_bytes);
                        let results = results.add(token * BLOCK_ROWS + stream * S::LANES);
                        let mut sums = Self::start(record);
                        for step in 0..W::STEPS {
                            sums = Self::dot(sums, codes[step], Self::x(record, step));
                        }
                        Self::add_group(S::F::load(results), sums, scale, minimum, record).store(results);
                    }
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn batch(call: &Call, first_row: usize) {
        let Call { matrix, activations, tokens, results, scratch } = *call;
        let (blocks, tiles) = (matrix.columns / const { W::DTYPE.block_len() }, tokens.div_ceil(S::TILE_TOKENS));
        let tile_group_bytes = S::TILE_TOKENS * record_bytes(W::STEPS, Self::WIDE);
        let (rows, panel_bytes) = (BLOCK_ROWS.min(matrix.rows - first_row), S::LANES * matrix.strides[1]);
        let weights = |row: usize, block: usize| {
            matrix.data.wrapping_add((first_row + row) * matrix.strides[1] + block * Self::BLOCK)
        };
        results.write_bytes(0, tiles * S::TILE_TOKENS * BLOCK_ROWS);
        let chunk = even_chunk(blocks, (UNPACKED_BYTES / (W::GROUPS * Self::UNPACKED)).max(1));
        for first in (0..blocks).step_by(chunk) {
            let count = chunk.min(blocks - first);
            for row in (0..rows).step_by(2 * S::LANES) {
                for half in 0..2 {
                    Self::unpack(weights(row, first).add(half * panel_bytes), count, scratch.add(half * Self::VECTOR));
                }
                // The next weights arrive from memory a little with each tile.
                let next = match (row + 2 * S::LANES < rows, first + chunk < blocks) {
                    (true, _) => weights(row + 2 * S::LANES, first),
                    (false, true) => weights(0, first + chunk),
                    (false, false) => weights(BLOCK_ROWS, 0),
                };
                let ahead = Self::BLOCK.div_ceil(W::GROUPS * tiles);
                for tile in 0..tiles {
                    let x = activations.add((tile * blocks + first) * W::GROUPS * tile_group_bytes);
                    let next = next.wrapping_add(tile * count * W::GROUPS * ahead);
                    let results = results.add(tile * S::TILE_TOKENS * BLOCK_ROWS + row);
                    Self::tile(scratch, count * W::GROUPS, x, results, (next, ahead, panel_bytes));
                }
            }
        }
    }

    /// Writes one panel's half of each unpacked group.
    #[inline(always)]
    unsafe fn unpack(panel: *const u8, blocks: usize, unpacked: *mut u8) {
        for index in 0..blocks {
            let block = Block::<S>::at(panel.add(index * Self::BLOCK));
            each_group!(group in W::GROUPS, {
                let slot = |slot: usize| unpacked.add((index * W::GROUPS + group) * Self::UNPACKED + slot * 2 * Self::VECTOR);
                for step in 0..W::STEPS {
                    let codes = Self::codes(block, group, step);
                    if Self::WIDE {
                        let [even, odd] = S::widen_bytes(codes);
                        even.store(slot(step));
                        odd.store(slot(W::STEPS + step));
                    } else {
                        codes.store(slot(step));
                    }
                    if S::HAS_DOT_TILE && step % 2 == 1 {
                        let [first, second] = S::arrange_steps([S::I::load(slot(step - 1)), codes]);
                        first.store(slot(step - 1));
                        second.store(slot(step));
                    }
                }
                W::scale(block, group).store(slot(Self::TILE_STEPS).cast());
                if W::HAS_MINIMUM {
                    W::minimum(block, group).store(slot(Self::TILE_STEPS + 1).cast());
                }
            });
        }
    }

    /// Adds the products of two unpacked panels and one tile of tokens to `results`.
    #[inline(always)]
    unsafe fn tile(
        mut unpacked: *const u8,
        groups: usize,
        mut x: *const u8,
        results: *mut f32,
        prefetch: (*const u8, usize, usize),
    ) {
        let (mut next, ahead, panel_bytes) = prefetch;
        let record_bytes = record_bytes(W::STEPS, Self::WIDE);
        let totals_at = |token: usize, half: usize| results.add(token * BLOCK_ROWS + half * S::LANES);
        let mut totals = [[S::F::splat(0.0); 2]; 8];
        for _ in 0..groups {
            let mut line = 0;
            while line < ahead {
                S::prefetch(next.wrapping_add(line));
                S::prefetch(next.wrapping_add(line + panel_bytes));
                line += 64;
            }
            next = next.wrapping_add(ahead);
            let slot = |slot: usize, half: usize| unpacked.add((2 * slot + half) * Self::VECTOR);
            let mut sums = [[S::I::splat(0); 2]; 8];
            for token in 0..S::TILE_TOKENS {
                sums[token] = [Self::start(x.add(token * record_bytes)); 2];
            }
            if S::HAS_DOT_TILE {
                S::dot_tile(&mut sums, W::STEPS, slot, |token| x.add(token * record_bytes + CODES));
            }
            each_group!(step in if S::HAS_DOT_TILE { 0 } else { Self::TILE_STEPS }, {
                let codes = [S::I::load(slot(step, 0)), S::I::load(slot(step, 1))];
                for token in 0..S::TILE_TOKENS {
                    let x = Self::x(x.add(token * record_bytes), step);
                    let [first, second] = if Self::WIDE {
                        S::dot_wide(sums[token], codes, x)
                    } else if W::FULL_BYTES {
                        [S::dot_bytes(sums[token][0], codes[0], x), S::dot_bytes(sums[token][1], codes[1], x)]
                    } else {
                        S::dot_code_pair(sums[token], codes, x)
                    };
                    sums[token] = [first.pinned(), second.pinned()];
                }
            });
            let (mut scales, mut minimums) = ([S::F::splat(0.0); 2], [S::F::splat(0.0); 2]);
            for half in 0..2 {
                scales[half] = S::F::load(slot(Self::TILE_STEPS, half).cast());
                if W::HAS_MINIMUM {
                    minimums[half] = S::F::load(slot(Self::TILE_STEPS + 1, half).cast());
                }
            }
            for token in 0..S::TILE_TOKENS {
                let (totals, record) = (&mut totals[token], x.add(token * record_bytes));
                if !S::HAS_MANY_REGISTERS {
                    *totals = [S::F::load(totals_at(token, 0)), S::F::load(totals_at(token, 1))];
                }
                for half in 0..2 {
                    totals[half] =
                        Self::add_group(totals[half], sums[token][half], scales[half], minimums[half], record);
                }
                if !S::HAS_MANY_REGISTERS {
                    totals[0].store(totals_at(token, 0));
                    totals[1].store(totals_at(token, 1));
                }
            }
            unpacked = unpacked.add(Self::UNPACKED);
            x = x.add(S::TILE_TOKENS * record_bytes);
        }
        for token in 0..if S::HAS_MANY_REGISTERS { S::TILE_TOKENS } else { 0 } {
            for half in 0..2 {
                (S::F::load(totals_at(token, half)) + totals[token][half]).store(totals_at(token, half));
            }
        }
    }
}

pub(super) const fn product<S: Isa, W: Format>() -> MatMulKernels {
    const fn form<S: Isa, W: Format>(wide: bool) -> Form {
        Form::Integers { steps: W::STEPS, offset: Pair::<S, W>::OFFSET, wide }
    }
    MatMulKernels {
        fields: Some(W::FIELDS),
        direct: Way {
            form: form::<S, W>(false),
            prepare: kernel!(S, |values, tile, slot, width| {
                activations::quantize::<S>(values, W::STEPS, Pair::<S, W>::OFFSET, false, tile, slot, width)
            }),
            multiply: kernel!(S, |call, rows| match call.tokens {
                1 => in_sweeps::<S>(
                    call,
                    rows,
                    #[inline(always)]
                    |panels, to| Pair::<S, W>::one_token(call, panels, to)
                ),
                tokens => {
                    call.results.write_bytes(0, tokens * BLOCK_ROWS);
                    in_sweeps::<S>(
                        call,
                        rows,
                        #[inline(always)]
                        |panels, to| Pair::<S, W>::few_tokens(call, panels, to),
                    )
                }
            }),
        },
        batch: Way {
            form: form::<S, W>(Pair::<S, W>::WIDE),
            prepare: kernel!(S, |values, tile, slot, width| {
                activations::quantize::<S>(
                    values,
                    W::STEPS,
                    Pair::<S, W>::OFFSET,
                    Pair::<S, W>::WIDE,
                    tile,
                    slot,
                    width,
                )
            }),
            multiply: kernel!(S, |call, row| Pair::<S, W>::batch(call, row)),
        },
        tile_tokens: S::TILE_TOKENS,
        direct_tokens: 7,
    }
}
