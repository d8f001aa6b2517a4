//! One token's pass over part of a recurrent state, which every kind of linear attention comes down to.
#![allow(clippy::needless_range_loop, reason = "indexed loops over fixed arrays keep vectors in registers")]

use super::rows::{load, store};
use crate::isa::{Floats, Isa};

/// What the state is multiplied by before a token is added to it.
#[derive(Clone, Copy)]
pub(crate) enum Decay<'a> {
    None,
    Uniform(f32),
    PerKey(&'a [f32]),
    /// Only for a state that has a row for each value, and laid out as it is.
    PerEntry(&'a [f32]),
}

/// Sets `state = state * decay + key ⊗ values`, and then multiplies the state by the query and by the probe.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    pub(crate) decay: Decay<'a>,
    pub(crate) key: &'a [f32],
    pub(crate) values: &'a [f32],
    pub(crate) query: &'a [f32],
    /// A second query: what the next token must read before it can write.
    pub(crate) probe: Option<&'a [f32]>,
}

/// Vectors in a row of a state that has a row for each key. With four, heads of 128 keys just fill the L1 cache.
pub(super) const fn tile_vectors<S: Isa>() -> usize {
    if S::HAS_MANY_REGISTERS { 4 } else { 2 }
}

/// Calls `$pass` with constants for the kind of decay and the presence of a probe.
macro_rules! specialized {
    ($pass:ident($state:ident, $update:ident, $read:ident, $probed:ident)) => {{
        let (decay, probe) = ($update.decay, $update.probe.unwrap_or($update.query).as_ptr());
        let factors = match &decay {
            Decay::None => std::ptr::null(),
            Decay::Uniform(factor) => std::ptr::from_ref(factor),
            Decay::PerKey(factors) | Decay::PerEntry(factors) => factors.as_ptr(),
        };
        match (decay, $update.probe.is_some()) {
            (Decay::None, false) => $pass::<S, NONE, false>($state, $update, factors, probe, [$read, $probed]),
            (Decay::None, true) => $pass::<S, NONE, true>($state, $update, factors, probe, [$read, $probed]),
            (Decay::Uniform(_), false) => $pass::<S, UNIFORM, false>($state, $update, factors, probe, [$read, $probed]),
            (Decay::Uniform(_), true) => $pass::<S, UNIFORM, true>($state, $update, factors, probe, [$read, $probed]),
            _ => $pass::<S, VARYING, true>($state, $update, factors, probe, [$read, $probed]),
        }
    }};
}
const NONE: u8 = 0;
const UNIFORM: u8 = 1;
const VARYING: u8 = 2;

/// For a state with a row of [`tile_vectors`] for each key. No sum crosses lanes, which suits many tokens.
#[inline(always)]
pub(super) unsafe fn update_by_key<S: Isa>(state: *mut f32, update: &Update, read: *mut f32, probed: *mut f32) {
    specialized!(key_rows(state, update, read, probed));
}

/// For a state with a row for each value, as most models store it, which suits a few tokens.
#[inline(always)]
pub(super) unsafe fn update_by_value<S: Isa>(state: *mut f32, update: &Update, read: *mut f32, probed: *mut f32) {
    specialized!(value_rows(state, update, read, probed));
}

#[inline(always)]
unsafe fn key_rows<S: Isa, const DECAY: u8, const PROBES: bool>(
    state: *mut f32,
    update: &Update,
    factors: *const f32,
    probe: *const f32,
    [read, probed]: [*mut f32; 2],
) {
    let (width, zero) = (tile_vectors::<S>(), S::F::splat(0.0));
    let uniform = if DECAY == UNIFORM { S::F::splat(*factors) } else { zero };
    let (mut values, mut reads, mut probes) = ([zero; 4], [zero; 4], [zero; 4]);
    for vector in 0..width {
        values[vector] = S::F::load(update.values.as_ptr().add(vector * S::LANES));
    }
    for index in 0..update.key.len() {
        let (key, query) =
            (S::F::splat(*update.key.as_ptr().add(index)), S::F::splat(*update.query.as_ptr().add(index)));
        let factor = if DECAY == VARYING { S::F::splat(*factors.add(index)) } else { uniform };
        for vector in 0..width {
            let at = state.add((index * width + vector) * S::LANES);
            let entries =
                key.mul_add(values[vector], if DECAY == NONE { S::F::load(at) } else { S::F::load(at) * factor });
            entries.store(at);
            reads[vector] = entries.mul_add(query, reads[vector]);
            if PROBES {
                probes[vector] = entries.mul_add(S::F::splat(*probe.add(index)), probes[vector]);
            }
        }
    }
    for vector in 0..width {
        reads[vector].store(read.add(vector * S::LANES));
        probes[vector].store(probed.add(vector * S::LANES));
    }
}

#[inline(always)]
unsafe fn value_rows<S: Isa, const DECAY: u8, const PROBES: bool>(
    state: *mut f32,
    update: &Update,
    factors: *const f32,
    probe: *const f32,
    [read, probed]: [*mut f32; 2],
) {
    let (keys, zero) = (update.key.len(), S::F::splat(0.0));
    let uniform = if DECAY == UNIFORM { S::F::splat(*factors) } else { zero };
    let factor_stride = if matches!(update.decay, Decay::PerEntry(_)) { keys } else { 0 };
    for (index, &value) in update.values.iter().enumerate() {
        let (row, value, mut reads, mut probes) = (state.add(index * keys), S::F::splat(value), zero, zero);
        each_vector!(keys, |at, left| {
            // The rows that this thread takes next.
            S::prefetch(row.wrapping_add(at + update.values.len() * keys).cast());
            let old = load::<S>(row.add(at), left, 0.0);
            let decayed = match DECAY {
                NONE => old,
                UNIFORM => old * uniform,
                _ => old * load::<S>(factors.add(index * factor_stride + at), left, 0.0),
            };
            let entries = load::<S>(update.key.as_ptr().add(at), left, 0.0).mul_add(value, decayed);
            store::<S>(entries, row.add(at), left);
            reads = entries.mul_add(load::<S>(update.query.as_ptr().add(at), left, 0.0), reads);
            if PROBES {
                probes = entries.mul_add(load::<S>(probe.add(at), left, 0.0), probes);
            }
        });
        read.add(index).write(reads.sum());
        if PROBES {
            probed.add(index).write(probes.sum());
        }
    }
}
