//! Launches of the matrix-vector kernel.

use std::ops::Range;

use axletree_core::{DType, Layout};

use super::params::{Function, Matvec, Product, View};
use super::products::Source;
use super::{Launch, Lowering};
use crate::gpu::Card;
use crate::repack::Placement;
use crate::source::Module;

const MAX_COLUMNS: usize = 4;
/// A thread can have 128 registers, so this many take half of a multiprocessor's and leave room for the next kernel.
const OVERLAPPED_THREADS: usize = 256;

fn staged_bytes(w: &Layout) -> usize {
    if w.dtype().is_quantized() { w.shape()[0] * 3 / 2 } else { w.shape()[0] * 4 }
}

/// How many vectors a block can hold for this matrix. With none, the kernel cannot be used.
pub(super) fn columns(card: &Card, w: &Layout) -> usize {
    if w.shape()[0].is_multiple_of(16) { (card.shared_bytes / staged_bytes(w).max(1)).min(MAX_COLUMNS) } else { 0 }
}

/// The bytes that the kernel counts rows in: a block, or eight floats.
fn step_bytes(dtype: DType) -> usize {
    dtype.block_bytes() * if dtype.is_float() { 8 } else { 1 }
}

pub(super) fn can_read(w: &Layout, view: &View) -> bool {
    let ([_, rows, a, b], [_, row, plane, volume]) = (w.shape(), w.strides());
    let is_evenly_stacked = (a == 1 || plane == rows * row) && (b == 1 || volume == a * rows * row);
    let is_aligned = view.in_quads == 1 && view.address.is_multiple_of(16) && row.is_multiple_of(step_bytes(w.dtype()));
    w.is_weights() || (is_aligned && is_evenly_stacked)
}

impl<'a> Lowering<'a> {
    /// Lowers as many of the products as can run at once, or else all or none, and returns the end of what it took.
    pub(super) fn matvec(&mut self, source: Source<'a>, run: Range<usize>, needs_all: bool) -> Option<usize> {
        let mut vectors: Vec<_> = [source.x].into_iter().chain(source.other).collect();
        let is_direct = vectors.iter().all(|operand| self.view(operand).is_f32_quads());
        if needs_all && (!is_direct || source.gate.is_some()) {
            return None;
        }
        let ids = self.program.nodes()[run.start].inputs().get(2);
        vectors.extend(ids);
        let group = self.largest_group(&vectors, run.clone(), if needs_all { run.end } else { 0 })?;
        let mut x = self.view(source.x);
        if !is_direct {
            let copy = View::dense(self.workspace.scratch, DType::F32, &source.x.layout.shape());
            self.map(x, View::default(), copy, Function::default());
            x = copy;
        }
        // Each slot of each token is a batch of one vector.
        let by_slot = |view: View| if ids.is_some() { view.permuted([0, 3, 1, 2]) } else { view };
        if let Some(ids) = ids {
            x = by_slot(x.repeating());
            x.shape[2] = ids.layout.shape()[0] as u32;
        }
        for members in group.launches() {
            let mut parameters = Matvec {
                x,
                weight: self.optional_view(source.other),
                ids: self.optional_view(ids),
                status: self.workspace.status,
                pair_ends: group.ends(members, 2),
                gate: group.gate.unwrap_or_default(),
                normalizes: source.eps.is_some().into(),
                eps: source.eps.unwrap_or(0.0),
                constant: (ids.is_none() && members.iter().all(|member| member.w.layout.is_weights())).into(),
                ..Matvec::default()
            };
            for (slot, member) in parameters.products.iter_mut().zip(members) {
                let w = &member.w.layout;
                *slot = Product {
                    weights: self.view(member.w).address,
                    capacity: Placement::of(w).capacity as u64,
                    row_blocks: (w.strides()[1] / step_bytes(w.dtype())) as u64,
                    out: by_slot(self.view(member.out)),
                    addend: self.addend(member),
                };
            }
            self.launch_matvec(parameters, &members[0].w.layout);
        }
        Some(group.end)
    }

    fn launch_matvec(&mut self, mut parameters: Matvec, w: &Layout) {
        let (card, [_, tokens, a, b]) = (self.card, parameters.x.shape.map(|len| len as usize));
        let (columns, pairs) = (columns(card, w).min(tokens), parameters.pair_ends[2] as usize);
        parameters.columns_per_block = columns as u32;
        parameters.matrices = [w.shape()[2] as u32, w.shape()[3] as u32];
        let batches = tokens.div_ceil(columns) * a * b;
        let workers = (card.multiprocessors * card.tuning.matvec_blocks / batches).clamp(1, pairs);
        let name = if columns == 1 { "matvec" } else { "matvec4" };
        let threads = 64 * card.tuning.matvec_threads_64;
        let threads = if super::overlaps(card) { threads.min(OVERLAPPED_THREADS) } else { threads };
        let launch = Launch::new(Module::Weights(w.dtype()), name, [batches, workers], threads, parameters);
        self.launch(Launch { shared_bytes: (columns * staged_bytes(w)) as u32, ..launch });
    }
}
