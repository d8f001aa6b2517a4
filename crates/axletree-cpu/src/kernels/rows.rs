//! Kernels on rows of `f32`. They take pointers, because a result may lie exactly on an input.

use axletree_core::{Binary, Glu, Unary};

use super::{float, math};
use crate::isa::{Floats, Isa, MAX_LANES};

/// Loads up to a vector of values; the other lanes hold `padding`.
#[inline(always)]
pub(super) unsafe fn load<S: Isa>(from: *const f32, len: usize, padding: f32) -> S::F {
    if len >= S::LANES {
        return S::F::load(from);
    }
    let mut lanes = [padding; MAX_LANES];
    lanes.as_mut_ptr().copy_from_nonoverlapping(from, len);
    S::F::load(lanes.as_ptr())
}

#[inline(always)]
pub(super) unsafe fn store<S: Isa>(values: S::F, to: *mut f32, len: usize) {
    if len >= S::LANES {
        return values.store(to);
    }
    let mut lanes = [0.0; MAX_LANES];
    values.store(lanes.as_mut_ptr());
    to.copy_from_nonoverlapping(lanes.as_ptr(), len);
}

/// Sets `$out` to an expression of the named rows, value by value.
macro_rules! map {
    ($out:ident, $len:expr, |$($row:ident),*| $value:expr) => {
        each_vector!($len, |at, left| {
            $(let $row = load::<S>($row.add(at), left, 0.0);)*
            store::<S>($value, $out.add(at), left)
        })
    };
}

#[inline(always)]
pub(super) unsafe fn binary<S: Isa>(kind: Binary, a: *const f32, b: *const f32, out: *mut f32, len: usize) {
    match kind {
        Binary::Sub => map!(out, len, |a, b| a - b),
        Binary::Mul => map!(out, len, |a, b| a * b),
        Binary::Div => map!(out, len, |a, b| a / b),
        _ => map!(out, len, |a, b| a + b),
    }
}

#[inline(always)]
pub(super) unsafe fn unary<S: Isa>(kind: Unary, x: *const f32, out: *mut f32, len: usize) {
    match kind {
        Unary::Affine { scale, bias } => map!(out, len, |x| x.mul_add(S::F::splat(scale), S::F::splat(bias))),
        Unary::Clamp { min, max } => map!(out, len, |x| S::F::splat(min).max(S::F::splat(max).min(x))),
        Unary::Relu => map!(out, len, |x| S::F::splat(0.0).max(x)),
        Unary::Sigmoid => map!(out, len, |x| math::times_sigmoid::<S>(S::F::splat(1.0), x)),
        Unary::Silu => map!(out, len, |x| math::times_sigmoid::<S>(x, x)),
        Unary::Gelu => map!(out, len, |x| math::gelu::<S>(x)),
        Unary::GeluErf => map!(out, len, |x| math::gelu_erf::<S>(x)),
        Unary::GeluQuick => map!(out, len, |x| math::gelu_quick::<S>(x)),
        Unary::Exp => map!(out, len, |x| math::exp::<S>(x)),
        _ => unreachable!("{kind:?} has no SIMD form"),
    }
}

#[inline(always)]
pub(super) unsafe fn glu<S: Isa>(kind: Glu, gate: *const f32, up: *const f32, out: *mut f32, len: usize) {
    map!(out, len, |gate, up| math::glu::<S>(kind, gate, up));
}

#[inline(always)]
pub(super) unsafe fn add_products<S: Isa>(out: *mut f32, a: *const f32, b: *const f32, len: usize) {
    let sums = out.cast_const();
    map!(out, len, |a, b, sums| a.mul_add(b, sums));
}

/// Adds `a [rows][depth]` times `panel [depth][2 vectors]` to `sums [rows][2 vectors]`.
#[inline(always)]
pub(super) unsafe fn add_matmul<S: Isa>(a: &[f32], panel: &[f32], sums: *mut f32) {
    let depth = panel.len() / (2 * S::LANES);
    let scalars = float::Scalars { data: a.as_ptr(), row_stride: depth, depth_stride: 1 };
    float::tiles::<S, f32, 2>(
        panel.as_ptr(),
        depth,
        scalars,
        a.len() / depth,
        #[inline(always)]
        |row, products| {
            for (vector, products) in products.into_iter().enumerate() {
                let sums = sums.add((2 * row + vector) * S::LANES);
                (S::F::load(sums) + products).store(sums);
            }
        },
    );
}

#[inline(always)]
pub(super) unsafe fn dot<S: Isa>(a: *const f32, b: *const f32, len: usize) -> f32 {
    let (mut sums, mut others) = (S::F::splat(0.0), S::F::splat(0.0));
    // Two sums take turns, which halves the chain of dependent additions.
    each_vector!(len, |at, left| {
        (sums, others) = (others, load::<S>(a.add(at), left, 0.0).mul_add(load::<S>(b.add(at), left, 0.0), sums))
    });
    (sums + others).sum()
}

#[inline(always)]
pub(super) unsafe fn sum<S: Isa>(x: *const f32, len: usize) -> f32 {
    let mut sums = S::F::splat(0.0);
    each_vector!(len, |at, left| sums = sums + load::<S>(x.add(at), left, 0.0));
    sums.sum()
}

/// Divides by the root mean square, and multiplies by `weights` if there are any.
#[inline(always)]
pub(super) unsafe fn rms_norm<S: Isa>(eps: f32, x: *const f32, weights: Option<*const f32>, out: *mut f32, len: usize) {
    let factor = S::F::splat(1.0 / (dot::<S>(x, x, len) / len as f32 + eps).sqrt());
    match weights {
        Some(weights) => map!(out, len, |x, weights| x * factor * weights),
        None => map!(out, len, |x| x * factor),
    }
}

/// Replaces logits by `exp(logit - peak)`, with `peak` the largest of them and `floor`. Returns the peak and the sum.
#[inline(always)]
pub(super) unsafe fn exponentiate<S: Isa>(logits: *mut f32, len: usize, floor: f32) -> (f32, f32) {
    // A finite peak keeps a wholly masked row from becoming NaN.
    let mut peaks = S::F::splat(floor.max(f32::MIN));
    each_vector!(len, |at, left| peaks = peaks.max(load::<S>(logits.add(at), left, f32::MIN)));
    let (peak, mut sums) = (peaks.largest(), S::F::splat(0.0));
    each_vector!(len, |at, left| {
        let shares = math::exp::<S>(load::<S>(logits.add(at), left, f32::NEG_INFINITY) - S::F::splat(peak));
        sums = sums + shares;
        store::<S>(shares, logits.add(at), left)
    });
    (peak, sums.sum())
}

/// Turns `dims` values. `table` holds a cosine for each value, then a sine that already has that value's sign.
#[inline(always)]
pub(super) unsafe fn rotate<S: Isa>(halves: bool, x: *const f32, table: *const f32, out: *mut f32, dims: usize) {
    let (cosines, sines, half) = (table, table.add(dims), dims / 2);
    if !halves {
        return map!(out, dims, |x, cosines, sines| x.mul_add(cosines, x.swap_pairs() * sines));
    }
    each_vector!(half, |at, left| {
        let (first, second) = (load::<S>(x.add(at), left, 0.0), load::<S>(x.add(half + at), left, 0.0));
        let (cosine, sine) = (load::<S>(cosines.add(at), left, 0.0), load::<S>(sines.add(half + at), left, 0.0));
        store::<S>(first * cosine - second * sine, out.add(at), left);
        store::<S>(first.mul_add(sine, second * cosine), out.add(half + at), left)
    });
}
