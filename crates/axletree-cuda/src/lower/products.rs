//! Finds the products that share their vectors, with the norm or gate before them, and chooses their kernels.

use axletree_core::{Binary, DType, Node, Op, Operand};

use super::groups::{MAX_PRODUCTS, is_product};
use super::params::{Function, Gemm, Narrow, Spans, View};
use super::{Launch, Lowering, dense, experts, matvec, tiles};
use crate::Vendor;
use crate::engine::Engine;
use crate::gpu::Card;
use crate::source::Module;

/// F32 matrices of at most this many rows, such as a router's, are too few tiles to fill a card.
const FEW_ROWS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// A few tokens.
    Matvec,
    /// Quantized matrices, as bytes.
    Tiles,
    /// Many tokens, with both factors in this 16-bit type.
    Dense(DType),
    /// Floats that fit none of those.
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

pub(super) fn tokens(product: &Node) -> usize {
    product.inputs()[1].layout.shape()[if *product.op() == Op::MatMulId { 2 } else { 1 }]
}

fn has_one_matrix(product: &Node) -> bool {
    let (w, x) = (&product.inputs()[0].layout, &product.inputs()[1].layout);
    *product.op() == Op::MatMul && x.shape()[2..] == [1, 1] && !w.is_empty()
}

/// Whether no kernel for many tokens can take the product.
pub(super) fn needs_matvec(card: &Card, product: &Node) -> bool {
    let w = &product.inputs()[0].layout;
    let can_expand = w.is_weights() && has_one_matrix(product);
    !experts::can_group(product) || (w.dtype().is_quantized() && !tiles::fit(card) && !can_expand)
}

/// The most tokens for which the matrix-vector kernel is the best, if it can read the matrix.
fn matvec_tokens(card: &Card, product: &Node) -> usize {
    let (w, usual) = (&product.inputs()[0].layout, card.tuning.matvec_tokens);
    match w.dtype() {
        _ if matvec::columns(card, w) == 0 => 0,
        _ if needs_matvec(card, product) => usize::MAX,
        DType::F32 if w.is_weights() && w.rows() <= FEW_ROWS => 64 * usual,
        dtype if dtype.is_float() => 2 * usual,
        _ => usual,
    }
}

/// The most tokens for which tiles of bytes should beat expanding the weights for BLAS.
fn tile_tokens(card: &Card) -> usize {
    match (card.vendor(), card.capability) {
        _ if !tiles::fit(card) => 0,
        _ if card.tuning.tile_tokens > 0 => card.tuning.tile_tokens,
        // BLAS has tensor cores there, and our tiles have not.
        (Vendor::Nvidia, 70..80) | (Vendor::MooreThreads, _) => 64,
        // Data-centre cards multiply F16 so fast that scaling each 32 bytes' sums costs more than the expansion.
        (Vendor::Nvidia, 80 | 90 | 100..110) => 512,
        (Vendor::Amd, _) if Engine::of(&card.architecture, card.warp_size) == Some(Engine::Mfma) => 256,
        _ => usize::MAX,
    }
}

pub(super) fn scratch_size(card: &Card, node: &Node) -> usize {
    let (w, x, tokens) = (&node.inputs()[0].layout, &node.inputs()[1].layout, tokens(node));
    let few = matvec_tokens(card, node).min(tokens);
    let aligned_copy = 4 * x.len() / tokens.max(1) * few;
    // A smaller batch may be a single matrix, and so be expanded.
    if few == tokens && w.is_weights() && tiles::fit(card) {
        return aligned_copy;
    }
    let may_be_dense = w.dtype().is_float() || (w.is_weights() && tokens > tile_tokens(card));
    let dense = if *node.op() == Op::MatMul && may_be_dense { dense::scratch_size(card, w, x) } else { 0 };
    let tiled = if w.dtype().is_quantized() { tiles::scratch_size(card, node) } else { experts::grouping_bytes(node) };
    aligned_copy.max(dense).max(tiled)
}

impl<'a> Lowering<'a> {
    /// Lowers the products that start at this node, or that take their vectors from it, and returns their end.
    pub(super) fn products(&mut self, start: usize) -> Option<usize> {
        let nodes = self.program.nodes();
        let (node, plain) = (&nodes[start], |x| Source { x, other: None, eps: None, gate: None });
        let (source, first) = match *node.op() {
            Op::MatMul | Op::MatMulId => (plain(&node.inputs()[1]), start),
            Op::RmsNorm { eps } => {
                let other = self.norm_weight(start).map(|(weight, _)| weight);
                (Source { other, eps: Some(eps), ..plain(&node.inputs()[0]) }, start + 1 + usize::from(other.is_some()))
            }
            Op::Glu(_) => {
                let gate = Some(Function::gate(node.op())?);
                (Source { other: node.inputs().get(1), gate, ..plain(&node.inputs()[0]) }, start + 1)
            }
            _ => return None,
        };
        let head = if first == start { node } else { self.follower(first).filter(|head| is_product(head))? };
        let (route, products) = (self.route(head), self.sharing_products(first));
        if first > start {
            let (x, is_consumed) = (nodes[first - 1].output(), self.program.readers(first - 1) == Some(&products));
            if !is_consumed || !head.inputs()[1].coincides_with(x) || x.layout.dtype() != DType::F32 {
                return None;
            }
        }
        let run = first..products[products.len() - 1] + 1;
        match route {
            Route::Matvec => self.matvec(source, run, first > start),
            Route::Tiles => Some(self.tiles(source, run)),
            Route::Dense(half) => {
                self.dense(source, half, &nodes[run.clone()]);
                Some(run.end)
            }
            Route::General if first > start => None,
            Route::General => {
                let (w, spans) = (self.view(&node.inputs()[0]), self.spans(node));
                self.portable_gemm(w, self.view(source.x), self.view(node.output()), spans);
                Some(start + 1)
            }
        }
    }

    /// The product at `first`, and those after it of the same vectors and route. Each may be followed by its bias.
    fn sharing_products(&self, first: usize) -> Vec<usize> {
        let head = &self.program.nodes()[first];
        let next = |&last: &usize| {
            let is_addition = matches!(self.follower(last + 1)?.op(), Op::Binary(Binary::Add) | Op::AddId);
            let index = last + 1 + usize::from(is_addition && self.program.sole_use(last, last + 1).is_some());
            let other = self.follower(index).filter(|_| self.program.multiply_one_input(first, index))?;
            let experts = |node: &Node| (*node.op() == Op::MatMulId).then(|| node.inputs()[0].layout.shape()[2]);
            (self.route(other) == self.route(head) && experts(other) == experts(head)).then_some(index)
        };
        std::iter::successors(Some(first), next).take(MAX_PRODUCTS).collect()
    }

    fn route(&self, node: &Node) -> Route {
        let w = &node.inputs()[0];
        let (view, dtype, tokens) = (self.view(w), w.layout.dtype(), tokens(node));
        if tokens <= matvec_tokens(self.card, node) && matvec::can_read(&w.layout, &view) {
            Route::Matvec
        } else if dtype.is_quantized() {
            let expands = has_one_matrix(node) && w.layout.is_weights() && tokens > tile_tokens(self.card);
            if expands && (self.abilities.blas || !tiles::fit(self.card)) {
                Route::Dense(DType::F16)
            } else {
                Route::Tiles
            }
        } else if has_one_matrix(node) && view.is_in_eights() && (self.abilities.blas || self.has_mma()) {
            Route::Dense(dtype)
        } else {
            Route::General
        }
    }

    /// What a kernel needs to make the vectors, but for where they go.
    pub(super) fn vectors(&self, source: Source) -> Narrow {
        Narrow {
            x: self.view(source.x),
            other: self.optional_view(source.other),
            gate: source.gate.unwrap_or_default(),
            normalizes: source.eps.is_some().into(),
            eps: source.eps.unwrap_or(0.0),
            ..Narrow::default()
        }
    }

    pub(super) fn portable_gemm(&mut self, w: View, x: View, out: View, spans: Spans) {
        let blocks = out.shape[0].div_ceil(64) as usize * spans.count as usize;
        self.launch(Launch::new(Module::General, "gemm", [blocks, 1], 256, Gemm { w, x, out, spans }));
    }
}
