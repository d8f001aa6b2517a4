//! Ops that need a whole row at once.

use axletree_core::{Binary, Unary};

use super::Context;
use crate::view::View;

pub(super) unsafe fn rms_norm(context: &mut Context, eps: f32, x: &View, weights: Option<&View>, output: &View) {
    let (kernels, len) = (context.kernels, x.shape[0]);
    context.threads.each_row(x.rows(), len, |row, spare| {
        let weights = weights.map(|weights| weights.row_for(x, row).cast_const().cast());
        let x = x.read(kernels, x.row(row), len, spare[0]);
        output.write(kernels, output.row(row), len, spare[1], |out| (kernels.rms_norm)(eps, x, weights, out, len));
    });
}

pub(super) unsafe fn layer_norm(context: &mut Context, eps: f32, x: &View, output: &View) {
    let (kernels, len) = (context.kernels, x.shape[0]);
    context.threads.each_row(x.rows(), len, |row, spare| {
        let x = x.read(kernels, x.row(row), len, spare[0]);
        output.write(kernels, output.row(row), len, spare[1], |out| {
            // The second pass takes off the rounding error of the first mean, which a large mean makes matter.
            for from in [x, out] {
                let mean = (kernels.sum)(from, len) / len as f32;
                (kernels.unary)(Unary::Affine { scale: 1.0, bias: -mean }, from, out, len);
            }
            (kernels.rms_norm)(eps, out, None, out, len);
        });
    });
}

pub(super) unsafe fn softmax(context: &mut Context, scale: f32, inputs: &[View], output: &View) {
    let (kernels, x, len) = (context.kernels, &inputs[0], output.shape[0]);
    context.threads.each_row(x.rows(), len, |row, spare| {
        let [query, head, batch] = x.indices(row);
        let logits = x.read(kernels, x.row(row), len, spare[0]);
        let sink = inputs.get(2).map_or(f32::NEG_INFINITY, |sinks| sinks.column(sinks.data, head).cast::<f32>().read());
        output.write(kernels, output.row(row), len, spare[1], |out| {
            (kernels.unary)(Unary::Affine { scale, bias: 0.0 }, logits, out, len);
            if let Some(mask) = inputs.get(1) {
                let row = mask.at([query, head % mask.shape[2], batch % mask.shape[3]]);
                (kernels.binary)(Binary::Add, out, mask.read(kernels, row, len, spare[2]), out, len);
            }
            let (peak, total) = (kernels.exponentiate)(out, len, sink);
            let total = total + (sink - peak).exp();
            (kernels.unary)(
                Unary::Affine { scale: if total == 0.0 { 0.0 } else { total.recip() }, bias: 0.0 },
                out,
                out,
                len,
            );
        });
    });
}

pub(super) unsafe fn argsort(context: &mut Context, descending: bool, x: &View, output: &View) {
    let (kernels, len) = (context.kernels, x.shape[0]);
    context.threads.each_row(x.rows(), len, |row, spare| {
        let values = std::slice::from_raw_parts(x.read(kernels, x.row(row), len, spare[0]), len);
        let order = std::slice::from_raw_parts_mut(spare[1].cast::<i32>(), len);
        order.iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
        // Adding zero makes the two zeros tie.
        let key = |index: &i32| values[*index as usize] * if descending { -1.0 } else { 1.0 } + 0.0;
        order.sort_unstable_by(|a, b| key(a).total_cmp(&key(b)).then(a.cmp(b)));
        for (column, &index) in order.iter().enumerate() {
            output.column(output.row(row), column).cast::<i32>().write(index);
        }
    });
}

pub(super) unsafe fn sum(context: &mut Context, x: &View, output: &View) {
    let (kernels, len) = (context.kernels, x.shape[0]);
    context.threads.each_row(x.rows(), len, |row, spare| {
        output.row(row).cast::<f32>().write((kernels.sum)(x.read(kernels, x.row(row), len, spare[0]), len));
    });
}
