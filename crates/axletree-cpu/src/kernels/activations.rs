//! Rounds activations to bytes for the integer kernels.
//!
//! Each group of 16 or 32 values becomes a record: its scale, the sum of its bytes, the integer that starts a dot
//! product so as to cancel the weights' offset, and the bytes.

use crate::isa::{Floats, Ints, Isa};

pub(super) const SCALE: usize = 0;
pub(super) const SUM: usize = 4;
pub(super) const START: usize = 8;
pub(super) const CODES: usize = 12;

/// Values in a super-block of the K-quants and their kin.
pub(super) const SUPER_BLOCK: usize = 256;

pub(super) const fn record_bytes(steps: usize, wide: bool) -> usize {
    CODES + steps * if wide { 8 } else { 4 }
}

/// How activations are rounded and laid out for a weight format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rounding {
    /// Fours of values in a group.
    pub(super) steps: usize,
    pub(super) offset: i32,
    /// Whether a dot product sums into the two 16-bit halves of a lane, which each need their start.
    pub(super) in_halves: bool,
    /// Whether the bytes are widened to 16 bits.
    pub(super) wide: bool,
    /// Whether the groups of a super-block share one scale. Its last record then speaks for all.
    pub(super) super_blocks: bool,
    /// See [`Format::TRANSPOSED`](super::formats::Format::TRANSPOSED).
    pub(super) transposed: bool,
}

/// Stores one token in a tile that is `width` tokens wide.
#[inline(always)]
pub(super) unsafe fn quantize<S: Isa>(rounding: Rounding, values: &[f32], tile: *mut u8, slot: usize, width: usize) {
    let (record_bytes, mut reordered) = (record_bytes(rounding.steps, rounding.wide), None);
    let mut record = tile.add(slot * record_bytes);
    for mut values in values.chunks(SUPER_BLOCK) {
        if rounding.transposed {
            let reordered = reordered.get_or_insert([0.0; SUPER_BLOCK]);
            for (to, from) in reordered.as_chunks_mut::<16>().0.iter_mut().zip(values.as_chunks::<16>().0) {
                (0..16).for_each(|index| to[index] = from[index % 4 * 4 + index / 4]);
            }
            values = &reordered[..values.len()];
        }
        record = match rounding.steps {
            4 => quantize_groups::<S, 16>(rounding, values, record, width * record_bytes),
            _ => quantize_groups::<S, 32>(rounding, values, record, width * record_bytes),
        };
    }
}

/// The scale for some values, and its reciprocal.
#[inline(always)]
unsafe fn scale_of<S: Isa>(values: &[f32]) -> (f32, f32) {
    let mut peaks = S::F::splat(0.0);
    for values in values.chunks_exact(S::LANES) {
        peaks = peaks.max((S::F::load(values.as_ptr()).as_ints() & S::I::splat(i32::MAX)).as_floats());
    }
    let peak = peaks.largest();
    // Below this the reciprocal would overflow.
    (peak * (1.0 / 127.0), if peak > 1e-36 { 127.0 / peak } else { 0.0 })
}

/// Takes at most a super-block, and returns the place of the next record.
#[inline(always)]
unsafe fn quantize_groups<S: Isa, const LEN: usize>(
    Rounding { offset, in_halves, wide, super_blocks, .. }: Rounding,
    values: &[f32],
    mut record: *mut u8,
    stride: usize,
) -> *mut u8 {
    const FIRST_PAIRS: [f32; 16] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
    let (zero, (mut scale, mut factor)) =
        (S::F::splat(0.0), if super_blocks { scale_of::<S>(values) } else { (0.0, 0.0) });
    for group in values.as_chunks::<LEN>().0 {
        if !super_blocks {
            (scale, factor) = scale_of::<S>(group);
        }
        let mut sums = zero;
        for at in (0..LEN / S::LANES).map(|vector| vector * S::LANES) {
            let values = S::F::load(group.as_ptr().add(at));
            let codes = (values * S::F::splat(factor)).round();
            codes.store_i8(record.add(CODES + at));
            // Neither a maximum nor a byte keeps a NaN, so it travels through the sum into the scale.
            sums = sums + values.mul_add(zero, codes.to_floats());
        }
        let sum = sums.sum();
        scale += 0.0 * sum;
        record.add(SCALE).cast::<f32>().write(scale);
        record.add(SUM).cast::<f32>().write(sum);
        let start = |sum: f32| (sum as i32).wrapping_mul(-offset);
        record.add(START).cast::<i32>().write(if S::SUMS_IN_HALVES && in_halves && offset != 0 {
            let low = (sums * S::F::load(FIRST_PAIRS.as_ptr())).sum();
            start(low) & 0xffff | start(sum - low) << 16
        } else {
            start(sum)
        });
        if S::WIDENS_BYTES && wide {
            // A group of 16 fills only half of the vector.
            let mut bytes = [[0_u8; 32]; 3];
            bytes[0].as_mut_ptr().copy_from_nonoverlapping(record.add(CODES), LEN);
            for (parity, halves) in S::widen_bytes(S::I::load(bytes[0].as_ptr())).into_iter().enumerate() {
                halves.store(bytes[1 + parity].as_mut_ptr());
                record.add(CODES + parity * LEN).copy_from_nonoverlapping(bytes[1 + parity].as_ptr(), LEN);
            }
        }
        record = record.wrapping_add(stride);
    }
    record
}
