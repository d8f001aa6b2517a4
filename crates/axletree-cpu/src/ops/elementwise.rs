//! Ops that work value by value.
#![forbid(unsafe_code)]

use axletree_core::{Binary, Glu, Unary};

use super::NO_EXPERT;
use super::safe::RowKernel;

pub(super) fn binary(kind: Binary) -> Option<RowKernel> {
    matches!(kind, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
        .then(|| RowKernel::spans(move |row, out| row.simd.binary(kind, row.input(0), row.input(1), out)))
}

pub(super) fn unary(kind: Unary) -> Option<RowKernel> {
    Some(match kind {
        Unary::Affine { .. } | Unary::Clamp { .. } | Unary::Relu | Unary::Sigmoid | Unary::Silu | Unary::Gelu => {
            RowKernel::spans(move |row, out| row.simd.unary(kind, row.input(0), out))
        }
        // The SIMD form is exact only to 1e-7 absolute, which is too coarse near zero.
        Unary::Tanh => scalar(f32::tanh),
        _ => return None,
    })
}

fn scalar(function: impl Fn(f32) -> f32 + Send + Sync + 'static) -> RowKernel {
    RowKernel::spans(move |row, out| out.iter_mut().zip(row.input(0)).for_each(|(out, &x)| *out = function(x)))
}

pub(super) fn glu(kind: Glu) -> Option<RowKernel> {
    matches!(kind, Glu::Silu | Glu::Gelu | Glu::ClampedSilu { .. })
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
