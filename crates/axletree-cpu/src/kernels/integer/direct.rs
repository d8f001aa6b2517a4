//! A few tokens: each weight goes from its panel to the multipliers without being stored.

use super::Record;
use crate::isa::{Floats, Ints, Isa};
use crate::kernels::activations::record_bytes;
use crate::kernels::formats::{Block, Format, LookupSlots, Lookups};
use crate::kernels::matmul::{BLOCK_ROWS, PANELS};

/// Adds the products of the first [`Isa::STREAMS`] panels to `results[token * BLOCK_ROWS + row]`.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    pub(super) panels: [*const u8; PANELS],
    /// From here on, as many bytes are asked for as each panel has.
    pub(super) ahead: [*const u8; PANELS],
    /// At least one.
    pub(super) blocks: usize,
    pub(super) activations: *const u8,
    pub(super) tokens: usize,
    pub(super) results: *mut f32,
}

/// A large block would keep one stream busy alone, so each fetches a part of all the next blocks.
const fn shares_prefetches<S: Isa, W: Format>() -> bool {
    W::SPANS > 1 && S::STREAMS > 1
}

#[inline(always)]
pub(super) unsafe fn run<S: Isa, W: Format>(sweep: &Sweep) {
    if const { S::UNROLLS } && sweep.tokens == 1 {
        Kernel::<S, W>::one_token(*sweep)
    } else {
        Kernel::<S, W>::few_tokens(*sweep)
    }
}

/// Unrolls a block for the sake of constant offsets and shifts, unless looking up makes its code too long.
macro_rules! each_span {
    ($span:ident in $format:ident, $body:block) => {
        if const { $format::LOOKUPS > 0 } {
            for $span in 0..$format::SPANS $body
        } else {
            unrolled!($span in $format::SPANS, $body);
        }
    };
}

struct Kernel<S, W>(S, W);

impl<S: Isa, W: Format> Kernel<S, W> {
    const BLOCK: usize = W::DTYPE.block_bytes() * S::LANES;
    const RECORD: usize = record_bytes(W::STEPS, false);

    #[inline(always)]
    unsafe fn start(record: Record) -> S::I {
        if W::OFFSET == 0 && !(W::FULL_BYTES && S::BYTE_BIAS != 0) { S::I::splat(0) } else { record.start::<S>() }
    }

    #[inline(always)]
    unsafe fn dot(sums: S::I, codes: S::I, x: S::I) -> S::I {
        let sums = match () {
            () if W::FULL_BYTES => S::dot_bytes(sums, codes, x),
            () if W::LARGE_CODES => S::dot_large_codes(sums, codes, x),
            () => S::dot_codes(sums, codes, x),
        };
        sums.pinned()
    }

    #[inline(always)]
    unsafe fn add_group(totals: S::F, sums: S::I, scale: S::F, minimum: S::F, record: Record) -> S::F {
        let sums = if W::FULL_BYTES || W::LARGE_CODES { sums } else { S::finish_codes(sums) };
        record.add_to::<S>(totals, sums, scale, if W::HAS_MINIMUM { Some(minimum) } else { None })
    }

    /// The streams take turns, block by block.
    #[inline(always)]
    fn block_after(panels: &[*const u8; PANELS], blocks: usize, index: usize, stream: usize) -> Option<Block<S>> {
        let (index, stream) = (index + (stream + 1) / S::STREAMS, (stream + 1) % S::STREAMS);
        (index < blocks).then_some(Block::at(panels[stream].wrapping_add(index * Self::BLOCK)))
    }

    /// Asks for one span's share of the weights that lie ahead.
    #[inline(always)]
    fn prefetch(ahead: &[*const u8; PANELS], block: usize, stream: usize, span: usize) {
        let share = Self::BLOCK / W::SPANS;
        let start = if shares_prefetches::<S, W>() {
            let part = stream * W::SPANS + span;
            ahead[part % S::STREAMS].wrapping_add(block * Self::BLOCK + part / S::STREAMS * share)
        } else {
            ahead[stream].wrapping_add(block * Self::BLOCK + span * share)
        };
        for line in 0..share.div_ceil(64) {
            S::prefetch(start.wrapping_add(64 * line));
        }
    }

    #[inline(always)]
    unsafe fn one_token(Sweep { panels, ahead, blocks, activations, results, .. }: Sweep) {
        // Streams that step together share each broadcast, but the code for large blocks would outgrow the op cache.
        // Their formats have nothing shared.
        let together = if W::SPANS == 1 { S::STREAMS } else { 1 };
        let (mut totals, mut slots) = ([S::F::splat(0.0); PANELS], LookupSlots::<S>::uninit());
        let mut lookups = Lookups::<S, W>::new(&mut slots, Block::at(panels[0]));
        for index in 0..blocks {
            for first in 0..S::STREAMS / together {
                let block = |stream: usize| Block::<S>::at(panels[first + stream].add(index * Self::BLOCK));
                let first_units = W::units(block(0));
                lookups.advance(Self::block_after(&panels, blocks, index, first));
                each_span!(span in W, {
                    let shared = lookups.shared(block(0), span);
                    unrolled!(part in W::SPAN_GROUPS, {
                        let group = span * W::SPAN_GROUPS + part;
                        let record = Record(activations.add((index * W::SPANS * W::SPAN_GROUPS + group) * Self::RECORD));
                        let mut sums = [Self::start(record); PANELS];
                        unrolled!(step in W::STEPS, {
                            let x = record.step::<S>(step);
                            for stream in 0..together {
                                sums[stream] = Self::dot(sums[stream], W::codes(block(stream), &shared, group, step), x);
                            }
                        });
                        for stream in 0..together {
                            if part == 0 {
                                Self::prefetch(&ahead, index, first + stream, span);
                            }
                            let units = if together > 1 { W::units(block(stream)) } else { first_units };
                            let (scale, minimum) = (W::scale(block(stream), units, group), W::minimum(block(stream), units, group));
                            totals[first + stream] = Self::add_group(totals[first + stream], sums[stream], scale, minimum, record);
                        }
                    });
                });
            }
        }
        for stream in 0..S::STREAMS {
            let results = results.add(stream * S::LANES);
            (S::F::load(results) + totals[stream]).store(results);
        }
    }

    /// Holds each group's codes in registers while the tokens pass.
    #[inline(always)]
    unsafe fn few_tokens(Sweep { panels, ahead, blocks, activations, tokens, results }: Sweep) {
        let mut slots = LookupSlots::<S>::uninit();
        let mut lookups = Lookups::<S, W>::new(&mut slots, Block::at(panels[0]));
        for index in 0..blocks {
            for stream in 0..S::STREAMS {
                let block = Block::<S>::at(panels[stream].add(index * Self::BLOCK));
                lookups.advance(Self::block_after(&panels, blocks, index, stream));
                let units = W::units(block);
                let mut record = Record(activations.add(index * W::SPANS * W::SPAN_GROUPS * tokens * Self::RECORD));
                for span in 0..W::SPANS {
                    Self::prefetch(&ahead, index, stream, span);
                    let shared = lookups.shared(block, span);
                    unrolled!(part in W::SPAN_GROUPS, {
                        let group = span * W::SPAN_GROUPS + part;
                        let (scale, minimum) = (W::scale(block, units, group), W::minimum(block, units, group));
                        let mut codes = [S::I::splat(0); 8];
                        unrolled!(step in W::STEPS, {
                            codes[step] = W::codes(block, &shared, group, step).pinned();
                        });
                        for token in 0..tokens {
                            let results = results.add(token * BLOCK_ROWS + stream * S::LANES);
                            // Where the multiplier also adds, two sums halve the chain of its latencies.
                            let (chains, mut sums) = (if S::SUMS_IN_HALVES { 1 } else { W::STEPS / 4 }, [Self::start(record), S::I::splat(0)]);
                            for step in 0..W::STEPS {
                                sums[step % chains] = Self::dot(sums[step % chains], codes[step], record.step::<S>(step));
                            }
                            let sums = sums[0] + sums[1];
                            Self::add_group(S::F::load(results), sums, scale, minimum, record).store(results);
                            record = Record(record.0.add(Self::RECORD));
                        }
                    });
                }
            }
        }
    }
}
