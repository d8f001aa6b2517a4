//! The causal convolution before a recurrence. SIMD runs along the channels, as the tokens before and after it lie.

use axletree_core::{Binary, Node, Unary};

use super::Context;
use super::copy::copy_matrix;
use super::safe::spare_bytes;
use crate::view::View;

/// The channels and the tokens of a work item.
const CHANNELS: usize = 512;
const TOKENS: usize = 32;

pub(super) fn scratch_size(node: &Node) -> usize {
    spare_bytes(CHANNELS).saturating_mul(2 * node.inputs()[1].layout.shape()[0] + TOKENS + 2)
}

pub(crate) struct ShortConv {
    /// The earlier tokens and the later ones, each `[tokens, channels, sequences]`, and the kernel. F32 rows of a bias
    /// may follow.
    pub(crate) inputs: Vec<View>,
    pub(crate) activation: Option<Unary>,
    pub(crate) output: View,
}

impl ShortConv {
    pub(super) unsafe fn run(&self, context: &mut Context) {
        let ([earlier, later, kernel], output) = (self.inputs.first_chunk().expect("there are three"), &self.output);
        let ([channels, tokens, sequences, _], taps) = (output.shape, kernel.shape[0]);
        let (columns, rows) = (channels.div_ceil(CHANNELS), tokens.div_ceil(TOKENS));
        context.each_item(&self.inputs, output, columns * rows * sequences, |item, inputs| {
            let (first, start, sequence) =
                (item % columns * CHANNELS, item / columns % rows * TOKENS, item / columns / rows);
            let (width, end) = (CHANNELS.min(channels - first), tokens.min(start + TOKENS));
            let transposed = |view: &View, from: usize, count: usize, plane: usize| -> &[f32] {
                let (values, at) = (inputs.spare(count * width), view.column(view.at([first, plane, 0]), from));
                let strides = [view.strides[1], view.strides[0]];
                copy_matrix::<f32>((at, strides), (values.as_mut_ptr().cast(), [4, 4 * width]), [width, count]);
                values
            };
            // Each part's share of the windows, as rows of channels: the first row, its address and the stride.
            let windows = [(earlier, 0), (later, earlier.shape[0])].map(|(view, offset)| {
                let (from, to) =
                    (start.max(offset) - offset, (end + taps - 1).saturating_sub(offset).min(view.shape[0]));
                match view.strides[1] {
                    4 => (offset, view.at([first, sequence, 0]).cast_const(), view.strides[0]),
                    _ => (
                        offset + from,
                        transposed(view, from, to.saturating_sub(from), sequence).as_ptr().cast(),
                        4 * width,
                    ),
                }
            });
            let (weights, sums) = (transposed(kernel, 0, taps, 0), inputs.spare(width));
            let bias = inputs.has(3).then(|| inputs.read(3, [0; 3], first..first + width, inputs.spare(width)));
            for token in start..end {
                for (index, weights) in (token..).zip(weights.chunks_exact(width)) {
                    let (offset, data, stride) = windows[usize::from(index >= earlier.shape[0])];
                    let x = std::slice::from_raw_parts(data.add((index - offset) * stride).cast(), width);
                    if index == token {
                        inputs.simd.binary(Binary::Mul, x, weights, sums);
                    } else {
                        inputs.simd.add_products(sums, x, weights);
                    }
                }
                bias.inspect(|bias| inputs.simd.binary_in_place(Binary::Add, sums, bias));
                self.activation.inspect(|&kind| inputs.simd.unary_in_place(kind, sums));
                inputs.store(sums, output, [first, token, sequence, 0]);
            }
        });
    }
}
