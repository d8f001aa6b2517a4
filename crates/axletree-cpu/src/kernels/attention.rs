//! One block of keys and values folded into a running softmax.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use super::convert::Element;
use super::float::{Scalars, tiles};
use super::{math, rows};
use crate::isa::{Floats, Isa, MAX_LANES, pinned};

/// The most keys in a block.
pub(crate) const BLOCK_KEYS: usize = 64;

/// Rows of keys or values: decoded to `f32` and padded with zeros to a multiple of [`MAX_LANES`], or else F16 rows
/// of such a length, read where they lie.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) data: *const u8,
    pub(crate) len: usize,
    pub(crate) stride_bytes: usize,
}

pub(crate) struct KeyBlock {
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) is_decoded: bool,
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

/// For a decoded block and two vectors of queries, one in each lane, so that the softmax needs no sums across lanes. `queries`, `sums`
/// and `mask` are laid out as `[index][query]`.
#[inline(always)]
pub(super) unsafe fn many_queries<S: Isa>(block: &KeyBlock, state: Running, mask: Option<*const f32>) {
    #[repr(align(64))]
    struct Scores(std::mem::MaybeUninit<[f32; BLOCK_KEYS * 2 * MAX_LANES]>);
    let (mut scores, width) = (Scores(std::mem::MaybeUninit::uninit()), 2 * S::LANES);
    let scores = scores.0.as_mut_ptr().cast::<f32>();
    let keys = Scalars { data: block.keys.data.cast(), row_stride: block.keys.len, depth_stride: 1 };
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
    let values = Scalars { data: block.values.data.cast(), row_stride: 1, depth_stride: block.values.len };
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

/// For a few queries, each with its values along the lanes. `mask` has a row of [`BLOCK_KEYS`] for each.
#[inline(always)]
pub(super) unsafe fn few_queries<S: Isa>(block: &KeyBlock, states: &[Running], mask: Option<*const f32>) {
    let mut done = 0;
    while done < states.len() {
        let (states, mask) = (&states[done..], mask.map(|mask| mask.add(done * BLOCK_KEYS)));
        done += match (block.is_decoded, states.len()) {
            (true, 1) => attend::<S, f32, 1>(block, states, mask),
            (true, _) => attend::<S, f32, 2>(block, states, mask),
            (false, 1) => attend::<S, half::f16, 1>(block, states, mask),
            (false, 2 | 4) => attend::<S, half::f16, 2>(block, states, mask),
            (false, _) => attend::<S, half::f16, 3>(block, states, mask),
        };
    }
}

#[inline(always)]
unsafe fn attend<S: Isa, E: Element, const QUERIES: usize>(
    block: &KeyBlock,
    states: &[Running],
    mask: Option<*const f32>,
) -> usize {
    let (mut scores, mut decays) = ([[0.0; BLOCK_KEYS]; QUERIES], [0.0; QUERIES]);
    let states: [Running; QUERIES] = std::array::from_fn(|query| states[query]);
    let KeyBlock { keys, values, count, softcap, .. } = *block;
    for first in (0..count).step_by(4) {
        // Past the count, the last key stands in.
        let rows = [0, 1, 2, 3].map(|key| keys.data.add((first + key).min(count - 1) * keys.stride_bytes));
        prefetch_next::<S, E>(block, first / 2..first / 2 + 2);
        let mut sums = [[S::F::splat(0.0); 4]; QUERIES];
        for at in (0..keys.len / S::LANES).map(|vector| vector * S::LANES) {
            let mut queries = [S::F::splat(0.0); QUERIES];
            for query in 0..QUERIES {
                queries[query] = S::F::load(states[query].queries.add(at));
            }
            for key in 0..4 {
                let part = E::load::<S>(rows[key].add(at * E::BYTES));
                for query in 0..QUERIES {
                    sums[query][key] = pinned::<S>(part.mul_add(queries[query], sums[query][key]));
                }
            }
        }
        for query in 0..QUERIES {
            scores[query].as_chunks_mut().0[first / 4] = S::F::sums(sums[query]);
        }
    }
    for query in 0..QUERIES {
        let (scores, state) = (scores[query].as_mut_ptr(), states[query]);
        for at in (0..count).step_by(S::LANES) {
            let mask =
                if let Some(mask) = mask { S::F::load(mask.add(query * BLOCK_KEYS + at)) } else { S::F::splat(0.0) };
            (cap::<S>(S::F::load(scores.add(at)), softcap) + mask).store(scores.add(at));
        }
        let (peak, total) = rows::exponentiate::<S>(scores, count, *state.peaks);
        decays[query] = (*state.peaks - peak).exp();
        (*state.peaks, *state.totals) = (peak, *state.totals * decays[query] + total);
    }
    let mut at = 0;
    while at < values.len {
        at += match (values.len - at) / S::LANES {
            8.. if QUERIES == 1 => add_values::<S, E, QUERIES, 8>(block, at, &scores, decays, states),
            4.. => add_values::<S, E, QUERIES, 4>(block, at, &scores, decays, states),
            _ => add_values::<S, E, QUERIES, 1>(block, at, &scores, decays, states),
        };
    }
    QUERIES
}

/// Asks for rows of the next block's keys and values. Half are fetched while scoring and half while summing, so that
/// memory is never idle.
#[inline(always)]
fn prefetch_next<S: Isa, E: Element>(block: &KeyBlock, rows: std::ops::Range<usize>) {
    for row in rows.filter(|_| E::BYTES == 2) {
        for Rows { data, len, stride_bytes } in [block.keys, block.values] {
            for line in 0..(len * E::BYTES).div_ceil(64) {
                S::prefetch(data.wrapping_add((BLOCK_KEYS + row) * stride_bytes + 64 * line));
            }
        }
    }
}

#[inline(always)]
unsafe fn add_values<S: Isa, E: Element, const QUERIES: usize, const VECTORS: usize>(
    block: &KeyBlock,
    at: usize,
    shares: &[[f32; BLOCK_KEYS]; QUERIES],
    decays: [f32; QUERIES],
    states: [Running; QUERIES],
) -> usize {
    let mut totals = [[S::F::splat(0.0); VECTORS]; QUERIES];
    for key in 0..block.count.min(BLOCK_KEYS) {
        if at == 0 && key % 2 == 0 {
            let row = (BLOCK_KEYS + key) / 2;
            prefetch_next::<S, E>(block, row..row + 1);
        }
        let row = block.values.data.add(key * block.values.stride_bytes + at * E::BYTES);
        let mut factors = [S::F::splat(0.0); QUERIES];
        for query in 0..QUERIES {
            factors[query] = S::F::splat(shares[query][key]);
        }
        for vector in 0..VECTORS {
            let part = E::load::<S>(row.add(vector * S::LANES * E::BYTES));
            for query in 0..QUERIES {
                totals[query][vector] = pinned::<S>(part.mul_add(factors[query], totals[query][vector]));
            }
        }
    }
    for query in 0..QUERIES {
        for vector in 0..VECTORS {
            let sums = states[query].sums.add(at + vector * S::LANES);
            S::F::load(sums).mul_add(S::F::splat(decays[query]), totals[query][vector]).store(sums);
        }
    }
    VECTORS * S::LANES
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
