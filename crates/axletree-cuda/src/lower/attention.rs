//! Chooses between attention on tensor cores and the portable kernel, and splits either along the cache.

use axletree_core::{DType, Layout, Node, Operand};

use super::params::{Attention, View};
use super::{Launch, Lowering, SCRATCH_ALIGNMENT};
use crate::engine::Engine;
use crate::gpu::Card;
use crate::source::Module;

/// The widest head of the portable kernels, and of all but one of them.
pub(super) const MAX_HEAD: usize = 768;
const USUAL_HEAD: usize = 256;
/// The heads that a block of the portable kernel can share keys among, unless they are wider than usual.
const SPLIT_HEADS: usize = 4;
/// Its splits are multiples of this many keys. One block merges them all, so there are not many.
const SPLIT_KEYS: usize = 32;
const MAX_SPLITS: usize = 32;
const SPLIT_THREADS: usize = 128;

/// The tokens and keys in a tile of the mask. Splits on tensor cores are multiples of it, and at least two.
const TILE: usize = 64;
const MAX_TENSOR_SPLITS: usize = 128;
const MERGE_THREADS: usize = 512;
/// From this many keys, reading them once for all their heads is worth the launch that merges the splits.
const LONG_CACHE: usize = 1024;
/// Past this many tokens, it is worth a launch to classify the mask, and another to decode a quantized cache once and
/// not in each block.
const PROMPT_TOKENS: usize = 32;

/// One of the kernels at the end of attend_mma.cuh.
struct TensorKernel {
    name: &'static str,
    /// The widest keys and values.
    widths: [usize; 2],
    /// The warps that share 16 queries.
    parts: usize,
    warps: usize,
    keys: usize,
}

static TENSOR_KERNELS: [TensorKernel; 4] = [
    TensorKernel { name: "attend_mma_64", widths: [64, 64], parts: 1, warps: 4, keys: 64 },
    TensorKernel { name: "attend_mma_128", widths: [128, 128], parts: 1, warps: 4, keys: 64 },
    TensorKernel { name: "attend_mma_256", widths: [256, 256], parts: 2, warps: 8, keys: 64 },
    TensorKernel { name: "attend_mma_576", widths: [576, 512], parts: 4, warps: 8, keys: 32 },
];

impl TensorKernel {
    fn of(card: &Card, node: &Node) -> Option<&'static TensorKernel> {
        let [k, v] = [1, 2].map(|input| node.inputs()[input].layout.shape()[0]);
        let has_them = Engine::of(&card.architecture, card.warp_size) == Some(Engine::Mma);
        let kernel = TENSOR_KERNELS.iter().find(|kernel| k <= kernel.widths[0] && v <= kernel.widths[1]);
        kernel.filter(|kernel| has_them && kernel.shared_bytes() <= card.shared_bytes)
    }

    fn queries(&self) -> usize {
        16 * self.warps / self.parts
    }

    /// Two tiles of the cache, and each part's share of the scores.
    fn shared_bytes(&self) -> usize {
        self.keys * (4 * self.widths[0] + if self.parts > 1 { 4 * 16 * self.warps } else { 0 })
    }
}

/// The most blocks that splitting makes.
pub(super) fn split_blocks(card: &Card) -> usize {
    card.multiprocessors * card.tuning.attention_blocks
}

fn decoded_bytes(cache: &Layout) -> usize {
    if cache.dtype().is_quantized() { (2 * cache.len()).next_multiple_of(SCRATCH_ALIGNMENT) } else { 0 }
}

fn mask_tiles(node: &Node) -> usize {
    let (tokens, keys) = (node.inputs()[0].layout.shape()[1], node.inputs()[1].layout.shape()[1]);
    let planes = node.inputs().get(3).map_or(0, |mask| mask.layout.shape()[2] * mask.layout.shape()[3]);
    planes * tokens.div_ceil(TILE) * keys.div_ceil(TILE)
}

/// Scratch memory holds any decoded keys, then values, then the mask's classes, then the splits' results. These are
/// the offsets of the last three.
fn regions(node: &Node) -> [usize; 3] {
    let [keys, values] = [1, 2].map(|input| decoded_bytes(&node.inputs()[input].layout));
    [keys, keys + values, keys + values + mask_tiles(node).next_multiple_of(SCRATCH_ALIGNMENT)]
}

pub(super) fn scratch_size(card: &Card, node: &Node) -> usize {
    let (out, keys) = (&node.output().layout, node.inputs()[1].layout.shape()[1]);
    let on_tensor_cores = TensorKernel::of(card, node)
        .map_or(0, |kernel| (split_blocks(card) * kernel.queries()).min(out.rows() * keys.div_ceil(2 * TILE)));
    regions(node)[2] + on_tensor_cores.max(split_blocks(card) * SPLIT_HEADS) * 16 * (out.shape()[0].div_ceil(4) + 1)
}

fn is_in_blocks(cache: &View) -> bool {
    let is_even = cache.rows_are_aligned(2) && cache.strides[0].is_multiple_of(2);
    (cache.is(DType::Q8_0) || cache.is(DType::Q4_0)) && is_even
}

fn is_packed(cache: &View) -> bool {
    is_in_blocks(cache) || (cache.is(DType::F16) && cache.is_in_eights())
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, node: &Node, scale: f32, softcap: f32) {
        let (inputs, scratch) = (node.inputs(), self.workspace.scratch);
        let ([_, tokens, heads, _], [_, keys, groups, _]) = (inputs[0].layout.shape(), inputs[1].layout.shape());
        let [values, classes, partials] = regions(node).map(|offset| scratch + offset as u64);
        let width = inputs[2].layout.shape()[0];
        let start_of_keys = inputs[1].layout.slice(0, 0..width);
        let is_latent = start_of_keys.is_ok_and(|layout| inputs[2].coincides_with(&Operand { layout, ..inputs[1] }));
        let k = self.cache(&inputs[1], tokens, scratch);
        let v = if is_latent { k.narrowed(width) } else { self.cache(&inputs[2], tokens, values) };
        let p = Attention {
            q: self.view(&inputs[0]),
            k,
            v,
            mask: self.optional_view(inputs.get(3)),
            sinks: self.optional_view(inputs.get(4)),
            out: self.view(node.output()),
            partials,
            counters: self.workspace.counters,
            scale,
            softcap,
            ..Attention::default()
        };
        let is_wide = k.shape[0].max(v.shape[0]) as usize > USUAL_HEAD;
        let rereads = tokens * (heads / groups) > SPLIT_HEADS && keys >= LONG_CACHE;
        let wants_tensor_cores = tokens > self.card.tuning.attention_tokens || is_wide || rereads;
        let can_read = is_packed(&k) && is_packed(&v) && p.q.is_f32_quads() && p.out.is_f32_quads();
        match TensorKernel::of(self.card, node).filter(|_| self.has_mma() && wants_tensor_cores && can_read) {
            Some(kernel) => {
                // Sequences that share a cache each see a small part of it.
                let may_hide_much = tokens > PROMPT_TOKENS || p.q.shape[3] > 1 || keys >= 4 * LONG_CACHE;
                let classes = if may_hide_much && p.mask.address != 0 { classes } else { 0 };
                let p = Attention { classes, is_latent: is_latent.into(), v: if is_latent { k } else { v }, ..p };
                self.on_tensor_cores(kernel, p, mask_tiles(node));
            }
            None => self.split_attention(p, is_wide),
        }
    }

    /// The cache where it lies, or else its decoded copy at `scratch`.
    fn cache(&mut self, cache: &Operand, tokens: usize, scratch: u64) -> View {
        let view = self.view(cache);
        if cache.layout.dtype().is_float() || (tokens <= PROMPT_TOKENS && is_in_blocks(&view)) {
            return view;
        }
        let copy = View::dense(scratch, DType::F16, &cache.layout.shape());
        self.decode(cache, View::default(), copy);
        copy
    }

    fn on_tensor_cores(&mut self, kernel: &TensorKernel, mut p: Attention, mask_tiles: usize) {
        let [[_, tokens, heads, batches], [_, keys, groups, _]] =
            [p.q, p.k].map(|view| view.shape.map(|len| len as usize));
        // A block reads one plane of the mask.
        let sharers = if p.mask.shape[2] > 1 { 1 } else { heads / groups };
        let blocks = (tokens * sharers).div_ceil(kernel.queries()) * (heads / sharers) * batches;
        let most = (split_blocks(self.card) / blocks).clamp(1, MAX_TENSOR_SPLITS);
        let keys_per_split = keys.div_ceil(most).max(2 * TILE).next_multiple_of(TILE);
        let splits = keys.div_ceil(keys_per_split).max(1);
        (p.heads_per_block, p.keys_per_split) = (sharers as u32, keys_per_split as u32);
        if p.classes != 0 {
            self.launch(Launch::new(Module::Tensor, "classify_mask", [mask_tiles, 1], 256, p));
        }
        let launch = Launch::new(Module::Tensor, kernel.name, [blocks, splits], 32 * kernel.warps, p);
        self.launch(Launch { shared_bytes: kernel.shared_bytes() as u32, ..launch });
        if splits > 1 {
            self.launch(Launch::new(Module::Tensor, "merge_splits", [tokens * heads * batches, 1], MERGE_THREADS, p));
        }
    }

    fn split_attention(&mut self, mut p: Attention, is_wide: bool) {
        let [[_, tokens, heads, batches], [_, keys, groups, _]] =
            [p.q, p.k].map(|view| view.shape.map(|len| len as usize));
        let (name, most_heads) = match [p.k, p.v] {
            _ if is_wide => ("attend_split_wide", SPLIT_HEADS / 2),
            caches if !caches.iter().all(is_packed) => ("attend_split_any", SPLIT_HEADS),
            caches if caches.iter().any(is_in_blocks) => ("attend_split_blocks", SPLIT_HEADS),
            _ => ("attend_split_f16", SPLIT_HEADS),
        };
        // A block reads one row of the mask.
        let heads_per_block = if p.mask.shape[2] > 1 { 1 } else { most_heads };
        let blocks = (heads / groups).div_ceil(heads_per_block) * groups * tokens * batches;
        let splits = (split_blocks(self.card) / blocks).clamp(1, MAX_SPLITS);
        let keys_per_split = keys.div_ceil(splits).max(1).next_multiple_of(SPLIT_KEYS);
        (p.heads_per_block, p.keys_per_split) = (heads_per_block as u32, keys_per_split as u32);
        let grid = [blocks, keys.div_ceil(keys_per_split).max(1)];
        self.launch(Launch::new(Module::General, name, grid, SPLIT_THREADS, p));
    }
}
