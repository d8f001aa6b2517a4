//! One block of keys and values folded into a running softmax.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use super::float::{Scalars, tiles};
use super::{math, rows};
use crate::isa::{Floats, Isa, MAX_LANES};

/// The most keys in a block.
pub(crate) const BLOCK_KEYS: usize = 64;

/// Decoded keys and values. Rows are padded with zeros to a multiple of [`MAX_LANES`].
pub(crate) struct KeyBlock {
    pub(crate) keys: *const f32,
    pub(crate) key_len: usize,
    pub(crate) values: *const f32,
    pub(crate) value_len: usize,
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

/// For two vectors of queries, one in each lane, so that the softmax needs no sums across lanes. `queries`, `sums`
/// and `mask` are laid out as `[index][query]`.
#[inline(always)]
pub(super) unsafe fn many_queries<S: Isa>(block: &KeyBlock, state: Running, mask: Option<*const f32>) {
    #[repr(align(64))]
    struct Scores(std::mem::MaybeUninit<[f32; BLOCK_KEYS * 2 * MAX_LANES]>);
    let (mut scores, width) = (Scores(std::mem::MaybeUninit::uninit()), 2 * S::LANES);
    let scores = scores.0.as_mut_ptr().cast::<f32>();
    scores.write_bytes(0, block.count * width);
    let keys = Scalars { data: block.keys, row_stride: block.key_len, depth_stride: 1 };
    tiles::<S>(state.queries, block.key_len, keys, block.count, scores, width);
    for half in [0, S::LANES] {
        let before = S::F::load(state.peaks.add(half));
        let mut peaks = before;
        for key in 0..block.count {
            let at = key * width + half;
            let mut score = cap::<S>(S::F::load(scores.add(at)), block.softcap);
            if let Some(mask) = mask {
                score = score + S::F::load(mask.add(at));
            }
            score.store(scores.add(at));
            peaks = peaks.max(score);
        }
        let decay = math::exp::<S>(before - peaks);
        let mut totals = S::F::load(state.totals.add(half)) * decay;
        for key in 0..block.count {
            let shares = math::exp::<S>(S::F::load(scores.add(key * width + half)) - peaks);
            shares.store(scores.add(key * width + half));
            totals = totals + shares;
        }
        peaks.store(state.peaks.add(half));
        totals.store(state.totals.add(half));
        for index in 0..block.value_len {
            let sums = state.sums.add(index * width + half);
            (S::F::load(sums) * decay).store(sums);
        }
    }
    let values = Scalars { data: block.values, row_stride: 1, depth_stride: block.value_len };
    tiles::<S>(scores, block.count, values, block.value_len, state.sums, width);
}

/// For one query, with its values along the lanes. `mask` has an entry for each key.
#[inline(always)]
pub(super) unsafe fn one_query<S: Isa>(block: &KeyBlock, state: Running, mask: Option<*const f32>) {
    let mut scores = [0.0; BLOCK_KEYS];
    // The block's memory holds `BLOCK_KEYS` rows, so the last four may run past its count.
    for first in (0..block.count).step_by(4) {
        let mut sums = [S::F::splat(0.0); 4];
        for at in (0..block.key_len).step_by(S::LANES) {
            let query = S::F::load(state.queries.add(at));
            for key in 0..4 {
                sums[key] = S::F::load(block.keys.add((first + key) * block.key_len + at)).mul_add(query, sums[key]);
            }
        }
        for key in 0..4 {
            scores[first + key] = sums[key].sum();
        }
    }
    let scores = scores.as_mut_ptr();
    for at in (0..block.count).step_by(S::LANES) {
        cap::<S>(S::F::load(scores.add(at)), block.softcap).store(scores.add(at));
    }
    if let Some(mask) = mask {
        rows::binary::<S>(axletree_core::Binary::Add, scores, mask, scores, block.count);
    }
    let (peak, total) = rows::exponentiate::<S>(scores, block.count, *state.peaks);
    let decay = (*state.peaks - peak).exp();
    (*state.peaks, *state.totals) = (peak, *state.totals * decay + total);
    let mut at = 0;
    while at < block.value_len {
        at += match (block.value_len - at) / S::LANES {
            8.. => add_values::<S, 8>(block, at, scores, decay, state.sums),
            4.. => add_values::<S, 4>(block, at, scores, decay, state.sums),
            _ => add_values::<S, 1>(block, at, scores, decay, state.sums),
        };
    }
}

#[inline(always)]
unsafe fn add_values<S: Isa, const VECTORS: usize>(
    block: &KeyBlock,
    at: usize,
    shares: *const f32,
    decay: f32,
    sums: *mut f32,
) -> usize {
    let mut totals = [S::F::splat(0.0); VECTORS];
    for key in 0..block.count {
        let (share, values) = (S::F::splat(shares.add(key).read()), block.values.add(key * block.value_len + at));
        for vector in 0..VECTORS {
            totals[vector] = S::F::load(values.add(vector * S::LANES)).mul_add(share, totals[vector]);
        }
    }
    for vector in 0..VECTORS {
        let sums = sums.add(at + vector * S::LANES);
        S::F::load(sums).mul_add(S::F::splat(decay), totals[vector]).store(sums);
    }
    VECTORS * S::LANES
}

/// Decodes `count` rows of a cache into rows of `padded` values, and asks memory for the next block's.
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
