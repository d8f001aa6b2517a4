//! Launches of the tiled product of quantized matrices. kernels/tiles.cuh has the same sizes.

use std::ops::Range;

use axletree_core::{DType, Node};

use super::groups::{Group, Member, is_product};
use super::params::{Narrow, Spans, TiledProduct, Tiles, View};
use super::products::Source;
use super::{Launch, Lowering, SCRATCH_ALIGNMENT, THREADS, experts};
use crate::engine::Engine;
use crate::gpu::Card;
use crate::repack::Placement;
use crate::source::Module;

const ROWS: usize = 128;
/// The values in a slice, and the bytes that those of a vector take.
const SLICE: usize = 128;
const SLICE_BYTES: usize = 160;
const TILE_BYTES: usize = 4 * ROWS * experts::SPAN_COLUMNS;
/// A split must be deep enough to be worth its partial results, which one block adds up.
const SLICES_IN_A_SPLIT: usize = 4;
const MAX_SPLITS: usize = 8;
/// Up to this many tokens, the launches are short enough to gain from being replayed as a graph.
const LIGHT_TOKENS: usize = 128;

/// The most blocks that splitting makes.
pub(super) fn split_blocks(card: &Card) -> usize {
    card.multiprocessors * card.tuning.tile_blocks
}

/// The rows of weights and two buffers of vectors. Only Q2_K has a scale and a bias for each 16 values.
fn shared_bytes(dtype: DType) -> usize {
    16 * (ROWS * if dtype == DType::Q2_K { 12 } else { 11 } + 2 * experts::SPAN_COLUMNS * 11)
}

/// Whether the card has the shared memory for the kernel. All but some MUSA cards have.
pub(super) fn fit(card: &Card) -> bool {
    shared_bytes(DType::Q2_K) <= card.shared_bytes
}

fn slices(node: &Node) -> usize {
    node.inputs()[0].layout.shape()[0].div_ceil(SLICE)
}

/// Scratch memory holds any grouping by expert, then the vectors, then the splits' results. These are the offsets of
/// the last two.
fn regions(node: &Node) -> [usize; 2] {
    let (vectors, bytes) = (experts::grouping_bytes(node), SLICE_BYTES * slices(node) * node.inputs()[1].layout.rows());
    [vectors, vectors + bytes.next_multiple_of(SCRATCH_ALIGNMENT)]
}

pub(super) fn scratch_size(card: &Card, node: &Node) -> usize {
    regions(node)[1] + if slices(node) >= 2 * SLICES_IN_A_SPLIT { split_blocks(card) * TILE_BYTES } else { 0 }
}

impl<'a> Lowering<'a> {
    /// Lowers all the products and additions of the run, and returns the end of what it took.
    pub(super) fn tiles(&mut self, source: Source<'a>, run: Range<usize>) -> usize {
        let (nodes, mut next) = (self.program.nodes(), run.start);
        let spans = self.spans(&nodes[next]);
        self.quantize(source, &nodes[next]);
        while next < run.end {
            if is_product(&nodes[next]) {
                let group = self.largest_group(&[], next..run.end, 0).expect("a product alone is safe");
                group.launches().for_each(|members| self.launch_tiles(&group, members, spans));
                next = group.end;
            } else {
                self.simple(&nodes[next]);
                next += 1;
            }
        }
        next
    }

    fn quantize(&mut self, source: Source, product: &Node) {
        let out = View { address: self.workspace.scratch + regions(product)[0] as u64, ..View::default() };
        let (vectors, quads) = (source.x.layout.rows(), slices(product) * SLICE / 4);
        // Each block would have to find a norm's divisor for itself.
        let blocks = if source.eps.is_some() { 1 } else { quads.div_ceil(THREADS).min(u16::MAX.into()) };
        let parameters = Narrow { out, ..self.vectors(source) };
        let launch = Launch::new(Module::General, "quantize", [vectors, blocks], self.threads_for(quads), parameters);
        self.launch(Launch { is_heavy: super::products::tokens(product) > LIGHT_TOKENS, ..launch });
    }

    fn launch_tiles(&mut self, group: &Group, members: &[Member], spans: Spans) {
        let [vectors, partials] = regions(group.head).map(|offset| self.workspace.scratch + offset as u64);
        let (tile_ends, slices) = (group.ends(members, ROWS), slices(group.head));
        let tiles = spans.count as usize * tile_ends[2] as usize;
        let splits = (split_blocks(self.card) / tiles).min(slices / SLICES_IN_A_SPLIT).clamp(1, MAX_SPLITS);
        let slices_per_split = slices.div_ceil(splits).max(1);
        let mut parameters = Tiles {
            spans,
            vectors,
            partials,
            counters: self.workspace.counters,
            tile_ends,
            gate: group.gate.unwrap_or_default(),
            slices_per_split: slices_per_split as u32,
            ..Tiles::default()
        };
        for (slot, member) in parameters.products.iter_mut().zip(members) {
            let (w, capacity) = (self.view(member.w), Placement::of(&member.w.layout).capacity as u64);
            *slot = TiledProduct { w, capacity, out: self.view(member.out), addend: self.addend(member) };
        }
        let (dtype, engine) = (members[0].w.layout.dtype(), self.engine().unwrap_or(Engine::Dp4a));
        let grid = [tiles, slices.div_ceil(slices_per_split).max(1)];
        let launch = Launch::new(Module::Tiles(dtype, engine), engine.kernel(), grid, engine.threads(), parameters);
        self.launch(Launch { shared_bytes: shared_bytes(dtype) as u32, ..launch });
    }
}
