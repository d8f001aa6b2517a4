//! Chooses between attention on tensor cores and attention split along the cache.

use axletree_core::{DType, Layout, Node};

use super::params::Attention;
use super::{Launch, Lowering, SCRATCH_ALIGNMENT};
use crate::gpu::Card;
use crate::source::Module;

pub(super) const MAX_HEAD: usize = 256;
/// The heads that a block of split attention can share keys among.
const SPLIT_HEADS: usize = 4;
/// Splits are multiples of this many keys. One block merges them all, so there are not many.
const SPLIT_KEYS: usize = 32;
const MAX_SPLITS: usize = 32;
/// The tokens and keys in a tile of the tensor-core kernel.
const TILE: usize = 64;
const THREADS: usize = 128;

/// The most blocks that splitting makes.
pub(crate) fn split_blocks(card: &Card) -> usize {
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

pub(super) fn scratch_size(card: &Card, node: &Node) -> usize {
    let (k, v) = (&node.inputs()[1].layout, &node.inputs()[2].layout);
    let partials = split_blocks(card) * SPLIT_HEADS * 16 * (v.shape()[0].div_ceil(4) + 1);
    decoded_bytes(k) + decoded_bytes(v) + partials.max(mask_tiles(node))
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, node: &Node, scale: f32, softcap: f32) {
        let (inputs, scratch) = (node.inputs(), self.workspace.scratch);
        let [key_bytes, value_bytes] = [1, 2].map(|input| decoded_bytes(&inputs[input].layout) as u64);
        let mut p = Attention {
            q: self.view(&inputs[0]),
            k: self.decoded(&inputs[1], DType::F16, scratch),
            v: self.decoded(&inputs[2], DType::F16, scratch + key_bytes),
            mask: self.optional_view(inputs.get(3)),
            sinks: self.optional_view(inputs.get(4)),
            out: self.view(node.output()),
            scratch: scratch + key_bytes + value_bytes,
            counters: self.workspace.counters,
            scale,
            softcap,
            ..Attention::default()
        };
        let ([width, tokens, heads, batches], [_, keys, groups, _]) =
            (inputs[0].layout.shape(), inputs[1].layout.shape());
        let is_packed = [p.k, p.v].iter().all(|cache| cache.is(DType::F16) && cache.is_in_eights());
        let suits_tensor_cores = self.abilities.tensor_cores
            && is_packed
            && (self.card.tuning.attention_tokens + 1..=TILE * usize::from(u16::MAX)).contains(&tokens)
            && p.q.is_f32_quads()
            && p.out.is_f32_quads();
        let tensor_kernel = match (width, p.v.shape[0]) {
            (64, 64) => Some("attend_mma_64"),
            (128, 128) => Some("attend_mma_128"),
            _ => None,
        };
        if let Some(name) = tensor_kernel.filter(|_| suits_tensor_cores) {
            self.launch(Launch::new(Module::Tensor, "classify_mask", [mask_tiles(node), 1], 256, p));
            return self.launch(Launch::new(
                Module::Tensor,
                name,
                [heads * batches, tokens.div_ceil(TILE)],
                THREADS,
                p,
            ));
        }
        // A block reads one row of the mask.
        let heads_per_block = if p.mask.shape[2] > 1 { 1 } else { SPLIT_HEADS };
        let blocks = (heads / groups).div_ceil(heads_per_block) * groups * tokens * batches;
        let splits = (split_blocks(self.card) / blocks).clamp(1, MAX_SPLITS);
        let keys_per_split = keys.div_ceil(splits).max(1).next_multiple_of(SPLIT_KEYS);
        (p.heads_per_block, p.keys_per_split) = (heads_per_block as u32, keys_per_split as u32);
        let name = if is_packed { "attend_split_f16" } else { "attend_split_any" };
        self.launch(Launch::new(Module::General, name, [blocks, keys.div_ceil(keys_per_split).max(1)], THREADS, p));
    }
}
