//! One block of keys and values folded into a running softmax.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

mod few;

use axletree_core::DType;

pub(super) use self::few::few_queries;
pub(crate) use self::few::reads_in_place;
use super::float::{Scalars, tiles};
use super::math;
use crate::isa::{Floats, Isa, MAX_LANES};

/// The most keys in a block.
pub(crate) const BLOCK_KEYS: usize = 64;

/// Rows of keys or values, whose length is a multiple of [`MAX_LANES`]: decoded to F32 and padded with zeros, or else
/// where they lie.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) data: *const u8,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) stride_bytes: usize,
    /// As many rows are asked for from here on, at this stride.
    pub(crate) ahead: *const u8,
    pub(crate) ahead_stride: usize,
}

impl Rows {
    pub(crate) fn without_prefetch(self) -> Rows {
        Rows { ahead: self.data, ahead_stride: 0, ..self }
    }
}

pub(crate) struct KeyBlock {
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) count: usize,
    pub(crate) softcap: f32,
}

/// The state of some queries: the largest score so far, the sum of shares, and the weighted sum of values.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    /// Already scaled.
    pub(crate) queries: *const f32,
    pub(crate) peaks: *mut f32,
    pub(crate) totals: *mut f32,
    pub(crate) sums: *mut f32,
}

#[inline(always)]
unsafe fn cap<S: Isa>(scores: S::F, softcap: f32) -> S::F {
    if softcap == 0.0 { scores } else { math::tanh::<S>(scores * S::F::splat(1.0 / softcap)) * S::F::splat(softcap) }
}

/// For a decoded block and two vectors of queries, one in each lane, so that the softmax needs no sums across
/// lanes. `queries`, `sums` and `mask` are laid out as `[index][query]`.
#[inline(always)]
pub(super) unsafe fn many_queries<S: Isa>(block: &KeyBlock, state: Running, mask: Option<*const f32>) {
    #[repr(align(64))]
    struct Scores(std::mem::MaybeUninit<[f32; BLOCK_KEYS * 2 * MAX_LANES]>);
    let (mut scores, width) = (Scores(std::mem::MaybeUninit::uninit()), 2 * S::LANES);
    let scores = scores.0.as_mut_ptr().cast::<f32>();
    let keys = Scalars { data: block.keys.data.cast(), row_stride: block.keys.stride_bytes / 4, depth_stride: 1 };
    let before = [S::F::load(state.peaks), S::F::load(state.peaks.add(S::LANES))];
    let mut peaks = before;
    tiles::<S, f32, 2>(
        state.queries,
        block.keys.len,
        keys,
        block.count,
        #[inline(always)]
        |key, products| {
            for half in 0..2 {
                products[half].store(scores.add(key * width + half * S::LANES));
                peaks[half] = peaks[half].max(products[half]);
            }
        },
    );
    let mut decays = before;
    for half in 0..2 {
        let (lane, mut peaks) = (half * S::LANES, peaks[half]);
        if mask.is_some() || block.softcap != 0.0 {
            peaks = before[half];
            for at in (0..block.count).map(|key| key * width + lane) {
                let mut score = cap::<S>(S::F::load(scores.add(at)), block.softcap);
                if let Some(mask) = mask {
                    score = score + S::F::load(mask.add(at));
                }
                score.store(scores.add(at));
                peaks = peaks.max(score);
            }
        }
        decays[half] = math::exp::<S>(before[half] - peaks);
        let mut totals = S::F::load(state.totals.add(lane)) * decays[half];
        for key in 0..block.count {
            let shares = math::exp::<S>(S::F::load(scores.add(key * width + lane)) - peaks);
            shares.store(scores.add(key * width + lane));
            totals = totals + shares;
        }
        peaks.store(state.peaks.add(lane));
        totals.store(state.totals.add(lane));
    }
    let values = Scalars { data: block.values.data.cast(), row_stride: 1, depth_stride: block.values.stride_bytes / 4 };
    tiles::<S, f32, 2>(
        scores,
        block.count,
        values,
        block.values.len,
        #[inline(always)]
        |index, products| {
            for half in 0..2 {
                let sums = state.sums.add(index * width + half * S::LANES);
                S::F::load(sums).mul_add(decays[half], products[half]).store(sums);
            }
        },
    );
}

/// Decodes rows of a cache into rows of `padded` values, and asks memory for the next block's.
#[inline(always)]
pub(super) unsafe fn decode_rows<S: Isa>(rows: &super::Matrix, to: *mut f32, padded: usize) {
    let row_bytes = rows.columns / rows.dtype.block_len() * rows.dtype.block_bytes();
    for row in 0..rows.rows {
        let from = rows.data.add(row * rows.strides[1]);
        for line in (0..row_bytes).step_by(64) {
            S::prefetch(from.wrapping_add(BLOCK_KEYS / 2 * rows.strides[1] + line));
        }
        let values = std::slice::from_raw_parts_mut(to.add(row * padded), rows.columns);
        super::convert::decode::<S>(rows.dtype, from, rows.strides[0], values);
    }
}
