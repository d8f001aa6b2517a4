//! Forward substitution. Each work item solves for some columns of one matrix.

use axletree_core::Node;

use super::safe::spare_bytes;
use super::{Context, Single};

const COLUMNS: usize = 64;

pub(super) fn scratch_size(node: &Node) -> usize {
    spare_bytes(node.inputs()[0].layout.shape()[0]).saturating_mul(COLUMNS + 1)
}

pub(super) unsafe fn run(context: &mut Context, step: &Single) {
    let [columns, len, a, b] = step.output.shape;
    let blocks = columns.div_ceil(COLUMNS);
    context.each_item(&step.inputs, &step.output, blocks * a * b, |item, inputs| {
        let (first, [i2, i3]) = (item % blocks * COLUMNS, [item / blocks % a, item / blocks / a]);
        let width = COLUMNS.min(columns - first);
        let (solved, spare) = (inputs.spare(len * width), inputs.spare(len));
        for row in 0..len {
            let (factors, (earlier, x)) =
                (inputs.read(0, [row, i2, i3], 0..row + 1, spare), solved.split_at_mut(row * width));
            let x = &mut x[..width];
            inputs.gather(1, [first, row, i2, i3], (0, 1), x);
            for (factor, earlier) in factors.iter().zip(earlier.chunks_exact(width)) {
                x.iter_mut().zip(earlier).for_each(|(x, earlier)| *x -= factor * earlier);
            }
            x.iter_mut().for_each(|x| *x /= factors[row]);
            inputs.store(x, &step.output, [first, row, i2, i3]);
        }
    });
}
