//! Ops that work value by value.
#![forbid(unsafe_code)]

use axletree_core::{Binary, DType, Glu, Unary};

use super::NO_EXPERT;
use super::safe::RowKernel;

pub(super) fn binary(kind: Binary) -> Option<RowKernel> {
    matches!(kind, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
        .then(|| RowKernel::spans(move |row, out| row.simd.binary(kind, row.input(0), row.input(1), out)))
}

pub(super) fn unary(kind: Unary) -> Option<RowKernel> {
    Some(match kind {
        Unary::Affine { .. }
        | Unary::Clamp { .. }
        | Unary::Relu
        | Unary::Sigmoid
        | Unary::Silu
        | Unary::Gelu
        | Unary::GeluErf
        | Unary::GeluQuick
        | Unary::Exp => RowKernel::spans(move |row, out| row.simd.unary(kind, row.input(0), out)),
        // The SIMD form is exact only to 1e-7 absolute, which is too coarse near zero.
        Unary::Tanh => scalar(f32::tanh),
        Unary::Abs => scalar(f32::abs),
        Unary::Sign => scalar(|x| f32::from(x > 0.0) - f32::from(x < 0.0)),
        Unary::Step => scalar(|x| f32::from(x > 0.0)),
        Unary::Elu => scalar(|x| if x > 0.0 { x } else { x.exp_m1() }),
        Unary::LeakyRelu { slope } => scalar(move |x| if x > 0.0 { x } else { x * slope }),
        Unary::Softplus => scalar(softplus),
        Unary::Log => scalar(f32::ln),
        Unary::Sqrt => scalar(f32::sqrt),
        Unary::Sin => scalar(f32::sin),
        Unary::Cos => scalar(f32::cos),
        Unary::Floor => scalar(f32::floor),
        Unary::Ceil => scalar(f32::ceil),
        Unary::Round => scalar(f32::round),
        Unary::Trunc => scalar(f32::trunc),
        _ => return None,
    })
}

pub(super) fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

pub(super) fn xielu(negative: f32, positive: f32, beta: f32, eps: f32) -> RowKernel {
    scalar(move |x| beta * x + if x > 0.0 { positive * x * x } else { negative * (x.min(eps).exp_m1() - x) })
}

fn scalar(function: impl Fn(f32) -> f32 + Send + Sync + 'static) -> RowKernel {
    RowKernel::spans(move |row, out| out.iter_mut().zip(row.input(0)).for_each(|(out, &x)| *out = function(x)))
}

pub(super) fn glu(kind: Glu) -> Option<RowKernel> {
    matches!(
        kind,
        Glu::Silu
            | Glu::Gelu
            | Glu::ClampedSilu { .. }
            | Glu::Relu
            | Glu::GeluErf
            | Glu::GeluQuick
            | Glu::LimitedSilu { .. }
    )
    .then(|| RowKernel::spans(move |row, out| row.simd.glu(kind, row.input(0), row.input(1), out)))
}

pub(super) fn add_id() -> RowKernel {
    RowKernel::spans(|row, out| match row.integer(2, [row.index[0], row.index[1], 0, 0]) {
        id if i64::from(id) == NO_EXPERT => out.copy_from_slice(row.input(0)),
        id => {
            let bias = row.read(1, [id as usize, 0, 0], row.columns.clone(), row.spare(out.len()));
            row.simd.binary(Binary::Add, row.input(0), bias, out);
        }
    })
}

pub(super) fn cast(to: DType) -> RowKernel {
    if to == DType::I32 {
        return scalar(|x| f32::from_bits(x as i32 as u32));
    }
    RowKernel::spans(|row, out| {
        let [i1, i2, i3] = row.index;
        out.iter_mut()
            .zip(row.columns.clone())
            .for_each(|(out, column)| *out = row.integer(0, [column, i1, i2, i3]) as f32);
    })
}

pub(super) fn fill(start: f32, step: f32) -> RowKernel {
    RowKernel::spans(move |row, out| match step {
        0.0 => out.fill(start),
        _ => out.iter_mut().zip(row.columns.clone()).for_each(|(out, column)| *out = start + step * column as f32),
    })
}

pub(super) fn triangle(upper: bool, diagonal: bool) -> RowKernel {
    RowKernel::spans(move |row, out| {
        let edge = (row.index[0] + usize::from(upper != diagonal)).saturating_sub(row.columns.start).min(out.len());
        out.copy_from_slice(row.input(0));
        if upper { &mut out[..edge] } else { &mut out[edge..] }.fill(0.0);
    })
}
