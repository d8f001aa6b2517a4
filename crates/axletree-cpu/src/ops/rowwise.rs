//! Ops that need a whole row at once.
#![forbid(unsafe_code)]

use axletree_core::{Binary, Unary};

use super::safe::{Row, RowKernel};

fn affine(scale: f32, bias: f32) -> Unary {
    Unary::Affine { scale, bias }
}

/// A norm may have been fused with a gain, and then with a bias, which are its further inputs.
fn normalize(eps: f32, x: &[f32], row: &Row, out: &mut [f32]) {
    row.simd.rms_norm(eps, x, row.has(1).then(|| row.input(1)), out);
    if row.has(2) {
        row.simd.binary_in_place(Binary::Add, out, row.input(2));
    }
}

pub(super) fn rms_norm(eps: f32) -> RowKernel {
    RowKernel::rows(move |row, out| normalize(eps, row.input(0), row, out))
}

pub(super) fn layer_norm(eps: f32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let (x, centred) = (row.input(0), row.spare(out.len()));
        let centring = |values: &[f32]| affine(1.0, -row.simd.sum(values) / values.len() as f32);
        row.simd.unary(centring(x), x, centred);
        // The second pass takes off the rounding error of the first mean, which a large mean makes matter.
        row.simd.unary_in_place(centring(centred), centred);
        normalize(eps, centred, row, out);
    })
}

pub(super) fn softmax(scale: f32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        row.simd.unary(affine(scale, 0.0), row.input(0), out);
        if row.has(1) {
            row.simd.binary_in_place(Binary::Add, out, row.input(1));
        }
        let sink = if row.has(2) { row.value(2, [row.index[1], 0, 0, 0]) } else { f32::NEG_INFINITY };
        let (peak, total) = row.simd.exponentiate(out, sink);
        let total = total + (sink - peak).exp();
        row.simd.unary_in_place(affine(if total == 0.0 { 0.0 } else { total.recip() }, 0.0), out);
    })
}

/// The result may be shorter than a row, and then holds the first indices.
pub(super) fn argsort(descending: bool) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let values = row.input(0);
        let order = bytemuck::cast_slice_mut::<f32, u32>(row.spare(values.len()));
        order.iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
        // Adding zero makes the two zeros tie.
        let key = |index: &u32| values[*index as usize] * if descending { -1.0 } else { 1.0 } + 0.0;
        let compare = |a: &u32, b: &u32| key(a).total_cmp(&key(b)).then(a.cmp(b));
        if out.len() < order.len() {
            order.select_nth_unstable_by(out.len() - 1, compare);
        }
        order[..out.len()].sort_unstable_by(compare);
        out.copy_from_slice(bytemuck::cast_slice(&order[..out.len()]));
    })
}

pub(super) fn l2_norm(eps: f32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        let x = row.input(0);
        row.simd.unary(affine(row.simd.dot(x, x).sqrt().max(eps).recip(), 0.0), x, out);
    })
}

pub(super) fn cumsum() -> RowKernel {
    RowKernel::rows(|row, out| {
        let mut sum = 0.0;
        for (out, &x) in out.iter_mut().zip(row.input(0)) {
            sum += f64::from(x);
            *out = sum as f32;
        }
    })
}

pub(super) fn sinkhorn(size: usize, eps: f32, iterations: u32) -> RowKernel {
    RowKernel::rows(move |row, out| {
        out.copy_from_slice(row.input(0));
        for pass in 1..2 * u64::from(iterations) {
            let (apart, step) = if pass % 2 == 1 { (1, size) } else { (size, 1) };
            for line in 0..size {
                let factor = (out[line * apart..].iter().step_by(step).take(size).sum::<f32>() + eps).recip();
                out[line * apart..].iter_mut().step_by(step).take(size).for_each(|entry| *entry *= factor);
            }
        }
    })
}

pub(super) fn sum() -> RowKernel {
    RowKernel::rows(|row, out| out[0] = row.simd.sum(row.input(0)))
}

pub(super) fn pad(before: [u32; 4]) -> RowKernel {
    let [left, before @ ..] = before.map(|zeros| zeros as usize);
    RowKernel::spans(move |row, out| {
        let [len, outer @ ..] = row.shape(0);
        let inner: [usize; 3] = std::array::from_fn(|axis| row.index[axis].wrapping_sub(before[axis]));
        let (start, end) = (row.columns.start.max(left), row.columns.end.min(left + len));
        out.fill(0.0);
        if start < end && inner.iter().zip(outer).all(|(&index, len)| index < len) {
            let values = row.read(0, inner, start - left..end - left, row.spare(end - start));
            out[start - row.columns.start..][..values.len()].copy_from_slice(values);
        }
    })
}
