//! Repacks weights on the fly, so that the kernels for panels also serve rows as they lie in a file.

use crate::isa::{Ints, Isa};
use crate::kernels::formats::Format;
use crate::pack::{FIFTH_BIT_EXCHANGES, has_fifth_bits};

pub(super) const fn routine<S: Isa, W: Format>() -> unsafe fn(*const u8, usize, usize, *mut u8) {
    kernel!(S, |first_row, stride, blocks, panel| interleave::<S, W>(first_row, stride, blocks, panel))
}

#[inline(always)]
unsafe fn interleave<S: Isa, W: Format>(mut rows: *const u8, stride: usize, blocks: usize, mut panel: *mut u8) {
    for _ in 0..blocks {
        unrolled!(field in W::FIELDS.len(), {
            let (width, count) = W::FIELDS[field];
            match (width, count) {
                (4, 4..) => words::<S>(rows, stride, count, panel),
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
unsafe fn words<S: Isa>(rows: *const u8, stride: usize, count: usize, panel: *mut u8) {
    for four in 0..count.div_ceil(4) {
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
