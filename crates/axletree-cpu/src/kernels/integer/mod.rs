//! Products of quantized weights and 8-bit activations.
//!
//! A format is compiled into three small routines for each tier. The loops that call them are compiled only once.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

/// Repeats a body with a constant index.
macro_rules! unrolled {
    ($name:ident in $count:expr, $body:block) => {
        unrolled!(@ $name, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $name:ident, $count:expr, $body:block, $($index:literal)*) => {
        $(if const { $index < $count } {
            let $name: usize = $index;
            $body
        })*
    };
}

mod direct;
mod interleave;
mod tile;

use self::direct::Sweep;
use self::interleave::Interleaving;
use self::tile::{Tile, TileKind};
use super::activations::{self, CODES, Rounding, SCALE, START, SUM, SUPER_BLOCK, record_bytes};
use super::formats::Format;
use super::matmul::{
    BLOCK_ROWS, Call, Form, MatMulKernels, Matrix, PANELS, Prepare, UNPACKED_BYTES, Way, even_chunk, prefetch_bytes,
};
use crate::isa::{Floats, Ints, Isa, pinned};

/// Where the scratch holds panels that were interleaved on the fly, and the copied rows of a last, partial panel.
const INTERLEAVED: usize = UNPACKED_BYTES;
const PARTIAL_PANEL: usize = UNPACKED_BYTES * 3 / 2;
/// Bytes of each row that are interleaved at once for a few tokens: few, so that memory is asked for more without pause.
const DIRECT_CHUNK_BYTES: usize = 320;

/// One group of one token's activations.
#[derive(Clone, Copy)]
struct Record(*const u8);

impl Record {
    #[inline(always)]
    unsafe fn ints<S: Isa>(self, at: usize) -> S::I {
        S::I::splat(self.0.add(at).cast::<i32>().read())
    }

    #[inline(always)]
    unsafe fn floats<S: Isa>(self, at: usize) -> S::F {
        S::F::splat(self.0.add(at).cast::<f32>().read())
    }

    #[inline(always)]
    unsafe fn start<S: Isa>(self) -> S::I {
        self.ints::<S>(START)
    }

    #[inline(always)]
    unsafe fn step<S: Isa>(self, step: usize) -> S::I {
        self.ints::<S>(CODES + 4 * step)
    }

    /// Adds the group's scaled sums to the token's totals.
    #[inline(always)]
    unsafe fn add_to<S: Isa>(self, totals: S::F, sums: S::I, scale: S::F, minimum: Option<S::F>) -> S::F {
        let own_scale = self.floats::<S>(SCALE);
        pinned::<S>(match minimum {
            Some(minimum) => {
                sums.to_floats().mul_add(scale, minimum * self.floats::<S>(SUM)).mul_add(own_scale, totals)
            }
            None => sums.to_floats().mul_add(scale * own_scale, totals),
        })
    }
}

/// A format's code for one tier, and the sizes that it works in.
struct Routines {
    sweep: unsafe fn(&Sweep),
    /// `(panel, blocks, unpacked)`: writes one panel's half of each unpacked group.
    unpack: unsafe fn(*const u8, usize, *mut u8),
    interleave: unsafe fn(&Interleaving),
    /// For up to 2, 4, 6 and 8 tokens.
    tiles: [unsafe fn(&Tile); 4],
    kind: TileKind,
    lanes: usize,
    streams: usize,
    tile_tokens: usize,
    block_len: usize,
    block_bytes: usize,
    /// Blocks in [`DIRECT_CHUNK_BYTES`].
    direct_chunk: usize,
    /// How far ahead of each stream a sweep asks for repacked weights.
    prefetch_bytes: usize,
}

impl Routines {
    /// `S` is the tier, and `R` is `S` or the superset of it that reads the format.
    const fn of<S: Isa, R: Isa, W: Format>() -> Routines {
        let (kind, block_bytes) = (TileKind::of::<S, W>(), W::DTYPE.block_bytes());
        Routines {
            sweep: kernel!(R, |sweep| direct::run::<R, W>(sweep)),
            unpack: kernel!(R, |panel, blocks, unpacked| tile::unpack::<R, W>(panel, blocks, unpacked)),
            interleave: interleave::routine::<S, W>(),
            tiles: kind.routines::<S>(),
            kind,
            lanes: S::LANES,
            streams: S::STREAMS,
            tile_tokens: S::TILE_TOKENS,
            block_len: W::DTYPE.block_len(),
            block_bytes,
            direct_chunk: DIRECT_CHUNK_BYTES / block_bytes,
            prefetch_bytes: prefetch_bytes::<S>(),
        }
    }

    fn block_groups(&self) -> usize {
        self.block_len / (4 * self.kind.steps)
    }

    /// Where a block of the panel that starts at `row` lies if it is repacked. Either way the panel has these bytes.
    fn panel_at(&self, matrix: &Matrix, row: usize, block: usize) -> *const u8 {
        matrix.data.wrapping_add(row * matrix.strides[1] + block * self.block_bytes * self.lanes)
    }

    /// Repacks some blocks of the panel that starts at `row`. Lanes beyond the matrix get stale bytes.
    unsafe fn interleave(
        &self,
        call: &Call,
        row: usize,
        first: usize,
        blocks: usize,
        panel: *mut u8,
        ahead: *const u8,
    ) {
        let Matrix { data, rows, strides: [_, stride], .. } = call.matrix;
        let (start, len) = (data.wrapping_add(row * stride + first * self.block_bytes), blocks * self.block_bytes);
        if row + self.lanes <= rows {
            return (self.interleave)(&Interleaving { rows: start, stride, blocks, panel, ahead });
        }
        let copy = call.scratch.add(PARTIAL_PANEL);
        for lane in 0..rows.saturating_sub(row) {
            copy.add(lane * len).copy_from_nonoverlapping(start.add(lane * stride), len);
        }
        (self.interleave)(&Interleaving { rows: copy, stride: len, blocks, panel, ahead });
    }

    #[inline(never)]
    unsafe fn direct(&self, call: &Call, first_rows: [usize; PANELS], is_repacked: bool) {
        let Call { ref matrix, activations, tokens, results, scratch, .. } = *call;
        let (blocks, panel_block_bytes) = (matrix.columns / self.block_len, self.block_bytes * self.lanes);
        let token_block_bytes = self.block_groups() * record_bytes(self.kind.steps, false);
        // Rows as they lie are read side by side. So the whole next panel is asked for, in the order of its bytes.
        let distance =
            if is_repacked { self.prefetch_bytes } else { self.prefetch_bytes.max(self.lanes * matrix.strides[1]) };
        results.write_bytes(0, tokens * BLOCK_ROWS);
        for first_panel in (0..PANELS).step_by(self.streams) {
            if first_panel > 0 && first_rows[first_panel] == first_rows[0] {
                break;
            }
            let rows: [usize; PANELS] = std::array::from_fn(|stream| first_rows[(first_panel + stream) % PANELS]);
            let mut first = 0;
            while first < blocks {
                let panels = rows.map(|row| self.panel_at(matrix, row, first));
                let mut sweep = Sweep {
                    panels,
                    ahead: panels.map(|panel| call.ahead_of(panel, distance)),
                    blocks: blocks - first,
                    activations: activations.add(first * tokens * token_block_bytes),
                    tokens,
                    results: results.add(first_panel * self.lanes),
                };
                if is_repacked {
                    // A sweep stops where its prefetches must move on to the following matrix.
                    let room = matrix.end().addr().wrapping_sub(panels[0].addr() + distance);
                    if (1..sweep.blocks * panel_block_bytes).contains(&room) {
                        sweep.blocks = room.div_ceil(panel_block_bytes);
                    }
                } else {
                    sweep.blocks = sweep.blocks.min(self.direct_chunk);
                    for stream in 0..self.streams {
                        let panel = scratch.add(stream * DIRECT_CHUNK_BYTES * self.lanes);
                        let later_half = sweep.ahead[stream].wrapping_add(sweep.blocks * panel_block_bytes / 2);
                        self.interleave(call, rows[stream], first, sweep.blocks, panel, later_half);
                        sweep.panels[stream] = panel;
                    }
                }
                (self.sweep)(&sweep);
                first += sweep.blocks;
            }
        }
    }

    #[inline(never)]
    unsafe fn batch(&self, call: &Call, first_row: usize, is_repacked: bool) {
        let Call { ref matrix, activations, tokens, results, scratch, .. } = *call;
        let (lanes, width, block_groups) = (self.lanes, self.tile_tokens, self.block_groups());
        let (blocks, tiles, rows) =
            (matrix.columns / self.block_len, tokens.div_ceil(width), BLOCK_ROWS.min(matrix.rows - first_row));
        let tile_block_bytes = block_groups * width * record_bytes(self.kind.steps, self.kind.is_wide());
        let weights = |row: usize, block: usize| self.panel_at(matrix, first_row + row, block);
        let next_block = |row: usize, block: usize| call.ahead_of(weights(row, block), BLOCK_ROWS * matrix.strides[1]);
        results.write_bytes(0, tiles * width * BLOCK_ROWS);
        let chunk = even_chunk(blocks, (UNPACKED_BYTES / (block_groups * self.kind.unpacked_bytes(lanes))).max(1));
        let ahead_bytes = (self.block_bytes * lanes).div_ceil(block_groups * tiles);
        for first in (0..blocks).step_by(chunk) {
            let count = chunk.min(blocks - first);
            for row in (0..rows).step_by(2 * lanes) {
                for half in 0..2 {
                    let mut panel = weights(row + half * lanes, first);
                    if !is_repacked {
                        self.interleave(
                            call,
                            first_row + row + half * lanes,
                            first,
                            count,
                            scratch.add(INTERLEAVED),
                            next_block(row + half * lanes, first),
                        );
                        panel = scratch.add(INTERLEAVED);
                    }
                    (self.unpack)(panel, count, scratch.add(half * 4 * lanes));
                }
                // The next weights arrive from memory a little with each tile.
                let next = match () {
                    () if !is_repacked => next_block(row, first),
                    () if row + 2 * lanes < rows => weights(row + 2 * lanes, first),
                    () if first + chunk < blocks => weights(0, first + chunk),
                    () => next_block(0, 0),
                };
                for tile in 0..tiles {
                    let ahead = next.wrapping_add(tile * count * block_groups * ahead_bytes);
                    self.tiles[(width.min(tokens - tile * width) - 1) / 2](&Tile {
                        unpacked: scratch,
                        groups: count * block_groups,
                        activations: activations.add((tile * blocks + first) * tile_block_bytes),
                        results: results.add(tile * width * BLOCK_ROWS + row),
                        ahead: [ahead, ahead.wrapping_add(lanes * matrix.strides[1])],
                        ahead_bytes,
                    });
                }
            }
        }
    }
}

const fn prepare<S: Isa>() -> Prepare {
    kernel!(S, |form, values, tile, slot, width| if let Form::Integers(rounding) = form {
        activations::quantize::<S>(rounding, values, tile, slot, width)
    })
}

/// The kernels for weights as they lie, and for repacked ones. See [`Routines::of`] for the tiers.
pub(super) const fn products<S: Isa, R: Isa, W: Format>() -> [MatMulKernels; 2] {
    [product::<S, R, W, false>(), product::<S, R, W, true>()]
}

const fn product<S: Isa, R: Isa, W: Format, const REPACKED: bool>() -> MatMulKernels {
    let kind = TileKind::of::<S, W>();
    assert!(!kind.has_super_blocks || W::DTYPE.block_len() == SUPER_BLOCK);
    let rounding = Rounding {
        steps: W::STEPS,
        offset: if W::FULL_BYTES { S::BYTE_BIAS } else { W::OFFSET },
        in_halves: S::SUMS_IN_HALVES && !W::LARGE_CODES,
        wide: false,
        super_blocks: kind.has_super_blocks,
        transposed: W::TRANSPOSED,
    };
    MatMulKernels {
        fields: if REPACKED { Some(W::FIELDS) } else { None },
        prepare: prepare::<S>(),
        direct: Way {
            form: Form::Integers(rounding),
            // SAFETY: the entry's type is an unsafe function, whose caller makes the module's promises.
            multiply: |call, rows| unsafe { const { &Routines::of::<S, R, W>() }.direct(call, rows, REPACKED) },
        },
        batch: Way {
            form: Form::Integers(Rounding { wide: kind.is_wide(), ..rounding }),
            // SAFETY: as above.
            multiply: |call, row| unsafe { const { &Routines::of::<S, R, W>() }.batch(call, row, REPACKED) },
        },
        tile_tokens: S::TILE_TOKENS,
        direct_tokens: if S::HAS_MANY_REGISTERS && W::STEPS == 8 { 10 } else { 7 },
    }
}
