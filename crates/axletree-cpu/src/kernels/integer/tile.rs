//! Many tokens: weights are unpacked to bytes once, and then a few tiles serve every format.

use super::Record;
use crate::isa::{Floats, Ints, Isa, pinned};
use crate::kernels::activations::{CODES, SCALE, SUM, SUPER_BLOCK, record_bytes};
use crate::kernels::formats::{Block, Format, LookupSlots, Lookups};
use crate::kernels::matmul::BLOCK_ROWS;

/// Adds the products of two unpacked panels and one tile of tokens to `results[token * BLOCK_ROWS + row]`.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub(super) unpacked: *const u8,
    pub(super) groups: usize,
    pub(super) activations: *const u8,
    pub(super) results: *mut f32,
    /// With each group, `ahead_bytes` more are asked for from each of these on.
    pub(super) ahead: [*const u8; 2],
    pub(super) ahead_bytes: usize,
}

/// The ways to multiply: by [`Isa::dot_code_pair`], by [`Isa::dot_large_codes`] and by [`Isa::dot_wide`]. The first
/// serves every format on tiers that sum into whole lanes.
const SMALL_CODES: u8 = 0;
const LARGE_CODES: u8 = 1;
const WIDE: u8 = 2;

/// All that a tile must know of a format.
#[derive(Clone, Copy)]
pub(super) struct TileKind {
    pub(super) steps: usize,
    /// [`SMALL_CODES`], [`LARGE_CODES`] or [`WIDE`].
    dot: u8,
    pub(super) has_minimum: bool,
    /// Whether activations have one scale for a super-block, which saves a multiplication in each group. It takes a
    /// second set of totals in the registers.
    pub(super) has_super_blocks: bool,
}

impl TileKind {
    pub(super) const fn of<S: Isa, W: Format>() -> TileKind {
        TileKind {
            steps: W::STEPS,
            dot: match () {
                () if W::FULL_BYTES && S::WIDENS_BYTES => WIDE,
                () if W::LARGE_CODES && S::SUMS_IN_HALVES => LARGE_CODES,
                () => SMALL_CODES,
            },
            has_minimum: W::HAS_MINIMUM,
            has_super_blocks: W::DTYPE.block_len() == SUPER_BLOCK && S::HAS_MANY_REGISTERS,
        }
    }

    pub(super) const fn is_wide(self) -> bool {
        self.dot == WIDE
    }

    const fn code_vectors(self) -> usize {
        if self.is_wide() { 2 * self.steps } else { self.steps }
    }

    /// Bytes for an unpacked group: pairs of code vectors, of scales and of minimums.
    pub(super) const fn unpacked_bytes(self, lanes: usize) -> usize {
        8 * lanes * (self.code_vectors() + 1 + self.has_minimum as usize)
    }

    /// The tiles for up to 2, 4, 6 and 8 tokens. Only those that some format picks are compiled.
    pub(super) const fn routines<S: Isa>(self) -> [unsafe fn(&Tile); 4] {
        match (self.steps, self.dot, self.has_minimum, self.has_super_blocks) {
            (4, SMALL_CODES, false, false) => widths::<S, 4, SMALL_CODES, false, false>(),
            (4, SMALL_CODES, false, true) => widths::<S, 4, SMALL_CODES, false, true>(),
            (4, SMALL_CODES, true, false) => widths::<S, 4, SMALL_CODES, true, false>(),
            (4, SMALL_CODES, true, true) => widths::<S, 4, SMALL_CODES, true, true>(),
            (4, LARGE_CODES, false, false) => widths::<S, 4, LARGE_CODES, false, false>(),
            (8, SMALL_CODES, false, false) => widths::<S, 8, SMALL_CODES, false, false>(),
            (8, SMALL_CODES, false, true) => widths::<S, 8, SMALL_CODES, false, true>(),
            (8, SMALL_CODES, true, false) => widths::<S, 8, SMALL_CODES, true, false>(),
            (8, SMALL_CODES, true, true) => widths::<S, 8, SMALL_CODES, true, true>(),
            (8, LARGE_CODES, false, false) => widths::<S, 8, LARGE_CODES, false, false>(),
            (8, WIDE, false, false) => widths::<S, 8, WIDE, false, false>(),
            _ => panic!("no tile suits this format"),
        }
    }
}

const fn widths<S: Isa, const STEPS: usize, const DOT: u8, const MINIMUM: bool, const SUPER: bool>()
-> [unsafe fn(&Tile); 4] {
    let full: unsafe fn(&Tile) = kernel!(S, |tile| run::<S, STEPS, DOT, MINIMUM, SUPER, 8>(*tile));
    let mut tiles = [full; 4];
    if !S::HAS_DOT_TILE && S::TILE_TOKENS > 2 {
        tiles[0] = kernel!(S, |tile| run::<S, STEPS, DOT, MINIMUM, SUPER, 2>(*tile));
    }
    if S::HAS_MANY_REGISTERS {
        tiles[1] = kernel!(S, |tile| run::<S, STEPS, DOT, MINIMUM, SUPER, 4>(*tile));
    }
    tiles
}

/// Writes one panel's half of each unpacked group, for at least one block.
#[inline(always)]
pub(super) unsafe fn unpack<S: Isa, W: Format>(panel: *const u8, blocks: usize, mut unpacked: *mut u8) {
    let (kind, mut slots) = (const { TileKind::of::<S, W>() }, LookupSlots::<S>::uninit());
    let block_at =
        |index: usize| Block::<S>::at(panel.wrapping_add(index * const { W::DTYPE.block_bytes() } * S::LANES));
    let mut lookups = Lookups::<S, W>::new(&mut slots, block_at(0));
    for index in 0..blocks {
        let block = block_at(index);
        lookups.advance((index + 1 < blocks).then_some(block_at(index + 1)));
        let units = W::units(block);
        for span in 0..W::SPANS {
            let shared = lookups.shared(block, span);
            unrolled!(part in W::SPAN_GROUPS, {
                let (group, slot) = (span * W::SPAN_GROUPS + part, |slot: usize| unpacked.add(slot * 8 * S::LANES));
                unrolled!(step in W::STEPS, {
                    let codes = W::codes(block, &shared, group, step);
                    if kind.is_wide() {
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
                });
                W::scale(block, units, group).store(slot(kind.code_vectors()).cast());
                if W::HAS_MINIMUM {
                    W::minimum(block, units, group).store(slot(kind.code_vectors() + 1).cast());
                }
                unpacked = unpacked.add(kind.unpacked_bytes(S::LANES));
            });
        }
    }
}

/// Multiplies the first `TOKENS` tokens of a tile, or all if it has fewer.
#[inline(always)]
unsafe fn run<
    S: Isa,
    const STEPS: usize,
    const DOT: u8,
    const MINIMUM: bool,
    const SUPER: bool,
    const TOKENS: usize,
>(
    Tile { mut unpacked, groups, mut activations, results, mut ahead, ahead_bytes }: Tile,
) {
    let kind = TileKind { steps: STEPS, dot: DOT, has_minimum: MINIMUM, has_super_blocks: SUPER };
    let (tokens, record_bytes) =
        (const { if TOKENS < S::TILE_TOKENS { TOKENS } else { S::TILE_TOKENS } }, record_bytes(STEPS, DOT == WIDE));
    let results_at = |token: usize, half: usize| results.add(token * BLOCK_ROWS + half * S::LANES);
    let (runs, run_groups) =
        if SUPER { (groups / (SUPER_BLOCK / 4 / STEPS), SUPER_BLOCK / 4 / STEPS) } else { (1, groups) };
    for _ in 0..runs {
        let mut totals = [[S::F::splat(0.0); 2]; 8];
        for _ in 0..run_groups {
            let mut line = 0;
            while line < ahead_bytes {
                S::prefetch(ahead[0].wrapping_add(line));
                S::prefetch(ahead[1].wrapping_add(line));
                line += 64;
            }
            ahead = [ahead[0].wrapping_add(ahead_bytes), ahead[1].wrapping_add(ahead_bytes)];
            let slot = |slot: usize, half: usize| unpacked.add((2 * slot + half) * 4 * S::LANES);
            let record = |token: usize| Record(activations.add(token * record_bytes));
            let mut sums = [[S::I::splat(0); 2]; 8];
            for token in 0..if DOT == WIDE { 0 } else { tokens } {
                sums[token] = [record(token).start::<S>(); 2];
            }
            if S::HAS_DOT_TILE {
                S::dot_tile(&mut sums, STEPS, slot, |token| record(token).0.add(CODES));
            }
            for parity in 0..1 + (DOT == WIDE) as usize {
                unrolled!(step in if S::HAS_DOT_TILE { 0 } else { STEPS }, {
                    let step = parity * STEPS + step;
                    let codes = [S::I::load(slot(step, 0)), S::I::load(slot(step, 1))];
                    for token in 0..tokens {
                        let (before, x) = (sums[token], record(token).step::<S>(step));
                        let [first, second] = match DOT {
                            WIDE => S::dot_wide(before, codes, x),
                            LARGE_CODES => [S::dot_large_codes(before[0], codes[0], x), S::dot_large_codes(before[1], codes[1], x)],
                            _ => S::dot_code_pair(before, codes, x),
                        };
                        sums[token] = [first.pinned(), second.pinned()];
                    }
                });
            }
            let (mut scales, mut minimums) = ([S::F::splat(0.0); 2], [None; 2]);
            for half in 0..2 {
                scales[half] = S::F::load(slot(kind.code_vectors(), half).cast());
                if MINIMUM {
                    minimums[half] = Some(S::F::load(slot(kind.code_vectors() + 1, half).cast()));
                }
            }
            for token in 0..tokens {
                for half in 0..2 {
                    let sums = if DOT == SMALL_CODES { S::finish_codes(sums[token][half]) } else { sums[token][half] };
                    let (totals, record) = (&mut totals[token][half], record(token));
                    if SUPER {
                        if let Some(minimum) = minimums[half] {
                            *totals = minimum.mul_add(record.floats::<S>(SUM), *totals);
                        }
                        *totals = pinned::<S>(sums.to_floats().mul_add(scales[half], *totals));
                    } else if S::HAS_MANY_REGISTERS {
                        *totals = record.add_to::<S>(*totals, sums, scales[half], minimums[half]);
                    } else {
                        let results = results_at(token, half);
                        record.add_to::<S>(S::F::load(results), sums, scales[half], minimums[half]).store(results);
                    }
                }
            }
            unpacked = unpacked.add(kind.unpacked_bytes(S::LANES));
            activations = activations.add(S::TILE_TOKENS * record_bytes);
        }
        for token in 0..if S::HAS_MANY_REGISTERS { tokens } else { 0 } {
            let last = Record(activations.wrapping_sub((S::TILE_TOKENS - token) * record_bytes));
            let scale = if SUPER { last.floats::<S>(SCALE) } else { S::F::splat(1.0) };
            for half in 0..2 {
                totals[token][half].mul_add(scale, S::F::load(results_at(token, half))).store(results_at(token, half));
            }
        }
    }
}
