//! A prompt's products: both factors become 16-bit floats, and BLAS or one of our tiled kernels multiplies them.

use axletree_core::{DType, Layout, Node};

use super::groups::is_product;
use super::params::{Expand, Gemm, Narrow, Rescale, Spans, View};
use super::products::Source;
use super::{Launch, Lowering, SCRATCH_ALIGNMENT, Work};
use crate::gpu::Card;
use crate::repack::Placement;
use crate::source::Module;
use crate::{Vendor, blas};

/// The rows and tokens of a tile of the tensor-core kernel, and the shared memory of its three stages.
const TILE: usize = 128;
const TILE_SHARED_BYTES: u32 = 3 << 15;

/// Scratch memory holds each token's scale, then the vectors, then some rows of the weights. These are the offsets of
/// the last two.
fn regions(x: &Layout) -> [usize; 2] {
    let [depth, tokens, ..] = x.shape();
    let vectors = (4 * tokens).next_multiple_of(SCRATCH_ALIGNMENT);
    [vectors, vectors + (2 * depth * tokens).next_multiple_of(SCRATCH_ALIGNMENT)]
}

/// How many rows of the weights are expanded at a time.
fn expanded_rows(card: &Card, w: &Layout) -> usize {
    let [depth, rows, ..] = w.shape();
    (card.tuning.expand_kib * 512 / depth.max(1) / TILE * TILE).max(TILE).min(rows)
}

pub(super) fn scratch_size(card: &Card, w: &Layout, x: &Layout) -> usize {
    regions(x)[1] + if w.dtype().is_quantized() { 2 * w.shape()[0] * expanded_rows(card, w) } else { 0 }
}

impl Lowering<'_> {
    /// `nodes` are products, and any additions between them.
    pub(super) fn dense(&mut self, source: Source, half: DType, nodes: &[Node]) {
        let ([depth, tokens, ..], scales) = (source.x.layout.shape(), self.workspace.scratch);
        let [vectors, expanded] = regions(&source.x.layout).map(|offset| scales + offset as u64);
        let x = View::dense(vectors, half, &[depth, tokens]);
        let threads = self.threads_for(depth / 4);
        let narrow = Narrow { out: x, scales, ..self.vectors(source) };
        self.launch(Launch { is_heavy: true, ..Launch::new(Module::General, "narrow", [tokens, 1], threads, narrow) });
        for node in nodes {
            if !is_product(node) {
                self.simple(node);
                continue;
            }
            let (w, out) = (&node.inputs()[0], self.view(node.output()));
            let (dtype, rows, step) = (w.layout.dtype(), w.layout.shape()[1], expanded_rows(self.card, &w.layout));
            if dtype.is_float() {
                self.multiply(self.view(w), x, out, dtype);
            }
            for first in (0..rows).step_by(step).filter(|_| dtype.is_quantized()) {
                let count = step.min(rows - first);
                let expand = Expand {
                    weights: self.view(w).address,
                    capacity: Placement::of(&w.layout).capacity as u64,
                    first_block: (first * depth / dtype.block_len()) as u64,
                    out: expanded,
                    units: (count * depth / 32) as u32,
                    padding: 0,
                };
                self.launch(Launch::over(Module::Weights(dtype), "expand", expand.units as usize, expand));
                let mut part = View { address: out.address + first as u64 * out.strides[0], ..out };
                part.shape[0] = count as u32;
                self.multiply(View::dense(expanded, DType::F16, &[depth, count]), x, part, DType::F16);
            }
            self.launch_rows("rescale", tokens, 1, Rescale { out, scales });
        }
    }

    fn multiply(&mut self, w: View, x: View, out: View, dtype: DType) {
        if let Some(product) = self.blas_product(&w, &x, &out, dtype) {
            return self.works.push(Work::Blas(product));
        }
        let spans = Spans::in_order(&out);
        if !self.has_mma() {
            return self.portable_gemm(w, x, out, spans);
        }
        let name = if dtype == DType::F16 { "gemm_mma_F16" } else { "gemm_mma_BF16" };
        let tiles = (out.shape[0] as usize).div_ceil(TILE) * (out.shape[1] as usize).div_ceil(TILE);
        let launch = Launch::new(Module::Tensor, name, [tiles, 1], 128, Gemm { w, x, out, spans });
        self.launch(Launch { shared_bytes: TILE_SHARED_BYTES, ..launch });
    }

    fn blas_product(&self, w: &View, x: &View, out: &View, dtype: DType) -> Option<blas::Gemm> {
        let knows_type = dtype == DType::F16 || self.card.vendor() != Vendor::Nvidia || self.card.is_nvidia_from(80);
        let matrix = |view: &View, size: u64| {
            let leading = i32::try_from(view.strides[1] / size).ok()?;
            (view.strides[0] == size && leading as u32 >= view.shape[0]).then_some((view.address, leading))
        };
        (self.abilities.blas && knows_type).then_some(blas::Gemm {
            dtype,
            depth: w.shape[0] as i32,
            rows: w.shape[1] as i32,
            tokens: x.shape[1] as i32,
            w: matrix(w, 2)?,
            x: matrix(x, 2)?,
            out: matrix(out, 4)?,
        })
    }
}
