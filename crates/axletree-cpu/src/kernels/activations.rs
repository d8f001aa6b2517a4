//! Rounds activations to bytes for the integer kernels.
//!
//! Each group of 16 or 32 values becomes a record: its scale, its scaled sum, the integer that starts a dot product
//! so as to cancel the weights' offset, and the bytes.

use crate::isa::{Floats, Ints, Isa};

pub(super) const SCALE: usize = 0;
pub(super) const SUM: usize = 4;
pub(super) const START: usize = 8;
pub(super) const CODES: usize = 12;

pub(super) const fn record_bytes(steps: usize, wide: bool) -> usize {
    CODES + steps * if wide { 8 } else { 4 }
}

#[inline(always)]
pub(super) unsafe fn quantize<S: Isa>(
    values: &[f32],
    steps: usize,
    offset: i32,
    wide: bool,
    tile: *mut u8,
    slot: usize,
    width: usize,
) {
    const FIRST_PAIRS: [f32; 16] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
    let (zero, record_bytes) = (S::F::splat(0.0), record_bytes(steps, wide));
    for (index, group) in values.chunks_exact(4 * steps).enumerate() {
        let record = tile.add((index * width + slot) * record_bytes);
        let mut peaks = zero;
        for at in (0..4 * steps).step_by(S::LANES) {
            let values = S::F::load(group.as_ptr().add(at));
            peaks = peaks.max(values.max(zero - values));
        }
        let peak = peaks.largest();
        // Below this the reciprocal would overflow.
        let factor = S::F::splat(if peak > 1e-36 { 127.0 / peak } else { 0.0 });
        let mut sums = zero;
        for at in (0..4 * steps).step_by(S::LANES) {
            let codes = (S::F::load(group.as_ptr().add(at)) * factor).round();
            codes.store_i8(record.add(CODES + at));
            sums = sums + codes.to_floats();
        }
        let scale = peak * (1.0 / 127.0);
        record.add(SCALE).cast::<f32>().write(scale);
        if wide {
            let [even, odd] = S::widen_bytes(S::I::load(record.add(CODES)));
            even.store(record.add(CODES));
            odd.store(record.add(CODES + 4 * steps));
            continue;
        }
        let sum = sums.sum();
        record.add(SUM).cast::<f32>().write(scale * sum);
        let start = |sum: f32| (sum as i32).wrapping_mul(-offset);
        record.add(START).cast::<i32>().write(if S::SUMS_IN_HALVES && offset != 0 {
            let low = (sums * S::F::load(FIRST_PAIRS.as_ptr())).sum();
            start(low) & 0xffff | start(sum - low) << 16
        } else {
            start(sum)
        });
    }
}
