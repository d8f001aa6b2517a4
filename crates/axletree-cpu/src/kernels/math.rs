//! Elementary functions on vectors.

use axletree_core::Glu;

use crate::isa::{Floats, Ints, Isa};

/// `e^x` to about one part in five million; exactly 0 below -87.
#[inline(always)]
pub(super) unsafe fn exp<S: Isa>(x: S::F) -> S::F {
    let x = S::F::splat(89.0).min(S::F::splat(-87.5).max(x));
    let exponent = (x * S::F::splat(std::f32::consts::LOG2_E)).round();
    // ln 2 in two parts, the first of which multiplies exactly.
    let rest = exponent.to_floats().mul_add(S::F::splat(-0.693_359_4), x);
    let rest = exponent.to_floats().mul_add(S::F::splat(2.121_944_4e-4), rest);
    // Twice the series and half the power of two, which would itself overflow before the result does.
    let mut series = S::F::splat(1.0 / 360.0);
    for coefficient in [1.0 / 60.0, 1.0 / 12.0, 1.0 / 3.0, 1.0, 2.0, 2.0] {
        series = series.mul_add(rest, S::F::splat(coefficient));
    }
    series * (exponent + S::I::splat(126)).shl(23).as_floats()
}

/// `numerator * sigmoid(x)`
#[inline(always)]
pub(super) unsafe fn times_sigmoid<S: Isa>(numerator: S::F, x: S::F) -> S::F {
    numerator / (S::F::splat(1.0) + exp::<S>(S::F::splat(0.0) - x))
}

#[inline(always)]
pub(super) unsafe fn tanh<S: Isa>(x: S::F) -> S::F {
    times_sigmoid::<S>(S::F::splat(2.0), x + x) - S::F::splat(1.0)
}

#[inline(always)]
pub(super) unsafe fn gelu<S: Isa>(x: S::F) -> S::F {
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    times_sigmoid::<S>(x, x * (x * x).mul_add(S::F::splat(0.044715 * SLOPE), S::F::splat(SLOPE)))
}

#[inline(always)]
pub(super) unsafe fn gelu_quick<S: Isa>(x: S::F) -> S::F {
    times_sigmoid::<S>(x, x * S::F::splat(1.702))
}

/// Through Abramowitz and Stegun's formula 7.1.26 for `erfc`, which is exact to 1.5e-7.
#[inline(always)]
pub(super) unsafe fn gelu_erf<S: Isa>(x: S::F) -> S::F {
    let (zero, one) = (S::F::splat(0.0), S::F::splat(1.0));
    let magnitude = (zero - x).max(x);
    let t = one / magnitude.mul_add(S::F::splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one);
    let mut series = S::F::splat(1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = series.mul_add(t, S::F::splat(coefficient));
    }
    let tail = series * t * exp::<S>(x * x * S::F::splat(-0.5));
    (magnitude * S::F::splat(-0.5)).mul_add(tail, zero.max(x))
}

#[inline(always)]
pub(super) unsafe fn glu<S: Isa>(kind: Glu, gate: S::F, up: S::F) -> S::F {
    match kind {
        Glu::Gelu => gelu::<S>(gate) * up,
        Glu::Relu => S::F::splat(0.0).max(gate) * up,
        Glu::GeluErf => gelu_erf::<S>(gate) * up,
        Glu::GeluQuick => gelu_quick::<S>(gate) * up,
        Glu::LimitedSilu { limit } => {
            let gate = S::F::splat(limit).min(gate);
            times_sigmoid::<S>(gate, gate) * S::F::splat(-limit).max(S::F::splat(limit).min(up))
        }
        Glu::ClampedSilu { alpha, limit } => {
            let gate = S::F::splat(limit).min(gate);
            let up = S::F::splat(-limit).max(S::F::splat(limit).min(up));
            times_sigmoid::<S>(gate, gate * S::F::splat(alpha)) * (up + S::F::splat(1.0))
        }
        _ => times_sigmoid::<S>(gate, gate) * up,
    }
}
