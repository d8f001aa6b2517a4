//! A few queries, each with its values along the lanes. The usual types of KV cache are decoded in registers.

use axletree_core::DType;
use half::f16;

use super::{BLOCK_KEYS, KeyBlock, Rows, Running, cap};
use crate::isa::{Floats, Isa, pinned};
use crate::kernels::convert::Cached;
use crate::kernels::formats::{Q4_0, Q8_0};
use crate::kernels::rows;

/// The most queries that share a pass over a block.
const PASS_QUERIES: usize = 4;

type Scores = [[f32; BLOCK_KEYS]; PASS_QUERIES];

/// Whether [`few_queries`] reads this type where it lies.
pub(crate) fn reads_in_place(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::Q8_0 | DType::Q4_0)
}

/// Calls `$function::<S, type, queries>($arguments)`.
macro_rules! dispatch {
    ($function:ident, $dtype:expr, $queries:expr, $arguments:tt) => {
        match $dtype {
            DType::F16 => dispatch!(@ $function, f16, $queries, $arguments),
            DType::Q8_0 => dispatch!(@ $function, Q8_0, $queries, $arguments),
            DType::Q4_0 => dispatch!(@ $function, Q4_0, $queries, $arguments),
            _ => dispatch!(@ $function, f32, $queries, $arguments),
        }
    };
    (@ $function:ident, $type:ty, $queries:expr, $arguments:tt) => {
        match $queries {
            4 if const { pass_queries::<S>() >= 4 } => $function::<S, $type, 4> $arguments,
            3 if const { pass_queries::<S>() >= 3 } => $function::<S, $type, 3> $arguments,
            2 if const { pass_queries::<S>() >= 2 } => $function::<S, $type, 2> $arguments,
            _ => $function::<S, $type, 1> $arguments,
        }
    };
}

/// As many as the registers hold sums for.
const fn pass_queries<S: Isa>() -> usize {
    match () {
        () if S::HAS_MANY_REGISTERS => PASS_QUERIES,
        () if S::UNROLLS => 3,
        () => 1,
    }
}

/// The queries follow each other, and so do their states, which are `state_len` apart. `mask` has a row of
/// [`BLOCK_KEYS`] for each.
#[inline(always)]
pub(in crate::kernels) unsafe fn few_queries<S: Isa>(
    block: &KeyBlock,
    state: Running,
    [queries, state_len]: [usize; 2],
    mask: Option<*const f32>,
) {
    let KeyBlock { mut keys, mut values, count, softcap } = *block;
    let (mut scores, mut decays): (Scores, _) = ([[0.0; BLOCK_KEYS]; PASS_QUERIES], [0.0; PASS_QUERIES]);
    let (mut first, mut passes) = (0, queries.div_ceil(pass_queries::<S>()));
    while first < queries {
        let (together, from) = ((queries - first).div_ceil(passes), state.queries.add(first * keys.len));
        dispatch!(score_keys, keys.dtype, together, (&keys, count, from, &mut scores));
        for (query, (scores, decay)) in (first..first + together).zip(scores.iter_mut().zip(&mut decays)) {
            let (scores, peak, total) =
                (scores.as_mut_ptr(), state.peaks.add(query * state_len), state.totals.add(query * state_len));
            for at in (0..count).step_by(S::LANES).filter(|_| mask.is_some() || softcap != 0.0) {
                let mask = if let Some(mask) = mask {
                    S::F::load(mask.add(query * BLOCK_KEYS + at))
                } else {
                    S::F::splat(0.0)
                };
                (cap::<S>(S::F::load(scores.add(at)), softcap) + mask).store(scores.add(at));
            }
            let (new_peak, added) = rows::exponentiate::<S>(scores, count, *peak);
            *decay = if new_peak == *peak { 1.0 } else { (*peak - new_peak).exp() };
            (*peak, *total) = (new_peak, *total * *decay + added);
        }
        let sums = state.sums.add(first * state_len);
        dispatch!(add_values, values.dtype, together, (&values, count, &scores, &decays, sums, state_len));
        (keys, values, first, passes) =
            (keys.without_prefetch(), values.without_prefetch(), first + together, passes - 1);
    }
}

#[inline(always)]
unsafe fn score_keys<S: Isa, C: Cached, const QUERIES: usize>(
    keys: &Rows,
    count: usize,
    queries: *const f32,
    scores: &mut Scores,
) {
    let Rows { data, len, stride_bytes, ahead, ahead_stride, .. } = *keys;
    // Adjacent rows are asked for in the order of their bytes, which memory serves best.
    let (key_step, piece_step) =
        if ahead_stride == len / C::LEN * C::BYTES { (C::BYTES, 4 * C::BYTES) } else { (ahead_stride, C::BYTES) };
    let mut queries_at = [queries; QUERIES];
    for query in 0..QUERIES {
        queries_at[query] = queries.add(query * len);
    }
    for first in (0..count).step_by(4) {
        // Past the count, the last key stands in.
        let rows = [0, 1, 2, 3].map(|key| data.add((first + key).min(count - 1) * stride_bytes));
        let mut sums = [[S::F::splat(0.0); 4]; QUERIES];
        for piece in 0..len / C::LEN {
            let mut scales = [S::F::splat(0.0); 4];
            for key in 0..4 {
                scales[key] = C::scale::<S>(rows[key].add(piece * C::BYTES));
                S::prefetch(ahead.wrapping_add(first * ahead_stride + piece * piece_step + key * key_step));
            }
            for at in (0..C::LEN / S::LANES).map(|vector| vector * S::LANES) {
                let mut parts = [S::F::splat(0.0); QUERIES];
                for query in 0..QUERIES {
                    parts[query] = S::F::load(queries_at[query].add(piece * C::LEN + at));
                }
                for key in 0..4 {
                    let part = C::load::<S>(rows[key].add(piece * C::BYTES), scales[key], at);
                    for query in 0..QUERIES {
                        sums[query][key] = pinned::<S>(part.mul_add(parts[query], sums[query][key]));
                    }
                }
            }
        }
        for query in 0..QUERIES {
            scores[query].as_mut_ptr().add(first).cast::<[f32; 4]>().write(S::F::sums(sums[query]));
        }
    }
}

#[inline(always)]
unsafe fn add_values<S: Isa, C: Cached, const QUERIES: usize>(
    values: &Rows,
    count: usize,
    shares: &Scores,
    decays: &[f32; PASS_QUERIES],
    sums: *mut f32,
    state_len: usize,
) {
    let mut at = 0;
    while at < values.len {
        at += match values.len - at {
            64.. if S::LANES == 16 => {
                add_columns::<S, C, QUERIES, 64>(values, at, count, shares, decays, sums, state_len)
            }
            32.. => add_columns::<S, C, QUERIES, 32>(values, at, count, shares, decays, sums, state_len),
            _ if const { C::LEN == 16 } => {
                add_columns::<S, C, QUERIES, 16>(values, at, count, shares, decays, sums, state_len)
            }
            _ => unreachable!("rows are whole pieces"),
        };
    }
}

#[inline(always)]
unsafe fn add_columns<S: Isa, C: Cached, const QUERIES: usize, const COLUMNS: usize>(
    values: &Rows,
    first: usize,
    count: usize,
    shares: &Scores,
    decays: &[f32; PASS_QUERIES],
    sums: *mut f32,
    state_len: usize,
) -> usize {
    let (Rows { stride_bytes, ahead_stride, .. }, skipped) = (*values, first / C::LEN * C::BYTES);
    let (mut row, is_adjacent) = (values.data.add(skipped), ahead_stride == values.len / C::LEN * C::BYTES);
    let (mut ahead, ahead_stride) = match is_adjacent {
        true => (values.ahead.wrapping_add(BLOCK_KEYS * skipped), COLUMNS / C::LEN * C::BYTES),
        false => (values.ahead.wrapping_add(skipped), ahead_stride),
    };
    let mut totals = [[S::F::splat(0.0); 8]; QUERIES];
    for key in 0..count.min(BLOCK_KEYS) {
        for line in 0..(COLUMNS / C::LEN * C::BYTES).div_ceil(64) {
            S::prefetch(ahead.wrapping_add(64 * line));
        }
        let mut factors = [S::F::splat(0.0); QUERIES];
        for query in 0..QUERIES {
            factors[query] = S::F::splat(shares[query][key]);
        }
        for piece in 0..COLUMNS / C::LEN {
            let scale = C::scale::<S>(row.add(piece * C::BYTES));
            for vector in 0..C::LEN / S::LANES {
                let part = C::load::<S>(row.add(piece * C::BYTES), scale, vector * S::LANES);
                for query in 0..QUERIES {
                    let totals = &mut totals[query][piece * C::LEN / S::LANES + vector];
                    *totals = pinned::<S>(part.mul_add(factors[query], *totals));
                }
            }
        }
        (row, ahead) = (row.wrapping_add(stride_bytes), ahead.wrapping_add(ahead_stride));
    }
    for query in 0..QUERIES {
        for vector in 0..COLUMNS / S::LANES {
            let sums = sums.add(query * state_len + first + vector * S::LANES);
            S::F::load(sums).mul_add(S::F::splat(decays[query]), totals[query][vector]).store(sums);
        }
    }
    COLUMNS
}
