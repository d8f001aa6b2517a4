//! Groups products that share their vectors, with the norm or gate before them, and chooses their kernels.

use axletree_core::{DType, Node, Op, Operand};

use super::params::{Function, Gemm, View};
use super::{Launch, Lowering, dense, matvec};
use crate::gpu::Card;
use crate::source::Module;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// A few tokens.
    Matvec,
    /// Many tokens, with both factors in this 16-bit type.
    Dense(DType),
    /// Whatever fits neither.
    General,
}

/// The vectors of a group of products, and how to make them.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) x: &'a Operand,
    /// A norm's weight, or a gate's second input.
    pub(super) other: Option<&'a Operand>,
    /// Set if `x` is first normalized.
    pub(super) eps: Option<f32>,
    pub(super) gate: Option<Function>,
}

pub(super) fn scratch_size(card: &Card, node: &Node) -> usize {
    let (w, x) = (&node.inputs()[0].layout, &node.inputs()[1].layout);
    let fits_matvec = matvec::columns(card, w) > 0;
    let is_batched = *node.op() == Op::MatMulId || x.shape()[2..] != [1, 1];
    let is_few = x.shape()[1] <= card.tuning.matvec_tokens;
    let aligned_copy = 4 * if is_batched || is_few { x.len() } else { x.shape()[0] * card.tuning.matvec_tokens };
    let dense = if *node.op() == Op::MatMulId || (fits_matvec && is_few && w.is_weights()) {
        0
    } else {
        dense::scratch_size(card, w, x)
    };
    let is_decoded = w.dtype().is_quantized() && (!w.is_weights() || (is_batched && !fits_matvec));
    aligned_copy.max(dense).max(if is_decoded { 4 * w.len() } else { 0 })
}

impl<'a> Lowering<'a> {
    /// Lowers the products that start at this node, or that take their vectors from it, and returns their end.
    pub(super) fn products(&mut self, start: usize) -> Option<usize> {
        let node = &self.program.nodes()[start];
        let plain = |x| Source { x, other: None, eps: None, gate: None };
        let (source, first) = match *node.op() {
            Op::MatMul | Op::MatMulId => (plain(&node.inputs()[1]), start),
            Op::RmsNorm { eps } => {
                let other = self.norm_weight(start).map(|(weight, _)| weight);
                (Source { other, eps: Some(eps), ..plain(&node.inputs()[0]) }, start + 1 + usize::from(other.is_some()))
            }
            Op::Glu(_) => (
                Source { other: node.inputs().get(1), gate: Function::of(node.op()), ..plain(&node.inputs()[0]) },
                start + 1,
            ),
            _ => return None,
        };
        let (head, x) = if first == start {
            (node, source.x)
        } else {
            (self.follower(first).filter(|head| *head.op() == Op::MatMul)?, self.program.nodes()[first - 1].output())
        };
        let route = self.route(head);
        let shares = |index: &usize| {
            self.follower(*index).is_some_and(|other| {
                *head.op() == Op::MatMul && self.program.multiply_one_input(first, *index) && self.route(other) == route
            })
        };
        let end = (first + 1..).take(matvec::MAX_PRODUCTS - 1).take_while(shares).last().unwrap_or(first) + 1;
        if first > start {
            let is_consumed =
                self.program.readers(first - 1).is_some_and(|readers| readers.iter().copied().eq(first..end));
            if !is_consumed || !head.inputs()[1].coincides_with(x) || x.layout.dtype() != DType::F32 {
                return None;
            }
        }
        match route {
            Route::Matvec => self.matvec(source, first..end, first > start),
            Route::Dense(half) => {
                self.dense(source, half, &self.program.nodes()[first..end]);
                Some(end)
            }
            Route::General if first > start => None,
            Route::General => {
                let w = self.decoded(&node.inputs()[0], DType::F32, self.workspace.scratch);
                self.portable_gemm(w, self.view(source.x), self.view(node.output()));
                Some(start + 1)
            }
        }
    }

    fn route(&self, node: &Node) -> Route {
        let (w, [_, tokens, a, b]) = (&node.inputs()[0], node.inputs()[1].layout.shape());
        let (view, dtype) = (self.view(w), w.layout.dtype());
        let (is_repacked, is_batched) = (dtype.is_quantized() && w.layout.is_weights(), [a, b] != [1, 1]);
        let wants_matvec =
            *node.op() == Op::MatMulId || tokens <= self.card.tuning.matvec_tokens || (is_repacked && is_batched);
        let is_accelerated = self.abilities.blas || self.abilities.tensor_cores;
        if wants_matvec && matvec::columns(self.card, &w.layout) > 0 && matvec::can_read(&w.layout, &view) {
            Route::Matvec
        } else if !is_batched && !w.layout.is_empty() && (is_repacked || (view.is_in_eights() && is_accelerated)) {
            Route::Dense(if is_repacked { DType::F16 } else { dtype })
        } else {
            Route::General
        }
    }

    pub(super) fn portable_gemm(&mut self, w: View, x: View, out: View) {
        let [rows, tokens, a, b] = out.shape.map(|len| len as usize);
        let blocks = rows.div_ceil(64) * tokens.div_ceil(64) * a * b;
        self.launch(Launch::new(Module::General, "gemm", [blocks, 1], 256, Gemm { w, x, out }));
    }
}
