//! Repacks weights on the fly, so that the kernels for panels also serve rows as they lie in a file.

use crate::isa::{Ints, Isa};
use crate::kernels::formats::Format;
use crate::pack::{FIFTH_BIT_EXCHANGES, has_fifth_bits};

/// Some blocks of a panel's rows, and where they go.
#[derive(Clone, Copy)]
pub(super) struct Interleaving {
    pub(super) rows: *const u8,
    pub(super) stride: usize,
    pub(super) blocks: usize,
    pub(super) panel: *mut u8,
    /// Half as many bytes as are moved are asked for from here on, which keeps memory busy meanwhile.
    pub(super) ahead: *const u8,
}

pub(super) const fn routine<S: Isa, W: Format>() -> unsafe fn(&Interleaving) {
    kernel!(S, |job| interleave::<S, W>(*job))
}

#[inline(always)]
unsafe fn interleave<S: Isa, W: Format>(Interleaving { mut rows, stride, blocks, mut panel, mut ahead }: Interleaving) {
    for _ in 0..blocks {
        let mut next = ahead;
        ahead = ahead.wrapping_add(const { W::DTYPE.block_bytes() } * S::LANES / 2);
        unrolled!(field in W::FIELDS.len(), {
            let (width, count) = W::FIELDS[field];
            match (width, count) {
                (4, 4..) => words::<S>(rows, stride, count, panel, &mut next),
                (4, _) if const { has_fifth_bits(W::DTYPE) } => {
                    // The codes follow, so four words can be read.
                    spread_bits(S::I::load_columns(rows, stride)[0]).store(panel)
                }
                _ => {
                    for unit in 0..count {
                        for lane in 0..S::LANES {
                            let from = rows.add(lane * stride + unit * width);
                            panel.add((unit * S::LANES + lane) * width).copy_from_nonoverlapping(from, width);
                        }
                    }
                }
            }
            (rows, panel) = (rows.add(width * count), panel.add(width * count * S::LANES));
        });
    }
}

/// Four words at a time. The last four may overlap the others.
#[inline(always)]
unsafe fn words<S: Isa>(rows: *const u8, stride: usize, count: usize, panel: *mut u8, ahead: &mut *const u8) {
    for four in 0..count.div_ceil(4) {
        for line in 0..=S::LANES / 8 {
            S::prefetch(ahead.wrapping_add(64 * line));
        }
        *ahead = ahead.wrapping_add(8 * S::LANES);
        let first = (4 * four).min(count - 4);
        let columns = S::I::load_columns(rows.add(4 * first), stride);
        for word in 0..4 {
            columns[word].store(panel.add((first + word) * 4 * S::LANES));
        }
    }
}

#[inline(always)]
unsafe fn spread_bits<I: Ints>(mut bits: I) -> I {
    for (mask, shift) in FIFTH_BIT_EXCHANGES {
        let differing = (bits ^ bits.shr(shift)) & I::splat(mask as i32);
        bits = bits ^ (differing | differing.shl(shift));
    }
    bits
}
